import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from fewsight import Predictor
from fewsight.data import phantoms
from fewsight.project.study import open_studies
from fewsight.search import runner
from fewsight.training import pseudo_labels
from tests import tiny
from tests.tiny import run_stages

MODEL_PATH = Path("results/eyes/model.onnx")


def test_pseudo_label_requires_unanimous_teachers_and_margin():
    first = np.array([[0.9, 0.99, 0.6, 0.1], [0.8, 0.45, 0.6, 0.3]])
    assert pseudo_labels.select_confident_indices(np.stack([first, 1 - first], 2)).tolist() == [
        0,
        3,
    ]


@pytest.mark.parametrize(("counts", "used"), [((8, 4, 5), 17), ((9, 4, 5), 14), ((5, 0, 0), 5)])
def test_rare_predicted_class_gets_no_pseudo_labels(counts, used):
    assert len(pseudo_labels.select_confident_indices(np.eye(3).repeat(counts, 0)[None])) == used


@pytest.fixture(scope="module")
def embedded_project(tmp_path_factory, backbone_weights):
    """Create a project with an unlabelled scan of every patient and of some new patients."""
    root = tmp_path_factory.mktemp("unlabelled")
    images = tiny.write_synthetic_images(root / "synthetic") / "images"
    unlabelled_directory = root / "unlabelled"
    phantoms.write_set(root / "later", "oct", 1, 8, 1)
    unlabelled_directory.mkdir()
    for number, file in enumerate(sorted(root.glob("later/images/*/*-1.png"))):
        shutil.copy(file, unlabelled_directory / f"{number}-{file.name.partition('-')[2]}")
    options = ("--images", images, "--unlabelled-images", unlabelled_directory)
    with chdir(tiny.init_project(root / "eyes", *options)):
        run_stages("catalog", "split", "embed")
    tiny.copy_empty_store(root / "eyes")
    return root / "eyes"


@pytest.fixture
def project(embedded_project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(embedded_project, tmp_path / "eyes"))
    monkeypatch.setattr(pseudo_labels, "MIN_MARGIN", 0)  # these small teachers are never confident
    monkeypatch.setattr(pseudo_labels, "MIN_CLASS_RATIO", 0)


@pytest.mark.slow
def test_unlabelled_images_affect_model_and_report_except_from_test_patients(project):
    run_stages(*tiny.STAGES[:1], "split", "validate", *tiny.STAGES[2:], "compare", "report")
    model = MODEL_PATH.read_bytes()
    used = open_studies()[0].development_set.unlabelled
    curve = tiny.read_json_file("work/eyes/trials/000.json")["train_loss"]
    assert f"Of {len(used)} unlabelled images, a member trained on" in Path(
        "results/eyes/report.html"
    ).read_text("utf-8")

    unused_files = {*Path("data/eyes/unlabelled").iterdir()} - {
        Path(case.image.file) for case in used
    }
    assert used and unused_files
    for file in unused_files:
        file.unlink()
    run_stages(*tiny.STAGES[:-1])
    assert MODEL_PATH.read_bytes() == model

    shutil.rmtree("data/eyes/unlabelled")
    run_stages(*tiny.STAGES[:-1])
    assert tiny.read_json_file("work/eyes/trials/000.json")["train_loss"] != curve
    assert "self_training" not in Predictor(MODEL_PATH).metadata.provenance


@pytest.mark.slow
def test_search_without_pseudo_labels_matches_supervised_search_and_reports_it(
    project, monkeypatch
):
    monkeypatch.setattr(pseudo_labels, "MIN_MARGIN", 1.1)
    run_stages(*tiny.STAGES[:-1])
    assert Predictor(MODEL_PATH).metadata.provenance["self_training"].startswith("None of the")
    checkpoints = Path("work/eyes/trials/000.safetensors").read_bytes()
    shutil.rmtree("data/eyes/unlabelled")
    run_stages("catalog", "split", "search")
    assert Path("work/eyes/trials/000.safetensors").read_bytes() == checkpoints


@pytest.mark.slow
def test_trial_ignores_unlabelled_images_of_validation_patients(project):
    run_stages("catalog", "split", "search")
    search = open_studies()[0].create_search()
    first = search.trials[0]
    dataset = search.dataset
    held_out = {dataset.labelled[index].group for index in first.validation}
    validation_cases = [case for case in dataset.unlabelled if case.group in held_out]
    assert validation_cases
    filtered_dataset = replace(
        dataset, unlabelled=[case for case in dataset.unlabelled if case not in validation_cases]
    )
    runner.run_searches(
        [other := replace(search, dataset=filtered_dataset, trial_directory=Path("again"))]
    )
    repeated = other.trials[0]
    second = other.trials[1]
    assert repeated.train_loss == first.train_loss
    assert second.train_loss != search.trials[1].train_loss
