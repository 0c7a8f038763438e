"""Hidden rows and columns are used or dropped only by an explicit option."""

import pytest

from fewsight.errors import AmbiguousInputError, FewsightError
from fewsight.tables.grids import read_grids
from tests.workbooks import write_workbook

FILES = ["a.png", "b.png", "c.png", "d.png"]
ROWS = [["image", "label"], ["a", "AMD"], ["b", "DME"], ["c", "AMD"], ["d", "DME"]]
FORMATS = pytest.mark.parametrize("suffix", ["xlsx", "xls", "ods"])


def get_labels(items):
    return {path: item.label for path, item in items.items()}


@FORMATS
@pytest.mark.parametrize("method", ["hide", "filter", "group", "zero"])
def test_hidden_rows_require_a_choice(tmp_path, label_files, suffix, method):
    sheet = write_workbook(tmp_path / f"labels.{suffix}", ROWS, hidden_rows=[2, 3], method=method)
    with pytest.raises(
        AmbiguousInputError, match=r"2 hidden rows.*: 3, 4\.\n.*--hidden-rows keep"
    ) as error:
        label_files(sheet, FILES)

    items, _ = label_files(sheet, FILES, **error.value.literal_options)
    assert get_labels(items) == {f"{name}.png": label for name, label in ROWS[1:]}

    items, issues = label_files(sheet, FILES, hidden_rows="drop")
    assert get_labels(items) == {"a.png": "AMD", "d.png": "DME"}
    assert issues == {"hidden-row": ["b.png", "c.png"]}


@FORMATS
@pytest.mark.parametrize("method", ["hide", "group", "zero"])
def test_hidden_label_column_requires_a_choice(tmp_path, label_files, suffix, method):
    rows = [["image", "label", "Final diagnosis"], ["a", "old", "new"]]
    sheet = write_workbook(tmp_path / f"labels.{suffix}", rows, hidden_columns=[1], method=method)
    with pytest.raises(AmbiguousInputError, match='hides the label column "label"') as error:
        label_files(sheet, ["a.png"])
    for options, expected in [
        (error.value.literal_options, "old"),
        ({"label_column": "label"}, "old"),
        ({"hidden_columns": "drop"}, "new"),
    ]:
        assert get_labels(label_files(sheet, ["a.png"], **options)[0]) == {"a.png": expected}


@FORMATS
def test_hidden_title_and_metadata_are_accepted(tmp_path, label_files, suffix):
    rows = [["Export", "", ""], ["image", "label", "age"], ["a", "AMD", 70], ["", "", ""]]
    sheet = write_workbook(tmp_path / f"labels.{suffix}", rows, [0, 3], hidden_columns=[2])
    items, _ = label_files(sheet, ["a.png"])
    assert (
        items["a.png"].row.parse_summary == 'image "image", label "label", metadata "age" (hidden)'
    )


def test_more_specific_row_decides_whether_a_file_is_dropped(tmp_path, label_files):
    rows = [
        ["image", "label"],
        *[["a", "#N/A"], ["a", "corrected"]],
        *[["p1/b", "withdrawn"], ["p1", "directory"]],
        *[["p2", "withdrawn"], ["p2/d", "file"]],
    ]
    sheet = write_workbook(tmp_path / "labels.xlsx", rows, hidden_rows=[1, 3, 5])
    files = ["a.png", "p1/b.png", "p1/c.png", "p2/d.png", "p2/e.png"]
    items, issues = label_files(sheet, files, hidden_rows="drop")
    assert get_labels(items) == {"a.png": "corrected", "p1/c.png": "directory", "p2/d.png": "file"}
    assert issues == {"hidden-row": ["p1/b.png", "p2/e.png"]}


def test_dropped_source_image_is_not_labelled_by_its_directory(tmp_path, label_files):
    sheet = write_workbook(tmp_path / "labels.xlsx", ROWS, hidden_rows=[2])
    items, _ = label_files(sheet, ["a.png"], ["CNV/b.png", "CNV/e.png"], hidden_rows="drop")
    assert get_labels(items) == {"a.png": "AMD", "source/CNV/e.png": "CNV"}


def test_dropping_every_row_names_the_cause(tmp_path, label_files):
    sheet = write_workbook(tmp_path / "labels.xlsx", ROWS, hidden_rows=[1, 2, 3, 4])
    with pytest.raises(FewsightError, match="no visible rows"):
        label_files(sheet, FILES, hidden_rows="drop")


@FORMATS
def test_grid_keeps_hidden_cells_for_the_labelling_sheet(tmp_path, suffix):
    sheet = write_workbook(tmp_path / f"labelling.{suffix}", ROWS, [2], [1], method="filter")
    (grid,) = read_grids(sheet)
    assert [cells for _, cells in grid.iter_rows()] == ROWS
