"""Parsing of label sheets, and matching of their rows to files."""

import csv
import io

import pytest
import xlwt
from hypothesis import given
from hypothesis import strategies as st

from fewsight.config.data import DataParams
from fewsight.errors import FewsightError
from fewsight.tables.row_matching import match_rows
from fewsight.tables.sheet import read_sheet
from tests.workbooks import encode_workbook


@pytest.fixture(scope="module")
def parse_sheet(tmp_path_factory):
    path = tmp_path_factory.mktemp("sheet") / "labels.csv"

    def parse_sheet(content, **options):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_sheet(path, DataParams(labels=str(path), **options))

    return parse_sheet


def get_row_values(rows):
    return [(row.image, row.label, row.patient) for row in rows]


TYPE_AMBIGUOUS_VALUES = st.sampled_from(
    ["0012", "None", "NA", "NO", "1", "1.0", "nan", "TRUE", "GON+", "Ödem"]
)
CELLS = TYPE_AMBIGUOUS_VALUES | st.from_regex(r"[abZ09_,;'\"-]{1,5}[éüñ]?", fullmatch=True)


@given(
    rows=st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=1, max_size=5),
    header=st.sampled_from(
        [("image", "label", "patient"), ("File Name", "DIAGNOSIS", "Patient_ID")]
    ),
    order=st.permutations(range(3)),
    file_format=st.sampled_from([",", ";", "\t", "xlsx"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    title=st.sampled_from([[], [["Clinic export; images, labels"], []]]),
    margin=st.sampled_from([[], [""]]),
    space=st.sampled_from(["", " ", "\xa0"]),
)
def test_rows_are_independent_of_format_delimiter_and_encoding(
    parse_sheet, rows, header, order, file_format, encoding, newline, title, margin, space
):
    lines = [
        margin + [space + row[index] + space for index in order] + margin for row in [header, *rows]
    ]
    lines = [*title, *lines[:2], margin * 5, *lines[2:]]
    if file_format == "xlsx":
        content = encode_workbook(lines)
    else:
        text = io.StringIO()
        csv.writer(text, delimiter=file_format, lineterminator=newline).writerows(lines)
        content = text.getvalue().encode(encoding)
    assert get_row_values(parse_sheet(content)) == rows


@given(st.lists(st.text("眼底正常нормаγλέ", min_size=1, max_size=5), min_size=1, max_size=3))
def test_non_latin_labels_are_preserved(parse_sheet, labels):
    rows = parse_sheet("image,label\n" + "".join(f"a.png,{label}\n" for label in labels))
    assert [row.label for row in rows] == labels


@given(st.binary(max_size=40), st.sampled_from([b"", b"PK\x03\x04", b"image,label\na,b\n"]))
def test_arbitrary_bytes_give_rows_or_error_with_file_name(parse_sheet, suffix, prefix):
    try:
        assert parse_sheet(prefix + suffix)
    except FewsightError as error:
        assert "labels.csv" in str(error)


def test_numeric_cells_read_as_displayed(parse_sheet):
    def set_padded_format(sheet):
        sheet["A2"].number_format = "0000"

    content = encode_workbook(
        [["id", "grade", "mrn"], [12, 1.0, 123456789012]], edit=set_padded_format
    )
    assert get_row_values(parse_sheet(content)) == [("0012", "1", "123456789012")]


def test_id_includes_literals_of_number_format(parse_sheet):
    def set_id_formats(sheet):
        sheet["C2"].number_format = '"P"000'
        sheet["C3"].number_format = "00\\-00"

    content = encode_workbook(
        [["id", "grade", "mrn"], ["a", 1, 7], ["b", 1, 12345]], edit=set_id_formats
    )
    assert [row.patient for row in parse_sheet(content)] == ["P007", "123-45"]


@pytest.mark.parametrize("file_format", ["xlsx", "xls"])
def test_merged_cells_read_as_displayed(parse_sheet, file_format):
    rows = [["Labels"], ["patient", "image", "label"], ["P1", "a", 1], [None, "b", 2]]
    if file_format == "xlsx":
        content = encode_workbook(
            rows, edit=lambda sheet: [*map(sheet.merge_cells, ("A1:C1", "A3:A4"))]
        )
    else:
        sheet = (workbook := xlwt.Workbook()).add_sheet("one", cell_overwrite_ok=True)
        sheet.merge(0, 0, 0, 2)
        sheet.merge(2, 3, 0, 0)
        for row_index, column_index in (
            (row_index, column_index)
            for row_index, row in enumerate(rows)
            for column_index in range(len(row))
        ):
            sheet.write(row_index, column_index, rows[row_index][column_index])
        workbook.save(stream := io.BytesIO())
        content = stream.getvalue()
    assert get_row_values(parse_sheet(content)) == [("a", "1", "P1"), ("b", "2", "P1")]


@pytest.mark.parametrize(
    "line", ["{index}.png {label}", "{index}.png,{label}", "{label}\t{index}.png"]
)
def test_two_column_list_parses_without_header(parse_sheet, line):
    labels = ["disease", "0"] * 3
    content = "\n".join(line.format(index=index, label=labels[index]) for index in range(5))
    assert get_row_values(parse_sheet(content)) == [
        (f"{index}.png", labels[index], None) for index in range(5)
    ]


@pytest.mark.parametrize("name", ["Retinopathy grade", "DR_grade", "FinalDiagnosis", "level"])
def test_label_column_is_detected_by_header_token(parse_sheet, name):
    lines = (f"{index},{index % 2},{index % 2},{'FM'[index % 2]}\n" for index in range(6))
    rows = parse_sheet(f"image,{name},quality grade,sex\n" + "".join(lines))
    assert rows[0].parse_summary == f'image "image", label "{name}"'


def test_one_hot_columns_give_one_label(parse_sheet):
    content = "image,amd,dme\na,1,0\nb,,x\n"
    columns = ["amd", "dme"]
    assert [row.label for row in parse_sheet(content, label_column=columns)] == columns
    with pytest.raises(FewsightError, match="row 4 marks both amd and dme"):
        parse_sheet(content + "c,1,1\n", label_column=columns)


def test_unknown_split_name_is_rejected_only_for_matched_row(parse_sheet):
    test_row, footer_row = parse_sheet("Image name, DR grade, split\n7, a, test\nTotal, , Lernen\n")
    assert match_rows([test_row, footer_row], FILES)[0][3].is_test
    with pytest.raises(FewsightError, match='row 3: the split "Lernen"'):
        assert footer_row.is_test


def test_split_column_is_detected_by_values_unless_disabled(parse_sheet):
    content = "image,label,Usage\na,1,Training set\nb,1,val\nc,1,TEST\n"
    assert [row.is_test for row in parse_sheet(content)] == [False, False, True]
    assert not any(row.is_test for row in parse_sheet(content, split_column="none"))


@pytest.mark.parametrize(
    ("encoding", "label"),
    [("gbk", "正常"), ("gbk", "是"), ("cp949", "녹내장"), ("cp932", "緑内障"), ("big5", "正常"),
     ("cp1251", "норма"), ("cp1253", "ναι"), ("cp1250", "błona")],
)  # fmt: skip
def test_other_code_page_requires_encoding_option(parse_sheet, encoding, label):
    content = f"image,label\na,{label}\n".encode(encoding)
    with pytest.raises(FewsightError, match="--encoding"):
        parse_sheet(content)
    assert parse_sheet(content, encoding=encoding)[0].label == label


@pytest.mark.parametrize("label", ["Größe", "degeneração", "œdème", "lääke", "> 300 µm²", "« é »"])
def test_cp1252_is_detected(parse_sheet, label):
    assert parse_sheet(f"image,label\na,{label}\n".encode("cp1252"))[0].label == label


def test_configured_columns_are_used_and_others_kept_as_metadata(parse_sheet):
    content = "Bild;Befund;Akte;Eye;Label\na.png;DME;7;OD;old\n"
    (row,) = parse_sheet(content, image_column="bild", label_column="Befund", patient_column="Akte")
    assert get_row_values([row]) == [("a.png", "DME", "7")]
    assert row.columns == {"Eye": "OD", "Label": "old"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.png,DME\n", "no row names.*a.png, DME.*--image-column.*add a header"),
        ("Bild,label\na,b\n", 'usual name for the image.*"Bild".*--image-column'),
        ("image,Befund\na,b\n", 'which column is the label.*"Befund"'),
        ("image,DR_grade,Group\na,1,sham\n", "--label-column DR_grade or --label-column Group"),
        ("image,Group,Befund\n" + "a,1,x\nb,2,y\n" * 2, "column Group or --label-column Befund"),
        ("image,normal,glaucoma\n" + "a,1,0\nb,0,1\n" * 2, "For 2 classes, pass --label-column n"),
        ("image,label,patient\na,b,#BEZUG!\n", 'row 2, "patient".*spreadsheet error'),
        ("image,label,patient\na,b,#Н/Д\n", "spreadsheet error"),
        (encode_workbook([["image", "label", "mrn"], ["a", "b", 2023010112345678]]), "rounded"),
        (encode_workbook([["image", "label"], ["a", '=IF(1,"x","y")']]), "row 2.*never calculated"),
        ("image,label\n", "no rows"),
        ("image,label,diagnosis\na,b,c\n", '"label" and "diagnosis".*--label-column'),
        ("image,label\na,b\nc,AMD, wet\n", "row 3 has more cells"),
        ('image,label\na,b\nc,"d\ne,f\n', "row 3: a quote"),
        ("image,label,patient\na,b,1.23457E+15\n", "row 2.*rounded the patient"),
        (encode_workbook([["image", "label"]], [["image", "label"]]), "several worksheets"),
        (b"\xd0\xcf\x11\xe0" + bytes(99), "password. Save it as xlsx"),
        ("image,label\n" + "," * 1000, "limit"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value[:24],
)
def test_invalid_sheet_error_names_cause(parse_sheet, content, message):
    with pytest.raises(FewsightError, match=message):
        parse_sheet(content)


def test_oversized_sheet_is_rejected_before_parsing(tmp_path):
    with (tmp_path / "big.csv").open("wb") as stream:
        stream.truncate(50_000_001)
    with pytest.raises(FewsightError, match="limit of 50 MB"):
        read_sheet(tmp_path / "big.csv", DataParams())


FILES = [
    ("scans", path) for path in ("left/0012.jpg", "right/0012.jpg", "Jose\u0301.v2.PNG", "7.png")
]


@pytest.mark.parametrize(
    ("name", "index"),
    [
        ("left\\0012", 0),
        ("./RIGHT/0012.JPG", 1),
        ("C:\\export\\left\\0012.jpg", 0),
        ("José.v2", 2),
        ("7", 3),
    ],
)
def test_row_matches_file_for_each_path_variant(parse_sheet, name, index):
    matched, unmatched = match_rows(parse_sheet(f"image,label\n{name},a\n12,b\n"), FILES)
    assert {index: row.label for index, row in matched.items()} == {index: "a"}
    assert [row.image for row in unmatched] == ["12"]


def test_row_that_matches_two_files_is_rejected(parse_sheet):
    with pytest.raises(FewsightError, match=r"row 2.*0012.*left/0012.jpg, right/0012.jpg"):
        match_rows(parse_sheet("image,label\n0012,a\n"), FILES)


def test_conflicting_rows_for_one_file_are_rejected(parse_sheet):
    assert match_rows(parse_sheet("image,label\n7,a\n7.png,A\n"), FILES)[0].keys() == {3}
    with pytest.raises(FewsightError, match=r"row 3.*another label.*row 2"):
        match_rows(parse_sheet("image,label\n7,a\n7.png,b\n"), FILES)


def test_row_for_another_directory_does_not_match(parse_sheet):
    matched, _ = match_rows(parse_sheet("image,label\nother/7.png,a\nscans/7.png,b\n"), FILES)
    assert matched[3].label == "b"
