"""The result of an evaluation, in the Python API."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import pandas as pd

from fewsight.config.schema import suggest_closest_match
from fewsight.errors import FewsightError
from fewsight.evaluation import tables
from fewsight.evaluation.comparison import HEADER, compare_predictions, get_grader_rows
from fewsight.evaluation.records import MetricsRecord
from fewsight.evaluation.scores import Scores
from fewsight.files import write_text
from fewsight.outputs import check_replaceable
from fewsight.report.charts import list_charts
from fewsight.report.context import ReportContext
from fewsight.report.page import REPORT_SIGNATURE, render_report, write_evaluation
from fewsight.report.tables import build_report_tables

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class TrainedModel(Protocol):
    """The main methods of `fewsight.api.Model`, which imports this module."""

    def predict(self, images: Any) -> pd.DataFrame:
        """Return one row of predictions per case in `images`."""

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model to `path` as an ONNX file."""


@dataclass(frozen=True, repr=False)
class Result:
    """The test result that `cross_validate` and `Model.evaluate` return.

    Attributes:
        model: The evaluated model. After cross-validation, the model fitted on all patients.
        scores: The predictions and metrics.
        context: The dataset and the other inputs of the report.
        background_auroc: The AUROC of the shortcut check, if it ran.
    """

    model: TrainedModel
    scores: Scores
    context: ReportContext
    background_auroc: float | None = None

    @property
    def metrics(self) -> MetricsRecord:
        """The metrics and their 95% intervals, as in a project's metrics.json."""
        design = self.context.dataset.design
        return tables.build_metrics(
            self.scores, design, self.background_auroc, self.context.positive
        )

    @property
    def predictions(self) -> pd.DataFrame:
        """One row per tested case, as in a project's predictions.csv."""
        header, *rows = tables.build_prediction_table(self.scores, self.context.dataset.folds)
        return pd.DataFrame(rows, columns=header)

    def figure(self, name: str) -> Figure:
        """Return one of the report's plots as a Matplotlib figure.

        Args:
            name: The file's name in a project's figures/, without its extension, such as "roc".

        Raises:
            FewsightError: If `name` is unknown, or the test set leaves the plot undefined.
        """
        plotters = dict(list_charts(self.scores, self.context))
        if name not in plotters:
            raise FewsightError(
                f'There is no figure "{name}". {suggest_closest_match(name, plotters)}'
            )
        if not (chart := plotters[name]()):
            raise FewsightError(f'These cases are too few, or too alike, for the figure "{name}".')
        return chart.figure

    def table(self, name: str) -> pd.DataFrame:
        """Return one of the report's tables.

        Args:
            name: The file's name in a project's tables/, without its extension, such as "cohort".

        Raises:
            FewsightError: If `name` is unknown.
        """
        by_name = build_report_tables(self.scores, self.context)
        if name not in by_name:
            raise FewsightError(
                f'There is no table "{name}". {suggest_closest_match(name, by_name)}'
            )
        return pd.DataFrame(by_name[name][1:], columns=by_name[name][0])

    def compare(
        self, other: Result | str | None = None, positive: Sequence[str] = (), width: float = 10
    ) -> pd.DataFrame:
        """Return paired differences in percentage points, as `fewsight compare` does.

        Args:
            other: Another result on the same cases, or the label sheet's column of a human
                grader. If None, the intervals are those of this result alone.
            positive: The classes of a binary endpoint. If empty, all classes are compared.
            width: The target interval width for the column `more_patients`.
        """
        first: Any = self.predictions.to_dict("records")
        second: Any = (
            get_grader_rows(first, other)
            if isinstance(other, str)
            else other and other.predictions.to_dict("records")
        )
        return pd.DataFrame(
            compare_predictions(first, second, [*map(str, positive)], width), columns=HEADER
        )

    def save(self, folder: str | PathLike[str]) -> None:
        """Write both reports, the figures and tables, metrics.json and predictions.csv.

        Args:
            folder: The output directory.
        """
        write_evaluation(Path(folder), self.scores, self.context, self.metrics)

    def report(self, path: str | PathLike[str], shareable: bool = False) -> None:
        """Write the HTML report.

        Args:
            path: The output file.
            shareable: Whether to omit all images, file names and ids.
        """
        check_replaceable(Path(path), REPORT_SIGNATURE, "a fewsight report")
        write_text(Path(path), render_report(self.scores, self.context, shareable))

    def __repr__(self) -> str:
        return tables.format_score_summary(self.scores, self.context.dataset.design)
