"""Scoring of every checkpoint selection rule, from stored per-image predictions."""

import numpy as np

from fewsight.search.checkpoint_selection import (
    BASELINE_RULES,
    select_checkpoints,
    select_greedy_ensemble,
)
from fewsight.search.selection_rules import ValidationCurve, find_best_window
from fewsight.tasks.metrics import compute_auroc, compute_balanced_accuracy, select_most_voted


def sample_validation(labels, size, rng):
    """Return the indices of `size` images per class, sampled without replacement."""
    classes = np.unique(labels)
    return np.concatenate([rng.choice(np.flatnonzero(labels == c), size, False) for c in classes])


def compute_curves(validation, labels):
    """Return each trial's validation curve.

    `validation` has shape (trials, epochs, images, classes). The sample is class-balanced, so its
    accuracy is the balanced accuracy.
    """
    accuracy = (validation.argmax(-1) == labels).mean(-1)
    loss = -np.log(validation[..., np.arange(len(labels)), labels] + 1e-12).mean(-1)
    return {
        n: ValidationCurve(accuracy[n].tolist(), loss[n].tolist()) for n in range(len(validation))
    }


def predict_majority_label(probabilities):
    """Return the majority label of `probabilities`, shape (members, images, classes)."""
    votes = np.eye(probabilities.shape[2])[probabilities.argmax(2)].sum(0)
    return select_most_voted(votes, probabilities.mean(0))


def score_rules(validation, labels, test, averaged, targets, width):
    """Return test accuracy and AUC by rule. `averaged` is `test` for window-averaged weights."""
    curves = compute_curves(validation, labels)
    members = {
        name: np.stack(
            [
                test[checkpoint]
                for checkpoint in select_checkpoints(curves, rule, width, use_ensemble)
            ]
        )
        for name, (rule, use_ensemble) in BASELINE_RULES.items()
    }
    selected = select_greedy_ensemble(
        validation.reshape(-1, *validation.shape[2:]), labels, len(curves)
    )
    members["Greedy ensemble selection"] = test.reshape(-1, *test.shape[2:])[selected]
    if averaged.size:
        starts = [find_best_window(curve.accuracy, width).start for curve in curves.values()]
        members["Window's mean weights, vote"] = averaged[list(curves), starts]
    return {
        name: (
            compute_balanced_accuracy(targets, predict_majority_label(probabilities)),
            compute_auroc(targets, probabilities.mean(0)),
        )
        for name, probabilities in members.items()
    }
