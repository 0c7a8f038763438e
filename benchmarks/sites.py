"""Compare `calibrate` on ten labels per class with the best threshold in hindsight.

Each model is trained on a dataset's development patients and exported. Each sample takes one image
from each of ten patients per class at the site, and is scored on all of the site's other patients.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from fewsight.evaluation.site_calibration import SiteCalibrator
from fewsight.inference.ood import compute_row_norms, fit_site_ood_reference
from fewsight.inference.split_graph import SplitGraph
from fewsight.ingestion.catalog import read_labelled_directory
from fewsight.tasks.metrics import compute_auroc, compute_balanced_accuracy
from pipelines import datasets
from pipelines.running import fit_in_temporary_directory, format_markdown_table

LABELS_PER_CLASS = 10
CLASSES = {  # (positive classes, negative classes)
    "acrima": (["g"], ["normal"]),
    "hygd": (["GON+"], ["GON-"]),
    "idrid": (["2", "3", "4"], ["0", "1"]),
}


def load_external_site(name):
    if name != "idrid":
        other = "hygd" if name == "acrima" else "acrima"
        return other, datasets.load_binary_dataset(other, *CLASSES[other]).train
    cases = read_labelled_directory(*datasets.locate_dataset(name)).test
    positive_classes = CLASSES[name][0]
    labels = ["ill" if case.label in positive_classes else "healthy" for case in cases]
    return "its test part", [
        replace(c, label=label) for c, label in zip(cases, labels, strict=True)
    ]


def measure_calibration(graph, study, cases, draws):
    """Return one table row, of means over `draws` random samples."""
    features = graph.extract_features(cases)
    targets = study.encode_labels(cases)
    rows = []
    groups = np.array([c.group for c in cases])
    positions = np.vstack([s.position for s in features])
    original = graph.run_decision_subgraph(features)
    for seed in range(draws):
        order = np.random.default_rng(seed).permutation(len(cases))
        first_per_patient = order[np.sort(np.unique(groups[order], return_index=True)[1])]
        local = np.concatenate(
            [first_per_patient[targets[first_per_patient] == k][:LABELS_PER_CLASS] for k in (0, 1)]
        )
        rest = ~np.isin(groups, groups[local])
        local_cases = [cases[k] for k in local]
        calibrator = SiteCalibrator(
            graph, replace(study, test=local_cases), [features[k] for k in local]
        )
        after = graph.run_decision_subgraph(features, calibrator.fit(np.arange(len(local))))[
            "label"
        ]
        scores = original["probabilities"][rest, 1]
        ood_reference = fit_site_ood_reference(positions[local], groups[local])
        rows.append(
            [
                *(
                    compute_balanced_accuracy(targets[rest], predicted[rest])
                    for predicted in (original["label"], after)
                ),
                max(
                    compute_balanced_accuracy(targets[rest], scores >= threshold)
                    for threshold in scores
                ),
                compute_balanced_accuracy(targets[local], calibrator.predict_out_of_fold()),
                np.mean(original["unfamiliarity"][rest] > 1),
                np.mean(
                    compute_row_norms(positions[rest] - ood_reference[:-1]) > ood_reference[-1]
                ),
            ]
        )
    return [
        round(compute_auroc(targets, original["probabilities"]), 3),
        *(100 * np.mean(rows, 0)).round(1),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=50)
    draws = parser.parse_args().draws
    external = {}
    original = {}
    for name, classes in CLASSES.items():
        study = datasets.split_dataset(datasets.load_binary_dataset(name, *classes))
        with (
            fit_in_temporary_directory(study.without_test_set()) as (ensemble, _),
            tempfile.TemporaryDirectory() as temporary_directory,
        ):
            ensemble.export_onnx(Path(temporary_directory, "model.onnx"), name)
            graph = SplitGraph(Path(temporary_directory, "model.onnx"))
        other, cases = load_external_site(name)
        external[f"{name} to {other}"] = measure_calibration(graph, study, cases, draws)
        original[f"{name} at home"] = measure_calibration(graph, study, study.test, draws)
    header = ["AUROC", "Before", "After", "Hindsight", "Own estimate", "OOD", "After"]
    print(
        format_markdown_table(
            ["", *header], [[key, *row] for key, row in (external | original).items()]
        )
    )
    means = [np.mean(list(table.values()), 0) for table in (external, original)]
    summary = {
        "short_of_hindsight": means[0][3] - means[0][2],
        "lost_at_home": means[1][1] - means[1][2],
    }
    print(json.dumps({key: round(value, 2) for key, value in summary.items()}))


if __name__ == "__main__":
    main()
