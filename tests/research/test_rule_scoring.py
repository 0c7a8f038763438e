import numpy as np

from pipelines.paper_b.rules import compute_curves, sample_validation, score_rules

LABELS = np.array([0, 0, 1, 1])


def build_predictions(correct_count):
    """Return probabilities for LABELS, of which the first `correct_count` are correct."""
    predicted = np.where(np.arange(4) < correct_count, LABELS, 1 - LABELS)
    return 0.1 + 0.8 * np.eye(2)[predicted]


def test_window_rule_ignores_single_epoch_spike():
    validation = np.array([[build_predictions(n) for n in (0, 4, 0, 3, 3, 3)]])
    test = np.array([[build_predictions(n) for n in (0, 2, 0, 4, 4, 4)]])
    assert compute_curves(validation, LABELS)[0].accuracy == [0, 1, 0, 0.75, 0.75, 0.75]
    scores = score_rules(validation, LABELS, test, np.empty(0), LABELS, 3)
    assert scores["Best epoch, one model (first of ties)"][0] == 0.5
    assert scores["Window, vote"] == (1, 1)


def test_validation_sample_is_balanced_and_has_no_repeats():
    labels = np.repeat([0, 1], [30, 6])
    rows = sample_validation(labels, 5, np.random.default_rng(0))
    assert np.bincount(labels[np.unique(rows)]).tolist() == [5, 5]
