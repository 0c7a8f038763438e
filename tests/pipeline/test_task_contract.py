"""One contract for every task and case unit, from `init` to HTTP. All images are synthetic."""

import io
import re
import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from PIL import Image, ImageSequence
from sklearn import metrics as oracle

import fewsight
from fewsight import Dataset, Predictor
from fewsight.cli import main
from fewsight.data import phantoms
from fewsight.files import write_csv
from fewsight.fitting import FittedEnsemble
from fewsight.inference.split_graph import SplitGraph
from fewsight.project.study import open_studies
from fewsight.serving.app import create_app
from tests import tiny
from tests.export.cuda import CAN_INSPECT_PLACEMENT, find_cpu_fallbacks
from tests.report.oracles import check_methods, check_tables

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("reuse_sessions")]

TOKENS_PARAMS = tiny.TOKENS_PARAMS | {"size": 112, "epochs": 8, "space": {"block": [3, 4]}}
STAGES = [*tiny.STAGES[:2], "validate", *tiny.STAGES[2:], "compare", "report", "register"]
MODEL_PATH = "results/eyes/model.onnx"
RESULTS_DIRECTORY = Path("results/eyes")
DISTANT_OOD_REFERENCE = np.r_[[9.0] * 384, 1].astype(np.float32)  # makes every image OOD
SHEET_OPTIONS = ["--labels", "labels.csv", "--findings", "DME,DRUSEN"]
STUDIES = {  # the synthetic set, its options, and the design
    "classes with an endpoint": ("grades", ["--positive", "2,3"], "holdout"),
    "grades": ("grades", ["--grades", "0,1,2,3", "--positive", "2,3"], "cross-validation"),
    "findings": ("findings", SHEET_OPTIONS, "holdout"),
    "volumes": ("volumes", [], "cross-validation"),
    "directories": ("volumes", ["--case", "folder"], "holdout"),
    "findings of a patient": (
        "findings",
        [*SHEET_OPTIONS, "--case", "patient"],
        "cross-validation",
    ),
}


