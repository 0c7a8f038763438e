"""Matching of label sheet rows to image files and directories."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from fewsight.errors import FewsightError
from fewsight.imaging.discovery import IMAGE_SUFFIXES
from fewsight.tables.sheet import SheetRow
from fewsight.text.names import (
    format_truncated_list,
    normalize_label,
    normalize_name,
    normalize_whitespace,
)

_FILE_SUFFIXES = IMAGE_SUFFIXES | {".xml"}
# The number of trailing path components in common, whether the row gives the whole path, and
# whether the letter case is equal. A higher score is a better match.
MatchScore = tuple[int, bool, bool]


@dataclass(frozen=True)
class RowMatch:
    """The row that labels a file."""

    row: SheetRow
    directory: str | None  # set if the row names a directory above the file
    is_numeric: bool  # equal only as numbers, as 990 and 0990 are

    @property
    def specificity(self) -> tuple[bool, float]:
        """Higher for an exact name, and then for a file's name or a deeper directory's."""
        depth = math.inf if self.directory is None else self.directory.count("/")
        return not self.is_numeric, depth


def assign_rows(
    rows: Sequence[SheetRow],
    files: Sequence[tuple[str, str]],
    index_groups: Sequence[Sequence[int]],
) -> tuple[dict[int, RowMatch], list[SheetRow]]:
    """Match rows to files, then to directories, and last to either by numeric value.

    Args:
        rows: The rows of one sheet.
        files: Each file's set name and relative path.
        index_groups: Indices into `files`. A group gets only the rows that are still unmatched.

    Returns:
        The match of each file by its index, and the rows that match nothing.
    """
    matches: dict[int, RowMatch] = {}
    unmatched = list(rows)
    for as_numbers in (False, True):
        for group in index_groups:
            if not unmatched:
                break
            indices = [index for index in group if index not in matches]
            file_rows, unmatched = match_rows(
                unmatched, [files[index] for index in indices], as_numbers
            )
            matches |= {
                indices[position]: RowMatch(row, None, as_numbers)
                for position, row in file_rows.items()
            }
            directory_members = defaultdict(list)
            for index in indices:
                if index not in matches:
                    for parent in PurePosixPath(files[index][1]).parents[:-1]:
                        directory_members[files[index][0], str(parent)].append(index)
            # Sorted, so that a directory's row overrides its parent's.
            directories = sorted(directory_members)
            directory_rows, unmatched = match_rows(unmatched, directories, as_numbers)
            for position in sorted(directory_rows):
                match = RowMatch(directory_rows[position], directories[position][1], as_numbers)
                matches |= dict.fromkeys(directory_members[directories[position]], match)
    return matches, unmatched


def find_dropped_files(
    rows: Sequence[SheetRow],
    matches: dict[int, RowMatch],
    files: Sequence[tuple[str, str]],
    index_groups: Sequence[Sequence[int]],
) -> set[int]:
    """Return the indices of the files that a dropped row names.

    A visible row in `matches` that is at least as specific supersedes the dropped one.
    """
    dropped_matches, _ = assign_rows([row for row in rows if row.is_dropped], files, index_groups)
    return {
        index
        for index, match in dropped_matches.items()
        if index not in matches or matches[index].specificity < match.specificity
    }


def match_rows(
    rows: Sequence[SheetRow], files: Sequence[tuple[str, str]], as_numbers: bool = False
) -> tuple[dict[int, SheetRow], list[SheetRow]]:
    """Match each row to the file whose path best matches its image name.

    Args:
        rows: The rows of one sheet.
        files: Each file's set name and relative path.
        as_numbers: Whether a file whose stem is an integer matches that integer as a spreadsheet
            writes it: without leading zeros, and perhaps with digit grouping or zero decimals.

    Returns:
        The row of each matched file by its index in `files`, and the rows that match nothing.

    Raises:
        FewsightError: If a row matches several files, or two rows for one file disagree.
    """
    indices_by_suffix: dict[tuple[str, ...], list[int]] = defaultdict(list)
    indices_by_path: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for index, (_, path) in enumerate(files):
        *directories, name = (normalize_name(part) for part in path.split("/"))
        for variant in {name, Path(name).stem if Path(name).suffix in _FILE_SUFFIXES else name}:
            if as_numbers and variant.isdecimal():
                variant = variant.lstrip("0") or "0"
            parts = (*directories, variant)
            indices_by_path[parts].append(index)
            for start in range(len(parts)):
                indices_by_suffix[parts[start:]].append(index)

    candidates: list[tuple[MatchScore, SheetRow, list[int]]] = []
    for row in rows:
        row_parts = [
            normalize_whitespace(part)
            for part in row.image.replace("\\", "/").split("/")
            if part not in ("", ".")
        ]
        if as_numbers and len(row_parts) == 1:
            row_parts = [_normalize_integer(row_parts[0])]
        parts = tuple(map(normalize_name, row_parts))
        # The row names the end of a file's path, or the file's path is the end of the row's.
        indices = indices_by_suffix.get(parts, []) + [
            index
            for start in range(1, len(parts))
            for index in indices_by_path.get(parts[start:], [])
        ]
        scores = {index: _score_match(row_parts, *files[index]) for index in indices}
        best_score = max(scores.values(), default=(0, False, False))
        candidates.append(
            (best_score, row, [index for index, score in scores.items() if score == best_score])
        )

    assignments: dict[int, tuple[MatchScore, SheetRow]] = {}
    unmatched = set()
    for score, row, indices in sorted(candidates, key=lambda candidate: candidate[0], reverse=True):
        # Exclude the files that another row matches on more path components.
        available_indices = [
            index
            for index in indices
            if index not in assignments or assignments[index][0][0] == score[0]
        ]
        if len(available_indices) > 1:
            raise _create_ambiguous_match_error(row, [files[index] for index in available_indices])
        if not available_indices:
            unmatched.add(id(row))
            continue
        first_row = assignments.setdefault(available_indices[0], (score, row))[1]
        if _get_annotation_key(first_row) != _get_annotation_key(row):
            raise FewsightError(
                f'{row.location}: image "{row.image}" has another label or patient in '
                f"{first_row.location}. Keep one of the two rows."
            )
    file_rows = {index: row for index, (_, row) in assignments.items()}
    return file_rows, [row for row in rows if id(row) in unmatched]


def _normalize_integer(text: str) -> str:
    """Return 1001 for "1,001", "1 001" or "1001.0", and any other text unchanged."""
    if re.fullmatch(r"[1-9]\d{0,2}([,.' ])\d{3}(\1\d{3})*", text):
        return re.sub(r"\D", "", text)
    return normalize_label(text)


def _get_annotation_key(row: SheetRow) -> tuple[object, ...]:
    return normalize_name(row.label), normalize_name(row.patient or ""), row.findings, row.is_test


def _score_match(row_parts: list[str], set_name: str, path: str) -> MatchScore:
    parts = [set_name, *path.split("/")]
    common_count = 1
    while common_count < min(len(parts), len(row_parts)):
        if normalize_name(parts[-common_count - 1]) != normalize_name(row_parts[-common_count - 1]):
            break
        common_count += 1
    return (
        common_count,
        len(row_parts) == len(parts) - 1,
        normalize_whitespace(parts[-1]).startswith(row_parts[-1]),
    )


def _create_ambiguous_match_error(row: SheetRow, files: list[tuple[str, str]]) -> FewsightError:
    if len({set_name for set_name, _ in files}) > 1:
        names = [f"{set_name}/{path}" for set_name, path in files]
        remedy = "Give each set a sheet of its own with --test-labels or --source-labels."
    else:
        names = [path for _, path in files]
        remedy = "Add the directory and extension to the image column."
    return FewsightError(
        f'{row.location}: image "{row.image}" matches {len(names)} files, '
        f"{format_truncated_list(names)}. {remedy}"
    )
