"""Label and findings columns are paired with image columns by eye."""

from itertools import permutations

import pytest

from fewsight.errors import FewsightError

FILES = ["a.png", "b.png"]


@pytest.mark.parametrize(
    "header",
    [
        "Left,Right,Left diagnosis,Right diagnosis",
        "OS image,OD image,Grade (OS),Grade (OD)",
        "leftImage,rightImage,OSGrade,ODGrade",
        "LE,RE,LE dx,RE dx",
        "foto sx,foto dx,grado sx,grado dx",
        "Bild links,Bild rechts,linkes Auge,rechtes Auge",
        "左眼图像,右眼图像,左眼诊断,右眼诊断",
        "Left,Right,OD pallor left,OD pallor right",
        "Left,Right,fellow grade,Right grade",
    ],
)
def test_labels_pair_by_eye_in_any_option_order(label_files, header):
    names = header.split(",")
    for images in permutations(names[:2]):
        for labels in permutations(names[2:]):
            options = {"image_column": list(images), "label_column": list(labels)}
            items, _ = label_files(f"{header}\na,b,AMD,DME\n", FILES, **options)
            assert [items[path].label for path in FILES] == ["AMD", "DME"]


def test_file_names_give_the_eye_if_image_headers_do_not(label_files):
    sheet = "one,two,Right grade,Left grade\n1_left,1_right,4,0\n"
    options = {"image_column": ["one", "two"], "label_column": ["Right grade", "Left grade"]}
    items, _ = label_files(sheet, ["1_left.png", "1_right.png"], **options)
    assert (items["1_left.png"].label, items["1_right.png"].label) == ("0", "4")


def test_headers_without_an_eye_pair_by_order(label_files):
    options = {"image_column": ["Left", "Right"], "label_column": ["second", "first"]}
    items, _ = label_files("Left,Right,first,second\na,b,x,y\n", FILES, **options)
    assert [items[path].label for path in FILES] == ["y", "x"]


def test_findings_pair_by_eye_and_dx_is_for_both(label_files):
    sheet = "OS,OD,RightAMD,LeftAMD,ERM right,erm left,dx\na,b,1,0,0,1,PDR\n"
    findings = "RightAMD,LeftAMD,ERM right,erm left,dx"
    items, _ = label_files(sheet, FILES, image_column=["OS", "OD"], findings=findings)
    assert items["a.png"].findings == {"AMD": False, "ERM": True, "PDR": True}
    assert items["b.png"].findings == {"AMD": True, "ERM": False, "PDR": True}


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (["Left"], {"label_column": "DR right"}, '"Left" is of the left eye.*"DR right"'),
        (["Left", "Right"], {"label_column": "DR right"}, "--label-column for the left eye"),
        (["one"], {"label_column": ["DR right", "DR left"]}, "there is one image column"),
        (["Left"], {"findings": "DR right"}, "--findings the columns of the left eye"),
        (["one", "two"], {"findings": "DR right,DR left"}, '"one" names no eye'),
    ],
)
def test_label_of_the_other_eye_is_rejected(label_files, images, options, message):
    sheet = "Left,Right,one,two,DR right,DR left\na,b,a,b,1,0\n"
    with pytest.raises(FewsightError, match=message):
        label_files(sheet, FILES, image_column=images, **options)


def test_one_label_column_without_an_eye_is_for_both(label_files):
    items, _ = label_files("Left,Right,dx\na,b,AMD\n", FILES, image_column=["Left", "Right"])
    assert [items[path].label for path in FILES] == ["AMD", "AMD"]
