sets: [kermany, octdl, idrid-grades, idrid-referable, acrima] # in ../datasets.yaml, or below
questions:
  idrid-grades: {set: idrid, grades: true}
  idrid-referable: {set: idrid, ill: ["2", "3", "4"]}
budgets: [10, 64] # labels per class, training and validation together
seeds: 3
methods: [fewsight, probe, resnet] # or unlabelled, too
scored_on: test # or development: the only setting to tune the recipe with
recipe: {name: tokens}
tuning: # each peer gets its best candidate for each set, on development patients
  budget: 10
  draws: 1
  candidates:
    resnet: [{rate: 0.0005}, {rate: 0.0015}, {rate: 0.004}]
    probe: [{penalty: 0.1}, {penalty: 1}, {penalty: 10}, {penalty: 100}]
