"""Parsing of a label sheet into one record per image, with its label and patient."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from fewsight.errors import FewsightError
from fewsight.tables.cell_grid import UNCALCULATED_FORMULA, Grid
from fewsight.tables.columns import (
    NO_SPLIT,
    ColumnOptions,
    Table,
    find_table,
    is_column_configured,
    select_columns,
)
from fewsight.tables.dates import find_dates, find_serial_dates
from fewsight.tables.eye_columns import (
    EyeColumn,
    check_class_columns,
    check_finding_columns,
    infer_eye,
    pair_label_columns,
    parse_eye_columns,
)
from fewsight.tables.grids import read_grids
from fewsight.tables.hidden_cells import (
    drop_hidden_columns,
    reject_hidden_columns,
    reject_hidden_rows,
)
from fewsight.tables.label_values import is_spreadsheet_error, parse_split_name
from fewsight.text.findings import (
    is_finding_list,
    merge_findings,
    parse_finding_cell,
    parse_finding_list,
)
from fewsight.text.names import normalize_name, select_canonical_names

Line = tuple[str, list[str]]  # a data row's location, and its cells
_ROUNDED_NUMBER = re.compile(r"\d[.,]\d+E\+\d+", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class SheetRow:
    """The record of one image. A row of a wide sheet gives one record per image column."""

    location: str  # "labels.csv, row 14"
    image: str
    label: str  # "" where the cell is empty
    patient: str | None  # None where the sheet has no such column
    columns: dict[str, str]
    findings: dict[str, bool] = field(default_factory=dict)  # those that are known
    unknown_findings: tuple[str, ...] = ()  # those that have a column, but no value in this row
    split: str | None = None
    parse_summary: str = ""  # the role that each column was assigned
    dates: tuple[tuple[str, str], ...] = ()  # (role, value) of its cells that are dates
    is_dropped: bool = False  # hidden, with `hidden_rows: drop`; only `image` is then read

    @property
    def is_test(self) -> bool:
        """Whether the row is in the test split. An unrecognised `split` raises `FewsightError`."""
        if self.split is not None and not parse_split_name(self.split):
            raise FewsightError(
                f'{self.location}: the split "{self.split}" is not train, validation or test. '
                f"Correct it, or pass --split-column {NO_SPLIT}."
            )
        return parse_split_name(self.split or "") == "test"


def read_sheet(path: Path, options: ColumnOptions) -> list[SheetRow]:
    """Return one `SheetRow` per image in the label sheet at `path`, with the dropped rows last.

    Raises:
        FewsightError: If the file cannot be read, or its columns or values are ambiguous.
    """
    return read_rows(read_grids(path, options.encoding), path.name, options)


def read_rows(grids: list[Grid], sheet_name: str, options: ColumnOptions) -> list[SheetRow]:
    """Return one `SheetRow` per image of the table in `grids`, with the dropped rows last."""
    if options.hidden_columns == "drop":
        grids = [drop_hidden_columns(grid) for grid in grids]
    table = find_table(grids, sheet_name, options)
    lines, dropped_lines = _partition_lines(table, sheet_name, options)
    indices = select_columns(table.header, [cells for _, cells in lines], options, sheet_name)
    if options.hidden_columns is None:
        detected = [
            (role, index)
            for role in indices
            if not is_column_configured(role, options)
            for index in indices[role]
        ]
        hidden_indices = table.grid.hidden_columns
        reject_hidden_columns(
            [(role, table.header[index]) for role, index in detected if index in hidden_indices],
            sheet_name,
        )
    dropped_rows = [
        SheetRow(
            location=location,
            image=cells[index],
            label="",
            patient=None,
            columns={},
            is_dropped=True,
        )
        for location, cells in dropped_lines
        for index in indices["image"]
    ]
    return [*_parse_lines(table, lines, indices, sheet_name), *dropped_rows]


def _parse_lines(
    table: Table, lines: list[Line], indices: dict[str, list[int]], sheet_name: str
) -> Iterator[SheetRow]:
    """Yield the rows of `lines`. `indices` holds the column indices of each role."""
    header = table.header
    used_indices = {index for role_indices in indices.values() for index in role_indices}
    metadata_headers = {
        index: name for index, name in enumerate(header) if name and index not in used_indices
    }
    is_wide = len(indices["image"]) > 1
    image_columns = parse_eye_columns([header[index] for index in indices["image"]])
    eye_cells = [{"eye": column.eye} if is_wide and column.eye else {} for column in image_columns]
    if is_wide:
        image_columns = [
            replace(column, eye=column.eye or infer_eye([cells[index] for _, cells in lines]))
            for column, index in zip(image_columns, indices["image"], strict=True)
        ]
    label_indices = _assign_label_columns(
        image_columns, header, indices.get("label", []), sheet_name
    )
    finding_columns = _assign_finding_columns(
        image_columns, header, indices.get("findings", []), sheet_name
    )
    finding_values = [_read_findings(columns, lines) for columns in finding_columns]
    dates = _find_date_values(indices, lines)
    summary = _describe_columns(
        table, indices | {"label": [*dict.fromkeys(chain(*label_indices))]}, metadata_headers
    )
    for line_index, (location, cells) in enumerate(lines):
        for role in ("image", "label", "patient"):
            for index in indices.get(role, ()):
                _check_value(cells[index], role, f'{location}, "{header[index]}"')
        names = [str(cells[index]) for index in indices["image"]]
        patient = next((str(cells[index]) for index in indices["patient"]), None)
        if patient is None and is_wide:
            patient = next(filter(None, names), None)
        metadata = {column: str(cells[index]) for index, column in metadata_headers.items()}
        for image_position, name in enumerate(names):
            if is_wide and not name:  # a patient may have one eye
                continue
            values = finding_values[image_position][line_index]
            roles = [
                ("image", indices["image"][image_position]),
                *(("patient", index) for index in indices["patient"]),
                *(
                    ("label", index)
                    for index in [*label_indices[image_position], *finding_columns[image_position]]
                ),
            ]
            yield SheetRow(
                location=location,
                image=name,
                label=_read_label(
                    {header[index]: cells[index] for index in label_indices[image_position]},
                    location,
                ),
                patient=patient,
                columns=metadata | eye_cells[image_position],
                findings={key: value for key, value in values.items() if value is not None},
                unknown_findings=tuple(key for key in values if values[key] is None),
                split=next((cells[index] for index in indices["split"]), None),
                parse_summary=summary,
                dates=tuple(
                    (role, cells[index]) for role, index in roles if cells[index] in dates[index]
                ),
            )


def _partition_lines(
    table: Table, sheet_name: str, options: ColumnOptions
) -> tuple[list[Line], list[Line]]:
    """Return the data lines to read, and those that `hidden_rows: drop` excludes."""
    grid, header_row_number, header = table
    normalized_header = list(map(normalize_name, header))
    lines = []
    hidden_lines = {}
    for row_number, cells in grid.iter_rows():
        if (
            row_number <= header_row_number
            or not any(cells)
            or list(map(normalize_name, cells)) == normalized_header
        ):
            continue
        location = f"{sheet_name}, row {row_number}"
        if grid.worksheet is None and any(cells[len(header) :]):
            raise FewsightError(
                f"{location} has more cells than the header. "
                "Quote any text that holds the delimiter."
            )
        line = (location, cells + [""] * (len(header) - len(cells)))
        if row_number in grid.hidden_rows and options.hidden_rows != "keep":
            hidden_lines[row_number] = line
        else:
            lines.append(line)
    if options.hidden_rows is None:
        reject_hidden_rows(list(hidden_lines), sheet_name)
    if not lines:
        raise FewsightError(
            f"{sheet_name} has a header but no {'visible ' if hidden_lines else ''}rows."
        )
    return lines, list(hidden_lines.values())


def _assign_label_columns(
    images: list[EyeColumn], header: list[str], indices: list[int], sheet_name: str
) -> list[list[int]]:
    """Return each image column's label column indices: none, one, or one per class."""
    labels = parse_eye_columns([header[index] for index in indices])
    if not labels or len(labels) > len(images):
        check_class_columns(labels, sheet_name)
        return [indices for _ in images]
    return [[indices[position]] for position in pair_label_columns(images, labels, sheet_name)]


