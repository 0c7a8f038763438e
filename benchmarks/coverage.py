"""Measure the coverage of the 95% intervals, with several correlated images per patient.

Simulated patients have a difficulty that all of their images share. A metric's true value is its
value on a very large sample from the same population.
"""

import argparse
import json
from dataclasses import dataclass

import numpy as np

from fewsight.evaluation.intervals import Bootstrap
from fewsight.evaluation.outcomes import Outcomes
from fewsight.tasks import metrics
from fewsight.tasks.calibration import SensitivityTarget, apply_temperature


@dataclass(frozen=True, kw_only=True)
class Population:
    """A simulated distribution of patients and classifier scores."""

    patients_per_class: tuple[int, ...]  # in one test set
    separation: float  # of the true class's score, in standard deviations
    images_per_patient: float = 3  # the mean
    correlation: float = 0.7  # between the scores of one patient's images
    temperature: float = 1.0  # 1 gives calibrated probabilities for equal classes

    def sample_outcomes(self, rng: np.random.Generator, scale: int = 1) -> Outcomes:
        """Sample a test set with `scale` times `patients_per_class` patients."""
        classes = len(self.patients_per_class)
        diagnoses = np.repeat(np.arange(classes), np.array(self.patients_per_class) * scale)
        counts = rng.geometric(1 / self.images_per_patient, len(diagnoses))
        groups = np.repeat(np.arange(len(diagnoses)), counts)
        shared = rng.normal(size=(len(diagnoses), classes))[groups]
        noise = rng.normal(size=shared.shape)
        scores = self.correlation**0.5 * shared + (1 - self.correlation) ** 0.5 * noise
        scores += self.separation * np.eye(classes)[diagnoses[groups]]
        return Outcomes(
            labels=diagnoses[groups],
            predicted=scores.argmax(axis=1),
            probabilities=apply_temperature(np.exp(self.separation * scores), self.temperature),
            groups=groups,
        )


POPULATIONS = {
    "2 classes, 60 patients, 85% right": Population(patients_per_class=(30, 30), separation=1.47),
    "2 classes, 20 patients, 85% right": Population(patients_per_class=(10, 10), separation=1.47),
    "2 classes, 100 patients, 98% right": Population(patients_per_class=(50, 50), separation=2.9),
    "2 classes, 100 + 12 patients": Population(patients_per_class=(100, 12), separation=2.0),
    "2 classes, one image per patient": Population(
        patients_per_class=(60, 60), separation=2.0, images_per_patient=1
    ),
    "2 classes, weak correlation": Population(
        patients_per_class=(40, 40), separation=2.0, correlation=0.2
    ),
    "4 classes, 160 patients, 97% right": Population(patients_per_class=(40,) * 4, separation=3.2),
    "4 classes, under-confident": Population(
        patients_per_class=(40,) * 4, separation=2.2, temperature=2
    ),
} | {
    f"{classes} classes of {count} patients, {skill}, {images} images each": Population(
        patients_per_class=(count,) * classes,
        separation=separation + np.log(classes) / 2,
        images_per_patient=images,
    )
    for classes in (2, 4, 39)
    for count in (1, 2, 3, 5)
    for skill, separation in (("weak", 0.5), ("strong", 2.2))
    for images in (1, 3)
}
CHANCE_POPULATIONS = [
    Population(patients_per_class=patient_count, separation=0, images_per_patient=images)
    for patient_count in [
        *((n,) * k for k in (2, 4, 39) for n in (1, 2, 3, 5, 10)),
        (100, 5),
        (50, 50),
    ]
    for images in (1, 3)
]
TARGETS = [  # (sensitivity, positive patients: at least its minimum, images per patient)
    (0.8, 4, 1), (0.8, 5, 25), (0.9, 9, 1), (0.9, 9, 25), (0.95, 19, 1),
    (0.95, 19, 25), (0.95, 60, 3),
]  # fmt: skip
PREVALENCE = 0.1


