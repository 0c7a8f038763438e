"""The format-independent representation of a sheet, and the limits on its size."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fewsight.errors import FewsightError

MAX_SHEET_BYTES = 50_000_000  # the limit on a decompressed workbook is ten times this
MAX_ROWS = 500_000
MAX_COLUMNS = 1_000
MAX_CELLS = 20_000_000
UNCALCULATED_FORMULA = "=(a formula with no result)"

NumberedRows = Iterator[tuple[int, list[str]]]  # the one-based row number, and the cells


@dataclass(frozen=True)
class Grid:
    """One interpretation of a file as a table: a worksheet, or text split at one delimiter."""

    iter_rows: Callable[[], NumberedRows]
    worksheet: str | None = None
    is_space_delimited: bool = False  # accepted only for a list with no header
    # `iter_rows` includes the hidden cells. Only the label sheet parser uses these fields.
    hidden_rows: frozenset[int] = frozenset()  # row numbers, as in `iter_rows`
    hidden_columns: frozenset[int] = frozenset()  # zero-based indices


class SheetTooLargeError(FewsightError):
    """A grid exceeds `MAX_ROWS`, `MAX_COLUMNS` or `MAX_CELLS`."""


def check_sheet_size(file_name: str, row_count: int, column_count: int) -> None:
    """Raise `SheetTooLargeError` if `row_count`, `column_count` or their product is too large."""
    if row_count > MAX_ROWS or column_count > MAX_COLUMNS or row_count * column_count > MAX_CELLS:
        raise SheetTooLargeError(
            f"{file_name} is over the limit of {MAX_ROWS:,} rows, {MAX_COLUMNS:,} columns and "
            f"{MAX_CELLS:,} cells: it reaches row {row_count:,} and column {column_count:,}. "
            "Delete the rows or columns that the study does not use."
        )