def _assign_finding_columns(
    images: list[EyeColumn], header: list[str], indices: list[int], sheet_name: str
) -> list[dict[int, EyeColumn]]:
    """Return each image column's findings columns by index, without the other eye's."""
    columns = dict(
        zip(indices, parse_eye_columns([header[index] for index in indices]), strict=True)
    )
    check_finding_columns(images, list(columns.values()), sheet_name)
    return [
        {index: column for index, column in columns.items() if column.eye in (None, image.eye)}
        if image.eye and len(images) > 1
        else {index: replace(column, name=column.header) for index, column in columns.items()}
        for image in images
    ]


def _find_date_values(indices: dict[str, list[int]], lines: list[Line]) -> dict[int, set[str]]:
    """Return the values that are dates, by column index."""
    dates = {}
    for role, role_indices in indices.items():
        for index in role_indices:
            column = [cells[index] for _, cells in lines]
            dates[index] = find_dates(column)
            if role == "label":
                dates[index] |= find_serial_dates(column)
    return dates


def _describe_columns(
    table: Table, indices: dict[str, list[int]], metadata_headers: dict[int, str]
) -> str:
    """Return the parse summary, which also names the other columns that are hidden."""
    hidden_indices = table.grid.hidden_columns
    role_indices = indices | {"metadata": sorted(hidden_indices & metadata_headers.keys())}

    def format_column(index: int) -> str:
        return f'"{table.header[index]}"' + (" (hidden)" if index in hidden_indices else "")

    return ", ".join(
        f"{role} {' and '.join(map(format_column, columns))}"
        for role, columns in role_indices.items()
        if columns
    )


