"""Interrupted, resource-limited and concurrent searches give the same trials as a normal one."""

import resource
import shutil
import sqlite3
from contextlib import chdir, closing
from functools import partial

import optuna
import pytest
from mlflow import MlflowClient
from safetensors.torch import load_file, save_file

from fewsight.cli import main
from fewsight.files import write_json
from tests import tiny
from tests.tiny import run_in_background, run_process, run_stages

pytestmark = pytest.mark.slow

SEARCH_COMMAND = ("fewsight", "stage", "search", "eyes")


@pytest.fixture(scope="module")
def prepared_projects(tmp_path_factory, backbone_weights):
    """A project that is ready for the search, and a copy in which the search has run."""
    root = tmp_path_factory.mktemp("projects")
    embedded_project = tiny.init_project(
        root / "eyes", "--images", tiny.write_synthetic_images(root / "synthetic") / "images"
    )
    tiny.set_params(embedded_project, search={"trials": 15})
    with chdir(embedded_project):
        run_stages("catalog", "split", "embed")
    searched_project = shutil.copytree(embedded_project, root / "done")
    tiny.copy_empty_store(searched_project)
    with chdir(searched_project):
        run_stages("search", "select")
    return embedded_project, searched_project


@pytest.fixture
def project(prepared_projects, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(prepared_projects[0], tmp_path / "eyes"))
    return tmp_path / "eyes"


@pytest.fixture
def searched_project(prepared_projects, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(prepared_projects[1], tmp_path / "eyes"))
    return tmp_path / "eyes"


def read_trial_files(project):
    return {file.name: file.read_bytes() for file in project.glob("work/eyes/trials/[0-9]*")}


def read_run_statuses(database):
    with closing(sqlite3.connect(database)) as connection:
        query = (
            "SELECT name, status FROM runs WHERE lifecycle_stage = 'active' OR status = 'RUNNING'"
        )
        return connection.execute(query).fetchall()


def is_each_run_logged_once(database):
    runs = read_run_statuses(database)
    return len(runs) == len(set(runs)) == 16 and {status for _, status in runs} == {"FINISHED"}


def test_killed_search_keeps_finished_trials_and_resumes_identically(project, prepared_projects):
    first_record = project / "work/eyes/trials/000.json"
    with run_in_background(project, *SEARCH_COMMAND):
        tiny.wait_until(first_record.exists)
    modified_time = first_record.stat().st_mtime_ns
    assert len(read_trial_files(project)) < 30
    run_stages("search")
    assert first_record.stat().st_mtime_ns == modified_time
    assert read_trial_files(project) == read_trial_files(prepared_projects[1])
    assert is_each_run_logged_once("mlflow.db")


def test_interrupted_run_is_logged_again(searched_project):
    with closing(sqlite3.connect("mlflow.db")) as connection, connection:
        connection.execute("UPDATE runs SET status = 'RUNNING' WHERE name = 'trial 03'")
    run_stages("select")
    assert is_each_run_logged_once("mlflow.db")


def test_selection_reads_store_curves_in_step_order(searched_project):
    client = MlflowClient(f"sqlite:///{searched_project}/mlflow.db")
    (trial,) = client.search_runs(["1"], "attributes.run_name = 'trial 00'")
    client.log_metric(trial.info.run_id, "val_balanced_accuracy", 2.0, step=2)
    tiny.set_params(searched_project, select={"rule": "best"})
    run_stages("select")
    assert tiny.read_json_file("work/eyes/selection.json")["members"][0] == [0, 1]


def test_concurrent_searches_log_each_trial_once(project, prepared_projects):
    with (
        run_in_background(project, *SEARCH_COMMAND) as first_process,
        run_in_background(project, *SEARCH_COMMAND) as second_process,
    ):
        assert first_process.wait(300) == second_process.wait(300) == 0
    assert read_trial_files(project) == read_trial_files(prepared_projects[1])
    assert is_each_run_logged_once("mlflow.db")


def test_failed_write_leaves_no_partial_file_and_next_run_completes(project, prepared_projects):
    limit_file_size = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100_000, 100_000))
    assert "error: " in run_process(
        project, *SEARCH_COMMAND, expect_failure=True, preexec_fn=limit_file_size
    )
    assert not [*project.glob("work/eyes/trials/*")]
    tiny.copy_empty_store(project)
    run_stages("search")
    assert read_trial_files(project) == read_trial_files(prepared_projects[1])


