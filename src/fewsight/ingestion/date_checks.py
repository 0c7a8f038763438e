"""Errors for image names, patient ids and labels that a spreadsheet converted to dates."""

import shlex
from collections.abc import Iterable

from fewsight.config.data import DataParams
from fewsight.errors import AmbiguousInputError
from fewsight.tables.sheet import SheetRow
from fewsight.text.names import format_truncated_list, normalize_name


def check_image_dates(unmatched_rows: Iterable[SheetRow], params: DataParams) -> None:
    """Reject rows that match no file because their image name became a date."""
    _reject_dates(unmatched_rows, "image", "image names", params)


def check_value_dates(rows: list[SheetRow], params: DataParams) -> None:
    """Reject dates among the patient ids and labels of the rows that matched a file."""
    _reject_dates(rows, "patient", "patient ids", params)
    _reject_dates(rows, "label", "labels", params)


def _reject_dates(rows: Iterable[SheetRow], role: str, plural: str, params: DataParams) -> None:
    if params.allow_dates:
        return
    locations: dict[str, str] = {}
    for row in rows:
        for date_role, value in row.dates:
            if date_role == role:
                locations.setdefault(value, row.location)
    if role == "label":
        configured_labels = {
            *map(normalize_name, [*params.relabel, *params.drop_label, *params.grades])
        }
        locations = {
            value: location
            for value, location in locations.items()
            if normalize_name(value) not in configured_labels
        }
    if not locations:
        return
    examples = [f'"{value}" ({location})' for value, location in locations.items()]
    lines = [
        f"A spreadsheet seems to have turned {plural} into dates: "
        f"{format_truncated_list(examples, 3)}.",
        "Excel does this to values such as 03-01 and 1/2. Format the column as text and enter "
        "the original values again.",
    ]
    if role == "label":
        option = shlex.quote(f"{next(iter(locations))}=NAME")
        lines.append(f"Or restore each label with --relabel {option}.")
    lines.append(
        "If the values are correct, pass --allow-dates. In params.yaml, the key is allow_dates "
        "under the study's data."
    )
    raise AmbiguousInputError("\n".join(lines), allow_dates=True)
