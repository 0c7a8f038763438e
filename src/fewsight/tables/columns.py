"""Detection of a label sheet's header row, and of the role of each column.

A role is "image", "label" or "findings", "patient" or "split".
"""

import re
import shlex
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple, Protocol

from fewsight.errors import AmbiguousInputError, FewsightError
from fewsight.tables.cell_grid import Grid, SheetTooLargeError
from fewsight.tables.label_values import parse_split_name
from fewsight.text.eyes import is_eye_column, tokenize_name
from fewsight.text.findings import parse_boolean
from fewsight.text.names import format_truncated_list, join_with_or, normalize_name

# Conventional headers of each role, without case, spaces or punctuation, in order of priority.
COLUMN_NAMES = {
    "image": (
        "path filepath imagepath imgpath relativepath",
        "file filename imagefile imagefilename imagename imgname",
        "image images img imageid imgid fileid idcode photo picture",
        "scan scanid id name folder volume",
    ),
    "label": (
        "label labels class classname diagnosis dx disease grade target groundtruth finallabel",
    ),
    "patient": (
        "patient patientid patientno patientnumber patientcode patid ptid pid mrn subject"
        " subjectid participant participantid personid hospitalno hospitalnumber nhsno"
        " nhsnumber medicalrecordnumber uhid",
        "case caseid patientname",
    ),
}
NO_SPLIT = "none"
_LABEL_TOKENS = {"label", "class", "diagnosis", "dx", "grade", "grading", "severity", "icdr"}
# These could also name a clinical trial's arm, or one of several diseases.
_POSSIBLE_LABEL_HEADERS = (
    "category condition pathology finding glaucoma level stage status group outcome"
)
_METADATA_HEADER = re.compile(
    r"\b(sex|gender|age|quality|date|year|visit|device|camera|scanner|site|centre|center|hospital"
    r"|clinic|ethnicity|race|fold|split|grader|confidence)\b"
)
_MAX_HEADER_SEARCH_ROWS = 50


class ColumnOptions(Protocol):
    """The options of `DataParams` that determine how a label sheet is read."""

    @property
    def image_column(self) -> Sequence[str]:
        """The headers of the image columns; empty to detect one."""

    @property
    def label_column(self) -> Sequence[str]:
        """The headers of the label columns; empty to detect one."""

    @property
    def patient_column(self) -> str | None:
        """The header of the patient id column; None to detect it."""

    @property
    def split_column(self) -> str | None:
        """The header of the split column, or `NO_SPLIT`; None to detect it."""

    @property
    def findings(self) -> Sequence[str]:
        """The headers of the findings columns, for a multilabel task."""

    @property
    def encoding(self) -> str | None:
        """The encoding of a text file; None to detect it."""

    @property
    def hidden_rows(self) -> str | None:
        """Either "keep" or "drop"; None makes a hidden data row an error."""

    @property
    def hidden_columns(self) -> str | None:
        """Either "keep" or "drop"; None makes a detected hidden column an error."""


class Table(NamedTuple):
    """A grid and its header."""

    grid: Grid
    header_row_number: int  # one-based; 0 if the sheet has no header row
    header: list[str]


def find_table(grids: list[Grid], sheet_name: str, options: ColumnOptions) -> Table:
    """Return the grid that has a header: the first row that names the most required columns.

    Args:
        grids: The worksheets of a workbook, or one text file split at each possible delimiter.
        sheet_name: The file name, for error messages.
        options: The configured columns.

    Raises:
        FewsightError: If no grid has a header, or several worksheets do.
    """
    scored_tables: list[tuple[float, Table]] = []
    grid_previews = []
    size_errors = []
    for grid in grids:
        first_rows: list[tuple[int, list[str]]] = []
        try:
            non_empty_rows = (row for row in grid.iter_rows() if any(row[1]))
            for row in islice(non_empty_rows, _MAX_HEADER_SEARCH_ROWS):
                first_rows.append(row)
        except SheetTooLargeError as error:  # reported only if no other delimiter gives a header
            size_errors.append(error)
        except FewsightError:  # with the wrong delimiter, quotes may be unbalanced
            pass
        if not grid.is_space_delimited:
            scored_tables += [
                (_score_header(cells, options), Table(grid, row_number, cells))
                for row_number, cells in first_rows
            ]
        grid_previews.append((grid, first_rows))
    best_score = max((score for score, _ in scored_tables), default=0)
    # Reversed, so that each grid keeps its first row with the best score.
    tables_by_grid = {
        id(table.grid): table for score, table in reversed(scored_tables) if score == best_score
    }
    tables = list(tables_by_grid.values())[::-1]
    has_configured_column = any(
        is_column_configured(role, options) for role in _get_roles(options)[:3]
    )
    headerless_table = next(
        filter(None, (_detect_headerless_table(*preview) for preview in grid_previews)), None
    )
    if headerless_table and best_score < 2 and not has_configured_column:
        return headerless_table
    if not best_score and size_errors:
        raise size_errors[0]
    if not best_score:
        first_cells = next(
            (cells for _, rows in grid_previews for _, cells in rows if sum(map(bool, cells)) > 1),
            [],
        )
        excerpt = format_truncated_list([cell[:40] for cell in first_cells if cell], 12)
        raise FewsightError(
            f"{sheet_name}: no row names an image column or a label column. Its first row reads: "
            f"{excerpt or 'a single cell, or nothing'}. If that is the header, give "
            "--image-column and --label-column. If not, add a header."
        )
    titles = [table.grid.worksheet for table in tables if table.grid.worksheet]
    if best_score == 2 and len(titles) > 1:
        raise FewsightError(
            f"{sheet_name} has labels in several worksheets: {format_truncated_list(titles)}. "
            "Put them in one, or hide the others."
        )
    return max(tables, key=lambda table: len(table.header))


