"""Measure sensitivity to a rare class, with imbalanced and with balanced training sets.

Each sample is scored on the dataset's test patients, by the deployed ensemble and by the same
members without their logit bias.
"""

import argparse
import json
from dataclasses import replace

import numpy as np

from pipelines import datasets
from pipelines.running import (
    fit_in_temporary_directory,
    format_markdown_table,
    predict_majority_vote,
)

BINARY_TASKS = {  # (dataset, positive classes, negative classes)
    "Kermany, oedema": ("kermany", ["DME"], ["NORMAL"]),
    "OCTDL, membrane": ("octdl", ["erm"], ["no"]),
    "IDRiD, grade 2 or more": ("idrid", ["2", "3", "4"], ["0", "1"]),
}
# (positive images, negative images), sampled from distinct patients first
SIZES = [(5, 5), (5, 40), (10, 10), (10, 200)]


def sample_dataset(task_name, positive_count, negative_count, seed):
    dataset = datasets.load_binary_dataset(*BINARY_TASKS[task_name])
    cases = [
        case
        for label, count in (("ill", positive_count), ("healthy", negative_count))
        for case in datasets.split_dataset(dataset, labels_per_class=count, draw=seed).labelled
        if case.label == label
    ]
    return replace(dataset, train=cases), datasets.split_dataset(dataset).test


def measure_class_recalls(task_name, positive_count, negative_count, seed):
    """Return sensitivity and specificity with and without logit bias, and the negative count."""
    dataset, test = sample_dataset(task_name, positive_count, negative_count, seed)
    is_positive = dataset.encode_labels(test) == 1
    with fit_in_temporary_directory(dataset, seed=seed) as (ensemble, _):
        predictions = (
            ensemble.predict_cases(test).label.numpy(),
            predict_majority_vote(dataset.task, ensemble.compute_member_logits(test)),
        )
    rates = [
        rate
        for labels in predictions
        for rate in (labels[is_positive].mean(), 1 - labels[~is_positive].mean())
    ]
    return [*(100 * rate for rate in rates), len(dataset.train) - positive_count]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=5)
    draws = parser.parse_args().draws
    results = {}
    for task_name in BINARY_TASKS:
        for positive_count, negative_count in SIZES:
            means = np.mean(
                [
                    measure_class_recalls(task_name, positive_count, negative_count, seed)
                    for seed in range(draws)
                ],
                0,
            )
            results[f"{task_name}, {positive_count} : {means[4]:.0f}"] = {
                "balanced_accuracy": means[:2].mean().round(1),
                "sensitivity": means[0].round(1),
                "specificity": means[1].round(1),
                "balanced_accuracy_without_offsets": means[2:4].mean().round(1),
                "sensitivity_without_offsets": means[2].round(1),
            }
    header = [name.replace("_", " ") for name in next(iter(results.values()))]
    print(
        format_markdown_table(
            ["ill : healthy", *header], [[k, *row.values()] for k, row in results.items()]
        )
    )
    print(json.dumps(results))


if __name__ == "__main__":
    main()
