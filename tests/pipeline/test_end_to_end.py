"""One real `dvc repro`, followed by the common operations on a finished project."""

import base64
import os
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote

import httpx
import mlflow
import numpy as np
import onnx
import pytest
from PIL import Image

from fewsight import Predictor
from fewsight.cli import main
from fewsight.data import phantoms
from fewsight.dataset.dataset import SplitDataset
from fewsight.imaging.preprocessing import preprocess_image
from tests import tiny
from tests.cases import flatten_dataset
from tests.tiny import parse_executed_stages, run_process

pytestmark = pytest.mark.slow

MODEL_PATH = "results/eyes/model.onnx"
ALWAYS_RUN_STAGES = ["inputs", "register"]
SOCKET_AUDIT_SCRIPT = """
import sys
def watch(event, arguments):
    if event == "socket.connect" and str(arguments[1]).startswith("\\0fewsight-"):
        return  # the Unix socket of the stage worker
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo"):
        with open({log!r}, "a") as log:
            print(arguments[0] if event.endswith("info") else arguments[1], file=log)
sys.addaudithook(watch)
open({log!r}, "a").close()
"""


def build_audit_variables(root):
    """Return the variables that make every Python process load `root`/sitecustomize.py."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))}


@pytest.fixture(scope="module")
def original_project(tmp_path_factory, backbone_weights):
    root = tmp_path_factory.mktemp("main")
    data = tiny.write_synthetic_images(root / "synthetic")
    project = tiny.init_project(
        root / "eyes", "--images", data / "images", "--source-images", data / "source"
    )
    (root / "sitecustomize.py").write_text(
        SOCKET_AUDIT_SCRIPT.format(log=str(root / "connections"))
    )
    output = run_process(project, "dvc", "repro", env=build_audit_variables(root))
    assert "models:/eyes@champion" in output
    run_process(project, "git", "add", "--all")
    run_process(project, "git", "commit", "-m", "Run")
    return project


@pytest.fixture
def project(original_project, tmp_path):
    """A copy, which is also a moved project: its store still refers to the old directory."""
    return shutil.copytree(original_project, tmp_path / "moved eyes")


def is_candidate_the_exported_file(project):
    with closing(sqlite3.connect(project / "mlflow.db")) as connection:
        (location,) = connection.execute(
            "SELECT storage_location FROM model_versions JOIN registered_model_aliases "
            "USING (name, version) WHERE name = 'eyes' AND alias = 'candidate'"
        ).fetchone()
    location = Path(unquote(location.removeprefix("file://")))
    registered = (location / "data/model.onnx").read_bytes()
    return location.is_relative_to(project) and registered == (project / MODEL_PATH).read_bytes()


def test_pipeline_and_prediction_open_no_connection(original_project):
    audit_env = build_audit_variables(original_project.parent)
    images = "data/eyes/images/CNV"
    alias_output = run_process(
        original_project, "fewsight", "predict", "models:/eyes@champion", images, env=audit_env
    )
    assert alias_output == run_process(
        original_project, "fewsight", "predict", MODEL_PATH, images, env=audit_env
    )
    assert (original_project.parent / "connections").read_text() == ""


def test_second_run_only_checks_store_and_repairs_moved_paths(project):
    assert parse_executed_stages(run_process(project, "dvc", "repro")) == ALWAYS_RUN_STAGES
    assert is_candidate_the_exported_file(project)
    assert run_process(project, "git", "status", "--porcelain") == ""
    client = mlflow.MlflowClient(f"sqlite:///{project}/mlflow.db")
    for name in ("eyes", "eyes-init"):
        commit = client.get_model_version(name, "1").tags["git_commit"]
        assert commit == run_process(project, "git", "rev-parse", "HEAD").strip()


def test_git_and_model_file_contain_no_patient_data(original_project):
    cases = flatten_dataset(SplitDataset.load_json(original_project / "work/eyes/cohort.json"))
    tracked = run_process(original_project, "git", "show", "HEAD", "HEAD~").encode()
    model = onnx.load(original_project / MODEL_PATH)
    model.graph.ClearField("initializer")
    for content in (tracked, model.SerializeToString()):
        assert not [
            case
            for case in cases
            for key in ("patient", "digest")
            if getattr(case, key).encode() in content
        ]
        assert str(original_project).encode() not in content
        assert b"site-packages" not in content


def test_prediction_is_independent_of_batch(original_project):
    predictor = Predictor(original_project / MODEL_PATH)
    files = sorted(original_project.glob("data/eyes/images/*/*.png"))[::3]
    images = np.stack(
        [preprocess_image(Image.open(file), predictor.metadata.preprocessing) for file in files]
    )
    batch_outputs = predictor.run_graph(images)
    reversed_outputs = predictor.run_graph(images[::-1].copy())
    for index, image in enumerate(images):
        for name, single_output in predictor.run_graph(image[None]).items():
            np.testing.assert_allclose(batch_outputs[name][index], single_output[0], atol=1e-5)
            np.testing.assert_allclose(
                reversed_outputs[name][-1 - index], single_output[0], atol=1e-5
            )


def test_fundus_image_and_screenshot_are_ood_for_oct_model(original_project, tmp_path):
    phantoms.write_set(tmp_path / "fundus", "fundus", 0, 3)
    screenshot = np.full((300, 400), 245, np.uint8)
    screenshot[20:280:12, 30:350] = 20
    predictor = Predictor(original_project / MODEL_PATH)
    assert all(
        prediction.unfamiliar
        for prediction in predictor.predict([tmp_path / "fundus/images", screenshot])
    )
    test_rows = tiny.read_csv_rows(original_project / "results/eyes/predictions.csv")
    assert sum(row["unfamiliar"] == "True" for row in test_rows) <= 1


def test_registered_ensemble_matches_exported_file_and_records_provenance(
    original_project, monkeypatch
):
    monkeypatch.chdir(original_project)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{original_project}/mlflow.db")
    files = [str(file) for file in original_project.glob("data/eyes/images/DME/*.png")]
    served = mlflow.pyfunc.load_model("models:/eyes@champion").predict(files)
    predictor = Predictor(MODEL_PATH)
    # One file at a time, as the registered model runs them: a batch rounds differently.
    assert served.to_dict("records") == [
        predictor.predict(file)[0].row() | {"error": ""} for file in files
    ]

    encoded = [base64.b64encode(Path(file).read_bytes()).decode() for file in files]
    port = tiny.find_free_port()
    serve_command = ("mlflow", "models", "serve", "--env-manager", "local")
    with tiny.run_in_background(
        original_project, *serve_command, "-m", "models:/eyes@champion", "--port", port
    ):
        tiny.wait_until(lambda: tiny.is_server_healthy(port))
        for column, values in (("path", files), ("image", encoded)):
            body = {"dataframe_records": [{column: value} for value in values]}
            response = httpx.post(f"http://127.0.0.1:{port}/invocations", json=body, timeout=60)
            assert [row["p_DME"] for row in response.json()["predictions"]] == [*served.p_DME]

    client = mlflow.MlflowClient()
    tags = client.get_model_version_by_alias("eyes", "champion").tags
    assert tags["data_hash"] == Predictor(MODEL_PATH).metadata.provenance["data_hash"]
    assert tags["git_head"].startswith(
        run_process(original_project, "git", "rev-parse", "HEAD~").strip()
    )
    assert '"window": 5' in tags["params"]
    assert tags["initialisation"] == "models:/eyes-init/1"
    trials = [client.get_run(run_id) for run_id in tags["source_runs"].split(",")]
    assert len({trial.data.params["rate"] for trial in trials}) == 4
    assert len({trial.data.tags["mlflow.parentRunId"] for trial in trials}) == 1
    curve = client.get_metric_history(trials[0].info.run_id, "val_loss")
    assert sorted(point.step for point in curve) == [1, 2, 3, 4, 5, 6]
    checkpoints = tiny.read_json_file(original_project / "work/eyes/selection.json")["members"]
    assert [int(trial.data.tags["voting_epoch"]) for trial in trials] == [
        epoch + 1 for _, epoch in checkpoints
    ]


def test_params_with_identical_model_are_runs_of_one_version(project):
    before = (project / MODEL_PATH).read_bytes()
    tiny.set_params(project, report={"prevalence": 0.02})
    run_process(project, "dvc", "repro")
    assert (project / MODEL_PATH).read_bytes() == before
    client = mlflow.MlflowClient(f"sqlite:///{project}/mlflow.db")
    assert len(client.search_model_versions("name = 'eyes'")) == 1
    experiment = client.get_experiment_by_name("eyes").experiment_id
    new, old = client.search_runs([experiment], "metrics.test_accuracy >= 0")
    differing = set(new.data.params.items()) - set(old.data.params.items())
    assert differing == {("report.prevalence", "0.02")}
    assert {"tokens.size", "select.window", "split.seed"} <= set(new.data.params)


def test_changing_window_retrains_nothing_and_experiments_compare(project):
    output = run_process(project, "dvc", "exp", "run", "-S", "select.window=1", "--name", "narrow")
    assert parse_executed_stages(output)[:3] == ["inputs", "select", "export"]
    assert not {"embed", "meta-train", "search"} & set(parse_executed_stages(output))
    assert is_candidate_the_exported_file(project)
    (project / "experiments.csv").write_text(run_process(project, "dvc", "exp", "show", "--csv"))
    rows = tiny.read_csv_rows(project / "experiments.csv")
    assert {row["select.window"] for row in rows if row["balanced_accuracy"]} == {"1", "5"}

    run_process(project, "git", "checkout", "--", ".")
    run_process(project, "dvc", "checkout", "--force")
    assert parse_executed_stages(run_process(project, "dvc", "repro")) == ALWAYS_RUN_STAGES
    assert is_candidate_the_exported_file(project)


def test_temporary_experiment_shares_store_and_keeps_alias(project):
    before = (project / MODEL_PATH).read_bytes()
    output = run_process(project, "dvc", "exp", "run", "--temp", "-S", "select.rule=first_best")
    assert "search" not in parse_executed_stages(output)
    with closing(sqlite3.connect(project / "mlflow.db")) as connection:
        versions = connection.execute("SELECT count(*) FROM model_versions WHERE name = 'eyes'")
        assert versions.fetchone() == (2,)
    assert (project / MODEL_PATH).read_bytes() == before
    assert is_candidate_the_exported_file(project)


def test_make_run_works_without_git(project):
    run_process(project, "rm", "-rf", ".git", "mlflow.db", "mlruns", "results/eyes/report.html")
    (project / ".venv").mkdir()
    (project / ".venv/bin").symlink_to(Path(sys.executable).parent)
    makefile = Path(__file__).parents[2] / "Makefile"
    run_process(project, "make", "--file", makefile, "--assume-old", ".venv/.installed", "run")
    assert (project / "results/eyes/report.html").exists()
    assert is_candidate_the_exported_file(project)


def test_plots_show_confusion_matrix_and_curves(project):
    run_process(project, "dvc", "plots", "show")
    page = (project / "dvc_plots/index.html").read_text()
    assert all(name in page for name in ("confusion.csv", "roc.csv", "val_accuracy"))


@pytest.mark.parametrize("invalid_input", ["parameter", "image"])
def test_invalid_input_is_reported_and_results_are_unchanged(project, invalid_input):
    before = {file: file.read_bytes() for file in project.glob("results/**/*.*")}
    if invalid_input == "parameter":
        tiny.set_params(project, select={"windw": 3})
    else:
        (project / "data/eyes/images/CNV/CNV-p9999-1.png").write_bytes(b"\x89PNG broken")
    output = run_process(project, "dvc", "repro", expect_failure=True)
    assert (
        'Did you mean "window"' if invalid_input == "parameter" else "CNV-p9999-1.png"
    ) in output
    assert {file: file.read_bytes() for file in before} == before


def test_new_image_is_embedded_alone_and_checkout_and_clone_restore_state(project, tmp_path):
    patient = next(
        row
        for row in tiny.read_csv_rows(project / "results/eyes/split.csv")
        if row["split"] == "train"
    )
    added_path = f"data/eyes/images/{patient['label']}/new-{patient['patient']}-9.png"
    run_process(project, "dvc", "remote", "add", "--default", "shelf", tmp_path / "remote")
    run_process(project, "git", "commit", "-am", "Add a remote")
    run_process(project, "dvc", "push")
    run_process(tmp_path, "git", "clone", project, "clone")

    Image.fromarray(phantoms.draw_oct(patient["label"], 77)[0]).save(project / added_path)
    assert "embedded 1 of" in run_process(project, "dvc", "repro", "embed@eyes")
    run_process(project, "git", "commit", "-am", "Add an image")
    run_process(project, "git", "checkout", "HEAD~")
    run_process(project, "dvc", "checkout")
    assert not (project / added_path).exists()

    clone = tmp_path / "clone"
    run_process(clone, "dvc", "pull")
    assert (clone / MODEL_PATH).read_bytes() == (project / MODEL_PATH).read_bytes()
    assert len([*clone.glob("data/eyes/*/*/*.png")]) == len([*project.glob("data/eyes/*/*/*.png")])
    assert parse_executed_stages(run_process(clone, "dvc", "repro")) == ALWAYS_RUN_STAGES
    assert is_candidate_the_exported_file(clone)


@pytest.mark.parametrize("deleted_path", ["mlflow.db", "mlruns"])
def test_deleted_store_is_rebuilt_without_training(project, deleted_path):
    run_process(project, "rm", "-r", deleted_path)
    assert parse_executed_stages(run_process(project, "dvc", "repro")) == ALWAYS_RUN_STAGES
    assert is_candidate_the_exported_file(project)


@pytest.mark.parametrize("options", [[], ["--inner-steps"]])
def test_adapt_trains_classifier_for_new_classes(original_project, tmp_path, monkeypatch, options):
    monkeypatch.chdir(original_project)
    phantoms.write_set(tmp_path / "discs", "fundus", 0, 3)
    shutil.copytree(original_project / "data/eyes/images/CNV", tmp_path / "discs/images/scan")
    command = ["adapt", "models:/eyes-init@champion", "--images", str(tmp_path / "discs/images")]
    command += ["--output", str(tmp_path / "new.onnx"), *options]
    assert main(command) == 1  # photographs and B-scans are not mixed by default
    command += ["--strangers", "keep"]
    assert main(command) == 0
    predictor = Predictor(tmp_path / "new.onnx")
    assert predictor.metadata.classes == ["glaucoma", "normal", "scan"]
    assert "training_patients" not in predictor.metadata.provenance  # no patient ids were given
    assert {prediction.label for prediction in predictor.predict("data/eyes/images/DME")} == {
        "scan"
    }
    assert main(command) == 1  # it does not overwrite


def test_adapt_registers_its_model_with_its_initialisation(project, monkeypatch):
    monkeypatch.chdir(project)
    options = ["--images", "data/eyes/images", "--inner-steps", "--register", "rare"]
    assert main(["adapt", "models:/eyes-init@champion", *options]) == 0
    client = mlflow.MlflowClient(f"sqlite:///{project}/mlflow.db")
    tags = client.get_model_version_by_alias("rare", "candidate").tags
    assert (tags["initialisation"], tags["score"]) == ("models:/eyes-init/1", "Untested")
    assert tags["model_id"] == Predictor("adapted.onnx").model_id


def test_mlflow_ui_lists_trials_and_both_registered_models(original_project, page):
    from playwright.sync_api import expect

    with tiny.run_mlflow_server(original_project, "ui") as address:
        page.set_default_timeout(120_000)
        page.route(lambda url: not url.startswith(address), lambda route: route.abort())
        page.goto(f"{address}/#/models")
        for name in ("eyes", "eyes-init"):
            expect(page.get_by_role("link", name=name, exact=True)).to_be_visible(timeout=90_000)
        page.goto(f"{address}/#/experiments/1/runs")
        page.get_by_role("gridcell").filter(has_text="search ").get_by_role("button").click()
        expect(page.get_by_text("trial 03")).to_be_visible(timeout=90_000)


def test_git_ignores_predict_and_evaluate_outputs(project, all_figure_formats):
    images = "data/eyes/images"
    prediction_csv = run_process(
        project, "fewsight", "predict", MODEL_PATH, f"{images}/CNV", "--heatmaps", "maps"
    )
    for name in ("predictions.csv", "results/new.csv", "results/eyes/plots/a.csv", "data/a.csv"):
        (project / name).write_text(prediction_csv)
    phantoms.write_set(project / "site", "oct", 5, 2, 1)
    for output in ("site2", "results/site2"):
        options = ("--images", "site/images", "--one-per-patient", "--output", output)
        run_process(project, "fewsight", "evaluate", MODEL_PATH, *options)
    run_process(project, "git", "add", "--all")
    assert run_process(project, "git", "status", "--porcelain") == "A  results/site2/metrics.json\n"


def test_second_study_images_are_pushed_to_remote(project, tmp_path):
    phantoms.write_set(project / "data/second", "fundus", 0, 3)
    tiny.set_params(
        project, studies={"second": {"data": {"patient_pattern": tiny.PATIENT_PATTERN}}}
    )
    run_process(project, "dvc", "remote", "add", "--default", "shelf", tmp_path / "remote")
    run_process(project, "dvc", "repro", "embed@second")
    run_process(project, "git", "add", "--all")
    run_process(project, "git", "commit", "-m", "Add a study")
    run_process(project, "dvc", "push", "data/second.dvc")
    run_process(tmp_path, "git", "clone", project, "clone")
    run_process(tmp_path / "clone", "dvc", "pull", "data/second.dvc")
    assert len([*tmp_path.glob("clone/data/second/images/*/*.png")]) == 8
