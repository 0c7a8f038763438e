stages:
  repeats:
    cmd: cd ../.. && python -m pipelines.paper_a repeats
    deps: [protocol.py, ../datasets.py, ../datasets.yaml, ../running.py, ../../data/public, ../../src/fewsight]
    params: [profile, profiles, repeats, executor]
    outs:
      - results/repeats: {cache: false, persist: true} # an interrupted run keeps finished repeats
  variants:
    cmd: cd ../.. && python -m pipelines.paper_a variants
    deps: [__main__.py, protocol.py, ../datasets.py, ../datasets.yaml, ../running.py, ../../data/public, ../../src/fewsight]
    params: [profiles, variants]
    outs:
      - results/variants: {cache: false, persist: true}
      - results/variants.md: {cache: false}
  table:
    cmd: cd ../.. && python -m pipelines.paper_a table
    deps: [__main__.py, results/repeats]
    params: [profile, profiles, repeats]
    outs:
      - results/table.md: {cache: false}
