"""Cross-validate ordinal and multilabel tasks on IDRiD's official training split."""

import argparse
import json
import tempfile
import time

import pandas as pd
from sklearn.metrics import cohen_kappa_score, roc_auc_score

import fewsight
from fewsight import Dataset
from pipelines import datasets

GRADES = {"grades": [0, 1, 2, 3, 4], "positive": [2, 3, 4]}


def read_idrid_table():
    directory = datasets.locate_dataset("idrid")[0]
    sheet = pd.read_csv(directory.with_name("labels.csv"))
    files = {file.stem: file for file in directory.iterdir()}
    return pd.DataFrame(
        {
            "image": sheet["Image name"].map(files),
            "grade": sheet["Retinopathy grade"],
            "referable": sheet["Retinopathy grade"] >= 2,
            "oedema": sheet["Risk of macular edema"] > 0,
            "part": sheet["Official split"],
        }
    )


def read_idrid(**options):
    rows = read_idrid_table().query("part == 'train'")
    return Dataset.from_frame(rows, one_per_patient=True, split_column="part", **options)


def compute_grade_metrics(result):
    """Return the reported metrics, and two that scikit-learn recomputes from the predictions."""
    rows = result.predictions
    referable = rows.label >= "2", rows[["p_2", "p_3", "p_4"]].sum(axis=1)
    keys = ("kappa", "within_one", "accuracy", "auroc", "sensitivity", "specificity", "intervals")
    return {key: result.metrics.get(key) for key in keys} | {
        "scikit_learn_kappa": cohen_kappa_score(rows.label, rows.prediction, weights="quadratic"),
        "referable_auroc": roc_auc_score(*referable),
    }


def benchmark_grades():
    with tempfile.TemporaryDirectory() as directory:
        settings = {"folder": directory}
        return {
            name: compute_grade_metrics(
                fewsight.cross_validate(read_idrid(label="grade", **options), **settings)
            )
            for name, options in (("ordered", GRADES), ("unordered", {"positive": [2, 3, 4]}))
        }


def benchmark_findings():
    """Compare one multilabel study with two binary ones, at 224 px and from a cold cache."""
    results = {}
    studies = {name: {"label": name} for name in ("referable", "oedema")}
    for name, options in (studies | {"both": {"findings": list(studies)}}).items():
        with tempfile.TemporaryDirectory() as directory:
            started = time.perf_counter()
            metrics = fewsight.cross_validate(
                read_idrid(**options), folder=directory, tokens={"size": 224}
            ).metrics
        aurocs = {
            k: finding["auroc"] for k, finding in metrics.get("findings", {name: metrics}).items()
        }
        results[name] = {"seconds": round(time.perf_counter() - started, 1), "auroc": aurocs}
    single_study_seconds = min(results[name]["seconds"] for name in studies)
    return results | {
        "times_one_study": round(results["both"]["seconds"] / single_study_seconds, 2)
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", choices=["grades", "findings"])
    arguments = parser.parse_args()
    print(
        json.dumps(benchmark_grades() if arguments.question == "grades" else benchmark_findings())
    )


if __name__ == "__main__":
    main()
