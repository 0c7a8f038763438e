from math import inf

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewsight.search.checkpoint_selection import select_checkpoints, select_greedy_ensemble
from fewsight.search.selection_rules import (
    SELECTION_RULES,
    ValidationCurve,
    find_best_window,
    find_selectable_epochs,
    score_window,
)

accuracies = st.lists(st.sampled_from([0, 0.25, 0.5, 0.75, 1]), min_size=1, max_size=14)


def create_curve(accuracy):
    return ValidationCurve(accuracy, [1 - value for value in accuracy])


def test_window_score_is_mean_minus_coefficient_of_variation():
    assert score_window([0.4, 0.6]) == pytest.approx(0.5 - 0.1 / 0.5)
    assert score_window([0, 0]) == -inf


@pytest.mark.parametrize(
    ("accuracy", "window_size", "expected_window", "expected_epoch"),
    [
        # The spike's windows score 0.67 - 0.35 and 0.76 - 0.27; the plateau scores 0.82 - 0.03.
        ([0.5, 1.0, 0.5, 0.8, 0.85, 0.8], 3, range(3, 6), 4),
        ([0.9, 0.9, 0.1, 0.9, 0.9, 0.1], 2, range(3, 5), 4),  # tied windows, then tied epochs
        ([0.1, 0.2, 0.3, 0.1, 0.2, 0.3], 3, range(3, 6), 5),  # tied whatever the order of the sum
        ([0, 0, 0, 0], 2, range(2, 4), 3),
        ([0, 0, 0.1, 0, 0], 2, range(2, 4), 2),  # 0.05 - 1 still beats minus infinity
        ([0.6, 0.9, 0.7], 5, range(3), 1),  # a short curve is one window
    ],
)
def test_window_rule_matches_manually_computed_epochs(
    accuracy, window_size, expected_window, expected_epoch
):
    assert find_best_window(accuracy, window_size) == expected_window
    assert SELECTION_RULES["window"](create_curve(accuracy), window_size) == expected_epoch


def test_each_rule_selects_expected_epoch():
    epochs = {
        name: rule(ValidationCurve([1, 0.5, 1, 0.5], [3, 1, 2, 4]), 1)
        for name, rule in SELECTION_RULES.items()
    }
    assert epochs == {"window": 2, "best": 2, "first_best": 0, "last": 3, "loss": 1}


@given(accuracies, st.integers(1, 16))
def test_no_rule_selects_a_pruned_checkpoint(accuracy, window_size):
    retained_epochs = set()
    for epoch in range(len(accuracy)):
        retained_epochs = (retained_epochs | {epoch}) & find_selectable_epochs(
            create_curve(accuracy[: epoch + 1])
        )
    assert {
        rule(create_curve(accuracy), window_size) for rule in SELECTION_RULES.values()
    } <= retained_epochs


def test_increasing_curve_keeps_one_checkpoint():
    assert find_selectable_epochs(create_curve([0.5, 0.6, 0.7, 0.8])) == {3}


def test_single_model_is_best_overall_and_ensemble_has_one_checkpoint_per_trial():
    curves = {
        0: create_curve([1, 0.2, 0.2]),
        1: create_curve([0.8, 0.8, 0.8]),
        2: create_curve([0.1, 1, 0.3]),
    }
    assert select_checkpoints(curves, "first_best", 2, vote=False) == [(0, 0)]
    assert select_checkpoints(curves, "best", 2, vote=False) == [(2, 1)]
    assert select_checkpoints(curves, "window", 2, vote=False) == [(1, 2)]
    assert select_checkpoints(curves, "window", 2, vote=True) == [(0, 2), (1, 2), (2, 1)]


def test_greedy_selection_pairs_models_with_complementary_errors():
    correct_on_first = [[0.9, 0.1], [0.8, 0.2]]
    correct_on_second = [[0.1, 0.9], [0.1, 0.9]]
    candidates = np.array([correct_on_first, [[0.2, 0.8], [0.8, 0.2]], correct_on_second])
    assert select_greedy_ensemble(candidates, np.array([0, 1]), 2) == [0, 2]
