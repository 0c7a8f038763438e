# The same stages run for each study in params.yaml; docs/pipeline.md describes them.
# Outputs persist and are replaced whole, so a stage that fails leaves the earlier ones intact.
vars:
  - code: src/fewsight

stages:
  synthesize:
    foreach: ${synthetic}
    do:
      cmd: fewsight stage synthesize ${key}
      deps: ["${code}/data/phantoms"]
      params: ["synthetic.${key}"]
      outs:
        - data/${key}: {persist: true}

  inputs:
    cmd: fewsight stage inputs
    always_changed: true
    outs:
      - work/weights.json: {persist: true}

  catalog:
    foreach: ${studies}
    do:
      cmd: fewsight stage catalog ${key}
      deps: ["${code}", "data/${key}"]
      params: ["studies.${key}"]
      outs:
        - work/${key}/catalog.json: {persist: true}
        - work/${key}/fingerprints.npz: {persist: true}

  split:
    foreach: ${studies}
    do:
      cmd: fewsight stage split ${key}
      deps: ["${code}", "work/${key}/catalog.json", "work/${key}/fingerprints.npz"]
      params: [split]
      outs:
        - work/${key}/ledger.json: {persist: true}
        - work/${key}/ledger.npz: {persist: true}
        - work/${key}/cohort.json: {persist: true}
        - work/${key}/development.json: {persist: true}

  validate:
    foreach: ${studies}
    do:
      cmd: fewsight stage validate ${key}
      deps:
        - ${code}
        - work/weights.json
        - work/${key}/fingerprints.npz
        - work/${key}/cohort.json
      params: ["studies.${key}", tokens, finetune, maml, meta, export]
      outs:
        - work/${key}/validation.json: {persist: true}

  embed:
    foreach: ${studies}
    do:
      cmd: fewsight stage embed ${key}
      deps:
        - ${code}
        - work/weights.json
        - work/${key}/development.json
        - work/${key}/validation.json
      params: ["studies.${key}", tokens, finetune, maml, meta, compute.device, compute.precision]
      outs:
        - work/${key}/embedded.json: {persist: true}

  meta-train:
    foreach: ${studies}
    do:
      cmd: fewsight stage meta_train ${key}
      deps:
        - ${code}
        - work/weights.json
        - work/${key}/development.json
        - work/${key}/embedded.json
      params: ["studies.${key}", tokens, finetune, maml, meta, search.seed, compute.device, compute.precision]
      outs:
        - work/${key}/meta: {persist: true}

  search:
    foreach: ${studies}
    do:
      cmd: fewsight stage search ${key}
      deps:
        - ${code}
        - work/weights.json
        - work/${key}/development.json
        - work/${key}/meta
      params: ["studies.${key}", tokens, finetune, maml, meta, search, compute]
      outs:
        - work/${key}/trials: {persist: true}
        - work/${key}/optuna.db: {persist: true}

  select:
    foreach: ${studies}
    do:
      cmd: fewsight stage select ${key}
      deps:
        - ${code}
        - work/${key}/development.json
        - work/${key}/trials
      params: [select]
      outs:
        - work/${key}/selection.json: {persist: true}
      plots:
        - results/${key}/plots/curves.csv:
            {persist: true, cache: false, template: lines, x: epoch, y: val_accuracy}

  export:
    foreach: ${studies}
    do:
      cmd: fewsight stage export ${key}
      deps:
        - ${code}
        - work/weights.json
        - work/${key}/development.json
        - work/${key}/meta
        - work/${key}/trials
        - work/${key}/selection.json
      params: ["studies.${key}", tokens, finetune, maml, meta, search, export, compute.device, compute.precision]
      outs:
        - results/${key}/model.onnx: {persist: true}

  folds:
    foreach: ${studies}
    do:
      cmd: fewsight stage folds ${key}
      deps:
        - ${code}
        - work/weights.json
        - work/${key}/development.json
        - work/${key}/meta
      params: ["studies.${key}", tokens, finetune, maml, meta, split, search, compute]
      outs:
        - work/${key}/folds: {persist: true}

  shortcuts:
    foreach: ${studies}
    do:
      cmd: fewsight stage shortcuts ${key}
      deps:
        - ${code}
        - work/${key}/catalog.json
        - work/${key}/fingerprints.npz
        - work/${key}/cohort.json
      outs:
        - work/${key}/shortcuts.json: {persist: true}

  evaluate:
    foreach: ${studies}
    do:
      cmd: fewsight stage evaluate ${key}
      deps:
        - ${code}
        - results/${key}/model.onnx
        - work/weights.json
        - work/${key}/cohort.json
        - work/${key}/development.json
        - work/${key}/meta
        - work/${key}/folds
        - work/${key}/shortcuts.json
      params:
        ["studies.${key}", tokens, finetune, maml, meta, split, search, select, export, report, compute.device, compute.precision]
      outs:
        - work/${key}/scores.json: {persist: true}
        - results/${key}/predictions.csv: {persist: true}
        - results/${key}/split.csv: {persist: true}
      metrics:
        - results/${key}/metrics.json: {persist: true, cache: false}
      plots:
        - results/${key}/plots/confusion.csv:
            {persist: true, cache: false, template: confusion, x: predicted, y: actual}
        - results/${key}/plots/roc.csv:
            {persist: true, cache: false, template: lines, x: false_positive_rate, y: sensitivity}

  compare:
    foreach: ${studies}
    do:
      cmd: fewsight stage compare ${key}
      deps:
        - ${code}
        - results/${key}/model.onnx
        - work/${key}/scores.json
        - work/weights.json
        - work/${key}/cohort.json
        - work/${key}/development.json
        - work/${key}/meta
        - work/${key}/trials
        - work/${key}/folds
        - work/${key}/selection.json
      params:
        ["studies.${key}", tokens, finetune, maml, meta, split, search, select, export, compute.device, compute.precision]
      outs:
        - work/${key}/rivals.json: {persist: true}
        - results/${key}/held_out.csv: {persist: true}
        - results/${key}/suspects.csv: {persist: true}

  report:
    foreach: ${studies}
    do:
      cmd: fewsight stage report ${key}
      deps:
        - ${code}
        - work/${key}/cohort.json
        - work/${key}/selection.json
        - work/${key}/scores.json
        - work/${key}/rivals.json
        - results/${key}/suspects.csv
        - work/${key}/validation.json
        - work/${key}/shortcuts.json
      params: [report]
      outs:
        - results/${key}/report.html: {persist: true}
        - results/${key}/report-shareable.html: {persist: true}
        - results/${key}/figures: {persist: true}
        - results/${key}/tables: {persist: true}

  register:
    cmd: fewsight stage register
    deps: [results]
    always_changed: true
