"""The modules that multiprocessing's fork server imports once, for every process that it forks."""

import gc
from importlib import import_module
from pkgutil import iter_modules

from fewsight.cli import GC_THRESHOLDS
from fewsight.project import stages

gc.set_threshold(*GC_THRESHOLDS)
for module_name in [
    *(f"{stages.__name__}.{stage.name}" for stage in iter_modules(stages.__path__)),
    "fewsight.commands.label",
    "fewsight.commands.serve",
    "fewsight.cross_validation",
    "fewsight.tracking.registry",
    "huggingface_hub.file_download",
    "matplotlib.backends.backend_pdf",
    "matplotlib.backends.backend_svg",
    "mlflow.cli",
    "mlflow.server.handlers",
    "mlflow.store.model_registry.sqlalchemy_store",
    "torch.onnx",
    "dvc.cli.parser",
    "dvc.repo.add",
    "dvc.repo.experiments.queue.workspace",
    "dvc.repo.index",
    "dvc.repo.reproduce",
    "dvc.stage.loader",
    "dvc_data.index",
    "networkx",
    "pygit2",
    "scmrepo.git.backend.dulwich",
    "scmrepo.git.backend.pygit2",
    "tests.processes",
]:
    import_module(module_name)
gc.freeze()
