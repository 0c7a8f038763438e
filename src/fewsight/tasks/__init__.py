"""Prediction tasks, with the loss, decision rule, calibration and metrics of each."""

from fewsight.tasks.multiclass import MulticlassTask
from fewsight.tasks.multilabel import MultilabelTask
from fewsight.tasks.ordinal import OrdinalTask
from fewsight.tasks.task import Task

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (MulticlassTask, OrdinalTask, MultilabelTask)
}
