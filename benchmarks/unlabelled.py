"""Measure the effect of pseudo-labelling as the class mixture of the unlabelled images changes.

Half of the unsampled development patients provide the unlabelled images, and the other half are
scored. A search has one trial per fold.
"""

import argparse

import numpy as np

from fewsight.tasks.metrics import compute_balanced_accuracy
from pipelines import datasets
from pipelines.running import (
    fit_in_temporary_directory,
    format_markdown_table,
    format_paired_difference,
)

HEALTHY = {"kermany": "NORMAL", "acrima": "normal", "octdl": "no"}


def build_class_mixtures(name, pool):
    pool = sorted(pool, key=lambda case: case.digest)
    healthy = [case for case in pool if case.label == HEALTHY[name]]
    positive = [case for case in pool if case.label != HEALTHY[name]]
    return {
        "As in the set": pool,
        "One in ten ill": healthy + positive[: len(healthy) // 9],
        "None ill": healthy,
    }


def fit_and_score(dataset, unlabelled, scored, seed):
    """Return the balanced accuracy, and the proportion of trials that used pseudo-labels."""
    dataset = datasets.add_unlabelled_cases(dataset, unlabelled)
    with fit_in_temporary_directory(dataset, seed=seed, trials=5) as (ensemble, search):
        accuracy = compute_balanced_accuracy(
            dataset.encode_labels(scored), ensemble.predict_cases(scored).label
        )
        return accuracy, np.mean([trial.guessed > 0 for trial in search.trials.values()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labels", type=int, nargs="+", default=[5, 15], help="labels per class")
    parser.add_argument("--draws", type=int, default=3)
    arguments = parser.parse_args()
    for labels in arguments.labels:
        results = {}
        for name in HEALTHY:
            for seed in range(arguments.draws):
                dataset, others = datasets.create_tuning_split(
                    name, labels_per_class=labels, draw=seed
                )
                scored, pool = datasets.split_in_half(others)
                baseline, _ = fit_and_score(dataset, [], scored, seed)
                for mixture, images in build_class_mixtures(name, pool).items():
                    accuracy, used = fit_and_score(dataset, images, scored, seed)
                    results.setdefault(mixture, []).append((accuracy - baseline, used))
        rows = []
        for mixture, pairs in results.items():
            differences, used = np.transpose(pairs)
            rows.append(
                [
                    mixture,
                    format_paired_difference(differences),
                    f"{100 * differences.min():+.1f}",
                    f"{used.mean():.0%}",
                ]
            )
        header = [f"{labels} labels per class", "Difference", "Worst", "Trials with pseudo-labels"]
        print(format_markdown_table(header, rows), flush=True)


if __name__ == "__main__":
    main()
