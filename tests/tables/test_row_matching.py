"""Image names whose leading zeros a spreadsheet dropped."""

import pytest

from fewsight.errors import FewsightError


def test_number_matches_zero_padded_file_or_directory(label_files):
    files = ["0990.png", "1000.png", "000.png", "007/x.png"]
    items, issues = label_files("image,label\n990,a\n1000,b\n0,c\n7,d\n", files)
    assert [items[path].label for path in files] == ["a", "b", "c", "d"]
    assert items["007/x.png"].case_directory == "007"
    assert list(issues) == ["numeric-match"]
    assert len(issues["numeric-match"]) == 3


def test_exact_name_in_any_set_outranks_a_padded_one(label_files):
    items, issues = label_files("image,label\n1,a\n12,b\n", ["1.png", "012.png"], ["12.png"])
    assert {path: item.label for path, item in items.items()} == {
        "1.png": "a",
        "source/12.png": "b",
    }
    assert issues == {"file-without-row": ["012.png"]}


def test_number_that_matches_two_paddings_is_rejected(label_files):
    with pytest.raises(FewsightError, match=r"matches 2 files, 0012\.png, 012\.png"):
        label_files("image,label\n12,a\n", ["012.png", "0012.png"])


@pytest.mark.parametrize("name", ["1,001", "1.001", "1\u202f001", "1001.0"])
def test_reformatted_number_matches_its_file(label_files, name):
    items, _ = label_files(f"image;label\n{name};a\n1;b\n", ["1001.png", "1.png"])
    assert items["1001.png"].label == "a"
