stages:
  compare:
    cmd: cd ../.. && python -m pipelines.initialisation compare
    deps: [__main__.py, ../datasets.py, ../datasets.yaml, ../running.py, ../../data/public, ../../src/fewsight]
    params: [pairs, shots, draws, recipe]
    outs:
      - results/table.md: {cache: false}