def measure_coverage(
    population: Population, repeats: int, resample_count: int = 2000
) -> dict[str, float]:
    """Return, for each metric, the proportion of intervals that contain its true value."""
    rng = np.random.default_rng(1)
    true_value = _compute_true_values(
        population.sample_outcomes(rng, scale=100_000 // sum(population.patients_per_class))
    )
    covered = {name: [] for name in true_value}
    for _ in range(repeats):
        for name, interval in _estimate_intervals(
            population.sample_outcomes(rng), resample_count
        ).items():
            if interval:  # a class that is never predicted has no predictive value
                covered[name].append(interval["low"] <= true_value[name] <= interval["high"])
    return {name: float(np.mean(hits)) for name, hits in covered.items()}


def measure_kappa_coverage(patient_count: int, noise: float, repeats: int) -> float:
    """Return kappa's coverage for five grades, noisy predictions and two images per patient."""
    rng = np.random.default_rng(4)

    def sample_graded_outcomes(count: int) -> Outcomes:
        groups = np.arange(count).repeat(2)
        labels = rng.choice(5, count, p=[0.35, 0.1, 0.3, 0.15, 0.1])[groups]
        errors = noise * (rng.standard_t(4, count)[groups] + rng.normal(0, 0.5, 2 * count))
        predicted = (labels + errors).round().clip(0, 4).astype(int)
        return Outcomes(
            labels=labels, predicted=predicted, probabilities=np.eye(5)[predicted], groups=groups
        )

    reference = sample_graded_outcomes(100_000)
    true_value = metrics.compute_kappa(reference.labels, reference.predicted)
    intervals = filter(
        None,
        (Bootstrap(sample_graded_outcomes(patient_count)).estimate_kappa() for _ in range(repeats)),
    )
    return float(
        np.mean([interval["low"] <= true_value <= interval["high"] for interval in intervals])
    )


def measure_false_positive_rate(
    population: Population, repeats: int, resample_count: int = 2000
) -> float:
    """Return how often balanced accuracy's lower bound exceeds chance."""
    rng = np.random.default_rng(2)
    samples = (population.sample_outcomes(rng) for _ in range(repeats))
    lower_bounds = [
        Bootstrap(outcomes, resample_count).estimate_balanced_accuracy(outcomes.predicted)["low"]
        for outcomes in samples
    ]
    return float(np.mean(np.array(lower_bounds) > 1 / len(population.patients_per_class)))


def measure_achieved_sensitivity(
    sensitivity: float, patient_count: int, images: int, repeats: int
) -> float:
    """Return the mean sensitivity on new patients of thresholds fitted on `patient_count`."""
    rng = np.random.default_rng(3)
    target = SensitivityTarget(["ill"], sensitivity)
    population = Population(
        patients_per_class=(0, patient_count), separation=2, images_per_patient=images
    )
    new_scores = np.sort(
        population.sample_outcomes(rng, 20_000 // patient_count).probabilities[:, 1]
    )
    held_out = (population.sample_outcomes(rng) for _ in range(repeats))
    thresholds = [
        target.fit_threshold(outcomes.probabilities[:, 1], outcomes.groups) for outcomes in held_out
    ]
    return float(1 - new_scores.searchsorted(thresholds).mean() / len(new_scores))


def _compute_true_values(reference: Outcomes) -> dict[str, float]:
    labels = reference.labels
    predicted = reference.predicted
    probabilities = reference.probabilities
    sensitivity = (predicted[labels == 1] == 1).mean()
    false_positive_rate = (predicted[labels != 1] == 1).mean()
    true_positive_proportion = PREVALENCE * sensitivity
    return {
        "accuracy": (labels == predicted).mean(),
        "balanced_accuracy": metrics.compute_balanced_accuracy(labels, predicted),
        "sensitivity": sensitivity,
        "auroc": metrics.compute_auroc(labels, probabilities),
        "ppv": true_positive_proportion
        / (true_positive_proportion + (1 - PREVALENCE) * false_positive_rate),
        "brier": metrics.compute_brier_score(labels, probabilities),
        "calibration_error": metrics.compute_calibration_error(labels, probabilities, predicted),
        "ignoring_patients": (labels == predicted).mean(),
    }


def _estimate_intervals(outcomes: Outcomes, resample_count: int) -> dict:
    bootstrap = Bootstrap(outcomes, resample_count)
    is_correct = outcomes.labels == outcomes.predicted
    as_if_independent = Outcomes(**vars(outcomes) | {"groups": np.arange(len(is_correct))})
    return {
        "accuracy": bootstrap.estimate_proportion(is_correct),
        "balanced_accuracy": bootstrap.estimate_balanced_accuracy(outcomes.predicted),
        "sensitivity": bootstrap.estimate_proportion(is_correct, outcomes.labels == 1),
        "auroc": bootstrap.estimate_aurocs()[0],
        "ppv": bootstrap.estimate_predictive_values(1, PREVALENCE)[0],
        "brier": bootstrap.estimate_brier_score(outcomes.probabilities),
        "calibration_error": bootstrap.estimate_calibration_error(outcomes.probabilities),
        # For contrast: the interval that treats a patient's images as independent.
        "ignoring_patients": Bootstrap(as_if_independent, resample_count).estimate_proportion(
            is_correct
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1000)
    repeats = parser.parse_args().repeats
    results = []
    for name, population in POPULATIONS.items():
        results.append(measure_coverage(population, repeats))
        print(f"{name}: " + ", ".join(f"{k} {v:.1%}" for k, v in results[-1].items()), flush=True)
    false_positive_rates = [
        measure_false_positive_rate(population, repeats) for population in CHANCE_POPULATIONS
    ]
    summary = {
        "guesser_called_better_at_most": max(false_positive_rates),
        "kappa_lowest": min(
            measure_kappa_coverage(n, noise, repeats)
            for n in (5, 15, 80, 400)
            for noise in (0.2, 0.6, 2)
        ),
        "sensitivity_reached": {
            "{:.0%} from {} patients, {} images each".format(*target): round(
                measure_achieved_sensitivity(*target, 10 * repeats), 3
            )
            for target in TARGETS
        },
        "mean": {name: round(np.mean([r[name] for r in results]), 3) for name in results[0]},
        "lowest": {name: min(r[name] for r in results) for name in results[0]},
    }
    print(json.dumps({"simulated": True, "repeats": repeats} | summary))


if __name__ == "__main__":
    main()
