sets: [acrima, hygd] # names in ../datasets.yaml
training_per_class: 50
sizes: [1, 5, 15, 50, 150] # validation images per class, as far as each set allows
repeats: 3 # training sets and searches
draws: 40 # validation sets of each size, for each repeat
trials: 15
window: 5
recipe: {name: tokens, tokens: {views: 2}} # or {name: finetune, finetune: {model: ...}}
