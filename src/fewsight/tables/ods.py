"""The worksheet properties of OpenDocument spreadsheets that calamine does not report."""

import re
from itertools import product
from typing import IO
from xml.etree.ElementTree import Element, iterparse

from fewsight.tables.cell_grid import MAX_COLUMNS, check_sheet_size
from fewsight.tables.layouts import MIN_VISIBLE_POINTS, SheetLayout

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_STYLE = "{urn:oasis:names:tc:opendocument:xmlns:style:1.0}"
_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
_TEXT = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"
_CALC = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}"
_GROUP_TAGS = (f"{_TABLE}table-row-group", f"{_TABLE}table-column-group")
_POINTS_PER_UNIT = {"in": 72, "cm": 72 / 2.54, "mm": 72 / 25.4, "pc": 12, "pt": 1, "px": 0.75}
_FORMATTED_ID = re.compile(r"[^\W\d_]*[-\d ]+[^\W\d_]*")


def read_ods_layouts(source: IO[bytes], file_name: str) -> dict[str, SheetLayout]:
    """Return each worksheet's layout by title, and enforce the size limits.

    Args:
        source: The archive's `content.xml`.
        file_name: The file name, for error messages.
    """
    layouts = {}
    zero_size_styles: set[str | None] = set()
    collapsed_groups: list[bool] = []
    table = _TableReader(file_name)
    for event, element in iterparse(source, ("start", "end")):
        if event == "start":
            if element.tag == f"{_TABLE}table":
                table = _TableReader(file_name)
                layouts[element.get(f"{_TABLE}name", "")] = table.layout
            elif element.tag in _GROUP_TAGS:
                collapsed_groups.append(element.get(f"{_TABLE}display") == "false")
        elif element.tag in _GROUP_TAGS:
            collapsed_groups.pop()
        elif element.tag == f"{_STYLE}style" and _has_zero_size(element):
            zero_size_styles.add(element.get(f"{_STYLE}name"))
        elif element.tag in (f"{_TABLE}table-row", f"{_TABLE}table-column"):
            is_hidden = (
                element.get(f"{_TABLE}visibility") in ("collapse", "filter")
                or element.get(f"{_TABLE}style-name") in zero_size_styles
                or any(collapsed_groups)
            )
            if element.tag == f"{_TABLE}table-row":
                table.add_row(element, is_hidden)
            else:
                table.add_column(element, is_hidden)
            element.clear()
    return layouts


class _TableReader:
    """Expands the run-length encoded rows and columns of one table into a `SheetLayout`."""

    def __init__(self, file_name: str) -> None:
        self.layout = SheetLayout(merged_ranges=[])
        self._file_name = file_name
        self._next_row = 0
        self._next_column = 0
        self._column_count = 0

    def add_column(self, element: Element, is_hidden: bool) -> None:
        start = self._next_column
        self._next_column += _get_count(element, "columns-repeated")
        if is_hidden:
            self.layout.hidden_columns.update(range(start, min(self._next_column, MAX_COLUMNS)))

    def add_row(self, element: Element, is_hidden: bool) -> None:
        rows = range(self._next_row, self._next_row + _get_count(element, "rows-repeated"))
        self._next_row = rows.stop
        columns = range(0)
        has_values = False  # an empty row or cell is repeated to the end of the worksheet
        for cell in element:
            columns = range(columns.stop, columns.stop + _get_count(cell, "columns-repeated"))
            if len(cell) or {f"{_OFFICE}value-type", f"{_TABLE}formula"} & cell.attrib.keys():
                has_values = True
                self._column_count = max(self._column_count, columns.stop)
                check_sheet_size(self._file_name, rows.stop, self._column_count)
                self._add_cell(cell, rows, columns)
        if is_hidden and has_values:
            self.layout.hidden_rows.update(rows)

    def _add_cell(self, cell: Element, rows: range, columns: range) -> None:
        if f"{_TABLE}formula" in cell.attrib:
            self.layout.formulas.update(product(rows, columns))
        text = " ".join("".join(line.itertext()) for line in cell.findall(f"{_TEXT}p"))
        if cell.get(f"{_CALC}value-type") == "error" or _is_formatted_id(cell, text):
            self.layout.displayed_text.update(dict.fromkeys(product(rows, columns), text))
        bottom = rows.start + _get_count(cell, "rows-spanned") - 1
        right = columns.start + _get_count(cell, "columns-spanned") - 1
        if (bottom, right) != (rows.start, columns.start):
            assert self.layout.merged_ranges is not None
            self.layout.merged_ranges.append(((rows.start, columns.start), (bottom, right)))


def _get_count(element: Element, attribute: str) -> int:
    return max(int(element.get(f"{_TABLE}number-{attribute}", 1)), 1)


def _is_formatted_id(cell: Element, text: str) -> bool:
    """Return whether `text` is the cell's integer with leading zeros or letters, as in P007."""
    if cell.get(f"{_OFFICE}value-type") != "float" or not _FORMATTED_ID.fullmatch(text):
        return False
    value = cell.get(f"{_OFFICE}value", "")
    return text != value and re.sub(r"\D", "", text).lstrip("0") == value.lstrip("0")


def _has_zero_size(style: Element) -> bool:
    for properties in style:
        size = properties.get(f"{_STYLE}row-height") or properties.get(f"{_STYLE}column-width")
        if size and properties.get(f"{_STYLE}use-optimal-row-height") != "true":
            return float(size[:-2]) * _POINTS_PER_UNIT[size[-2:]] < MIN_VISIBLE_POINTS
    return False
