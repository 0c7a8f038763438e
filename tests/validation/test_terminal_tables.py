"""The tables that `fewsight check` prints."""

from dataclasses import replace

from fewsight.validation.preparation import format_dataset_summary
from fewsight.validation.shortcuts import _format_auroc_table
from tests.cases import make_case, make_dataset


def test_summary_counts_images_and_patients_by_class_and_split():
    patients = {"DME": "aabc", "NORMAL": "de"}
    cases = [
        make_case(f"{label}{index}", label, patient)
        for label in patients
        for index, patient in enumerate(patients[label])
    ]
    dataset = replace(make_dataset(cases), train=cases[:3] + cases[4:], test=cases[3:4])
    assert format_dataset_summary(dataset).splitlines()[:4] == [
        "                 Train set            Test set",
        "Class     Images  Patients    Images  Patients",
        "DME            3         2         1         1",
        "NORMAL         2         2         0         0",
    ]


def test_auroc_table_is_aligned_and_stays_readable_with_collapsed_whitespace():
    table = _format_auroc_table({"the background": 0.912, "the rim": 0.5}, ["the background"])
    assert table.splitlines()[1:] == [
        "    the background  0.91 (possible shortcut);",
        "    the rim         0.50.",
    ]
    assert " ".join(table.split()).endswith(
        "(0.5 is chance): the background 0.91 (possible shortcut); the rim 0.50."
    )
