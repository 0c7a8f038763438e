"""One small pipeline run under the conditions of Windows, a DVC experiment and a GPU machine."""

import gc
import hashlib
import json
import os
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from fewsight.inference import predictor
from tests import tiny

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self"),
]


@dataclass
class PipelineRun:
    experiment_directory: Path
    renamed_while_open: dict[str, bool] = field(default_factory=dict)  # by target file name
    session_devices: list[str] = field(default_factory=list)


def is_open(path):
    """Whether this process has a descriptor or a memory map of `path`."""
    open_paths = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            open_paths.add(descriptor.readlink())
    path = Path(path).resolve()
    return path in open_paths or str(path) in Path("/proc/self/maps").read_text()


@pytest.fixture(scope="module")
def pipeline_run(tmp_path_factory, backbone_weights):
    """Runs the stages as `dvc exp run --temp` does: in a copy that lacks untracked files."""
    root = tmp_path_factory.mktemp("portability")
    workspace = tiny.init_project(
        root / "eyes", "--images", tiny.write_synthetic_images(root / "synthetic") / "images"
    )
    tiny.set_params(
        workspace,
        tokens={"weights": "backbone.safetensors", "epochs": 2},
        search={"trials": 2},
        compute={"device": "cpu"},
    )
    run = PipelineRun(shutil.copytree(workspace, root / "experiment"))
    (workspace / "backbone.safetensors").symlink_to(backbone_weights)
    replace_file = os.replace
    open_session = predictor.open_session

    def record_replace(source, target):
        run.renamed_while_open[Path(target).name] = is_open(source) or is_open(target)
        replace_file(source, target)

    def record_session(model, device, *arguments):
        run.session_devices.append(device)
        return open_session(model, device, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(run.experiment_directory)
        patch.setenv("DVC_ROOT", str(workspace))
        patch.setattr(os, "replace", record_replace)
        patch.setattr(predictor, "open_session", record_session)
        gc.disable()  # a collection could close a leaked handle in time
        try:
            tiny.run_stages("inputs", *tiny.STAGES)
        finally:
            gc.enable()
    return run


def test_no_file_is_open_when_renamed(pipeline_run):
    renamed_while_open = pipeline_run.renamed_while_open
    assert {"optuna.db", "mlflow.db", "model.onnx", "000.safetensors"} <= set(renamed_while_open)
    assert [name for name, was_open in renamed_while_open.items() if was_open] == []


def test_experiment_uses_and_hashes_untracked_workspace_weights(pipeline_run, backbone_weights):
    digests = json.loads((pipeline_run.experiment_directory / "work/weights.json").read_text())
    assert digests == {"tokens": hashlib.sha256(backbone_weights.read_bytes()).hexdigest()[:24]}
    assert (pipeline_run.experiment_directory / "results/eyes/model.onnx").exists()


def test_configured_device_reaches_every_session(pipeline_run):
    assert set(pipeline_run.session_devices) == {"cpu"}
