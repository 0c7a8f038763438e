"""A real two-node Ray cluster on loopback, logging to a real MLflow server."""

import os
import shutil
from contextlib import chdir

import pytest

from tests import tiny
from tests.tiny import run_in_background, run_stages

pytestmark = pytest.mark.slow

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # keeps Ray on loopback; read at import
cluster_utils = pytest.importorskip("ray.cluster_utils")

FOLD_SEARCH_PARAMS = {"trials": 3}  # only the search that loses a node has to be long


def test_cluster_with_node_failure_selects_same_checkpoints_as_local_run(
    tmp_path, monkeypatch, backbone_weights
):
    local_project = tiny.init_project(
        tmp_path / "eyes",
        "--images",
        tiny.write_synthetic_images(tmp_path / "synthetic") / "images",
        design="cross-validation",
    )
    tiny.set_params(local_project, search={"trials": 10}, tokens={"epochs": 20}, split={"folds": 2})
    # A worker starts in another directory, and must still resolve this relative path.
    (local_project / "backbone.safetensors").symlink_to(backbone_weights)
    tiny.set_params(local_project, tokens={"weights": "backbone.safetensors"})
    with chdir(local_project):
        run_stages("catalog", "split", "embed")
    distributed_project = shutil.copytree(local_project, tmp_path / "distributed", symlinks=True)
    tiny.copy_empty_store(local_project)
    with chdir(local_project):
        run_stages("search", "select")
        tiny.set_params(local_project, search=FOLD_SEARCH_PARAMS)
        run_stages("folds")

    tiny.set_params(distributed_project, compute={"executor": "ray"})
    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100_000_000}
    # Without this file, Ray's head asks cloud metadata services where it is, reporting or not.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(tmp_path))
    fast_health_checks = {"health_check_period_ms": 500, "health_check_failure_threshold": 3}
    head = node | {"include_dashboard": False, "_system_config": fast_health_checks}
    cluster = cluster_utils.Cluster(True, head_node_args=head)
    try:
        worker = cluster.add_node(**node)
        with tiny.run_mlflow_server(tmp_path) as server:
            env = {"RAY_ADDRESS": cluster.address, "MLFLOW_TRACKING_URI": server}
            with run_in_background(
                distributed_project, "fewsight", "stage", "search", "eyes", env=env
            ) as search:
                tiny.wait_until(
                    lambda: len([*distributed_project.glob("work/eyes/trials/*.json")]) >= 2
                )
                cluster.remove_node(worker, allow_graceful=False)
                assert len([*distributed_project.glob("work/eyes/trials/*.json")]) < 10
                assert search.wait(300) == 0
            tiny.run_process(distributed_project, "fewsight", "stage", "select", "eyes", env=env)
            tiny.set_params(distributed_project, search=FOLD_SEARCH_PARAMS)
            tiny.run_process(distributed_project, "fewsight", "stage", "folds", "eyes", env=env)
    finally:
        cluster.shutdown()
    selection_path = "work/eyes/selection.json"
    assert tiny.read_json_file(distributed_project / selection_path) == tiny.read_json_file(
        local_project / selection_path
    )
    fold_records = [
        file.relative_to(local_project) for file in local_project.glob("work/eyes/folds/*/*.json")
    ]
    assert len(fold_records) == 6
    assert all(
        tiny.read_json_file(distributed_project / file) == tiny.read_json_file(local_project / file)
        for file in fold_records
    )
    assert not (distributed_project / "mlflow.db").exists()
