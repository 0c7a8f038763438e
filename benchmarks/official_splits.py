"""Score default studies on official test splits, at the training site and at another.

Every study uses all training labels at 448 px. A test split is scored through the exported file.
"""

import argparse
import json
from pathlib import Path

import pandas as pd

import fewsight
from benchmarks.questions import GRADES, compute_grade_metrics, read_idrid_table
from fewsight import Dataset
from pipelines import datasets

IDRID_ADAPTER = datasets.PIPELINES_DIRECTORY / "adapter" / "results" / "fundus-idrid.safetensors"


def read_table(site):
    """Return a site's photographs, with the columns image, patient, grade, referable and part."""
    if site == "idrid":
        table = read_idrid_table()
        return table.assign(patient=[path.stem for path in table.image])
    directory = datasets.locate_dataset(site)[0]
    sheet = pd.read_csv(directory.with_name("labels.csv"))
    return sheet.assign(
        image=[directory / name for name in sheet.image],
        patient=sheet.patient.astype(str),
        referable=sheet.grade >= 2,
        part=sheet.split,
    )


def score_grades(site, directory, **options):
    """Return the grading metrics on the site's own test split."""
    table = read_table(site).filter(["image", "patient", "eye", "grade", "part"])
    data = Dataset.from_frame(table, label="grade", split_column="part", **GRADES, **options)
    return compute_grade_metrics(fewsight.fit(data, folder=directory).evaluate())


def score_other_site(training_site, test_site, adapter, directory):
    """Return the metrics for referable retinopathy on another site's test split."""
    tables = [
        read_table(site).query("part == @part")[["image", "patient", "referable", "part"]]
        for site, part in ((training_site, "train"), (test_site, "test"))
    ]
    table = pd.concat(tables, ignore_index=True)
    data = Dataset.from_frame(table, label="referable", split_column="part")
    return fewsight.fit(data, tokens={"adapter": adapter}, folder=directory).evaluate().metrics


def cross_validate_retina(directory):
    """Return the cross-validated metrics on "Retina", which has no official split."""
    data = Dataset.read(datasets.locate_dataset("retina")[0], one_per_patient=True)
    return fewsight.cross_validate(data, folder=directory).metrics


STUDIES = {
    "idrid": lambda directory: score_grades("idrid", directory),
    "deepdrid": lambda directory: score_grades("deepdrid", directory, case="eye"),
    "retina": cross_validate_retina,
    "to-idrid": lambda directory: score_other_site("deepdrid", "idrid", "fundus", directory),
    "to-idrid-frozen": lambda directory: score_other_site("deepdrid", "idrid", "none", directory),
    "to-deepdrid": lambda directory: score_other_site(
        "idrid", "deepdrid", str(IDRID_ADAPTER), directory
    ),
    "to-deepdrid-frozen": lambda directory: score_other_site(
        "idrid", "deepdrid", "none", directory
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="keeps the token cache, about 9 GB")
    parser.add_argument("--studies", nargs="+", default=list(STUDIES), choices=list(STUDIES))
    arguments = parser.parse_args()
    print(json.dumps({name: STUDIES[name](arguments.directory) for name in arguments.studies}))


if __name__ == "__main__":
    main()
