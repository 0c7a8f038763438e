"""Flip 8% of the development labels, and measure their recall in the top 12% of label issues."""

import argparse
import json
from dataclasses import replace

import numpy as np

from fewsight.evaluation.label_issues import find_label_issues
from pipelines import datasets
from pipelines.running import fit_in_temporary_directory

FLIPPED_FRACTION = 0.08
REVIEWED_FRACTION = 0.12


def measure_recall(name, seed):
    dataset = datasets.split_dataset(name).without_test_set()
    rng = np.random.default_rng(seed)
    cases = list(dataset.train)
    rows = rng.choice(len(cases), round(FLIPPED_FRACTION * len(cases)), replace=False)
    for k in rows:
        others = [label for label in dataset.classes if label != cases[k].label]
        cases[k] = replace(cases[k], label=str(rng.choice(others)))
    with fit_in_temporary_directory(replace(dataset, train=cases), seed=seed) as (ensemble, _):
        label_issues = find_label_issues(
            ensemble.dataset, ensemble.out_of_fold_logits, ensemble.calibration
        )
    reviewed_paths = {issue.path for issue in label_issues[: round(REVIEWED_FRACTION * len(cases))]}
    return round(100 * np.mean([cases[k].path in reviewed_paths for k in rows]), 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    print(
        json.dumps(
            {name: [measure_recall(name, s) for s in seeds] for name in ("kermany", "octdl")}
        )
    )


if __name__ == "__main__":
    main()
