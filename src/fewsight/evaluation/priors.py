"""Convert a model's probabilities, which assume equal class priors, to risks at a prevalence."""

from collections.abc import Sequence

import numpy as np

PSEUDOCOUNT = 1e-9  # gives equal weights if the positive or negative classes have no case


def compute_balanced_risk(
    probabilities: np.ndarray, class_counts: np.ndarray, positive_classes: Sequence[int]
) -> np.ndarray:
    """Return each case's probability of any positive class at a prevalence of 0.5.

    Args:
        probabilities: Shape (case_count, class_count), under equal class priors.
        class_counts: Shape (class_count,). They set the class proportions among the positive
            classes and among the negative classes.
        positive_classes: Class indices. At least one class must be negative.
    """
    is_positive = np.isin(np.arange(len(class_counts)), positive_classes)
    weights = class_counts + PSEUDOCOUNT
    positive = np.average(probabilities[:, is_positive], axis=1, weights=weights[is_positive])
    negative = np.average(probabilities[:, ~is_positive], axis=1, weights=weights[~is_positive])
    return positive / (positive + negative)


def adjust_to_prevalence(balanced_risk: np.ndarray, prevalence: float) -> np.ndarray:
    """Return the risks at `prevalence`, by Bayes' rule, from those at a prevalence of 0.5."""
    positive = prevalence * balanced_risk
    return positive / (positive + (1 - prevalence) * (1 - balanced_risk))