def _read_label(cells: dict[str, str], location: str) -> str:
    """Return the one label cell or, with a column per class, the header that is marked."""
    if len(cells) < 2:
        return str(next(iter(cells.values()), ""))
    marked_headers = [
        name for name, cell in cells.items() if parse_finding_cell(cell, True, location)
    ]
    if len(marked_headers) > 1:
        raise FewsightError(
            f"{location} marks both {marked_headers[0]} and {marked_headers[1]}. "
            "If several may be present, name the columns with --findings."
        )
    return "".join(marked_headers)


def _read_findings(
    columns: dict[int, EyeColumn], lines: list[Line]
) -> list[dict[str, bool | None]]:
    """Return each line's findings in `columns`, with None for unknown."""
    observations: list[dict[str, list[bool | None]]] = [defaultdict(list) for _ in lines]
    for index, column in columns.items():
        locations = [f'{row_location}, "{column.header}"' for row_location, _ in lines]
        cells = [line[index] for _, line in lines]
        for cell, location in zip(cells, locations, strict=True):
            _check_value(cell, "finding", location)
        if is_finding_list(cells):
            lists = [parse_finding_list(cell) for cell in cells]
            canonical_names = select_canonical_names(
                name for names in lists for name in names or ()
            )
            for row, cell, names in zip(observations, cells, lists, strict=True):
                for key in sorted(canonical_names):
                    values = row[canonical_names[key]]
                    if cell:  # an empty second diagnosis does not contradict the first
                        values.append(None if names is None else key in map(normalize_name, names))
            continue
        is_dash_negative = "+" in cells
        for row, cell, location in zip(observations, cells, locations, strict=True):
            row[column.name].append(parse_finding_cell(cell, is_dash_negative, location))
    return [{name: merge_findings(row[name]) for name in row} for row in observations]


def _check_value(cell: str, role: str, location: str) -> None:
    if cell == UNCALCULATED_FORMULA:
        raise FewsightError(
            f"{location} is a formula that was never calculated. Open the sheet in a "
            "spreadsheet program and save it again."
        )
    if role == "label":  # an error there can be dropped or relabelled
        return
    if is_spreadsheet_error(cell):
        raise FewsightError(
            f'{location}: the {role} is the spreadsheet error "{cell}". Correct it.'
        )
    if _ROUNDED_NUMBER.fullmatch(cell):
        raise FewsightError(
            f'{location}: a spreadsheet has rounded the {role} to "{cell}". '
            "Format the column as text and enter the ids again."
        )
