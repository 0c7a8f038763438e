"""Writers of small xlsx, xls and ods files with hidden rows and columns."""

import io
import zipfile
from datetime import date

import openpyxl
import xlwt
from openpyxl.utils import get_column_letter

_ODS_NAMESPACES = " ".join(
    f'xmlns:{prefix}="urn:oasis:names:tc:opendocument:xmlns:{prefix}:1.0"'
    for prefix in ("office", "table", "text", "style")
)
_ODS_MIME_TYPE = "application/vnd.oasis.opendocument.spreadsheet"


def write_workbook(path, rows, hidden_rows=(), hidden_columns=(), method="hide"):
    """Write `rows` in the format of the suffix of `path`, and return `path`.

    Args:
        path: Ends in .xlsx, .xls or .ods.
        rows: The cell values.
        hidden_rows: Zero-based indices.
        hidden_columns: Zero-based indices.
        method: "hide", "filter", "group" (collapsed) or "zero" (height or width).
    """
    writers = {".xlsx": _write_xlsx, ".xls": _write_xls, ".ods": _write_ods}
    writers[path.suffix](path, rows, hidden_rows, hidden_columns, method)
    return path


def write_ods_table(path, table_xml):
    """Write an ods file whose one table has the content `table_xml`."""
    content = (
        f"<office:document-content {_ODS_NAMESPACES} xmlns:calcext="
        '"urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0">'
        '<office:automatic-styles><style:style style:name="row" style:family="table-row">'
        '<style:table-row-properties style:row-height="0in"/></style:style>'
        '<style:style style:name="column" style:family="table-column">'
        '<style:table-column-properties style:column-width="0.002cm"/></style:style>'
        "</office:automatic-styles><office:body><office:spreadsheet>"
        f'<table:table table:name="Labels">{table_xml}</table:table>'
        "</office:spreadsheet></office:body></office:document-content>"
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", _ODS_MIME_TYPE)
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr("content.xml", content)
    return path


def encode_workbook(*worksheets, edit=lambda sheet: None):
    """Return an xlsx file with the rows of each of `worksheets`, after calling `edit` on each."""
    workbook = openpyxl.Workbook()
    for rows in worksheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
        edit(sheet)
    workbook.save(stream := io.BytesIO())
    return stream.getvalue()


def format_ods_cell(value):
    if isinstance(value, date):
        attributes = f'office:value-type="date" office:date-value="{value}"'
    elif isinstance(value, int):
        attributes = f'office:value-type="float" office:value="{value}"'
    else:
        attributes = 'office:value-type="string"'
    return f"<table:table-cell {attributes}><text:p>{value}</text:p></table:table-cell>"


def _write_xlsx(path, rows, hidden_rows, hidden_columns, method):
    workbook = openpyxl.Workbook()
    sheet = workbook.active
    for row in rows:
        sheet.append(row)
    if method == "filter":
        sheet.auto_filter.ref = sheet.dimensions
    dimensions = [(sheet.row_dimensions[index + 1], "height") for index in hidden_rows]
    for index in hidden_columns:
        dimensions.append((sheet.column_dimensions[get_column_letter(index + 1)], "width"))
    for dimension, size in dimensions:
        if method == "zero":
            setattr(dimension, size, 0.01)  # openpyxl omits a size of exactly 0
        else:
            dimension.hidden = True
            dimension.outlineLevel = int(method == "group")
    workbook.save(path)


def _write_xls(path, rows, hidden_rows, hidden_columns, method):
    workbook = xlwt.Workbook()
    sheet = workbook.add_sheet("Labels")
    for row_index, row in enumerate(rows):
        for column_index, value in enumerate(row):
            style = xlwt.easyxf(num_format_str="D-MMM" if isinstance(value, date) else "General")
            sheet.write(row_index, column_index, value, style)
    for row in map(sheet.row, hidden_rows):
        if method == "zero":
            row.height_mismatch = True
            row.height = 0
        else:
            row.hidden = True
            row.level = int(method == "group")
    for column in map(sheet.col, hidden_columns):
        if method == "zero":
            column.width = 0
        else:
            column.hidden = True
            column.level = int(method == "group")
    workbook.save(path)


def _write_ods(path, rows, hidden_rows, hidden_columns, method):
    def format_element(element_type, content, is_hidden):
        attributes = {
            "hide": 'table:visibility="collapse"',
            "filter": 'table:visibility="filter"',
            "zero": f'table:style-name="{element_type}"',
        }
        tag = f"table:table-{element_type}"
        element = f"<{tag} {attributes.get(method, '') if is_hidden else ''}>{content}</{tag}>"
        if is_hidden and method == "group":
            return f'<{tag}-group table:display="false">{element}</{tag}-group>'
        return element

    elements = [
        format_element("column", "", index in hidden_columns) for index in range(len(rows[0]))
    ]
    for index, row in enumerate(rows):
        cells = "".join(map(format_ods_cell, row))
        elements.append(format_element("row", cells, index in hidden_rows))
    write_ods_table(path, "".join(elements))
