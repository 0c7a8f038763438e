"""Balanced accuracy of predicted labels, for any task and without probabilities."""

from collections.abc import Iterable, Iterator

import numpy as np

from fewsight.evaluation.intervals import Bootstrap, Estimate, average_estimates
from fewsight.evaluation.outcomes import Outcomes, encode_keys
from fewsight.tasks.multilabel import UNKNOWN


class Agreement:
    """Scores predicted labels against fixed targets.

    Targets and predictions have shape (case_count,), or (case_count, finding_count) for a
    multilabel task, whose estimates are the mean over its findings.
    """

    def __init__(self, targets: np.ndarray, groups: Iterable[str]) -> None:
        self._targets = targets
        self._groups = encode_keys(groups)

    def estimate_balanced_accuracy(self, predicted: np.ndarray) -> Estimate | None:
        """Return the balanced accuracy of `predicted`, or None if no target is known."""
        return average_estimates(
            [
                bootstrap.estimate_balanced_accuracy(predicted_column)
                for bootstrap, predicted_column in self._iter_label_columns(predicted, predicted)
            ]
        )

    def estimate_paired_difference(self, before: np.ndarray, after: np.ndarray) -> Estimate | None:
        """Return the balanced accuracy of `after` minus that of `before`."""
        return average_estimates(
            [
                bootstrap.estimate_paired_difference(predicted_column)
                for bootstrap, predicted_column in self._iter_label_columns(before, after)
            ]
        )

    def _iter_label_columns(
        self, first: np.ndarray, second: np.ndarray
    ) -> Iterator[tuple[Bootstrap, np.ndarray]]:
        """Yield, per label column, a bootstrap of `first` and the matching rows of `second`."""
        columns = (labels.reshape(len(labels), -1).T for labels in (self._targets, first, second))
        for targets, first_column, second_column in zip(*columns, strict=True):
            if (is_known := targets != UNKNOWN).any():
                outcomes = Outcomes(
                    labels=targets,
                    predicted=first_column,
                    probabilities=first_column,
                    groups=self._groups,
                )
                yield Bootstrap(outcomes.select_rows(is_known)), second_column[is_known]
