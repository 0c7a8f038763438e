pairs: # names in ../datasets.yaml, or synthetic
  - {source: octdl, target: kermany}
  - {source: synthetic, target: kermany}
  - {source: acrima, target: hygd}
  - {source: hygd, target: acrima}
shots: [1, 5, 10]
draws: 5
recipe: {tokens: {views: 2}}
