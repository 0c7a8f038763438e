"""Point estimates of metrics on integer labels. A metric left undefined is None."""

from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

CONFIDENCE_BIN_COUNT = 10


def select_most_voted(votes: Any, preference: Any) -> Any:
    """Return the argmax of `votes` along the last axis of an array or tensor.

    `preference`, from 0 to 1, only breaks ties.
    """
    return (votes + preference / 2).argmax(-1)


def compute_confusion_matrix(
    labels: np.ndarray, predicted: np.ndarray, num_classes: int
) -> np.ndarray:
    """Return counts indexed by (actual class, predicted class)."""
    return np.bincount(labels * num_classes + predicted, minlength=num_classes**2).reshape(
        num_classes, num_classes
    )


def compute_balanced_accuracy(labels: ArrayLike, predicted: ArrayLike) -> float:
    """Return the mean sensitivity over the classes present in `labels`."""
    labels = np.asarray(labels)
    predicted = np.asarray(predicted)
    return fmean((predicted[labels == k] == k).mean() for k in np.unique(labels))


def compute_kappa(
    labels: ArrayLike, predicted: ArrayLike, weights: np.ndarray | None = None
) -> Any:
    """Return quadratic weighted kappa for each column of `weights`, or NaN without variance."""
    actual = np.asarray(labels, float)
    predictions = np.asarray(predicted, float)
    weights = np.ones(len(actual)) if weights is None else weights
    actual_mean, predicted_mean, mean_squares, disagreement = (
        np.stack([actual, predictions, actual**2 + predictions**2, (actual - predictions) ** 2])
        @ weights
        / weights.sum(0)
    )
    chance_disagreement = mean_squares - 2 * actual_mean * predicted_mean
    return 1 - disagreement / np.where(chance_disagreement > 1e-6, chance_disagreement, np.nan)


def compute_auroc(labels: ArrayLike, probabilities: ArrayLike) -> float | None:
    """Return the mean one-vs-rest AUROC over the classes present, or None with fewer than two."""
    labels = np.asarray(labels)
    probabilities = np.asarray(probabilities)
    present = np.unique(labels)
    if len(present) < 2:
        return None
    weights = np.ones((len(labels), 1))
    return fmean(
        compute_placement_values(probabilities[:, k], labels == k, weights).mean() for k in present
    )


def compute_placement_values(
    scores: np.ndarray, positive: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the weighted fraction of negatives that each positive outranks, ties as half.

    Args:
        scores: Shape (cases,).
        positive: Boolean, shape (cases,).
        weights: Shape (cases, columns).

    Returns:
        Shape (positives, columns).
    """
    negatives = np.flatnonzero(~positive)
    negatives = negatives[np.argsort(scores[negatives], kind="stable")]
    below = np.zeros((len(negatives) + 1, weights.shape[1]), weights.dtype)
    np.cumsum(weights[negatives], axis=0, out=below[1:])
    negative_scores = scores[negatives]
    positive_scores = scores[positive]
    outranked = (
        below[negative_scores.searchsorted(positive_scores, "left")]
        + below[negative_scores.searchsorted(positive_scores, "right")]
    )
    return outranked / (2 * below[-1])


def compute_roc_curve(scores: np.ndarray, positive: np.ndarray) -> list[tuple[float, float]]:
    """Return the vertices of the ROC curve, as (false positive rate, sensitivity)."""
    rank = np.unique(-scores, return_inverse=True)[1]
    steps = np.stack([np.bincount(rank, ~positive), np.bincount(rank, positive)], axis=1)
    is_corner = steps[:-1, 0] * steps[1:, 1] != steps[:-1, 1] * steps[1:, 0]
    corners = steps.cumsum(axis=0)[np.append(is_corner, True)] / steps.sum(axis=0)
    return [(0.0, 0.0), *((x, y) for x, y in corners.tolist())]


def compute_squared_errors(labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return each case's Brier score: 0 to 1 for two classes, as is usual, and 0 to 2 for more."""
    num_classes = probabilities.shape[1]
    errors = ((probabilities - np.eye(num_classes)[labels]) ** 2).sum(axis=1)
    return errors / 2 if num_classes == 2 else errors


def compute_brier_score(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """Return the mean of `compute_squared_errors`."""
    return float(compute_squared_errors(labels, probabilities).mean())


def get_confidence(probabilities: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return each case's probability of its `predicted` class, which need not be the highest."""
    return probabilities[np.arange(len(predicted)), predicted]


def bin_confidence(confidence: np.ndarray) -> np.ndarray:
    """Return the index of each confidence among CONFIDENCE_BIN_COUNT equal bins."""
    return np.minimum((confidence * CONFIDENCE_BIN_COUNT).astype(int), CONFIDENCE_BIN_COUNT - 1)


def compute_calibration_error(
    labels: np.ndarray, probabilities: np.ndarray, predicted: np.ndarray
) -> float:
    """Return the expected calibration error (ECE) of the `predicted` class's probability."""
    confidence = get_confidence(probabilities, predicted)
    gaps = (predicted == labels) - confidence
    return float(np.abs(np.bincount(bin_confidence(confidence), gaps)).sum() / len(labels))
