"""Compare ways to predict per eye when disease appears in two of an eye's ten scans.

The eyes are simulated: each is ten real Kermany scans of different patients, and test eyes use only
test patients. The scans of a simulated eye are far less alike than those of a real volume. The
baseline for pooling is a model whose frames inherit their eye's label. It aggregates them by
majority vote, or by the maximum with a threshold fitted on out-of-fold eyes.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.projects import profile_command
from fewsight.data import phantoms
from fewsight.dataset.case import expand_to_frames
from fewsight.imaging.grouping import Grouping
from fewsight.tasks import MulticlassTask
from fewsight.tasks.calibration import fit_balanced_threshold
from pipelines import datasets
from pipelines.running import fit_in_temporary_directory

SCANS_PER_EYE = 10
POSITIVE_SCANS_PER_EYE = 2
TRAINING_EYES = 12  # per class
TEST_EYES = 100  # per class
DISEASES = ("CNV", "DME", "DRUSEN")


def sample_eyes(pool, disease, count, rng, density=1):
    """Return `count` healthy eyes, then `count` positive eyes whose positive scans come first."""
    healthy, positive = (
        [case.image for case in pool if case.label == c] for c in ("NORMAL", disease)
    )
    eyes = []
    for number in range(2 * count):
        positive_count = POSITIVE_SCANS_PER_EYE * density if number >= count else 0
        scans = [
            *rng.choice(positive, positive_count, False),
            *rng.choice(healthy, SCANS_PER_EYE * density - positive_count, False),
        ]
        name = f"eye {number}"
        label = "ill" if positive_count else "healthy"
        eyes.append(
            replace(pool[0], path=name, patient=name, group=name, label=label, images=tuple(scans))
        )
    return eyes


def compute_metrics(predictions):
    sensitivity = predictions[TEST_EYES:].mean()
    specificity = 1 - predictions[:TEST_EYES].mean()
    return {"balanced_accuracy": (sensitivity + specificity) / 2, "specificity": specificity}


def compare_aggregations(disease, seed):
    kermany = datasets.split_dataset("kermany")
    rng = np.random.default_rng(seed)
    training = sample_eyes(kermany.train, disease, TRAINING_EYES, rng)
    regular, dense = (
        sample_eyes(kermany.test, disease, TEST_EYES, rng, density) for density in (1, 5)
    )
    study = replace(kermany, task=MulticlassTask(["healthy", "ill"]), train=training, test=[])

    def predict_scans(ensemble):
        """Return the disease probabilities and labels of each test eye's scans, run once each."""
        decision = ensemble.predict_cases(kermany.test)
        rows = {case.digest: row for row, case in enumerate(kermany.test)}
        scan_indices = [
            np.array([[rows[scan.digest] for scan in eye.images] for eye in test_eyes])
            for test_eyes in (regular, dense)
        ]
        return [
            [values.numpy()[indices] for indices in scan_indices]
            for values in (decision.probabilities[:, 1], decision.label)
        ]

    with fit_in_temporary_directory(
        replace(study, grouping=Grouping(unit="folder")), seed=seed
    ) as (ensemble, _):
        predictions = {
            "pooled": [
                ensemble.predict_cases(test_eyes).label.numpy() for test_eyes in (regular, dense)
            ]
        }
        frame_probabilities = (
            study.task.compute_probabilities(
                ensemble.compute_member_logits(expand_to_frames(regular[TEST_EYES:]))
            )
            .mean(0)
            .numpy()
        )
        key_frames = [
            study.task.select_key_frame(frames, [1])
            for frames in np.split(frame_probabilities, TEST_EYES)
        ]
    with fit_in_temporary_directory(
        replace(study, train=expand_to_frames(training)), seed=seed
    ) as (ensemble, _):
        probabilities, labels = predict_scans(ensemble)
        out_of_fold = study.task.decide_out_of_fold(
            ensemble.out_of_fold_logits, ensemble.calibration
        )[1].probabilities
        max_probabilities = out_of_fold[:, 1].reshape(-1, SCANS_PER_EYE).amax(1).numpy()
        threshold = fit_balanced_threshold(
            max_probabilities, study.encode_labels(training) == 1, np.arange(len(max_probabilities))
        )
        predictions["inherit_and_vote"] = [values.mean(1) > 0.5 for values in labels]
        predictions["inherit_and_maximum"] = [
            values.max(1) >= threshold for values in probabilities
        ]
    results = {
        name: compute_metrics(values[0])
        | {"specificity_five_times_as_dense": compute_metrics(values[1])["specificity"]}
        for name, values in predictions.items()
    }
    results["pooled"]["named_scan_is_ill"] = np.mean(np.array(key_frames) < POSITIVE_SCANS_PER_EYE)
    return results


def profile_long_volumes():
    """Measure time and peak memory for 100 synthetic volumes of 128 frames, and longer ones."""
    options = ("--images", "drawn/images", "--patient-pattern", r"-(p\d+)-")
    with tempfile.TemporaryDirectory() as temporary_directory:
        phantoms.write_set(Path(temporary_directory, "drawn"), "volumes", 0, 50, frames=128)
        results = {
            "init": profile_command(temporary_directory, "fewsight", "init", "eyes", *options)
        }
        results["repro"] = profile_command(Path(temporary_directory, "eyes"), "dvc", "repro")
        cache = sum(
            file.stat().st_size for file in Path(temporary_directory).glob("eyes/.cache/*/*")
        )
        metrics = json.loads(
            Path(temporary_directory, "eyes/results/eyes/metrics.json").read_text()
        )
        for count in (128, 1280):
            phantoms.write_set(Path(temporary_directory, "long"), "volumes", 1, 1, frames=count)
            command = ("fewsight", "predict", "eyes/results/eyes/model.onnx", "long/images/DME")
            results[f"predict_{count}_frames"] = profile_command(temporary_directory, *command)
    return results | {"cache_gb": round(cache / 1e9, 1), "synthetic_metrics": metrics}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=3, help="random samples per disease")
    parser.add_argument("--long", action="store_true", help="measure long volumes instead")
    arguments = parser.parse_args()
    if arguments.long:
        return print(json.dumps(profile_long_volumes()))
    runs = [
        compare_aggregations(disease, seed)
        for disease in DISEASES
        for seed in range(arguments.draws)
    ]
    means = {
        name: {
            key: round(100 * float(np.mean([run[name][key] for run in runs])), 1) for key in values
        }
        for name, values in runs[0].items()
    }
    print(json.dumps(means))


if __name__ == "__main__":
    main()
