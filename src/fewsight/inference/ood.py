"""Out-of-distribution (OOD) detection by a Mahalanobis distance with covariance shrinkage."""

from collections.abc import Sequence
from typing import Any

import numpy as np

SHRINKAGE = 0.5  # towards a scaled identity matrix, since there are fewer images than features
FOLD_COUNT = 5
# With 5 folds of 20 patients, scores are 0.3 standard deviations above those of new patients.
REFERENCE_FOLD_COUNT = 20
RADIUS_MARGIN = 1.25  # multiplies the 97.5th percentile of the out-of-fold distances


def compute_ood_scores(descriptors: Any, centre: Any, whitening: Any) -> Any:
    """Return the OOD score of each image, shape (images,). A score above 1 is OOD.

    Args:
        descriptors: An array or tensor of shape (images, features).
        centre: Shape (features,), from `fit_ood_detector`.
        whitening: Shape (features, features), from `fit_ood_detector`.
    """
    return compute_row_norms((descriptors - centre) @ whitening)


def compute_row_norms(rows: Any) -> Any:
    """Return the L2 norm of each row of a two-dimensional array or tensor."""
    return (rows**2).sum(1) ** 0.5


def fit_ood_detector(
    descriptors: np.ndarray, groups: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre and whitening matrix for `compute_ood_scores`.

    In-sample distances are smaller than those of new images, so the threshold is set from the
    out-of-fold distances, with folds split by patient.

    Args:
        descriptors: The training images' descriptors, shape (images, features).
        groups: The patient group of each image.
    """
    radius = _compute_radius(_compute_out_of_fold_distances(descriptors, groups, FOLD_COUNT))
    centre, covariance = _fit_gaussian(descriptors)
    return centre, np.linalg.inv(np.linalg.cholesky(covariance)).T / radius


def compute_out_of_fold_scores(descriptors: np.ndarray, groups: Sequence[str]) -> np.ndarray:
    """Return the score that each training image would get as a new patient's, shape (images,).

    The arguments are those of `fit_ood_detector`.
    """
    radius = _compute_radius(_compute_out_of_fold_distances(descriptors, groups, FOLD_COUNT))
    return _compute_out_of_fold_distances(descriptors, groups, REFERENCE_FOLD_COUNT) / radius


def fit_site_ood_reference(whitened: np.ndarray, groups: Sequence[str]) -> np.ndarray:
    """Return a new site's centre followed by its radius, shape (features + 1,).

    A few images cannot justify a new covariance or a smaller radius, so the radius is at least 1.

    Args:
        whitened: The site's whitened descriptors, shape (images, features).
        groups: The patient group of each image.
    """
    radius = _compute_radius(compute_site_distances(whitened, groups))
    return np.array([*whitened.mean(0), max(1.0, radius)], np.float32)


def compute_site_distances(whitened: np.ndarray, groups: Sequence[str]) -> np.ndarray:
    """Return each image's distance from the centre of the other patients, shape (images,).

    The arguments are those of `fit_site_ood_reference`.
    """
    group_indices = np.unique(groups, return_inverse=True)[1]
    group_sums = np.zeros((group_indices.max() + 1, whitened.shape[1]))
    np.add.at(group_sums, group_indices, whitened)
    other_counts = len(whitened) - np.bincount(group_indices)
    other_centres = (group_sums.sum(0) - group_sums) / other_counts[:, None]
    return compute_row_norms(whitened - other_centres[group_indices])


def _compute_out_of_fold_distances(
    descriptors: np.ndarray, groups: Sequence[str], fold_count: int
) -> np.ndarray:
    group_indices = np.unique(groups, return_inverse=True)[1]
    if group_indices.max() >= 2:
        folds = group_indices % fold_count
    else:
        folds = np.arange(len(group_indices)) % fold_count
    distances = np.empty(len(descriptors))
    for in_fold in (folds == fold for fold in np.unique(folds)):
        # A covariance needs two images. With fewer, the distances are in-sample and every new
        # image is OOD, which is the conservative outcome.
        train = descriptors[~in_fold] if (~in_fold).sum() >= 2 else descriptors
        centre, covariance = _fit_gaussian(train)
        offsets = descriptors[in_fold] - centre
        # One solve is several times faster than the whitening matrix, and gives the same distances.
        distances[in_fold] = np.sqrt((offsets * np.linalg.solve(covariance, offsets.T).T).sum(1))
    return distances


def _compute_radius(out_of_fold_distances: np.ndarray) -> float:
    return max(RADIUS_MARGIN * float(np.quantile(out_of_fold_distances, 0.975)), 1e-9)


def _fit_gaussian(descriptors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the shrunk covariance of `descriptors` (images, features)."""
    descriptors = descriptors.astype(np.float64)
    centre = descriptors.mean(0)
    offsets = descriptors - centre
    covariance = offsets.T @ offsets / len(descriptors)
    shrinkage_target = np.eye(len(centre)) * (covariance.diagonal().mean() + 1e-9)
    return centre, (1 - SHRINKAGE) * covariance + SHRINKAGE * shrinkage_target
