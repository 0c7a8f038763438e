import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from benchmarks.coverage import Population, measure_coverage, measure_false_positive_rate
from fewsight.evaluation.intervals import Bootstrap
from fewsight.evaluation.outcomes import Outcomes


def build_outcomes(patients, errors=0, images=1):
    groups = np.repeat(np.arange(patients), images)
    predicted = np.where(groups < errors, 1 - groups % 2, groups % 2)
    probabilities = np.eye(2)[predicted] * 0.8 + 0.1
    return Outcomes(
        labels=groups % 2, predicted=predicted, probabilities=probabilities, groups=groups
    )


def estimate_accuracy(outcomes, draw_count=2000):
    return Bootstrap(outcomes, draw_count).estimate_proportion(
        outcomes.labels == outcomes.predicted
    )


def get_limits(estimate):
    return estimate["low"], estimate["high"]


@pytest.mark.slow
@pytest.mark.parametrize(("patients", "errors"), [(2, 0), (20, 1), (40, 8), (100, 3)])
def test_one_image_per_patient_gives_exact_binomial_interval(patients, errors):
    expected = stats.binomtest(patients - errors, patients).proportion_ci(method="exact")
    outcomes = build_outcomes(patients, errors)
    balanced = Bootstrap(outcomes, 100_000).estimate_balanced_accuracy(outcomes.predicted)
    assert get_limits(estimate_accuracy(outcomes, 100_000)) == pytest.approx(
        tuple(expected), abs=5e-3
    )
    assert get_limits(balanced) == pytest.approx(tuple(expected), abs=5e-3)


@pytest.mark.slow
def test_large_sample_interval_matches_scipy_cluster_bootstrap():
    outcomes = Population(patients_per_class=(200, 200), separation=1.2).sample_outcomes(
        np.random.default_rng(0)
    )
    rows_by_group = [np.flatnonzero(outcomes.groups == group) for group in range(400)]

    def compute_auroc(sampled_groups):
        rows = np.concatenate([rows_by_group[group] for group in sampled_groups])
        return roc_auc_score(outcomes.labels[rows], outcomes.probabilities[rows, 1])

    expected = stats.bootstrap(
        (np.arange(400),), compute_auroc, n_resamples=400, method="percentile", rng=0
    ).confidence_interval
    assert get_limits(Bootstrap(outcomes).estimate_aurocs()[0]) == pytest.approx(
        tuple(expected), abs=8e-3
    )


def test_without_errors_the_interval_counts_patients():
    assert get_limits(estimate_accuracy(build_outcomes(60, images=5), 40_000)) == pytest.approx(
        (0.025 ** (1 / 60), 1), abs=2e-3
    )


def test_without_errors_no_interval_collapses():
    outcomes = build_outcomes(30, images=2)
    bootstrap = Bootstrap(outcomes)
    estimates = [
        bootstrap.estimate_balanced_accuracy(outcomes.predicted),
        bootstrap.estimate_aurocs()[0],
    ]
    for estimate in estimates + bootstrap.estimate_predictive_values(1, 0.5):
        assert estimate["value"] == 1
        assert estimate["low"] < 0.95
    assert bootstrap.estimate_brier_score(outcomes.probabilities)["high"] > 0.05


def test_duplicate_images_do_not_narrow_interval():
    original = estimate_accuracy(build_outcomes(40, 6))
    duplicated = estimate_accuracy(build_outcomes(40, 6, images=10))
    assert get_limits(duplicated) == pytest.approx(get_limits(original), abs=1e-5)


def test_predictive_values_follow_bayes_rule():
    positive, negative = Bootstrap(build_outcomes(40, errors=4)).estimate_predictive_values(1, 0.1)
    assert positive["value"] == pytest.approx(0.5)  # 9 true and 9 false in 100
    assert negative["value"] == pytest.approx(81 / 82)


def test_a_class_that_is_never_predicted_has_no_positive_predictive_value():
    outcomes = Outcomes(**vars(build_outcomes(10)) | {"predicted": np.zeros(10, int)})
    assert Bootstrap(outcomes).estimate_predictive_values(1, 0.1)[0] is None


def test_paired_difference_is_significant_when_separate_intervals_overlap():
    outcomes = build_outcomes(100, errors=40)
    baseline_predicted = build_outcomes(100, errors=30).predicted
    bootstrap = Bootstrap(outcomes)
    estimate = bootstrap.estimate_balanced_accuracy(outcomes.predicted)
    baseline_estimate = bootstrap.estimate_balanced_accuracy(baseline_predicted)
    assert baseline_estimate["low"] < estimate["high"]
    assert bootstrap.estimate_paired_difference(baseline_predicted)["value"] == pytest.approx(0.1)
    assert bootstrap.estimate_paired_difference(baseline_predicted)["low"] > 0


@pytest.mark.slow
def test_patient_intervals_reach_nominal_coverage_and_image_intervals_do_not():
    coverage = measure_coverage(
        Population(patients_per_class=(30, 30), separation=2), 500, resample_count=400
    )
    assert coverage.pop("ignoring_patients") < 0.9
    assert min(coverage.values()) >= 0.92  # three standard errors under 95%
    assert coverage["accuracy"] <= 0.99


@pytest.mark.slow
def test_intervals_cover_with_one_patient_in_each_of_many_classes():
    coverage = measure_coverage(
        Population(patients_per_class=(1,) * 12, separation=2, images_per_patient=1),
        300,
        resample_count=300,
    )
    assert min(coverage.values()) >= 0.93


@pytest.mark.slow
def test_random_classifier_with_three_patients_per_class_is_rarely_significant():
    assert (
        measure_false_positive_rate(Population(patients_per_class=(3, 3), separation=0), 500, 400)
        <= 0.04
    )
