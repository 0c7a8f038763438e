"""`fit` and `cross_validate`, and their agreement with a project."""

import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
import pytest
import torch
from mlflow import MlflowClient
from PIL import Image
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import fewsight
from fewsight import Dataset, FewsightError, Predictor
from fewsight.data import phantoms
from tests import tiny
from tests.tiny import parse_executed_stages, run_process

pytestmark = pytest.mark.slow

SMALL_PARAMS = {
    "tokens": tiny.TOKENS_PARAMS,
    "meta": tiny.META_PARAMS,
    "search": {"trials": 4, "folds": 2},
}
TWO_TRIAL_PARAMS = SMALL_PARAMS | {"search": {"trials": 2, "folds": 2}}
RESULTS_DIRECTORY = Path("results/eyes")


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory, backbone_weights):
    return tiny.write_synthetic_images(tmp_path_factory.mktemp("synthetic"))


@pytest.fixture(scope="module")
def project(data_directory):
    """A new project with the default split design."""
    options = ("--images", data_directory / "images", "--source-images", data_directory / "source")
    project = tiny.init_project(data_directory / "eyes", *options, design="auto")
    tiny.copy_empty_store(project)
    tiny.run_pipeline(project)
    return project


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_dataset(data_directory, **options):
    return Dataset.read(data_directory / "images", patient_pattern=tiny.PATIENT_PATTERN, **options)


def create_spot_table(positive_count, negative_count, patients=None):
    """Return a table of synthetic B-scans, in which the positive ones have a bright spot."""
    scans = [
        phantoms.draw_oct("NORMAL", seed)[0].copy()
        for seed in range(positive_count + negative_count)
    ]
    for number, scan in enumerate(scans[:positive_count]):
        scan[90:125, 60 + 7 * (number % 12) :][:, :40] = 225
    labels = ["spot"] * positive_count + ["normal"] * negative_count
    return pd.DataFrame({"image": scans, "label": labels, "patient": patients or range(len(scans))})


def test_small_project_is_cross_validated_with_consistent_outputs(project):
    metrics = tiny.read_json_file(project / RESULTS_DIRECTORY / "metrics.json")
    split = pd.read_csv(project / RESULTS_DIRECTORY / "split.csv")
    out_of_fold = pd.read_csv(project / RESULTS_DIRECTORY / "held_out.csv")
    assert (metrics["design"], metrics["test_patients"]) == ("cross-validation", 24)
    assert set(split.split) == {"train"} and set(split.fold) == set(range(5))
    assert split.groupby("patient").fold.nunique().max() == 1
    assert sorted(out_of_fold.path) == sorted(split.path)
    assert metrics["balanced_accuracy"] == pytest.approx(
        balanced_accuracy_score(out_of_fold.label, out_of_fold.prediction)
    )
    scores = out_of_fold.filter(regex="^p_")
    assert metrics["auroc"] == pytest.approx(
        roc_auc_score(out_of_fold.label, scores, multi_class="ovr")
    )
    report_header = (project / RESULTS_DIRECTORY / "report.html").read_text().split("</header>")[0]
    assert "the training procedure, not of the final model" in report_header
    assert Predictor(project / RESULTS_DIRECTORY / "model.onnx").metadata.provenance[
        "training_images"
    ] == len(split)


def test_api_matches_project_model_and_metrics_and_writes_no_files(data_directory, project):
    data = read_dataset(data_directory, source_images=data_directory / "source")
    rng_state = torch.get_rng_state()
    result = fewsight.cross_validate(data, **SMALL_PARAMS)
    model = fewsight.fit(data, **SMALL_PARAMS)
    assert result.metrics == tiny.read_json_file(project / RESULTS_DIRECTORY / "metrics.json")
    pd.testing.assert_frame_equal(
        result.predictions, pd.read_csv(project / RESULTS_DIRECTORY / "predictions.csv")
    )
    assert not list(Path().iterdir())
    assert torch.equal(torch.get_rng_state(), rng_state)

    expected = [
        prediction.row()
        for prediction in Predictor(project / RESULTS_DIRECTORY / "model.onnx").predict(
            data_directory / "source"
        )
    ]
    model.save("model.onnx")
    assert [
        prediction.row()
        for prediction in Predictor("model.onnx").predict(data_directory / "source")
    ] == expected
    assert result.model.predict(data_directory / "source").to_dict("records") == expected


def test_api_holdout_matches_project(data_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tiny.init_project(tmp_path / "eyes", "--images", data_directory / "images"))
    tiny.set_params(Path(), split={"seed": 3}, search={"seed": 3})
    tiny.copy_empty_store(Path())
    tiny.run_stages(*tiny.STAGES, "compare")
    model = fewsight.fit(
        read_dataset(data_directory), seed=3, split={"design": "holdout"}, **SMALL_PARAMS
    )
    assert model.evaluate().metrics == tiny.read_json_file(RESULTS_DIRECTORY / "metrics.json")
    pd.testing.assert_frame_equal(model.held_out, pd.read_csv(RESULTS_DIRECTORY / "held_out.csv"))
    split = pd.read_csv(RESULTS_DIRECTORY / "split.csv")
    assert sorted(model.held_out.path) == sorted(split.path[split.split == "train"])


