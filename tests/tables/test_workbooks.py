"""Displayed values in ods and xls files, and the size limits."""

import pytest
import xlwt

from fewsight.config.data import DataParams
from fewsight.errors import FewsightError
from fewsight.tables.sheet import read_sheet
from tests.workbooks import format_ods_cell, write_ods_table


def format_row(*cells, repeat=1):
    content = "".join(cell if cell.startswith("<") else format_ods_cell(cell) for cell in cells)
    return f'<table:table-row table:number-rows-repeated="{repeat}">{content}</table:table-row>'


def test_ods_cells_read_as_displayed(tmp_path):
    merged_id = (
        '<table:table-cell office:value-type="float" office:value="7" '
        'table:number-rows-spanned="2"><text:p>P007</text:p></table:table-cell>'
    )
    error = (
        '<table:table-cell table:formula="of:=NA()" office:value-type="float" office:value="0" '
        'calcext:value-type="error"><text:p>#N/A</text:p></table:table-cell>'
    )
    padding = '<table:table-cell table:number-columns-repeated="16000"/>'
    rows = [
        format_row(padding, repeat=2),
        format_row("patient", "image", "label", padding),
        format_row(merged_id, "a", format_ods_cell(0)),
        format_row("<table:covered-table-cell/>", "b", error),
        format_row(padding, repeat=1_048_000),
    ]
    path = write_ods_table(tmp_path / "labels.ods", "".join(rows))
    assert [
        (row.location, row.patient, row.image, row.label) for row in read_sheet(path, DataParams())
    ] == [
        ("labels.ods, row 4", "P007", "a", "0"),
        ("labels.ods, row 5", "P007", "b", "#N/A"),
    ]


def test_ods_repeat_counts_are_limited(tmp_path):
    rows = format_row("image", "label") + format_row("a", "b", repeat=10**9)
    with pytest.raises(FewsightError, match="limit of 500,000 rows"):
        read_sheet(write_ods_table(tmp_path / "labels.ods", rows), DataParams())


def test_xls_id_keeps_its_number_format(tmp_path):
    workbook = xlwt.Workbook()
    sheet = workbook.add_sheet("Labels")
    for column, (header, number_format) in enumerate(
        {"id": "0000", "grade": "0", "mrn": '"P"000'}.items()
    ):
        sheet.write(0, column, header)
        sheet.write(1, column, 12, xlwt.easyxf(num_format_str=number_format))
    workbook.save(tmp_path / "labels.xls")
    (row,) = read_sheet(tmp_path / "labels.xls", DataParams())
    assert (row.image, row.label, row.patient) == ("0012", "12", "P012")


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_header_over_the_column_limit_names_the_limit(tmp_path, delimiter):
    header = delimiter.join(["image", "label", *map(str, range(1000))])
    (tmp_path / "labels.csv").write_text(f"{header}\na{delimiter}b\n")
    with pytest.raises(FewsightError, match=r"1,000 columns.*column 1,002"):
        read_sheet(tmp_path / "labels.csv", DataParams())
