"""Ids, image names and labels that a spreadsheet converted to dates."""

from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fewsight.errors import AmbiguousInputError
from fewsight.tables.dates import find_dates
from tests.workbooks import write_workbook

FILES = ["a.png", "b.png"]


@pytest.mark.parametrize(
    "text",
    ["1-Mar", "01-Mar", "Mar-45", "1-Mar-12", "01. Mrz", "Okt 45", "01-mars", "févr.-12", "01-ene",
     "01/out", "1-mrt", "01.sty", "01.мар", "3月1日", "03월 01일", "3/1/2027", "01.03.2027",
     "2027/3/1", "03/01/27", "01.03.27", "3/1/2027 0:00", "2027-03-01 00:00:00"],
)  # fmt: skip
def test_patient_id_in_a_date_format_is_rejected(label_files, text):
    sheet = f"image,patient,label\na,13-45,x\nb,{text},y\n"
    with pytest.raises(AmbiguousInputError, match=r"patient ids into dates.*row 3") as error:
        label_files(sheet, FILES)
    items, _ = label_files(sheet, FILES, **error.value.literal_options)
    assert items["b.png"].row.patient == text


@pytest.mark.parametrize(
    "ids",
    [["03-01", "1/2", "1.2.10", "01-03-12", "20270301", "OCT-12", "oct-001", "Jan", "May Lee"],
     ["oct-12", "fun-12"], ["01-02-2001", "01-02-3001"]],
)  # fmt: skip
def test_ordinary_ids_are_not_dates(ids):
    assert find_dates(ids) == set()


@settings(derandomize=True, max_examples=50)
@given(st.dates(date(1930, 1, 1), date(2099, 12, 31)))
def test_every_day_is_detected_in_common_formats(day):
    patterns = ["%d-%b", "%b-%y", "%d-%b-%y", "%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y", "%Y-%m-%d"]
    texts = [day.strftime(pattern) for pattern in patterns]
    assert find_dates(texts) == set(texts)


@pytest.mark.parametrize("suffix", ["xlsx", "xls", "ods"])
@pytest.mark.parametrize(
    ("column", "role"), list(enumerate(["image names", "patient ids", "labels"]))
)
def test_date_cell_is_rejected(tmp_path, label_files, suffix, column, role):
    rows = [["image", "patient", "grade"], ["a", "P1", 0], ["b", "P2", 1]]
    rows[2][column] = date(4567, 3, 1)  # what typing 3-4567 gives; no text pattern matches it
    with pytest.raises(AmbiguousInputError, match=f'{role} into dates: "4567-03-01" .*row 3'):
        label_files(write_workbook(tmp_path / f"labels.{suffix}", rows), FILES)


@pytest.mark.parametrize("text", ["2-Jan", "46389"])
def test_grade_that_became_a_date_can_be_relabelled(label_files, text):
    sheet = f"image,grade\na,0\nb,1\nc,{text}\n"
    with pytest.raises(AmbiguousInputError, match=f"--relabel {text}=NAME"):
        label_files(sheet, [*FILES, "c.png"])
    items, _ = label_files(sheet, [*FILES, "c.png"], relabel={text: "1-2"})
    assert [item.label for item in items.values()] == ["0", "1", "1-2"]


def test_dates_that_are_file_names_metadata_or_a_footer_are_accepted(label_files):
    sheet = "image,label,visit\n2027-03-01,x,1-Mar\nb,y,2-Mar\n3/1/2027,3/1/2027,\n"
    items, _ = label_files(sheet, ["2027-03-01.png", "b.png"])
    assert [item.label for item in items.values()] == ["x", "y"]