def is_column_configured(role: str, options: ColumnOptions) -> bool:
    """Return whether an option names the column of `role`, so that it is not detected."""
    return bool(_get_configured_headers(role, options))


def find_column_indices(
    role: str, header: list[str], options: ColumnOptions, sheet_name: str
) -> list[int]:
    """Return the indices of the columns of `role`, from `options` and `header` alone.

    Raises:
        FewsightError: If several columns match, or a configured column or the image column is
            missing.
    """
    candidates = _find_candidate_indices(role, header, options)
    configured_headers = _get_configured_headers(role, options)
    for position, indices in enumerate(candidates):
        if len(indices) > 1:
            names = " and ".join(f'"{header[index]}"' for index in indices)
            remedy = "Rename one." if configured_headers else f"Name one with --{role}-column."
            raise FewsightError(
                f"{sheet_name}: the columns {names} could each be the {role}. {remedy}"
            )
        if not indices:
            raise FewsightError(
                f'{sheet_name} has no column "{configured_headers[position]}". '
                f"It has: {_format_header(header)}."
            )
    if role == "image" and not candidates:
        raise FewsightError(
            f"{sheet_name}: none of its columns has a usual name for the image. "
            f"It has: {_format_header(header)}. Name one with --image-column."
        )
    return [indices[0] for indices in candidates]


def select_columns(
    header: list[str], rows: list[list[str]], options: ColumnOptions, sheet_name: str
) -> dict[str, list[int]]:
    """Return the column indices of each role.

    Args:
        header: The cells of the header row.
        rows: The data rows. Their values identify split and label columns with other headers.
        options: The configured columns.
        sheet_name: The file name, for error messages.

    Raises:
        FewsightError: If a role's column is missing or ambiguous.
    """
    role_indices = {
        role: find_column_indices(role, header, options, sheet_name) for role in _get_roles(options)
    }
    unassigned_columns = {
        index: [row[index] for row in rows]
        for index in range(len(header))
        if not any(index in indices for indices in role_indices.values())
    }
    if not options.split_column:
        column_splits = {
            index: set(map(parse_split_name, set(cells)))
            for index, cells in unassigned_columns.items()
            if len(set(cells)) < 9
        }
        role_indices["split"] = [
            index
            for index, splits in column_splits.items()
            if "test" in splits and ("train" in splits or "split" in tokenize_name(header[index]))
        ]
        if len(role_indices["split"]) > 1:
            names = " and ".join(f'"{header[index]}"' for index in role_indices["split"])
            raise FewsightError(
                f"{sheet_name}: the columns {names} each name a test set. Choose one with "
                f"--split-column, or pass --split-column {NO_SPLIT}."
            )
    if not options.findings and not role_indices["label"]:
        unassigned_columns = {
            index: cells
            for index, cells in unassigned_columns.items()
            if not all(map(parse_split_name, set(cells)))
        }
        role_indices["label"] = [_infer_label_column(header, unassigned_columns, sheet_name)]
    return role_indices


def _get_roles(options: ColumnOptions) -> list[str]:
    return ["image", "findings" if options.findings else "label", "patient", "split"]


