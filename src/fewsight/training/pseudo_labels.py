"""Pseudo-labels for unlabelled images, from teachers trained on the labelled ones."""

from collections.abc import Sequence

import numpy as np

from fewsight.dataset.case import Case
from fewsight.errors import FewsightError
from fewsight.tasks import Task
from fewsight.training.fixed_hyperparameters import fit_members
from fewsight.training.recipe import PseudoLabels, Recipe, Weights

MIN_MARGIN = 0.3  # of the teachers' mean probability over the runner-up class
MIN_CLASS_RATIO = 0.5  # a class's pseudo-label count over the largest class's


def generate_pseudo_labels(
    recipe: Recipe,
    task: Task,
    labelled: Sequence[Case],
    unlabelled: Sequence[Case],
    initialisation: Weights,
    seed: int,
) -> PseudoLabels:
    """Train teachers on `labelled`, and return their confident predictions on `unlabelled`."""
    if not unlabelled:
        return []
    try:
        teachers = fit_members(recipe, task, labelled, initialisation, inner_steps=False, seed=seed)
    except FloatingPointError as error:
        raise FewsightError(f"Pseudo-labelling failed: {error}. Lower tokens.space.rate.") from None
    probabilities = task.compute_probabilities(
        recipe.predict_member_logits(teachers, unlabelled)
    ).numpy()
    return [
        (unlabelled[index], int(probabilities[0, index].argmax()))
        for index in select_confident_indices(probabilities)
    ]


def select_confident_indices(probabilities: np.ndarray) -> np.ndarray:
    """Return the indices of images on which all teachers agree with a clear margin.

    A class that is rare among them is dropped, because its few pseudo-labels are mostly wrong. The
    rest then make training imbalanced, which the ensemble's logit bias corrects.

    Args:
        probabilities: Shape (teachers, images, classes).
    """
    predictions = probabilities.argmax(2)
    sorted_means = np.sort(probabilities.mean(0))
    indices = np.flatnonzero(
        (predictions == predictions[0]).all(0)
        & (sorted_means[:, -1] - sorted_means[:, -2] >= MIN_MARGIN)
    )
    counts = np.bincount(predictions[0, indices], minlength=probabilities.shape[2])
    return indices[counts[predictions[0, indices]] >= MIN_CLASS_RATIO * counts.max()]
