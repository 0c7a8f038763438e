"""Selection of a study's task from its labels and options."""

import re
from collections.abc import Sequence

from fewsight.config.data import DataParams
from fewsight.config.schema import suggest_closest_match
from fewsight.dataset.case import Case
from fewsight.dataset.issues import DataIssue
from fewsight.errors import FewsightError
from fewsight.tasks import MulticlassTask, MultilabelTask, OrdinalTask, Task
from fewsight.tasks.multiclass import is_healthy_name
from fewsight.text.names import find_matching_name, format_truncated_list, normalize_label

_SEVERITY_PATTERNS = ("mild|early", "moderate|intermediate", "severe|advanced|late", "prolif|^pdr")


def infer_task(cases: Sequence[Case], params: DataParams, issues: list[DataIssue]) -> Task:
    """Return the multiclass, ordinal or multilabel task that `params` and the labels define.

    Args:
        cases: The cases whose labels define the classes.
        params: Provides `classes`, `grades`, `findings` and `positive`.
        issues: The list to append a note to, if the classes look ordinal.
    """
    if params.archive and params.findings:
        return MultilabelTask(params.findings)
    if params.findings:
        names = list(dict.fromkeys(name for case in cases for name in case.findings))
        configured = [
            name
            for configured_name in params.findings
            if (name := find_matching_name(names, configured_name))
        ]
        return MultilabelTask(list(dict.fromkeys(configured + sorted(names))))
    classes = list(map(normalize_label, params.classes)) or sorted(
        {case.label for case in cases} - {""}
    )
    if params.grades:
        grades = list(map(normalize_label, params.grades))
        if unknown_labels := [name for name in classes if name not in grades]:
            raise FewsightError(
                f"The labels {format_truncated_list(unknown_labels)} are not among the grades "
                f"{format_truncated_list(grades, 12)}. Add them to --grades, or use --relabel or "
                "--drop-label."
            )
        task: Task = OrdinalTask(grades, resolve_positive_classes(grades, params.positive))
        if task.positive and task.positive != grades[-len(task.positive) :]:
            raise FewsightError(
                f"--positive must be a grade and all those above it, not {','.join(task.positive)}."
            )
        return task
    if list_labels := [name for name in classes if re.search("[;|]", name)]:
        raise FewsightError(
            f'Labels such as "{list_labels[0]}" seem to list several findings. Name their column '
            "with --findings, or give that label another name with --relabel."
        )
    if order := _infer_grade_order(classes):
        message = f"The classes look like grades. If they are, pass --grades '{','.join(order)}'."
        issues.append(DataIssue(kind="grades", level="note", message=message))
    return MulticlassTask(classes, resolve_positive_classes(classes, params.positive))


def resolve_positive_classes(classes: list[str], configured: Sequence[str]) -> list[str]:
    """Return the `configured` positive classes, in the spelling and order of `classes`.

    Raises:
        FewsightError: If a name is not a class, or every class is positive.
    """
    for name in configured:
        if not find_matching_name(classes, name):
            raise FewsightError(
                f'--positive: there is no class "{name}". {suggest_closest_match(name, classes)}'
            )
    positive_classes = {find_matching_name(classes, name) for name in configured}
    if configured and len(positive_classes) == len(classes):
        raise FewsightError("--positive names every class. Omit those that are not disease.")
    return [name for name in classes if name in positive_classes]


def _infer_grade_order(classes: list[str]) -> list[str] | None:
    """Return `classes` in severity order if they look ordinal, as R0, R1, R2 or mild, severe do."""
    number_matches = [re.fullmatch(r"(\D*)(\d)", name.lower()) for name in classes]
    if all(number_matches) and len({match[1] for match in number_matches if match}) == 1:
        return classes if len(classes) > 2 else None

    def get_severity_rank(name: str) -> int | None:
        ranks = (
            index
            for index, pattern in enumerate(_SEVERITY_PATTERNS, 1)
            if re.search(pattern, name.lower())
        )
        return next(ranks, 0 if is_healthy_name(name, is_binary=True) else None)

    ranks = {get_severity_rank(name): name for name in classes}
    has_distinct_ranks = len(ranks) == len(classes) > 2 and None not in ranks
    return (
        [ranks[index] for index in range(len(_SEVERITY_PATTERNS) + 1) if index in ranks]
        if has_distinct_ranks
        else None
    )
