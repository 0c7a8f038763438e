profile: paper # or two_cores
repeats: [0, 1, 2, 3, 4]
executor: local # or ray, for one task per repeat

profiles:
  paper:
    source: octa500 # a name in ../datasets.yaml, or synthetic
    target: kermany
    size: 84
    source_images: {support: 50, query: 30} # per class; the baseline's train and validation
    target_images: {support: 40, query: 24}
    test_images: 50
    task: {ways: 4, shots: 5, queries: 3, steps: 5}
    baseline: {rate: 0.0005, epochs: 100, batch: 32}
    inner_rate: {maml: 0.003, maml++: 0.001}
    outer_rate: 0.0002
    training: {epochs: 250, batches: 30, tasks: 10}
    fine_tuning: {epochs: 250, tasks: 8}
    caveat: ""

  two_cores:
    source: synthetic
    target: kermany
    size: 56
    source_images: {support: 50, query: 30}
    target_images: {support: 40, query: 24}
    test_images: 50
    task: {ways: 4, shots: 3, queries: 6, steps: 3}
    baseline: {rate: 0.001, epochs: 120, source_epochs: 10, batch: 8}
    pools: joined
    head: shared
    inner_rate: {maml: 0.02, maml++: 0.02}
    outer_rate: 0.002
    training: {epochs: 10, batches: 1, tasks: 2}
    fine_tuning: {epochs: 160, tasks: 2}
    caveat: >-
      This profile departs from the paper in its source set, image size, tasks, head, rates and
      number of steps, so that it learns in minutes.

variants: # of MAML++, scored on development patients
  profile: two_cores
  repeats: [0, 1]
  all: {size: 32, target_images: {support: 26, query: 14}} # fewer labels leave patients to score
  each:
    unchanged: {}
    no multi-step loss: {switches_off: [multi_step_loss]}
    no order annealing: {switches_off: [order_annealing]}
    no per-step statistics: {switches_off: [per_step_statistics]}
    no per-step affine: {switches_off: [per_step_affine]}
    no learned rates: {switches_off: [learned_rates]}
    no cosine annealing: {switches_off: [cosine_annealing]}
    no source set: {meta_trains: false}
    the paper's head: {head: per_class}
    the paper's rates: {inner_rate: {maml++: 0.001}, outer_rate: 0.0002}
    the paper's head and rates: {head: per_class, inner_rate: {maml++: 0.001}, outer_rate: 0.0002}
    the paper's head and rates for longer:
      {head: per_class, inner_rate: {maml++: 0.001}, outer_rate: 0.0002, fine_tuning: {epochs: 800}}
