"""Selecting the ensemble's checkpoints from the validation curves of all trials."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from fewsight.config.fit import RuleName, SelectParams
from fewsight.errors import FewsightError
from fewsight.search.records import CheckpointRef, FailedTrial, SelectionRecord
from fewsight.search.selection_rules import (
    SELECTION_RULES,
    ValidationCurve,
    find_best_window,
    find_last_maximum,
    score_window,
)
from fewsight.search.trials import Trial

logger = logging.getLogger(__name__)

# The values are `select.rule` and `select.vote`. The keys are stored in selection.json.
BASELINE_RULES: dict[str, tuple[RuleName, bool]] = {
    "Best epoch, one model (first of ties)": ("first_best", False),
    "Best epoch, one model (last of ties)": ("best", False),
    "Window, one model": ("window", False),
    "Best epoch, vote": ("best", True),
    "Window, vote": ("window", True),
    "Last epoch, vote": ("last", True),
    "Lowest loss, vote": ("loss", True),
}


def select_checkpoints(
    curves: Mapping[int, ValidationCurve], rule: RuleName, window_size: int, vote: bool
) -> list[CheckpointRef]:
    """Select checkpoints by one rule.

    Args:
        curves: The validation curves, by trial number.
        rule: A key of `SELECTION_RULES`.
        window_size: The number of epochs in a window, for the "window" rule.
        vote: If true, return one checkpoint per trial. Otherwise return only the checkpoint with
            the highest score under the rule.
    """
    checkpoints = [
        (trial, SELECTION_RULES[rule](curves[trial], window_size)) for trial in sorted(curves)
    ]
    if vote:
        return checkpoints
    # Ties between trials are broken in the same direction as ties between epochs.
    checkpoints.sort(key=lambda checkpoint: checkpoint[::-1], reverse=rule == "first_best")
    scores = [
        _score_checkpoint(curves[trial], epoch, rule, window_size) for trial, epoch in checkpoints
    ]
    return [checkpoints[find_last_maximum(scores)]]


def build_selection_record(
    trials: Sequence[Trial],
    curves: Mapping[int, ValidationCurve],
    params: SelectParams,
    has_fixed_validation: bool,
) -> SelectionRecord:
    """Return the content of selection.json.

    It holds the ensemble's members, the baseline rules' members and each trial's selected epoch.

    Args:
        trials: Every trial, in order of number.
        curves: The validation curves of the trials that did not fail, by trial number.
        params: The `select` section.
        has_fixed_validation: All trials share one validation set, in place of rotating folds.

    Raises:
        FewsightError: If more than half of the trials failed.
    """
    failed: list[FailedTrial] = [
        {"number": trial.number, "reason": trial.failure} for trial in trials if trial.failure
    ]
    for failure in failed:
        logger.info("Trial %s is excluded: %s.", failure["number"], failure["reason"])
    if len(failed) > len(curves):
        raise FewsightError(
            f"{len(failed)} of {len(trials)} trials failed, too many for an ensemble. "
            "Lower the learning rate, space.rate, in the recipe's section."
        )
    epoch_by_trial = dict(select_checkpoints(curves, params.rule, params.window, vote=True))
    windows = {
        number: find_best_window(curve.accuracy, params.window) for number, curve in curves.items()
    }
    return {
        "rule": params.rule,
        "window": params.window,
        "vote": params.vote,
        "validation": "fixed" if has_fixed_validation else "folds",
        "folds": len({tuple(trial.validation) for trial in trials}),
        "members": select_checkpoints(curves, params.rule, params.window, params.vote),
        "rivals": {
            name: select_checkpoints(curves, rule, params.window, vote)
            for name, (rule, vote) in BASELINE_RULES.items()
        },
        "failed": failed,
        "trials": [
            {
                "number": number,
                "settings": trials[number].settings,
                "accuracy": list(curve.accuracy),
                "loss": list(curve.loss),
                "window": [windows[number][0], windows[number][-1]]
                if params.rule == "window"
                else None,
                "pick": epoch_by_trial[number],
            }
            for number, curve in curves.items()
        ],
    }


def _score_checkpoint(
    curve: ValidationCurve, epoch: int, rule: RuleName, window_size: int
) -> float:
    if rule == "window":
        return score_window(
            [curve.accuracy[i] for i in find_best_window(curve.accuracy, window_size)]
        )
    return -curve.loss[epoch] if rule == "loss" else curve.accuracy[epoch]


def select_greedy_ensemble(candidates: np.ndarray, labels: np.ndarray, size: int) -> list[int]:
    """Run forward selection with replacement (Caruana et al. 2004) on a shared validation set.

    Each round adds the checkpoint that most lowers the log loss of the mean probabilities, since
    accuracy on a small set nearly always ties.

    Args:
        candidates: Probabilities of shape (checkpoints, images, classes).
        labels: Class indices of shape (images,).
        size: The number of rounds.

    Returns:
        The index of the checkpoint that each round added.
    """
    target_probabilities = candidates[:, np.arange(len(labels)), labels]  # (checkpoints, images)
    selected_indices: list[int] = []
    for _ in range(size):
        selected_indices.append(
            int(
                np.log(target_probabilities[selected_indices].sum(0) + target_probabilities + 1e-9)
                .mean(1)
                .argmax()
            )
        )
    return selected_indices
