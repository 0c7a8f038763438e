"""Reading of xlsx, xls and ods workbooks, with each cell as the spreadsheet displays it."""

import io
import re
import zipfile
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from typing import Any

import python_calamine as calamine

from fewsight.errors import FewsightError
from fewsight.tables.cell_grid import MAX_SHEET_BYTES, UNCALCULATED_FORMULA, Grid, check_sheet_size
from fewsight.tables.dates import DateCell
from fewsight.tables.layouts import CellRange, SheetLayout, read_xls_layouts, read_xlsx_layouts
from fewsight.tables.ods import read_ods_layouts
from fewsight.text.names import normalize_whitespace

CellMatrix = list[list[str]]
_ID_FORMAT = re.compile(r'("[^"]*"|\\.|[- ])*(0("[^"]*"|\\.|[- ])*)+')


def read_workbook_grids(content: bytes, file_name: str) -> list[Grid]:
    """Return a grid for each visible worksheet.

    Args:
        content: The bytes of an xlsx, xls or ods file.
        file_name: The file name, for error messages.

    Raises:
        FewsightError: If the file is corrupt, encrypted or over the size limits.
    """
    try:
        return list(_read_worksheets(content, file_name))
    except FewsightError, KeyboardInterrupt:
        raise
    except BaseException as error:  # parsers raise many types; a Rust panic is not an Exception
        raise FewsightError(
            f"{file_name} is not a complete xlsx, xls or ods file, or has a password. "
            "Save it as xlsx or CSV UTF-8."
        ) from error


def _read_worksheets(content: bytes, file_name: str) -> Iterator[Grid]:
    if content.startswith(b"PK"):
        layouts = _read_zip_layouts(content, file_name)  # checks the size before calamine allocates
        workbook = calamine.load_workbook(io.BytesIO(content))
    else:
        workbook = calamine.load_workbook(io.BytesIO(content))
        layouts = read_xls_layouts(content)
    for metadata in workbook.sheets_metadata:
        is_visible = metadata.visible == calamine.SheetVisibleEnum.Visible
        if not is_visible or metadata.typ != calamine.SheetTypeEnum.WorkSheet:
            continue
        layout = layouts[metadata.name]
        worksheet = workbook.get_sheet_by_name(
            metadata.name, load_merged_cells=layout.merged_ranges is None
        )
        check_sheet_size(file_name, worksheet.total_height, worksheet.total_width)
        table = _read_cells(worksheet, layout)
        if layout.merged_ranges is None:
            _fill_merged_ranges(table, worksheet.merged_cell_ranges)
        else:
            _fill_merged_ranges(table, layout.merged_ranges)
        yield Grid(
            [(number, cells) for number, cells in enumerate(table, 1) if any(cells)].__iter__,
            worksheet=metadata.name,
            hidden_rows=frozenset(index + 1 for index in layout.hidden_rows),
            hidden_columns=frozenset(layout.hidden_columns),
        )


def _read_zip_layouts(content: bytes, file_name: str) -> dict[str, SheetLayout]:
    archive = zipfile.ZipFile(io.BytesIO(content))
    if sum(member.file_size for member in archive.infolist()) > 10 * MAX_SHEET_BYTES:
        raise FewsightError(
            f"{file_name} unpacks to over {MAX_SHEET_BYTES // 10**5} MB, the limit."
        )
    if "content.xml" not in archive.namelist():
        return read_xlsx_layouts(content, file_name)
    with archive.open("content.xml") as source:
        return read_ods_layouts(source, file_name)


def _read_cells(worksheet: calamine.CalamineSheet, layout: SheetLayout) -> CellMatrix:
    values = worksheet.to_python(False, preserve_errors=True, empty_as_none=True)
    table = [
        [
            _format_cell(value, layout.number_formats.get((row, column), ""))
            for column, value in enumerate(row_values)
        ]
        for row, row_values in enumerate(values)
    ]
    for (row, column), text in layout.displayed_text.items():
        _set_cell(table, row, column, normalize_whitespace(text))
    # A program that writes formulas stores no result, or else 0 and a request to recalculate.
    results = {
        table[row][column]
        for row, column in layout.formulas
        if row < len(table) and column < len(table[row])
    }
    if results <= ({"", "0"} if layout.requests_recalculation else {""}):
        for row, column in layout.formulas:
            _set_cell(table, row, column, UNCALCULATED_FORMULA)
    return table


def _set_cell(table: CellMatrix, row: int, column: int, text: str) -> None:
    table += [[] for _ in range(row + 1 - len(table))]
    table[row] += [""] * (column + 1 - len(table[row]))
    table[row][column] = text


def _format_cell(value: Any, number_format: str) -> str:
    if isinstance(value, calamine.CellError):
        return value.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and float(value).is_integer():
        if abs(value) >= 1e15:  # a spreadsheet keeps 15 digits
            return f"{value:.14E}"
        if _ID_FORMAT.fullmatch(number_format):
            return _apply_id_format(int(value), number_format)
        return str(int(value))
    if isinstance(value, datetime) and value.time() == time():
        return DateCell(value.date())
    if isinstance(value, date | time | timedelta):
        return DateCell(value)
    return "" if value is None else normalize_whitespace(str(value))


def _apply_id_format(number: int, number_format: str) -> str:
    """Apply an id number format: 12 with the format "P"0000 gives P0012."""
    tokens = re.findall(r'"[^"]*"|\\.|.', number_format)
    digits = str(number).zfill(tokens.count("0"))
    reversed_output = []
    while tokens:
        token = tokens.pop()
        if token == "0" and "0" in tokens:
            token = digits[-1]
            digits = digits[:-1]
        elif token == "0":  # the leftmost placeholder takes all remaining digits
            token = digits
        reversed_output.append(token.strip('"').removeprefix("\\"))
    return normalize_whitespace("".join(reversed(reversed_output)))


def _fill_merged_ranges(table: CellMatrix, merged_ranges: list[CellRange]) -> None:
    """Copy the value of each merged range to its cells, in place.

    A title that is the only value in its row is not copied sideways, and empty columns stay empty.
    """
    used_columns = {column for cells in table for column, cell in enumerate(cells) if cell}
    # Bounds the work for overlapping ranges, which only a corrupt file has.
    remaining_cell_count = sum(map(len, table))
    for (top, left), (bottom, right) in merged_ranges:
        if top < len(table) and left < len(table[top]) and (value := table[top][left]):
            is_title = sum(map(bool, table[top])) == 1
            columns = (
                [left]
                if is_title
                else [column for column in used_columns if left <= column <= right]
            )
            for cells in table[top : bottom + 1][: max(remaining_cell_count, 0)]:
                remaining_cell_count -= len(columns)
                for column in columns:
                    cells[column : column + 1] = [value]
