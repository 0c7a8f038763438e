"""Data issues: the errors, warnings and notes that the data checks report."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from fewsight.errors import FewsightError
from fewsight.text.names import pluralize

logger = logging.getLogger(__name__)

IssueLevel = Literal["error", "warning", "note"]


@dataclass(frozen=True, kw_only=True)
class DataIssue:
    """One result of a data check. Only `paths` may name a file or patient, never `message`."""

    kind: str
    level: IssueLevel
    message: str
    paths: list[str] = field(default_factory=list)


def add_file_issue(
    issues: list[DataIssue],
    kind: str,
    noun: str,
    description: str,
    paths: Iterable[str],
    level: IssueLevel = "warning",
) -> None:
    """Append an issue such as "3 images excluded." to `issues`, unless `paths` is empty.

    Args:
        issues: The list to append to.
        kind: The issue's stored identifier.
        noun: What each path is, in the singular.
        description: The text that follows the count.
        paths: The affected files or rows.
        level: The severity.
    """
    if paths := list(paths):
        message = f"{pluralize(len(paths), noun)} {description}."
        issues.append(DataIssue(kind=kind, level=level, message=message, paths=paths))


def format_data_issue(issue: DataIssue, max_paths: int) -> str:
    """Return the issue's message, followed by up to `max_paths` of its paths."""
    omitted_count = len(issue.paths) - max_paths
    overflow_lines = (
        [f"and {omitted_count:,} more (`fewsight check` lists them all)"]
        if omitted_count > 0
        else []
    )
    return "\n  ".join([issue.message, *issue.paths[:max_paths], *overflow_lines])


def log_data_issues(issues: Iterable[DataIssue], max_paths: int = 3) -> None:
    """Log the warnings and notes among `issues`, each with up to `max_paths` paths."""
    for issue in issues:
        if issue.level == "warning":
            logger.warning(format_data_issue(issue, max_paths))
        elif issue.level == "note":
            logger.info("note: %s", format_data_issue(issue, max_paths))


def raise_on_errors(issues: Iterable[DataIssue], max_paths: int = 20) -> None:
    """Raise a `FewsightError` that lists the errors among `issues`, if there are any."""
    if errors := [
        format_data_issue(issue, max_paths) for issue in issues if issue.level == "error"
    ]:
        raise FewsightError("\n".join(errors))
