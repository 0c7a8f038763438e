"""The report's plots. Each is drawn once, for both the page and the manuscript files."""

from collections.abc import Callable, Iterator
from functools import partial

from fewsight.evaluation.scores import Scores
from fewsight.report.charts import counts, curves, flow
from fewsight.report.charts.canvas import Chart
from fewsight.report.context import ReportContext

TASK_PLOTTERS = {
    "confusion": counts.plot_confusion_matrix,
    "roc": curves.plot_roc,
    "precision-recall": curves.plot_precision_recall,
    "calibration": curves.plot_calibration,
    "decision-curve": curves.plot_decision_curve,
    "subgroups": counts.plot_subgroups,
}


def list_charts(
    scores: Scores, context: ReportContext
) -> Iterator[tuple[str, Callable[[], Chart | None]]]:
    """Yield each plot's name and its function, which returns None if the plot is undefined."""
    for suffix, task_scores, task_context in context.iter_endpoints(scores):
        for name, plot in TASK_PLOTTERS.items():
            yield name + suffix, partial(plot, task_scores, task_context)
    if not scores.figures:  # a multilabel task also gets each curve for all findings together
        yield "roc", partial(curves.plot_roc, scores, context)
        yield "precision-recall", partial(curves.plot_precision_recall, scores, context)
    yield "flow", partial(flow.plot_flow_diagram, scores, context)