def test_diverged_trials_are_excluded_and_too_many_are_an_error(project, capsys):
    tiny.copy_empty_store(project)
    tiny.set_params(
        project, tokens={"space": {"block": [1, 2], "rate": [1e30, 0.004, 0.005, 0.006]}}
    )
    run_stages("search", "select")
    diverged = {
        number
        for number in range(15)
        if tiny.read_json_file(f"work/eyes/trials/{number:03}.json")["settings"]["rate"] > 1
    }
    selection = tiny.read_json_file("work/eyes/selection.json")
    assert {trial["number"] for trial in selection["failed"]} == diverged != set()
    assert {trial for trial, _ in selection["members"]} == set(range(15)) - diverged

    tiny.set_params(project, tokens={"space": {"block": [1, 2], "rate": 1e30}})
    run_stages("search")
    assert main(["stage", "select", "eyes"]) == 1
    assert "15 of 15 trials failed" in capsys.readouterr().err


def test_offline_error_explains_how_to_supply_weights(project, backbone_weights):
    shutil.rmtree(".cache")
    offline_env = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(project / "empty")}
    embed_command = ("fewsight", "stage", "embed", "eyes")
    assert "name it as tokens.weights" in run_process(
        project, *embed_command, expect_failure=True, env=offline_env
    )
    tiny.set_params(project, tokens={"weights": str(backbone_weights)})
    assert "embedded 25 of 25" in run_process(project, *embed_command, env=offline_env)


def test_unreachable_tracking_server_loses_no_trial(project, prepared_projects, tmp_path):
    port = tiny.find_free_port()
    remote_env = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}"}
    no_retry_env = remote_env | {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
    assert "Finished trials are kept" in run_process(
        project, *SEARCH_COMMAND, expect_failure=True, env=no_retry_env
    )
    assert read_trial_files(project)
    with (
        run_in_background(project, *SEARCH_COMMAND, env=remote_env) as search_process,
        tiny.run_mlflow_server(tmp_path, port=port),
    ):
        assert search_process.wait(300) == 0
    assert read_trial_files(project) == read_trial_files(prepared_projects[1])
    assert is_each_run_logged_once(tmp_path / "mlflow.db")
    assert not (project / "mlflow.db").exists()


def test_trials_from_other_hardware_do_not_reuse_logged_curves(searched_project):
    record = searched_project / "work/eyes/trials/000.json"
    write_json(record, tiny.read_json_file(record) | {"accuracy": [1, 1, 1, 1, 1, 0]})
    run_stages("select")
    assert tiny.read_json_file("work/eyes/selection.json")["members"][0] == [0, 4]


def test_changed_weights_at_same_path_change_search_digest(project, backbone_weights):
    tiny.copy_empty_store(project)
    weights = load_file(backbone_weights)
    search_digests = set()
    tiny.set_params(project, tokens={"weights": "backbone.safetensors"}, search={"trials": 1})
    for scale in (1, 2):
        save_file(weights | {"cls_token": scale * weights["cls_token"]}, "backbone.safetensors")
        run_stages("search")
        search_digests.add(tiny.read_json_file("work/eyes/trials/000.json")["search"])
    assert len(search_digests) == 2


def test_saved_optuna_study_loads_with_results(prepared_projects):
    study = optuna.load_study(
        study_name="eyes", storage=f"sqlite:///{prepared_projects[1]}/work/eyes/optuna.db"
    )
    record = tiny.read_json_file(prepared_projects[1] / "work/eyes/trials/007.json")
    assert len(study.trials) == 15
    assert study.trials[7].params == record["settings"]
    assert study.trials[7].value == pytest.approx(sum(record["accuracy"][-5:]) / 5)


@pytest.mark.parametrize("sampler", ["tpe", "gp"])
def test_adaptive_sampler_depends_on_results_and_resumes_identically(project, sampler):
    tiny.copy_empty_store(project)
    tiny.set_params(project, search={"sampler": sampler, "trials": 4})
    run_stages("search")
    expected_files = read_trial_files(project)
    last_record = project / "work/eyes/trials/003.json"
    last_record.unlink()
    run_stages("search")
    assert read_trial_files(project) == expected_files

    samples = []
    for first_index in (0, 1):
        for number in range(2):
            record = project / f"work/eyes/trials/{number:03}.json"
            write_json(
                record,
                tiny.read_json_file(record) | {"accuracy": [float(number == first_index)] * 6},
            )
        last_record.unlink()
        run_stages("search")
        samples.append(tiny.read_json_file(last_record)["settings"])
    assert samples[0] != samples[1]