def test_fold_predictions_do_not_depend_on_fold_labels(project, tmp_path):
    project_copy = shutil.copytree(project, tmp_path / "copy")
    before = pd.read_csv(project_copy / RESULTS_DIRECTORY / "held_out.csv")
    classes = phantoms.TARGET_CLASSES
    for row in before[before.fold == 2].itertuples():
        file = project_copy / "data/eyes/images" / row.path
        file.rename(file.parents[1] / classes[classes.index(row.label) - 1] / file.name)
    with chdir(project_copy):
        tiny.run_stages(*tiny.STAGES, "compare")
    after = pd.read_csv(project_copy / RESULTS_DIRECTORY / "held_out.csv")

    def get_fold_predictions(table, fold):
        rows = table[table.fold == fold].assign(
            name=lambda frame: frame.path.map(lambda path: Path(path).name)
        )
        return rows.set_index("name").sort_index().drop(columns=["path", "label", "model_id"])

    pd.testing.assert_frame_equal(get_fold_predictions(after, 2), get_fold_predictions(before, 2))
    assert not get_fold_predictions(after, 1).equals(get_fold_predictions(before, 1))


def test_changing_window_retrains_no_fold(project, tmp_path):
    project_copy = shutil.copytree(project, tmp_path / "copy")
    tiny.set_params(project_copy, select={"window": 1})
    stages = set(parse_executed_stages(run_process(project_copy, "dvc", "repro", "evaluate@eyes")))
    assert "evaluate" in stages and not stages & {"search", "folds"}


def test_killed_outer_folds_resume_to_identical_trials(project, tmp_path):
    project_copy = shutil.copytree(project, tmp_path / "copy")
    shutil.rmtree(project_copy / "work/eyes/folds")
    first_record = project_copy / "work/eyes/folds/0/000.json"
    with tiny.run_in_background(project_copy, "fewsight", "stage", "folds"):
        tiny.wait_until(first_record.exists)
    modified_time = first_record.stat().st_mtime_ns
    assert not (project_copy / "work/eyes/folds/folds.json").exists()
    run_process(project_copy, "fewsight", "stage", "folds")
    assert first_record.stat().st_mtime_ns == modified_time
    resumed_files, expected_files = (
        {file.relative_to(root): file.read_bytes() for file in root.glob("work/eyes/folds/*/*")}
        for root in (project_copy, project)
    )
    assert resumed_files == expected_files and len(resumed_files) == 40


def test_shuffled_labels_score_at_chance_and_true_labels_score_high():
    table = create_spot_table(20, 20)
    doubled_table = pd.concat([table, table.assign(image=[scan[:, 12:] for scan in table.image])])
    true_label_metrics = fewsight.cross_validate(
        Dataset.from_frame(doubled_table), **TWO_TRIAL_PARAMS
    ).metrics
    shuffled_aurocs = []
    for seed in range(4):
        labels = np.tile(np.random.default_rng(seed).permutation(table.label), 2)
        data = Dataset.from_frame(doubled_table.assign(label=labels))
        shuffled_aurocs.append(fewsight.cross_validate(data, **TWO_TRIAL_PARAMS).metrics["auroc"])
    assert true_label_metrics["auroc"] > 0.95
    assert 0.35 < np.mean(shuffled_aurocs) < 0.62  # patient leakage would give nearly 1


def test_three_positive_patients_can_be_cross_validated():
    result = fewsight.cross_validate(
        Dataset.from_frame(create_spot_table(3, 30)), **TWO_TRIAL_PARAMS
    )
    assert (result.predictions.label == "spot").sum() == 3
    assert result.metrics["intervals"]["sensitivity"][0] < 0.3


def test_api_applies_project_checks():
    with pytest.raises(FewsightError, match="at least 3 patients"):
        fewsight.fit(Dataset.from_frame(create_spot_table(4, 3, [1, 1, 2, 2, 3, 4, 5])))
    data = Dataset.from_frame(create_spot_table(3, 3))
    with pytest.raises(FewsightError, match="needs 19 held-out patients"):
        fewsight.fit(data, export={"sensitivity": 0.95, "positive": "spot"})
    with pytest.raises(FewsightError, match='Did you mean "trials"'):
        fewsight.fit(data, search={"trails": 3})
    with pytest.raises(FewsightError, match="test set of its own"):
        fewsight.cross_validate(replace(data, test=data.train[:1]))


def test_tracked_model_accepts_every_input_type_and_excludes_training_images():
    table = create_spot_table(6, 6)
    finished_trials = []
    model = fewsight.fit(
        Dataset.from_frame(table[2:-2]),
        track="spots",
        on_trial=finished_trials.append,
        **SMALL_PARAMS,
    )
    Image.fromarray(table.image[0]).save("scan.png")
    predictions = model.predict(["scan.png", table.image[0], Image.open("scan.png")])
    assert len(predictions) == 3 and np.ptp(predictions.p_spot) < 1e-6  # rows round differently
    (registered,) = Predictor("models:/spots@champion").predict("scan.png")
    assert registered.row() == dict(model.predict("scan.png").iloc[0])
    assert len(MlflowClient("sqlite:///mlflow.db").search_runs(["1"], "params.rate LIKE '%'")) == 4
    assert isinstance(model.study, optuna.Study)
    assert [trial.params for trial in model.study.trials] == [
        trial.settings for trial in finished_trials
    ]
    assert sorted(model.evaluate(Dataset.from_frame(table)).predictions.patient) == [
        "0",
        "1",
        "10",
        "11",
    ]
