"""Compare the estimation error and run time of cross-validation and a holdout in small studies.

A study is 12 patients per class, with all their images. The true value for each design is the
balanced accuracy of the model that it deploys, on all of the dataset's other patients.
"""

import argparse
import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.projects import profile_command
from fewsight.config.data import SplitParams
from fewsight.cross_validation import compute_pooled_scores, create_outer_searches
from fewsight.project.templates import read_yaml, write_yaml
from fewsight.search import runner
from fewsight.splitting.groups import GroupIndex
from fewsight.splitting.splits import split_holdout, split_into_folds
from fewsight.tasks.metrics import compute_balanced_accuracy
from pipelines import datasets
from pipelines.running import fit_in_temporary_directory

PATIENTS_PER_CLASS = 12
DATASET_LOADERS = {
    "kermany": lambda: datasets.load_dataset("kermany"),
    "octdl": lambda: datasets.load_dataset("octdl"),
    "acrima": lambda: datasets.load_dataset("acrima"),
    "idrid": lambda: datasets.load_binary_dataset("idrid", ["2", "3", "4"], ["0", "1"]),
}


def sample_study(name, seed):
    """Return a study's dataset, and the cases of all other patients."""
    dataset = DATASET_LOADERS[name]()
    groups_by_class = GroupIndex(dataset.train, "small study", seed).groups_by_class
    selected = {
        group for members in groups_by_class.values() for group in members[:PATIENTS_PER_CLASS]
    }
    study = [case for case in dataset.train if case.group in selected]
    return replace(dataset, train=study), [c for c in dataset.train if c.group not in selected]


def measure_estimation_errors(name, seed):
    study, others = sample_study(name, seed)

    def score_ensemble(ensemble, cases):
        return compute_balanced_accuracy(
            study.encode_labels(cases), ensemble.predict_cases(cases).label
        )

    split = split_holdout(study, SplitParams(seed=seed))
    with fit_in_temporary_directory(split, seed=seed) as (ensemble, _):
        holdout = score_ensemble(ensemble, split.test) - score_ensemble(ensemble, others)
    with fit_in_temporary_directory(split_into_folds(study, SplitParams(seed=seed)), seed=seed) as (
        ensemble,
        search,
    ):
        runner.run_searches(searches := create_outer_searches(search))
        metrics = compute_pooled_scores(searches, ensemble.build_metadata(name), None).figures[
            "per"
        ]["image"]
        estimate = metrics["balanced_accuracy"]
        true_accuracy = score_ensemble(ensemble, others)
    return (
        holdout,
        estimate["value"] - true_accuracy,
        estimate["low"] <= true_accuracy <= estimate["high"],
    )


def summarize_errors(rows):
    holdout, pooled, covered = np.array(rows, float).T
    errors = [100 * float(np.sqrt(np.mean(values**2))) for values in (holdout, pooled)]
    return {
        "holdout_rmse": round(errors[0], 1),
        "cross_validated_rmse": round(errors[1], 1),
        "rmse_share": round(errors[1] / errors[0], 2),
        "cross_validated_bias": round(100 * pooled.mean(), 1),
        "covered": round(covered.mean(), 3),
    }


def time_designs(name):
    """Return the seconds of a first `dvc repro` on one study, under each design."""
    seconds = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        for case in sample_study(name, 0)[0].train:
            directory = Path(
                temporary_directory, "images", case.label, case.group.replace("/", " ")
            )
            directory.mkdir(parents=True, exist_ok=True)
            shutil.copy(case.image.file, directory)
        for design in ("holdout", "cross-validation"):
            profile_command(
                temporary_directory,
                "fewsight",
                "init",
                design,
                "--images",
                "images",
                "--patient-folders",
            )
            params = read_yaml(path := Path(temporary_directory, design, "params.yaml"))
            params["split"]["design"] = design
            params["tokens"]["size"] = 224
            write_yaml(path, params)
            seconds[design] = profile_command(path.parent, "dvc", "repro")["seconds"]
    return seconds | {"times": round(seconds["cross-validation"] / seconds["holdout"], 2)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sets", nargs="+", default=list(DATASET_LOADERS), choices=list(DATASET_LOADERS)
    )
    parser.add_argument(
        "--draws", type=int, default=20, help="studies per dataset; 0 only measures run time"
    )
    arguments = parser.parse_args()
    results = {name: {"seconds": time_designs(name)} for name in arguments.sets}
    rows = []
    for name in arguments.sets if arguments.draws else ():
        dataset_rows = [measure_estimation_errors(name, seed) for seed in range(arguments.draws)]
        results[name] |= summarize_errors(dataset_rows)
        rows += dataset_rows
        print(name, results[name], flush=True)
    print(json.dumps(results | ({"all": summarize_errors(rows)} if rows else {})))


if __name__ == "__main__":
    main()
