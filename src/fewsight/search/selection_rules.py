"""Rules that select one checkpoint from a trial's validation curve.

The window rule is from Rashidisabet et al., "Generalizable AI-based glaucoma prediction via a
stable model selection method". Ties go to the later window and the later epoch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf, sqrt
from statistics import fmean

from fewsight.config.fit import MAX_WINDOW, RuleName


@dataclass(frozen=True)
class ValidationCurve:
    """Validation balanced accuracy (a fraction) and loss after each epoch."""

    accuracy: Sequence[float]
    loss: Sequence[float]


def score_window(window: Sequence[float]) -> float:
    """Return the mean of the accuracies in `window` minus their coefficient of variation."""
    mean = fmean(window)
    return mean - sqrt(fmean([(value - mean) ** 2 for value in window])) / mean if mean else -inf


def find_best_window(accuracy: Sequence[float], window_size: int) -> range:
    """Return the `window_size` consecutive epochs with the highest `score_window`."""
    window_size = min(window_size, len(accuracy))
    scores = [
        score_window(accuracy[i : i + window_size]) for i in range(len(accuracy) - window_size + 1)
    ]
    start = find_last_maximum(scores)
    return range(start, start + window_size)


def find_last_maximum(scores: Sequence[float]) -> int:
    """Return the last index of the maximum. Scores that differ only by rounding error are tied."""
    maximum = max(scores)
    return max(i for i, score in enumerate(scores) if score >= maximum - 1e-12)


def _select_epoch_in_best_window(curve: ValidationCurve, window_size: int) -> int:
    window = find_best_window(curve.accuracy, window_size)
    return window[find_last_maximum([curve.accuracy[epoch] for epoch in window])]


SELECTION_RULES: dict[RuleName, Callable[[ValidationCurve, int], int]] = {
    "window": _select_epoch_in_best_window,
    "best": lambda curve, _: find_last_maximum(curve.accuracy),
    "first_best": lambda curve, _: (
        len(curve.accuracy) - 1 - find_last_maximum(curve.accuracy[::-1])
    ),
    "last": lambda curve, _: len(curve.accuracy) - 1,
    "loss": lambda curve, _: find_last_maximum([-loss for loss in curve.loss]),
}


def find_selectable_epochs(curve: ValidationCurve) -> set[int]:
    """Return every epoch that some rule and window size selects now or after more epochs.

    A window that extends into later epochs can select only the maximum of a suffix of this curve.
    """
    epoch_count = len(curve.accuracy)
    window_sizes = range(1, min(MAX_WINDOW, epoch_count) + 1)
    suffix_maxima = {
        epoch_count - window_size + find_last_maximum(curve.accuracy[-window_size:])
        for window_size in window_sizes
    }
    return suffix_maxima | {
        rule(curve, window_size)
        for rule in SELECTION_RULES.values()
        for window_size in window_sizes
    }
