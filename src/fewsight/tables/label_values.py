"""Label values that are not classes: split names, spreadsheet errors and "ungradable"."""

import re
from collections.abc import Collection
from typing import Literal

from fewsight.text.eyes import tokenize_name
from fewsight.text.names import normalize_name

_SPLITS_BY_NAME: dict[str, Literal["train", "test"]] = {
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
    **dict.fromkeys(("train", "training", "val", "valid", "validation", "dev"), "train"),
}
_IGNORED_TOKEN = re.compile(r"sets?|data(set)?|images?|imgs?|split|part|cohort|\d+|[a-z]")
_UNGRADABLE = re.compile(
    r"n[/.]?a\.?|nan|null|[-?.–]+|unknown|missing|excluded?|indeterminate|inconclusive|reject(ed)?"
    r"|(un|non|not)[\W_]?(grade?able|graded|readable|assessable|assessed|evaluable|classifiable)"
    r"|(poor|bad|low|insufficient|inadequate)[\W_]?(image[\W_])?quality"
)
_MISSING_VALUE_CODES = (8, 9, 88, 99, 999, 9999)


def parse_split_name(text: str) -> Literal["train", "test"] | None:
    """Return the split that `text` names, as in "test", "train_set" or "a. Training Set", or None.

    A validation split is returned as "train".
    """
    tokens = tokenize_name(text)
    name = "".join(token for token in tokens if not _IGNORED_TOKEN.fullmatch(token))
    name_without_suffix = re.sub(r"(set|data)$", "", "".join(tokens))
    return _SPLITS_BY_NAME.get(name) or _SPLITS_BY_NAME.get(name_without_suffix)


def is_spreadsheet_error(cell: str) -> bool:
    """Return whether `cell` is an error value in any locale.

    Examples are #N/A, #WERT!, #¡REF!, #ДЕЛ/0! and Err:502. An id such as #12 is not an error.
    """
    return bool(re.fullmatch(r"#.+[!?]|#\D+|Err:\d+", cell)) and cell[3:] == cell[3:].upper()


def find_non_class_labels(labels: Collection[str]) -> list[str]:
    """Return the `labels` that denote a missing or ungradable value, sorted.

    A negative number or a code such as 9 or 99 counts if the labels include 0 and 1, and neither
    of the two integers below it.
    """
    numbers = {int(label) for label in labels if re.fullmatch(r"-?[0-9]{1,4}", label)}
    sentinel_labels = {
        str(number)
        for number in numbers
        if {0, 1} <= numbers and (number < 0 or number in _MISSING_VALUE_CODES)
        if number - 1 not in numbers and number - 2 not in numbers
    }
    return sorted(
        label
        for label in labels
        if label in sentinel_labels
        or is_spreadsheet_error(label)
        or _UNGRADABLE.fullmatch(normalize_name(label))
    )
