import re
import shlex
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook
from PIL import Image

from fewsight.cli import main
from fewsight.data.octa500 import convert_octa500, select_central_scans
from fewsight.errors import FewsightError

SUBSETS = {
    "OCTA_6mm": {10001: "AMD", 10002: "AMD", 10003: "NORMAL", 10004: "OTHERS", 10005: "CSC"},
    "OCTA_3mm": {10301: "AMD", 10302: "NORMAL", 10303: "Normal "},
}
SCAN_COUNTS = {"OCTA_6mm": 20, "OCTA_3mm": 12}


def write_sheet(directory, diseases):
    workbook = Workbook()
    workbook.active.append(["ID", "Sex", "OS/OD", "Age", "Disease"])
    for patient, disease in diseases.items():
        workbook.active.append([patient, "F", "OD", 60, disease])
    directory.mkdir(parents=True, exist_ok=True)
    workbook.save(directory / "Text labels.xlsx")


@pytest.fixture
def input_directory(tmp_path):
    """One directory per archive. A B-scan's intensity is its number; OCTA scans are white."""
    root = tmp_path / "input"
    for subset, diseases in SUBSETS.items():
        write_sheet(root / f"{subset}_part3" / subset, diseases)
        for patient in diseases:
            for scan_type in ("OCT", "OCTA"):
                volume = (
                    root / f"{subset}_part{1 + patient % 2}" / subset / scan_type / str(patient)
                )
                volume.mkdir(parents=True)
                for number in range(1, SCAN_COUNTS[subset] + 1):
                    grey = number if scan_type == "OCT" else 255
                    Image.new("L", (8, 16), grey).save(volume / f"{number}.bmp")
    return root


def test_central_scans_are_midpoints_of_equal_intervals():
    assert select_central_scans(400, 5, 0.2) == [168, 184, 200, 216, 232]  # 160 to 240, in 16s
    assert select_central_scans(304, 1, 0.5) == [152]
    assert select_central_scans(4, 9, 1) == [0, 1, 2, 3]


@given(st.integers(1, 500), st.integers(1, 400), st.floats(0.001, 1))
def test_central_scans_stay_inside_the_central_fraction(total_count, scan_count, central_fraction):
    indices = select_central_scans(total_count, scan_count, central_fraction)
    assert all(
        0 <= i < total_count
        and abs(i + 0.5 - total_count / 2) <= total_count * central_fraction / 2 + 0.5
        for i in indices
    )
    assert len(indices) == scan_count or total_count * central_fraction < scan_count


def test_both_subsets_become_class_directories_in_numeric_order(input_directory, tmp_path, capsys):
    output_directory = tmp_path / "out"
    options = ["--archive", str(input_directory), "--scans", "2", "--share", "0.5"]
    assert main(["download", "octa500", str(output_directory), *options]) == 0
    stdout, stderr = capsys.readouterr()
    pattern, intensities = shlex.split(stdout)[-1], {}
    for file in sorted(output_directory.glob("images/*/*")):
        with Image.open(file) as image:
            key = file.parent.name, re.search(pattern, file.name)[1]
            intensities.setdefault(key, []).append(image.getpixel((0, 0)))
    assert intensities == {
        ("AMD", "10001"): [8, 13],
        ("AMD", "10002"): [8, 13],
        ("AMD", "10301"): [5, 8],
        ("NORMAL", "10003"): [8, 13],
        ("NORMAL", "10302"): [5, 8],
        ("NORMAL", "10303"): [5, 8],
    }
    assert "not a single disease: 10004" in stderr and "under 3 volumes: 10005" in stderr


def test_unmatched_volumes_and_rows_are_logged(input_directory, tmp_path, capsys):
    diseases = {10001: "AMD", 10002: "AMD", 10003: "NORMAL", 10004: "AMD", 10006: "DR"}
    write_sheet(input_directory / "OCTA_6mm_part3/OCTA_6mm", diseases)
    assert convert_octa500(input_directory, tmp_path / "out") == {"AMD": 4, "NORMAL": 3}
    stderr = capsys.readouterr().err
    assert "no sheet labels: 10005" in stderr and "not in the directory: 10006" in stderr


def test_duplicate_archive_is_ignored_unless_it_differs(input_directory, tmp_path):
    shutil.copytree(input_directory / "OCTA_3mm_part2", input_directory / "again")
    assert convert_octa500(input_directory, tmp_path / "out", scan_count=1) == {
        "AMD": 3,
        "NORMAL": 3,
    }
    Image.new("L", (8, 16), 99).save(input_directory / "again/OCTA_3mm/OCT/10301/7.bmp")
    with pytest.raises(FewsightError, match="differ"):
        convert_octa500(input_directory, tmp_path / "other", scan_count=1)


@pytest.mark.parametrize(
    ("corrupt_input", "message"),
    [
        (lambda root: next(root.rglob("OCT/10303/3.bmp")).unlink(), "10303 has gaps"),
        (lambda root: next(root.rglob("OCT/10303/7.bmp")).write_bytes(b"BM"), r"7\.bmp"),
        (lambda root: write_sheet(root, {10001: "DR"}), "AMD here and DR"),
        (lambda root: write_sheet(root, {10009: "../DR"}), "not a valid directory name"),
        (lambda root: [shutil.rmtree(f) for f in list(root.rglob("OCT"))], "no B-scans"),
        (lambda root: [f.unlink() for f in root.rglob("*.xlsx")], "Text labels"),
    ],
)
def test_invalid_input_raises_and_writes_nothing(input_directory, tmp_path, corrupt_input, message):
    corrupt_input(input_directory)
    with pytest.raises(FewsightError, match=message):
        convert_octa500(input_directory, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [input_directory]


def test_command_without_an_archive_explains_how_to_obtain_one(capsys):
    assert main(["download", "octa500"]) == 1
    assert "needs a login" in capsys.readouterr().err
