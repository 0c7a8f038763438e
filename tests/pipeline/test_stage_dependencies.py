"""No stage reads a file or a parameter that dvc.yaml does not declare for it."""

import json
import shutil
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from safetensors.torch import load_file, save_file

from fewsight import Predictor
from tests import tiny
from tests.pipeline.spy import trace_stage
from tests.tiny import parse_executed_stages, run_process

pytestmark = pytest.mark.slow

STAGES = YAML(typ="safe").load(Path(__file__).parents[2] / "dvc.yaml")["stages"]
PER_STUDY_STAGES = [name for name in STAGES if STAGES[name].get("foreach") == "${studies}"]
holdout_only = pytest.mark.parametrize("project", ["holdout"], indirect=True)


@pytest.fixture(scope="module", params=["holdout", "cross-validation"])
def project(request, tmp_path_factory, backbone_weights):
    root = tmp_path_factory.mktemp("declared")
    data = tiny.write_synthetic_images(root / "synthetic")
    for marker in data.glob("*/SYNTHETIC"):
        marker.unlink()
    options = ("--images", data / "images", "--source-images", data / "source")
    project = tiny.init_project(root / "eyes", *options, design=request.param)
    shutil.copy(backbone_weights, project / "backbone.safetensors")
    tiny.set_params(project, tokens={"weights": "backbone.safetensors"}, split={"folds": 2})
    tiny.copy_empty_store(project)
    tiny.run_pipeline(project)
    return project


@pytest.mark.parametrize("name", PER_STUDY_STAGES)
def test_stage_reads_only_declared_files_and_params(project, name):
    stage = json.loads(json.dumps(STAGES[name]["do"]).replace("${key}", "eyes"))
    files, keys = trace_stage(project, stage["cmd"].split()[2])
    output_paths = [
        path
        for kind in ("outs", "metrics", "plots")
        for output in stage.get(kind, [])
        for path in output
    ]
    declared = stage["deps"] + output_paths
    # These files hold the digest of every image, and that of the weights.
    if {"work/eyes/cohort.json", "work/eyes/development.json"} & set(stage["deps"]):
        declared.append("data/eyes")
    if "work/weights.json" in declared:
        declared.append("backbone.safetensors")
    paths = [project / file for file in files]
    project_files = {
        path.relative_to(project)
        for path in paths
        if path.is_relative_to(project) and path.is_file()
    }
    project_files = {
        path
        for path in project_files
        if not path.parts[0].startswith((".cache", "mlflow.db", "mlruns"))
    }
    assert project_files
    assert {path for path in project_files if not any(map(path.is_relative_to, declared))} == set()
    params = stage.get("params", [])
    assert {
        key for key in keys if not any(f"{key}.".startswith(f"{param}.") for param in params)
    } == set()


@holdout_only
def test_changed_weights_retrain_and_block_export_of_stale_heads(project):
    run_process(
        project, "dvc", "commit", "--force", "search@eyes"
    )  # any run of it rewrites optuna.db
    assert parse_executed_stages(run_process(project, "dvc", "repro", "export@eyes")) == ["inputs"]
    weights = load_file(project / "backbone.safetensors")
    save_file(weights | {"cls_token": 2 * weights["cls_token"]}, project / "backbone.safetensors")
    error_output = run_process(project, "fewsight", "stage", "export", expect_failure=True)
    assert "trained on other pretrained weights" in error_output
    assert {"search", "export"} <= set(
        parse_executed_stages(run_process(project, "dvc", "repro", "export@eyes"))
    )


@holdout_only
def test_new_synthetic_marker_reaches_model_metadata(project):
    model = project / "results/eyes/model.onnx"
    assert not Predictor(model).metadata.synthetic
    (project / "data/eyes/images/SYNTHETIC").touch()
    run_process(project, "dvc", "repro", "export@eyes")
    assert Predictor(model).metadata.synthetic
