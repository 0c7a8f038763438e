"""One-vs-rest curves, and their pointwise 95% credible bands."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from fewsight.evaluation.intervals import Bootstrap
from fewsight.evaluation.outcomes import Outcomes
from fewsight.evaluation.priors import adjust_to_prevalence, compute_balanced_risk

GRID = np.linspace(0, 1, 101)
THRESHOLDS = GRID[1:-1]
BAND_DRAW_COUNT = 500


def compute_precision_recall(
    scores: np.ndarray, is_positive: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the recall and the precision at each distinct score, in descending order of score."""
    rank = np.unique(-scores, return_inverse=True)[1]
    true_positives = np.bincount(rank, is_positive).cumsum()
    predicted_positives = np.bincount(rank).cumsum()
    return true_positives / is_positive.sum(), true_positives / predicted_positives


def compute_curve_bands(outcomes: Outcomes, class_index: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the limits of sensitivity by false positive rate, and of precision by recall.

    Each has shape (2, len(GRID)): the lower limit, and the upper.
    """
    cumulative_counts = Bootstrap(outcomes, BAND_DRAW_COUNT).compute_cumulative_counts(class_index)
    sensitivities, precisions = np.empty((2, 2, BAND_DRAW_COUNT, len(GRID)))
    draws = np.arange(BAND_DRAW_COUNT)[:, None]
    # Each count has shape (thresholds, draws).
    for limit, (true_positives, false_positives) in enumerate(zip(*cumulative_counts, strict=True)):
        recalls = true_positives / true_positives[-1]
        roc_indices = _search_columns(false_positives / false_positives[-1], GRID, "right")
        sensitivities[limit] = recalls[roc_indices.clip(1) - 1, draws]
        recall_cells = _search_columns(recalls, GRID.clip(1e-9), "left"), draws
        precisions[limit] = true_positives[recall_cells] / (
            true_positives[recall_cells] + false_positives[recall_cells]
        )
    return _compute_limits(sensitivities), _compute_limits(precisions)


def _search_columns(
    columns: np.ndarray, values: np.ndarray, side: Literal["left", "right"]
) -> np.ndarray:
    """Return the indices of `values` in each sorted column, shape (columns, len(values))."""
    return np.array([column.searchsorted(values, side) for column in columns.T])


def compute_net_benefits(
    outcomes: Outcomes, class_index: int, prevalence: float, balanced_risk: Sequence[float] = ()
) -> dict[str, np.ndarray]:
    """Return each strategy's net benefit for one class at THRESHOLDS, which apply to the risk.

    Args:
        outcomes: With probabilities under equal class priors.
        class_index: Index of the positive class.
        prevalence: Of the positive class. The probabilities are corrected to it.
        balanced_risk: Each case's risk at a prevalence of 0.5, if `outcomes` merges classes.
    """
    is_positive = outcomes.labels == class_index
    odds = THRESHOLDS / (1 - THRESHOLDS)
    class_counts = np.bincount(outcomes.labels, minlength=outcomes.class_count)
    risk = adjust_to_prevalence(
        np.array(
            balanced_risk
            or compute_balanced_risk(outcomes.probabilities, class_counts, [class_index])
        ),
        prevalence,
    )

    def compute_net_benefit(is_referred: np.ndarray) -> np.ndarray:
        return (
            prevalence * is_referred[is_positive].mean(0)
            - (1 - prevalence) * is_referred[~is_positive].mean(0) * odds
        )

    return {
        "Model, by risk": compute_net_benefit(risk[:, None] >= THRESHOLDS),
        "Model, by predicted class": compute_net_benefit(outcomes.predicted == class_index),
        "Refer all": compute_net_benefit(np.ones(len(is_positive))),
        "Refer none": compute_net_benefit(np.zeros(len(is_positive))),
    }


def _compute_limits(draws: np.ndarray) -> np.ndarray:
    lower = np.quantile(draws[0], 0.025, axis=0)
    upper = np.quantile(draws[1], 0.975, axis=0)
    return np.stack([lower, upper])
