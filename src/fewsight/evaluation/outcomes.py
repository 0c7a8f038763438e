"""A model's predictions for labelled images, as arrays."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from fewsight.tasks.metrics import select_most_voted


@dataclass(frozen=True, kw_only=True)
class Outcomes:
    """Labels and predictions of n images or cases."""

    labels: np.ndarray  # (n,) class indices
    predicted: np.ndarray  # (n,) the deployed decision, which need not be the most probable class
    probabilities: np.ndarray  # (n, class_count)
    groups: np.ndarray  # (n,) the split group of one or more patients, which is the bootstrap unit

    @property
    def class_count(self) -> int:
        """The number of classes, including those with no image."""
        return self.probabilities.shape[1]

    @property
    def group_count(self) -> int:
        """The number of distinct split groups."""
        return len(np.unique(self.groups))

    def select_rows(self, selection: np.ndarray) -> Self:
        """Return the rows in `selection`, a boolean mask or an array of indices."""
        return type(self)(**{name: values[selection] for name, values in vars(self).items()})

    def pool_by_key(
        self,
        unit_keys: Iterable[Hashable],
        severity: np.ndarray,
        is_ungradable: np.ndarray | bool = False,
    ) -> Self:
        """Return one outcome for each unit (a patient, an eye), by its most severe image.

        The label and the prediction are each the most severe of the images', and among equally
        severe classes the most frequent. The probabilities are those of the image with the highest
        expected severity, or the mean if all classes are equally severe.

        Args:
            unit_keys: The unit of each image.
            severity: Shape (class_count,), integers.
            is_ungradable: Shape (n,). The prediction of such an image is a deliberate error, so in
                a positive unit it counts as the least severe class.
        """
        unit_indices = encode_keys(unit_keys)
        first_indices = np.unique(unit_indices, return_index=True)[1]
        votes, label_counts, probability_sum = np.zeros((3, len(first_indices), self.class_count))
        np.add.at(label_counts, (unit_indices, self.labels), 1)
        labels = _keep_most_severe(label_counts, severity).argmax(axis=1)
        is_missed = is_ungradable & (severity[labels[unit_indices]] > severity.min())
        predicted = np.where(is_missed, severity.argmin(), self.predicted)
        image_probabilities = self.probabilities.copy()
        image_probabilities[is_missed] = np.eye(self.class_count)[severity.argmin()]
        np.add.at(votes, (unit_indices, predicted), 1)
        np.add.at(probability_sum, unit_indices, image_probabilities)
        mean_probabilities = probability_sum / votes.sum(axis=1, keepdims=True)
        probabilities = mean_probabilities
        if np.ptp(severity):
            order = np.argsort(-(image_probabilities @ severity), kind="stable")
            probabilities = image_probabilities[
                order[np.unique(unit_indices[order], return_index=True)[1]]
            ]
        return type(self)(
            labels=labels,
            predicted=select_most_voted(_keep_most_severe(votes, severity), mean_probabilities),
            probabilities=probabilities,
            groups=self.groups[first_indices],
        )


def _keep_most_severe(counts: np.ndarray, severity: np.ndarray) -> np.ndarray:
    max_severity = np.where(counts > 0, severity, -1).max(axis=1, keepdims=True)
    return np.where(severity == max_severity, counts, 0)


def encode_keys(keys: Iterable[Hashable]) -> np.ndarray:
    """Return an integer code for each key, numbered in order of first appearance."""
    codes: dict[Hashable, int] = {}
    return np.array([codes.setdefault(key, len(codes)) for key in keys], dtype=int)
