"""Conversion of OCTA-500 (Li et al. 2024) from extracted archives to class directories of B-scans.

Each subset (3 mm, 6 mm) has a sheet `Text labels.xlsx`, and volumes `OCT/<ID>/<number>.bmp` that
are distributed over several archives. The volumes under `OCTA/` show blood flow, and are not read.
"""

import filecmp
import logging
import os
import re
from collections import Counter, defaultdict
from pathlib import Path

from fewsight.config.data import DataParams
from fewsight.console import track_progress
from fewsight.data.downloads.staging import stage_directory
from fewsight.errors import FewsightError
from fewsight.imaging.decoding import read_image
from fewsight.tables.sheet import read_sheet
from fewsight.text.names import format_truncated_list, pluralize

logger = logging.getLogger(__name__)

MIN_VOLUMES_PER_CLASS = 3  # a study needs three patients per class
MIXED_LABEL = "OTHERS"  # many rare diseases under one label

_SHEET_PATTERN = re.compile(r"text[ _]labels[^/]*\.(xlsx|csv)", re.IGNORECASE)
_BSCAN_PATTERN = re.compile(r"(\d+)\.(bmp|png)", re.IGNORECASE)
_STRUCTURAL_DIRECTORY_PATTERN = re.compile(r"(?<![a-z])oct(?![a-z])", re.IGNORECASE)

Volume = dict[int, list[Path]]  # B-scan number -> the path of every copy


def select_central_scans(total_count: int, scan_count: int, central_fraction: float) -> list[int]:
    """Return the zero-based indices of evenly spaced B-scans at the centre of a volume.

    Args:
        total_count: The number of B-scans in the volume.
        scan_count: The number of equal intervals. The midpoint of each is selected.
        central_fraction: The fraction of the volume that the intervals span.
    """
    positions = (
        total_count * (0.5 + central_fraction * ((index + 0.5) / scan_count - 0.5))
        for index in range(scan_count)
    )
    return sorted({int(position + 1e-9) for position in positions})


def convert_octa500(
    input_directory: Path,
    output_directory: Path,
    scan_count: int = 5,
    central_fraction: float = 0.2,
) -> Counter[str]:
    """Write the central B-scans of each volume, and return the number of volumes per disease.

    Args:
        input_directory: The extracted OCTA-500 archives.
        output_directory: Receives `images/<disease>/<disease>-<ID>-<number>.png`.
        scan_count: The number of B-scans per volume.
        central_fraction: The fraction of a volume that those B-scans span.
    """
    if not 1 <= scan_count <= 400 or not 0 < central_fraction <= 1:
        raise FewsightError(
            "--scans must be from 1 to 400, and --share above 0 and at most 1; "
            f"got --scans {scan_count} and --share {central_fraction}."
        )
    sheet_paths, volumes = _find_sheets_and_volumes(input_directory)
    diseases = _filter_usable_patients(_read_diseases(sheet_paths), volumes)
    with stage_directory(output_directory) as staging_directory:
        for patient, disease in track_progress(sorted(diseases.items()), "reading volumes"):
            class_directory = staging_directory / "images" / disease
            class_directory.mkdir(parents=True, exist_ok=True)
            for path in _select_scan_paths(volumes[patient], scan_count, central_fraction):
                output_name = f"{disease}-{patient}-{int(path.stem):03d}.png"
                read_image(path).save(class_directory / output_name)
    return Counter(diseases.values())


def _find_sheets_and_volumes(input_directory: Path) -> tuple[list[Path], dict[str, Volume]]:
    sheet_paths: list[Path] = []
    volumes: dict[str, Volume] = defaultdict(lambda: defaultdict(list))
    visited = set()
    for root, subdirectories, names in os.walk(input_directory.absolute(), followlinks=True):
        directory = Path(root)
        subdirectories[:] = [] if directory.resolve() in visited else sorted(subdirectories)
        visited.add(directory.resolve())
        sheet_paths += [
            directory / name for name in sorted(names) if _SHEET_PATTERN.fullmatch(name)
        ]
        if directory.name.isdecimal() and _STRUCTURAL_DIRECTORY_PATTERN.search(
            directory.parent.name
        ):
            for match in filter(None, map(_BSCAN_PATTERN.fullmatch, names)):
                volumes[directory.name][int(match[1])].append(directory / match[0])
    if not sheet_paths or not volumes:
        missing = "B-scans such as OCT/10001/1.bmp" if sheet_paths else '"Text labels.xlsx"'
        raise FewsightError(
            f"Found no {missing} under {input_directory}. Extract the OCTA-500 archives into one "
            "directory, with the password from its authors, and pass that directory."
        )
    return sheet_paths, volumes


def _read_diseases(sheet_paths: list[Path]) -> dict[str, str]:
    """Return the disease of each patient id."""
    diseases: dict[str, str] = {}
    for sheet_path in sheet_paths:
        params = DataParams(
            labels=sheet_path.name,
            image_column=["ID"],
            label_column=["Disease"],
            hidden_rows="keep",
            hidden_columns="keep",
        )
        for row in read_sheet(sheet_path, params):
            location = sheet_path.parent / row.location
            disease = row.label.upper()
            if not re.fullmatch(r"[\w +-]*", disease):
                raise FewsightError(
                    f'{location}: the label "{row.label}" is not a valid directory name. Rename it.'
                )
            if disease and diseases.setdefault(row.image, disease) != disease:
                raise FewsightError(
                    f"{location}: {row.image} is {disease} here and {diseases[row.image]} in "
                    "another row or sheet. Keep one."
                )
    return diseases


def _filter_usable_patients(diseases: dict[str, str], volumes: dict[str, Volume]) -> dict[str, str]:
    present = {patient: diseases[patient] for patient in volumes if patient in diseases}
    counts = Counter(present.values())
    rare = {patient for patient in present if counts[present[patient]] < MIN_VOLUMES_PER_CLASS}
    mixed = {patient for patient, disease in present.items() if disease == MIXED_LABEL}
    excluded_by_reason = {
        "that no sheet labels": volumes.keys() - diseases.keys(),
        "whose B-scans are not in the directory": diseases.keys() - volumes.keys(),
        f"labelled {MIXED_LABEL}, which is not a single disease": mixed,
        f"of diseases with under {MIN_VOLUMES_PER_CLASS} volumes": rare - mixed,
    }
    for reason, patients in excluded_by_reason.items():
        if patients:
            logger.info(
                "Excluded %s %s: %s.",
                pluralize(len(patients), "volume"),
                reason,
                format_truncated_list(sorted(patients)),
            )
    usable = present.keys() - rare - mixed
    if not usable:
        raise FewsightError(
            f"No disease has {MIN_VOLUMES_PER_CLASS} volumes here. Extract more archives."
        )
    return {patient: present[patient] for patient in usable}


def _select_scan_paths(volume: Volume, scan_count: int, central_fraction: float) -> list[Path]:
    numbers = sorted(volume)
    if numbers[0] > 1 or numbers[-1] - numbers[0] >= len(numbers):
        raise FewsightError(
            f"{volume[numbers[0]][0].parent} has gaps in its numbered B-scans, so its centre is "
            "unknown. Extract it again."
        )
    paths = []
    for index in select_central_scans(len(numbers), scan_count, central_fraction):
        path, *copies = volume[numbers[index]]
        for copy in copies:
            if not filecmp.cmp(path, copy, shallow=False):
                raise FewsightError(f"{path} and {copy} are one B-scan but differ. Keep one.")
        paths.append(path)
    return paths
