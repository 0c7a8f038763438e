import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu
from sklearn import metrics as oracle

from fewsight.evaluation.outcomes import Outcomes
from fewsight.tasks import metrics


@st.composite
def generate_scored_cases(draw):
    """Generate labels that cover every class, and coarse probabilities with many ties."""
    classes = draw(st.integers(2, 4))
    extra = draw(st.integers(0, 30))
    rng = np.random.default_rng(draw(st.integers(0, 10_000)))
    labels = np.append(np.arange(classes), rng.integers(classes, size=extra))
    return labels, rng.multinomial(8, np.ones(classes) / classes, len(labels)) / 8


@given(generate_scored_cases())
def test_metrics_match_scikit_learn(case):
    labels, probabilities = case
    classes = probabilities.shape[1]
    predicted = probabilities.argmax(axis=1)
    scores = probabilities[:, 1] if classes == 2 else probabilities
    assert metrics.compute_balanced_accuracy(labels, predicted) == pytest.approx(
        oracle.balanced_accuracy_score(labels, predicted)
    )
    assert metrics.compute_auroc(labels, probabilities) == pytest.approx(
        oracle.roc_auc_score(labels, scores, multi_class="ovr")
    )
    assert metrics.compute_brier_score(labels, probabilities) == pytest.approx(
        oracle.brier_score_loss(labels, scores)
    )
    expected = oracle.confusion_matrix(labels, predicted)
    assert (metrics.compute_confusion_matrix(labels, predicted, classes) == expected).all()


@given(generate_scored_cases())
def test_weighted_auroc_matches_scikit_learn(case):
    positive = case[0] == 1
    scores = case[1][:, 1]
    weights = np.random.default_rng(0).exponential(size=(len(scores), 2))
    expected = [oracle.roc_auc_score(positive, scores, sample_weight=w) for w in weights.T]
    placement_values = metrics.compute_placement_values(scores, positive, weights)
    assert np.average(placement_values, 0, weights[positive]) == pytest.approx(expected)


@given(generate_scored_cases())
def test_area_under_roc_curve_equals_mann_whitney_statistic(case):
    positive = case[0] == 1
    scores = case[1][:, 1]
    false_positive_rates, sensitivities = np.transpose(metrics.compute_roc_curve(scores, positive))
    wins = mannwhitneyu(scores[positive], scores[~positive], method="asymptotic").statistic
    assert np.trapezoid(sensitivities, false_positive_rates) == pytest.approx(
        wins / positive.sum() / (~positive).sum()
    )


def test_missing_class_is_excluded_from_means():
    probabilities = np.array([[0.8, 0.1, 0.1], [0.3, 0.6, 0.1], [0.1, 0.1, 0.8]])
    assert metrics.compute_balanced_accuracy([0, 0, 2], [0, 1, 2]) == 0.75
    assert metrics.compute_auroc([0, 0, 2], probabilities) == 1
    assert metrics.compute_auroc([0, 0, 0], probabilities) is None


def test_calibration_error_weights_bins_by_count():
    probabilities = np.array([[0.65, 0.35]] * 4 + [[0.0, 1.0]])
    # Four at 65% of which half are right, and one certain and wrong.
    expected = 0.8 * 0.15 + 0.2 * 1
    predicted = probabilities.argmax(axis=1)
    assert metrics.compute_calibration_error(
        np.array([0, 0, 1, 1, 0]), probabilities, predicted
    ) == pytest.approx(expected)


def test_patient_prediction_is_independent_of_labels():
    scores = np.array([0.6, 0.6, 0.0, 0.4, 0.1, 0.9, 0.9, 0.1])

    def pool_outcomes(labels):
        return Outcomes(
            labels=np.array(labels),
            predicted=(scores > 0.5).astype(int),
            probabilities=np.stack([1 - scores, scores], axis=1),
            groups=np.array([0, 0, 0, 1, 1, 1, 2, 2]),
        ).pool_by_key("aaabbbcc", severity=np.arange(2))

    first = pool_outcomes([1, 1, 1, 0, 0, 1, 1, 0])
    second = pool_outcomes([0, 1, 0, 1, 1, 1, 0, 0])
    assert (first.labels.tolist(), second.labels.tolist()) == ([1, 1, 1], [1, 1, 0])
    assert first.predicted.tolist() == second.predicted.tolist() == [1, 1, 1]
    assert first.probabilities[:, 1] == pytest.approx([0.6, 0.9, 0.9])
