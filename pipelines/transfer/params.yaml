tasks:
  kermany: {title: "Kermany, four classes", set: kermany, adapter: bscan}
  kermany-amd:
    title: "Kermany: CNV, drusen or normal, with an adapter that saw no AMD (unseen)"
    set: kermany
    classes: {CNV: [CNV], DRUSEN: [DRUSEN], NORMAL: [NORMAL]}
    adapter: bscan-without-amd
  oct-sites:
    title: "Oedema: labels from OCTDL, scored on Kermany"
    set: kermany
    classes: {oedema: [DME], normal: [NORMAL]}
    labels_from: {set: octdl7, classes: {oedema: [dme], normal: [norm]}}
    adapter: bscan
  idrid:
    title: "IDRiD, referable retinopathy"
    set: idrid
    classes: &referable {referable: ["2", "3", "4"], other: ["0", "1"]}
    adapter: fundus
    size: 448
  fundus-sites:
    title: "Referable: labels from DeepDRiD, scored on IDRiD"
    set: idrid
    classes: *referable
    labels_from: {set: deepdrid, classes: *referable}
    adapter: fundus
    size: 448
  retina: {title: "\"Retina\", four classes (unseen)", set: retina, adapter: fundus, size: 448}
  g1020: {title: "G1020, glaucoma (unseen)", set: g1020, adapter: fundus, size: 448}
  # With adapters from another seed: `python -m pipelines.transfer score adapted NAME`.
  kermany-seed-1: {title: "Kermany, seed 1", set: kermany, adapter: bscan-seed-1}
  idrid-seed-1: {title: "IDRiD, seed 1", set: idrid, classes: *referable, adapter: fundus-seed-1, size: 448}
  retina-seed-1: {title: "\"Retina\", seed 1", set: retina, adapter: fundus-seed-1, size: 448}

scored_tasks: [kermany, kermany-amd, oct-sites, idrid, fundus-sites, retina, g1020]
methods: [adapted, frozen] # or the peers too: probe, resnet
budgets: [5, 10, 20] # labels per class
draws: {adapted: 8, frozen: 8, probe: 8, resnet: 2}
half: report # or tuning: the only setting to choose an adapter's hyperparameters with
max_per_class: 100 # cases of each half
candidates: # each peer gets its best for each task, on the tuning half
  resnet: [{rate: 0.0005}, {rate: 0.0015}, {rate: 0.004}]
  probe: [{penalty: 0.1}, {penalty: 1}, {penalty: 10}, {penalty: 100}]
