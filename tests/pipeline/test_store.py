"""The MLflow store survives special characters in paths, corruption and lost files."""

import os
import shutil
import socket
import sqlite3
from pathlib import Path

import pytest
from mlflow import MlflowClient

from fewsight import Predictor
from fewsight.cli import main
from fewsight.files import write_atomically, write_text
from fewsight.tracking.store import relocate_artifact_paths
from tests import tiny
from tests.tiny import run_process

pytestmark = pytest.mark.slow

CHAMPION_URI = "models:/eyes@champion"
SPECIAL_NAMES = ["AMD or DME?", "My%20Data", 'it\'s "mine" #1']


@pytest.fixture(scope="module")
def original_project(tmp_path_factory, backbone_weights):
    root = tmp_path_factory.mktemp("store")
    images = tiny.write_synthetic_images(root / "synthetic") / "images"
    project = tiny.init_project(
        root / "original" / " ".join(SPECIAL_NAMES) / "eyes", "--images", images
    )
    tiny.run_pipeline(project)
    run_process(project, "dvc", "repro")
    return project


@pytest.fixture
def project(original_project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(original_project, tmp_path / "eyes"))
    return tmp_path / "eyes"


def is_champion_the_exported_file():
    return Predictor(CHAMPION_URI).metadata == Predictor("results/eyes/model.onnx").metadata


def test_project_with_special_characters_writes_nothing_outside_itself(
    original_project, monkeypatch
):
    monkeypatch.chdir(original_project)
    assert is_champion_the_exported_file()
    assert [*original_project.parents[1].iterdir(), *original_project.parent.iterdir()] == [
        original_project.parent,
        original_project,
    ]
    assert len([*original_project.parents[2].iterdir()]) == 2


@pytest.mark.parametrize("name", SPECIAL_NAMES)
def test_project_can_move_to_path_with_special_characters(
    original_project, tmp_path, monkeypatch, name
):
    monkeypatch.chdir(shutil.copytree(original_project, tmp_path / name))
    assert main(["stage", "register"]) == 0
    assert is_champion_the_exported_file()
    assert len([*Path("mlruns").glob("eyes/*/artifacts/model")]) == 1
    assert [file.name for file in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("damage", ["empty", "short", "half", "text"])
def test_corrupt_database_is_quarantined_and_rebuilt(project, capsys, damage):
    content = Path("mlflow.db").read_bytes()
    corrupt_contents = {
        "empty": b"",
        "short": content[:5000],
        "half": content[: len(content) // 2],
        "text": b"?" * 999,
    }
    Path("mlflow.db").write_bytes(corrupt_contents[damage])
    assert main(["stage", "register"]) == 0
    assert "mlflow.db was damaged" in capsys.readouterr().err
    assert Path("mlflow.db.damaged-1").read_bytes() == corrupt_contents[damage]
    assert "p_CNV" in run_process(
        project, "fewsight", "predict", CHAMPION_URI, "data/eyes/images/CNV"
    )


@pytest.mark.parametrize("root", ["C:\\My eyes\\mlruns", "file:///C:/My%20eyes/mlruns"])
def test_windows_store_is_relocated_with_either_drive_letter_case(project, root):
    current_root = (project / "mlruns").as_uri()
    with sqlite3.connect("mlflow.db") as connection:
        connection.execute(
            "UPDATE experiment_tags SET value = ? WHERE value = ?", [root, current_root]
        )
        for column in ("source", "storage_location"):
            statement = f"UPDATE model_versions SET {column} = replace({column}, ?, ?)"
            assert connection.execute(
                statement, [current_root, "file:///c:/My%20eyes/mlruns"]
            ).rowcount
    relocate_artifact_paths()
    assert Predictor(CHAMPION_URI).metadata.study == "eyes"


def test_ui_serves_project_store_once_it_logs_its_address(project, capfd):
    with tiny.run_in_background(project, "fewsight", "ui", "--port", port := tiny.find_free_port()):
        tiny.wait_until(lambda: f"Open http://127.0.0.1:{port}" in capfd.readouterr().err)
        socket.create_connection(("127.0.0.1", port)).close()
        assert MlflowClient(f"http://127.0.0.1:{port}").get_registered_model("eyes").aliases


def test_artifacts_lost_by_server_are_uploaded_again(project, tmp_path):
    (server := tmp_path / "server").mkdir()
    with tiny.run_mlflow_server(server) as address:
        env = {"MLFLOW_TRACKING_URI": address}
        for _ in range(2):
            run_process(project, "fewsight", "stage", "register", env=env)
        (model,) = server.rglob("model.onnx")
        model.unlink()
        run_process(project, "fewsight", "stage", "register", env=env)
        output = run_process(
            project, "fewsight", "predict", CHAMPION_URI, "data/eyes/images/CNV", env=env
        )
    assert "p_CNV" in output


def test_file_is_synced_before_rename_and_directory_after_if_durable(tmp_path, monkeypatch):
    synced = []
    original_fsync = os.fsync

    def record_fsync(descriptor):
        synced.append((os.fstat(descriptor).st_ino, (tmp_path / "a").exists()))
        original_fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_fsync)
    write_text(tmp_path / "a", "text")
    assert synced == [((tmp_path / "a").stat().st_ino, False), (tmp_path.stat().st_ino, True)]
    with write_atomically(tmp_path / "b", is_durable=False) as temporary_path:
        temporary_path.write_text("text")
    assert synced[2:] == [((tmp_path / "b").stat().st_ino, True)]
