"""Parsing of multilabel findings: a boolean column per finding, or one column that lists them."""

import re
from collections.abc import Iterable

from fewsight.errors import FewsightError
from fewsight.text.names import normalize_label, normalize_name, normalize_whitespace

_TRUE_VALUES = (
    "1 y yes true t x + ✓ ✔ present positive pos ja j oui si sí sì sim wahr vrai verdadero"
)
_FALSE_VALUES = "0 n no false f absent negative neg none nein non nee não falsch faux falso"
_UNKNOWN_VALUES = (
    "",
    "?",
    "na",
    "n/a",
    "n.a",
    "nan",
    "null",
    "unknown",
    "ungradable",
    "not assessed",
)
_NO_FINDING_VALUES = ("none", "normal", "healthy", "no finding", "no findings", "nil")
_BOOLEANS = dict.fromkeys(_TRUE_VALUES.split(), True) | dict.fromkeys(_FALSE_VALUES.split(), False)


def merge_findings(values: Iterable[bool | None]) -> bool | None:
    """Return the three-valued OR of several observations of one finding.

    Args:
        values: True for present, False for absent and None for unknown.

    Returns:
        True if any value is True, False if every value is False, and otherwise None.
        With no values, the result is None.
    """
    distinct = set(values)
    if True in distinct:
        return True
    return False if distinct == {False} else None


def parse_boolean(cell: str) -> bool | None:
    """Return the boolean that `cell` represents, or None if it is empty or unrecognised."""
    return _BOOLEANS.get(normalize_name(normalize_label(cell)))


def is_finding_list(cells: Iterable[str]) -> bool:
    """Return whether a column's `cells` hold names of findings, rather than booleans."""
    values = {normalize_name(cell) for cell in cells}
    values -= {*_UNKNOWN_VALUES, *_NO_FINDING_VALUES, "-"}
    has_name = any(
        parse_boolean(value) is None and re.search(r"[^\W\d]", value) for value in values
    )
    return has_name and not any(parse_boolean(value) for value in values)


def parse_finding_cell(cell: str, is_dash_negative: bool, location: str) -> bool | None:
    """Return whether a boolean cell marks its finding as present, or None if that is unknown.

    Args:
        cell: The cell's text.
        is_dash_negative: Whether a dash means absent, as in a column that uses "+" for present.
        location: The sheet, row and column, for error messages.

    Raises:
        FewsightError: If `cell` is neither a boolean nor a missing value.
    """
    if normalize_name(cell) in _UNKNOWN_VALUES:
        return None
    is_present = False if is_dash_negative and cell in "-−" else parse_boolean(cell)
    if is_present is None:
        raise FewsightError(
            f'{location}: "{cell}" is neither yes nor no. '
            "Write 1 or 0, or leave it empty if unknown."
        )
    return is_present


def parse_finding_list(cell: str) -> list[str] | None:
    """Return the names of the findings that `cell` lists, or None if they are unknown."""
    if normalize_name(cell) in _UNKNOWN_VALUES:
        return None
    names = (normalize_whitespace(name) for name in re.split(r"[;|,]", cell))
    return [name for name in names if name and normalize_name(name) not in _NO_FINDING_VALUES]
