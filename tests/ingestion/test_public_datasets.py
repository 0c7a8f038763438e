import pytest

from fewsight.config.data import DataParams, SplitParams
from fewsight.ingestion.catalog import read_catalog, read_labelled_directory
from fewsight.splitting.splits import split_holdout
from fewsight.validation.inspection import inspect_dataset
from fewsight.validation.shortcuts import find_shortcuts
from pipelines.datasets import locate_dataset
from tests.cases import flatten_dataset

pytestmark = pytest.mark.slow


def test_hygd_has_ten_duplicate_pairs_and_46_absent_images(real_data):
    dataset = read_labelled_directory(
        real_data / "hygd", DataParams(labels=str(real_data / "hygd/Labels.csv"))
    )
    paths_by_issue = {issue.kind: issue.paths for issue in dataset.notices}
    patient = {case.path: case.patient for case in flatten_dataset(dataset)}
    pairs = [text.split(" = ") for text in paths_by_issue["duplicates"]]
    assert len(pairs) == 10
    assert sum(patient[a] != patient[b] for a, b in pairs) == 6
    assert len(paths_by_issue["row-without-file"]) == 46


def test_neighbouring_kermany_scans_are_not_duplicates(real_data):
    dataset = read_labelled_directory(real_data / "kermany", DataParams(patient_pattern=r"-(\d+)-"))
    assert dataset.notices == []
    assert len({case.group for case in flatten_dataset(dataset)}) == 486


def test_acrima_image_size_shortcut_is_flagged(real_data):
    params = DataParams(label_pattern="_(g)_", unmatched_label="normal", one_per_patient=True)
    catalog = read_catalog({"images": real_data / "acrima"}, params)
    issue = find_shortcuts(split_holdout(catalog, SplitParams())).notice
    assert "from the image size" in issue.message


@pytest.mark.parametrize(
    ("name", "modality"),
    [
        ("kermany", "bscan"),
        ("octdl", "bscan"),
        ("hygd", "fundus"),
        ("idrid", "fundus"),
        ("acrima", "whole"),
    ],
)
def test_public_datasets_have_expected_modality_and_data_issues(real_data, name, modality):
    images, params = locate_dataset(name)
    dataset = inspect_dataset({"images": images}, params)
    (shortcut,) = [issue for issue in dataset.notices if issue.kind == "shortcut"]
    assert dataset.kind == modality
    assert not any(issue.kind == "strangers" for issue in dataset.notices)
    assert not any(issue.kind == "similar-patients" for issue in dataset.notices)
    assert not any(case.image.reading.cut_out for case in dataset.labelled)
    assert ("predicted from the background" in shortcut.message) == (name == "hygd")
