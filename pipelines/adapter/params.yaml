sources: # by dataset name in ../datasets.yaml
  octdl7:
    title: OCTDL
    licence: CC BY 4.0
    citation: Kulyabin et al. (2024). Scientific Data 11, 365, doi:10.1038/s41597-024-03182-7
  idrid:
    title: IDRiD
    licence: CC BY 4.0
    citation: Porwal et al. (2018). Data 3(3), 25, doi:10.3390/data3030025
  deepdrid:
    title: DeepDRiD
    licence: CC BY-SA 4.0
    citation: Liu et al. (2022). Patterns 3(6), 100512, doi:10.1016/j.patter.2022.100512

adapters: # each is written to results/<name>.safetensors
  bscan: {source: octdl7, size: 224, hyperparameters: {steps: 250}}
  fundus: {source: deepdrid, size: 448, hyperparameters: {steps: 300}}
  # For ../transfer only, to measure a disease that the adapter never saw.
  bscan-without-amd: {source: octdl7, size: 224, excluded_prefix: amd, hyperparameters: {steps: 250}}
  # For ../transfer only, to measure how much the result depends on the seed.
  bscan-seed-1: {source: octdl7, size: 224, hyperparameters: {steps: 250, seed: 1}}
  fundus-seed-1: {source: deepdrid, size: 448, hyperparameters: {steps: 300, seed: 1}}
  # For benchmarks/official_splits.py only, to test at DeepDRiD with an adapter that never saw it.
  fundus-idrid: {source: idrid, size: 448, hyperparameters: {steps: 300}}