def write_study_images(directory, name, seed, patients_per_class):
    kind = STUDIES[name][0]
    options = {"frames": 4} if kind == "volumes" else {}
    phantoms.write_set(directory, kind, seed, patients_per_class, **options)
    for file in list(directory.glob("images/*/*.tif")) if name == "directories" else ():
        file.with_suffix("").mkdir()
        with Image.open(file) as volume:
            for number, frame in enumerate(ImageSequence.Iterator(volume)):
                frame.save(file.with_suffix("") / f"{number}.png")
        file.unlink()
    if name == "findings of a patient":  # the other eye is healthy
        rows = [[*row.values()] for row in tiny.read_csv_rows(directory / "labels.csv")]
        for number, (file, *_) in enumerate(rows.copy()):
            rows.append([file.replace("-1.", "-2."), "0", "0"])
            scan = phantoms.draw_oct("NORMAL", 1000 * seed + number)[0]
            Image.fromarray(scan).save(directory / "images" / rows[-1][0])
        write_csv(directory / "labels.csv", [["image", "DME", "DRUSEN"], *rows])
    return directory


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    """One feature cache, since the studies use each synthetic set twice."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module", params=STUDIES)
def trained_study(request, tmp_path_factory, cache_directory, backbone_weights):
    name = request.param
    root = tmp_path_factory.mktemp("task")
    _, options, design = STUDIES[name]
    with chdir(write_study_images(root / "synthetic", name, 0, 10)):
        project = tiny.init_project(root / "eyes", "--images", "images", *options, design=design)
    tiny.set_params(
        project, tokens=TOKENS_PARAMS, split={"folds": 2}, compute={"precision": "float32"}
    )
    tiny.copy_empty_store(project)
    (project / ".cache").symlink_to(cache_directory)
    with chdir(project):
        tiny.run_stages(*STAGES)
    return SimpleNamespace(
        name=name,
        options=options,
        project=project,
        new=write_study_images(root / "new", name, 1, 3),
    )


@pytest.fixture
def study(trained_study, monkeypatch):
    monkeypatch.chdir(trained_study.project)
    return trained_study


def stack_probabilities(predictions):
    return np.array([[*prediction.probabilities.values()] for prediction in predictions])


def read_csv(source):
    return pd.read_csv(source, dtype={"label": str, "prediction": str}, keep_default_na=False)


def test_model_learns_and_metrics_match_predictions(study):
    metrics = tiny.read_json_file(RESULTS_DIRECTORY / "metrics.json")
    rows = read_csv(RESULTS_DIRECTORY / "predictions.csv")
    if "findings" in study.name:
        aurocs = []
        for name in ("DME", "DRUSEN"):
            labelled_rows = rows[~rows.unknown.str.contains(name)]
            is_positive, is_predicted_positive = (
                labelled_rows[column].str.contains(name) for column in ("label", "prediction")
            )
            aurocs.append(oracle.roc_auc_score(is_positive, labelled_rows[f"p_{name}"]))
            assert metrics["findings"][name]["sensitivity"] == pytest.approx(
                is_predicted_positive[is_positive].mean()
            )
        assert metrics["auroc"] == pytest.approx(np.mean(aurocs))
    else:
        positive = ["2", "3"] if "--positive" in study.options else ["DME"]
        is_positive = rows.label.isin(positive)
        is_predicted_positive = rows.prediction.isin(positive)
        assert metrics["sensitivity"] == pytest.approx(is_predicted_positive[is_positive].mean())
        assert metrics["specificity"] == pytest.approx(
            1 - is_predicted_positive[~is_positive].mean()
        )
        auroc = oracle.roc_auc_score(
            is_positive, rows[[f"p_{name}" for name in positive]].sum(axis=1)
        )
        assert metrics.get("positive_auroc", metrics["auroc"]) == pytest.approx(auroc)
    if study.name == "grades":
        expected = oracle.cohen_kappa_score(rows.label, rows.prediction, weights="quadratic")
        assert metrics["kappa"] == pytest.approx(expected)
        assert metrics["intervals"]["kappa"][0] < expected < metrics["intervals"]["kappa"][1]
    assert metrics["auroc"] > 0.75
    assert (
        len(read_csv(RESULTS_DIRECTORY / "held_out.csv"))
        == (read_csv(RESULTS_DIRECTORY / "split.csv").split == "train").sum()
    )


def test_report_methods_and_tables_match_run(study):
    check_methods(RESULTS_DIRECTORY)
    check_tables(RESULTS_DIRECTORY)


@pytest.mark.skipif(not CAN_INSPECT_PLACEMENT, reason="needs onnxruntime-gpu and a C compiler")
def test_graph_has_no_cpu_fallbacks(study):
    assert find_cpu_fallbacks(MODEL_PATH) == []


def add_logit_bias(metadata, bias):
    """Return `metadata` with `bias` on the first class, or on the first class of each finding."""
    if metadata.findings:
        return replace(
            metadata,
            findings=[
                replace(calibration, offsets=[bias, 0.0]) for calibration in metadata.findings
            ],
        )
    return replace(metadata, offsets=[bias] + [0.0] * (len(metadata.classes) - 1))


def test_exported_model_matches_calibrated_training_predictions(study, tmp_path):
    search = open_studies()[0].create_search()
    split_graph = SplitGraph(Path(MODEL_PATH))
    biased_path = tmp_path / "a.onnx"
    fitted = FittedEnsemble.from_search(
        search, tiny.read_json_file("work/eyes/selection.json")["members"]
    )
    assert split_graph.metadata.calibration == fitted.calibration
    # Well-separated classes get no logit bias, so a second file is given one.
    biased_path.write_bytes(
        split_graph.serialize_with_constants(
            add_logit_bias(split_graph.metadata, 1.5), DISTANT_OOD_REFERENCE
        )
    )
    cases = search.dataset.labelled[::3]
    task = search.dataset.task
    probabilities = []
    named_cases = [
        (case.path, [(image_ref.name, image_ref.load_image()) for image_ref in case.images])
        for case in cases
    ]
    for predictor in map(Predictor, (MODEL_PATH, biased_path)):
        exported = list(predictor.predict_cases(named_cases))
        trained = task.decide_cases(
            fitted.compute_member_logits(cases), predictor.metadata.calibration
        )
        np.testing.assert_allclose(stack_probabilities(exported), trained.probabilities, atol=0.01)
        expected_labels = [task.format_label(label) for label in trained.label.numpy()]
        assert (
            sum(
                prediction.label != expected_label
                for prediction, expected_label in zip(exported, expected_labels, strict=True)
            )
            <= 1
        )
        probabilities.append(stack_probabilities(exported))
    assert np.ptp(probabilities, axis=0).max() > 0.02


def test_prediction_is_independent_of_batch_and_image_order(study):
    predictor = Predictor(MODEL_PATH)
    files = sorted(study.new.glob("images/**/*.[tp][in][fg]"))
    expected_by_path = {prediction.path: prediction for prediction in predictor.predict(files)}
    predictor.batch_size = 3
    for prediction in predictor.predict(files[::-1]):
        assert (prediction.label, prediction.evidence) == (
            expected_by_path[prediction.path].label,
            expected_by_path[prediction.path].evidence,
        )
        assert prediction.probabilities == pytest.approx(
            expected_by_path[prediction.path].probabilities, abs=1e-5
        )


def test_cli_python_registry_and_http_predictions_agree(study, capsys, tmp_path):
    images = study.new / "images"
    predictor = Predictor("models:/eyes@champion")
    expected = predictor.predict(images)
    files = sorted(images.rglob("*.[tp][in][fg]"))
    assert len(expected) == (
        6 if "DME" in predictor.metadata.classes[:1] and "findings" not in study.name else 12
    )
    for extra in ([], ["--heatmaps", str(tmp_path)]):
        assert main(["predict", MODEL_PATH, str(images), *extra]) == 0
        rows = read_csv(io.StringIO(capsys.readouterr().out))
        assert [*zip(rows.path, rows.label, strict=True)] == [
            (prediction.path, prediction.label) for prediction in expected
        ]
        np.testing.assert_allclose(
            rows.filter(regex="^p_"), stack_probabilities(expected), atol=1e-5
        )
        assert ("evidence" in rows) == predictor.metadata.grouping.is_pooled
    heatmap_count = len(predictor.metadata.findings) or 1
    assert len([*tmp_path.rglob("*.heatmap.png")]) == heatmap_count * len(expected)

    with TestClient(create_app(predictor), base_url="http://127.0.0.1") as client:
        uploads = [("files", (str(file), file.read_bytes())) for file in files]
        served = client.post("/predict?heatmaps=true", files=uploads).json()["predictions"]
    assert [(item["path"], item["label"], item.get("evidence")) for item in served] == [
        (prediction.path, prediction.label, prediction.evidence) for prediction in expected
    ]
    assert all(len(item.get("overlays", "1")) == heatmap_count for item in served)


def test_evaluate_scores_external_site_and_report_links_resolve(study, tmp_path, request):
    if study.name in ("grades", "findings"):  # between them, they have every kind of figure
        request.getfixturevalue("all_figure_formats")
    with chdir(study.new):
        site = [
            "--images",
            "images",
            "--patient-pattern",
            tiny.PATIENT_PATTERN,
            "--output",
            str(tmp_path),
        ]
        sheet = SHEET_OPTIONS if "findings" in study.name else []
        site.append("--separate-patients")  # every synthetic set numbers its patients from 1
        assert main(["evaluate", str(study.project / MODEL_PATH), *site, *sheet]) == 0
    check_tables(tmp_path)
    assert (
        tiny.read_json_file(tmp_path / "metrics.json").keys()
        == tiny.read_json_file(RESULTS_DIRECTORY / "metrics.json").keys()
    )
    for file in [*tmp_path.glob("*.html"), *RESULTS_DIRECTORY.glob("*.html")]:
        page = file.read_text()
        ids = re.findall(r' id="([\w.-]+)"', page)
        assert len(ids) == len(set(ids))
        assert set(re.findall(r'href="#([\w-]+)"', page)) <= set(ids)
        assert "Sensitivity" in page.split("</header>")[0]
        assert ("scan-p0" in page) == ("shareable" not in file.name)


def test_calibrate_corrects_biased_threshold_and_changes_only_constants(study, tmp_path):
    split_graph = SplitGraph(Path(MODEL_PATH))
    biased_path = tmp_path / "a.onnx"
    calibrated_path = tmp_path / "b.onnx"
    biased_path.write_bytes(
        split_graph.serialize_with_constants(
            add_logit_bias(split_graph.metadata, 30.0), DISTANT_OOD_REFERENCE
        )
    )
    with chdir(write_study_images(tmp_path / "site", study.name, 2, 6)):
        site = [
            "--images",
            "images",
            "--patient-pattern",
            tiny.PATIENT_PATTERN,
            "--output",
            str(calibrated_path),
        ]
        site += SHEET_OPTIONS if "findings" in study.name else []
        assert main(["calibrate", str(biased_path), *site]) == 0
        assert main(["calibrate", str(biased_path), *site]) == 1  # it does not overwrite
    record = Predictor(calibrated_path).metadata.provenance["calibrated"]
    assert record["balanced_accuracy_before"]["value"] <= 0.5
    assert record["gain"]["value"] > 0.15
    before, after = (
        Predictor(file).predict(study.new / "images") for file in (biased_path, calibrated_path)
    )
    assert (
        len({prediction.label for prediction in before})
        == 1
        < len({prediction.label for prediction in after})
    )
    assert all(prediction.unfamiliar for prediction in before)
    assert sum(prediction.unfamiliar for prediction in after) <= 1
    assert (
        Predictor(calibrated_path)
        .predict(np.indices((99, 99)).sum(0).astype("u1") % 9 * 30)[0]
        .unfamiliar
    )
    old, new = (onnx.load(file).graph.initializer for file in (MODEL_PATH, calibrated_path))
    assert {a.name for a, b in zip(old, new, strict=True) if a != b} == {"calibration", "familiar"}


def test_every_training_case_has_label_error_score(study):
    label_issues = read_csv(RESULTS_DIRECTORY / "suspects.csv")
    split = read_csv(RESULTS_DIRECTORY / "split.csv")
    assert sorted(label_issues.path) == sorted(split[split.split == "train"].path)
    assert label_issues.suspicion.is_monotonic_decreasing
    is_correct = label_issues.label == label_issues.prediction
    assert (
        is_correct.all()
        or label_issues.suspicion[~is_correct].mean() > label_issues.suspicion[is_correct].mean()
    )


def test_api_fits_same_model_as_project(study):
    options = dict(
        zip((option[2:] for option in study.options[::2]), study.options[1::2], strict=True)
    )
    with chdir(study.project.with_name("synthetic")):
        data = Dataset.read("images", patient_pattern=tiny.PATIENT_PATTERN, **options)
    params = {
        "tokens": TOKENS_PARAMS,
        "search": {"trials": 4, "folds": 2},
        "compute": {"precision": "float32"},
    }
    model = fewsight.fit(data, split={"design": STUDIES[study.name][2]}, **params)
    expected = [
        prediction.row() for prediction in Predictor(MODEL_PATH).predict(study.new / "images")
    ]
    assert model.predict(study.new / "images").to_dict("records") == expected


def parametrize_studies(*names):
    return pytest.mark.parametrize("trained_study", names, indirect=True)


def read_frames(file):
    with Image.open(file) as volume:
        return np.stack([np.array(frame) for frame in ImageSequence.Iterator(volume)])


@parametrize_studies("volumes")
def test_prediction_is_invariant_to_frame_repetition_and_matches_onnx_runtime(study):
    volume = read_frames(next(study.new.glob("images/DME/*")))
    predictor = Predictor(MODEL_PATH)
    once, denser = (predictor.predict(frames)[0] for frames in (volume, volume.repeat(5, axis=0)))
    assert denser.probabilities == pytest.approx(once.probabilities, abs=1e-5)

    session = onnxruntime.InferenceSession(MODEL_PATH, providers=["CPUExecutionProvider"])
    size = (predictor.metadata.preprocessing.size,) * 2
    batch = np.stack(
        [
            Image.fromarray(frame).convert("RGB").resize(size, Image.Resampling.BICUBIC)
            for frame in volume
        ]
    )
    (earlier,) = session.run(["pool"], {"image": batch[:2]})
    for feed in ({"image": batch}, {"image": batch[2:], "earlier": earlier}):
        np.testing.assert_allclose(
            session.run(["probabilities"], feed)[0], stack_probabilities([once]), atol=1e-5
        )


@parametrize_studies("volumes")
def test_key_frame_is_the_positive_frame(study):
    volume = np.stack([phantoms.draw_oct("NORMAL", seed)[0] for seed in range(9)])
    volume[6] = phantoms.draw_oct("DME", 0, focal=True)[0]
    assert Predictor(MODEL_PATH).predict(volume)[0].evidence == "array 0#7"


@parametrize_studies("directories")
def test_case_with_unreadable_image_gets_no_prediction(study, tmp_path, capsys):
    directory = shutil.copytree(study.new / "images/DME", tmp_path / "DME")
    corrupt_path = sorted(directory.glob("*/2.png"))[1]
    corrupt_path.write_bytes(b"broken")
    assert main(["predict", MODEL_PATH, str(directory)]) == 1
    captured = capsys.readouterr()
    assert set(read_csv(io.StringIO(captured.out)).path) == set(
        map(str, {*directory.iterdir()} - {corrupt_path.parent})
    )
    assert str(corrupt_path) in captured.err


@parametrize_studies("grades")
@pytest.mark.parametrize(
    ("negative_label", "positive_label", "options"),
    [
        ("non-referable", "referable", []),
        ("stay", "refer", ["--positive", "refer"]),
        ("0", "1", ["--relabel", "0=no", "--relabel", "1=yes"]),
    ],
)
def test_binary_labelled_site_gets_endpoint_metrics(
    study, tmp_path, negative_label, positive_label, options
):
    for grade, name in zip(
        "0123", (negative_label, negative_label, positive_label, positive_label), strict=True
    ):
        shutil.copytree(study.new / "images" / grade, tmp_path / "site" / name, dirs_exist_ok=True)

    def run_evaluate(images, *extra_options):
        command = [
            "evaluate",
            MODEL_PATH,
            "--images",
            str(images),
            "--one-per-patient",
            *extra_options,
        ]
        status = main([*command, "--output", str(tmp_path / "out")])
        return status or tiny.read_json_file(tmp_path / "out/metrics.json")

    graded = run_evaluate(study.new / "images")
    site = run_evaluate(tmp_path / "site", *options)
    assert [site[key] for key in ("sensitivity", "specificity", "auroc")] == [
        graded[key] for key in ("sensitivity", "specificity", "positive_auroc")
    ]
    assert not options or run_evaluate(tmp_path / "site") == 1  # the positive class is not inferred
