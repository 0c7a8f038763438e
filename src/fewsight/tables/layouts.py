"""The worksheet properties of xlsx and xls files that calamine does not report."""

import io
import warnings
import zipfile
from dataclasses import dataclass, field
from typing import IO, Any
from xml.parsers import expat

from fewsight.tables.cell_grid import MAX_COLUMNS, check_sheet_size

Coordinate = tuple[int, int]  # zero-based row and column
CellRange = tuple[Coordinate, Coordinate]  # top left and bottom right, inclusive
# A row or column below these sizes shows no text, as when its border is dragged shut.
MIN_VISIBLE_POINTS = 2.0
_MIN_VISIBLE_CHARACTERS = 0.3
_XML_TRUE = ("1", "true")


@dataclass
class SheetLayout:
    """One worksheet's formats, formulas and visibility. Indices are zero-based."""

    number_formats: dict[Coordinate, str] = field(default_factory=dict)
    formulas: set[Coordinate] = field(default_factory=set)
    requests_recalculation: bool = False
    hidden_rows: set[int] = field(default_factory=set)
    hidden_columns: set[int] = field(default_factory=set)
    # Set for ods only, where calamine reports neither errors nor merged ranges.
    displayed_text: dict[Coordinate, str] = field(default_factory=dict)
    merged_ranges: list[CellRange] | None = None


def read_xlsx_layouts(content: bytes, file_name: str) -> dict[str, SheetLayout]:
    """Return each visible worksheet's layout by title, and enforce the size limits."""
    import openpyxl

    workbook_xml = zipfile.ZipFile(io.BytesIO(content)).read("xl/workbook.xml")
    layouts = {}
    with warnings.catch_warnings(action="ignore"):  # about styles and extensions
        workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True)
        for worksheet in workbook.worksheets:
            if worksheet.sheet_state != "visible":
                continue
            layout = SheetLayout(requests_recalculation=b'fullCalcOnLoad="1"' in workbook_xml)
            _read_xlsx_cells(worksheet, layout, file_name)
            # Read-only mode has no row or column dimensions, and the other mode loads every cell.
            with worksheet._get_source() as source:
                _read_xlsx_visibility(source, layout)
            layouts[worksheet.title] = layout
    return layouts


def read_xls_layouts(content: bytes) -> dict[str, SheetLayout]:
    """Return each worksheet's layout by title."""
    import xlrd

    workbook = xlrd.open_workbook(
        file_contents=content,
        formatting_info=True,
        ragged_rows=True,
        logfile=io.StringIO(),
        ignore_workbook_corruption=True,  # some exporters share sectors, which Excel accepts
    )
    styles = [workbook.format_map[style.format_key].format_str or "" for style in workbook.xf_list]
    return {
        worksheet.name: SheetLayout(
            number_formats={
                (row, column): styles[cell.xf_index]
                for row in range(worksheet.nrows)
                for column, cell in enumerate(worksheet.row(row))
                if cell.ctype == xlrd.XL_CELL_NUMBER
            },
            hidden_rows={
                index
                for index, row in worksheet.rowinfo_map.items()
                if row.hidden or (row.height_mismatch and row.height / 20 < MIN_VISIBLE_POINTS)
            },
            hidden_columns={
                index
                for index, column in worksheet.colinfo_map.items()
                if column.hidden or column.width / 256 < _MIN_VISIBLE_CHARACTERS
            },
        )
        for worksheet in workbook.sheets()
    }


def _read_xlsx_cells(worksheet: Any, layout: SheetLayout, file_name: str) -> None:
    worksheet.reset_dimensions()  # some writers declare a wrong size
    column_count = 0
    for row, cells in enumerate(worksheet.iter_rows()):
        for column, cell in enumerate(cells):
            if cell.value is None:
                continue
            column_count = max(column_count, column + 1)
            check_sheet_size(file_name, row + 1, column_count)
            if cell.data_type == "f":
                layout.formulas.add((row, column))
            if cell.data_type in "nf" and cell.number_format != "General":
                layout.number_formats[row, column] = cell.number_format
        check_sheet_size(file_name, row // 3, 1)  # a style alone may run to Excel's last row


def _read_xlsx_visibility(source: IO[bytes], layout: SheetLayout) -> None:
    """Filters and collapsed groups set the same `hidden` attribute as the Hide command."""
    row_number = 0

    def read_element(tag: str, attributes: dict[str, str]) -> None:
        nonlocal row_number
        if tag.endswith("main row"):
            row_number = int(float(attributes.get("r", row_number + 1)))
            if _is_hidden(attributes, "ht", MIN_VISIBLE_POINTS):
                layout.hidden_rows.add(row_number - 1)
        elif tag.endswith("main col") and _is_hidden(attributes, "width", _MIN_VISIBLE_CHARACTERS):
            first = max(int(attributes["min"]), 1)
            last = min(int(attributes["max"]), MAX_COLUMNS)
            layout.hidden_columns.update(range(first - 1, last))

    parser = expat.ParserCreate(namespace_separator=" ")
    parser.StartElementHandler = read_element
    parser.ParseFile(source)


def _is_hidden(attributes: dict[str, str], size_key: str, min_size: float) -> bool:
    size = float(attributes.get(size_key) or min_size)
    return attributes.get("hidden") in _XML_TRUE or size < min_size