def _infer_label_column(header: list[str], columns: dict[int, list[str]], sheet_name: str) -> int:
    """Return the index of the only one of `columns` that is plausible as the label.

    Raises:
        AmbiguousInputError: If no header suggests a label, or several columns are plausible.
    """
    likely_indices = [index for index in columns if _is_likely_label(header[index])]
    possible_indices = [index for index in columns if _is_possible_label(header[index])]
    categorical_indices = [
        index
        for index, cells in columns.items()
        if header[index]
        and 2 <= len(set(map(normalize_name, cells)) - {""}) <= min(12, len(cells) / 2)
        and not is_eye_column(header[index])
        and not _METADATA_HEADER.search(" ".join(tokenize_name(header[index])))
    ]
    plausible_indices = sorted({*(likely_indices or categorical_indices), *possible_indices})
    if len(plausible_indices) == 1 and (likely_indices or possible_indices):
        return plausible_indices[0]

    def format_options(indices: list[int]) -> list[str]:
        return [f"--label-column {shlex.quote(header[index])}" for index in indices]

    alternatives = join_with_or(format_options(plausible_indices) or ["--label-column NAME"])
    lines = [
        f"{sheet_name}: cannot tell which column is the label. It has: {_format_header(header)}.",
        f"For one of them, pass {alternatives}.",
    ]
    boolean_indices = [
        index
        for index in categorical_indices
        if all(parse_boolean(cell) is not None for cell in columns[index] if cell)
    ]
    if len(boolean_indices) > 1:
        boolean_rows = zip(
            *(map(parse_boolean, columns[index]) for index in boolean_indices), strict=True
        )
        if all(row.count(True) == 1 for row in boolean_rows):
            lines.append(
                f"Each row marks just one of them. For {len(boolean_indices)} classes, "
                f"pass {' '.join(format_options(boolean_indices))}."
            )
        names = shlex.quote(",".join(header[index] for index in boolean_indices))
        lines.append(f"If any number of them may be present, pass --findings {names}.")
    raise AmbiguousInputError(
        "\n".join(lines), label_column=[header[index] for index in possible_indices[:1]]
    )


def _is_likely_label(name: str) -> bool:
    tokens = tokenize_name(re.sub(r"(?<=[a-zA-Z])(?=[A-Z][a-z])", " ", name))  # splits camelCase
    has_label_token = bool(_LABEL_TOKENS.intersection(tokens))
    return has_label_token and not _METADATA_HEADER.search(" ".join(tokens))


def _is_possible_label(name: str) -> bool:
    return _normalize_header(name) in _POSSIBLE_LABEL_HEADERS.split()


def _score_header(cells: list[str], options: ColumnOptions) -> float:
    """Score a row as the header, from 0 to 2. It scores 2 if it names the image and the label."""
    image_role, label_role = _get_roles(options)[:2]
    has_image = any(_find_candidate_indices(image_role, cells, options))
    has_label = any(_find_candidate_indices(label_role, cells, options))
    if sum(map(bool, cells)) < 2:
        return 0
    if has_image and not has_label and not is_column_configured(label_role, options):
        suggests_label = any(_is_likely_label(cell) or _is_possible_label(cell) for cell in cells)
        return 1.5 if suggests_label else 1
    return has_image + has_label


def _detect_headerless_table(grid: Grid, first_rows: list[tuple[int, list[str]]]) -> Table | None:
    """Detect two columns, of unique image names and of labels, where the first label recurs."""
    if len(first_rows) < 4 or any(
        sum(map(bool, cells)) != 2 or any(cells[2:]) for _, cells in first_rows
    ):
        return None
    for image_index, label_index in ((0, 1), (1, 0)):
        names = [normalize_name(cells[image_index]) for _, cells in first_rows]
        labels = [normalize_name(cells[label_index]) for _, cells in first_rows]
        if len(set(names)) == len(names) and labels[0] in labels[1:]:
            return Table(grid, 0, ["label", "image"] if image_index else ["image", "label"])
    return None


def _get_configured_headers(role: str, options: ColumnOptions) -> list[str]:
    value = options.findings if role == "findings" else getattr(options, f"{role}_column")
    if role == "split" and value == NO_SPLIT:
        return []
    return [value] if isinstance(value, str) else list(value or ())


def _find_candidate_indices(
    role: str, header: list[str], options: ColumnOptions
) -> list[list[int]]:
    """Return the matching indices in `header` for each column that `role` requires."""
    if configured_headers := _get_configured_headers(role, options):
        keys = [_normalize_header(name) for name in header]
        return [
            [
                index
                for index, name in enumerate(header)
                if normalize_name(name) == normalize_name(expected)
            ]
            or [
                index
                for index, key in enumerate(keys)
                if key and key == _normalize_header(expected)
            ]
            for expected in configured_headers
        ]
    reserved_names = {
        normalize_name(name)
        for other_role in _get_roles(options)
        for name in _get_configured_headers(other_role, options)
    }
    keys = [
        "" if normalize_name(name) in reserved_names else _normalize_header(name) for name in header
    ]
    for names in COLUMN_NAMES.get(role, ()):
        if indices := [index for index, key in enumerate(keys) if key in names.split()]:
            return [indices]
    return []


def _normalize_header(name: str) -> str:
    """Return `name` without case, spaces or punctuation."""
    return "".join(tokenize_name(name))


def _format_header(header: list[str]) -> str:
    return format_truncated_list([f'"{name[:40]}"' for name in header if name], 12)
