stages:
  train:
    foreach: ${sets}
    do:
      cmd: cd ../.. && python -m pipelines.paper_b train ${item}
      deps: [__main__.py, ../datasets.py, ../datasets.yaml, ../running.py, "../../data/public/${item}", ../../src/fewsight]
      params: [training_per_class, repeats, trials, recipe, window, sizes]
      outs:
        - results/${item}/predictions.npz: {cache: false}
  table:
    foreach: ${sets}
    do:
      cmd: cd ../.. && python -m pipelines.paper_b table ${item}
      deps: [__main__.py, rules.py, "results/${item}/predictions.npz"]
      params: [sizes, draws, window, repeats]
      outs:
        - results/${item}/table.md: {cache: false}
        - results/${item}/figure.png: {cache: false}
