"""Handling of the options `hidden_rows` and `hidden_columns` for a label sheet.

A hidden row may be a withdrawn patient or a forgotten filter, and a hidden column may hold
superseded labels. Neither is used or dropped without an explicit choice.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from fewsight.errors import AmbiguousInputError
from fewsight.tables.cell_grid import Grid, NumberedRows
from fewsight.text.names import format_truncated_list, pluralize


def drop_hidden_columns(grid: Grid) -> Grid:
    """Return `grid` with every cell of its hidden columns empty."""

    def read_visible_cells() -> NumberedRows:
        for row_number, cells in grid.iter_rows():
            visible_cells = [
                "" if index in grid.hidden_columns else cell for index, cell in enumerate(cells)
            ]
            yield row_number, visible_cells

    return replace(grid, iter_rows=read_visible_cells)


def reject_hidden_rows(row_numbers: Sequence[int], sheet_name: str) -> None:
    """Raise `AmbiguousInputError` if there are any `row_numbers` of hidden data rows."""
    if row_numbers:
        raise AmbiguousInputError(
            f"{sheet_name} has {pluralize(len(row_numbers), 'hidden row')} with data "
            "(filtered, collapsed or hidden): "
            f"{format_truncated_list(list(map(str, row_numbers)))}.\n"
            "To use them, give --hidden-rows keep. To exclude their images, give --hidden-rows "
            "drop. In params.yaml, the key is hidden_rows under the study's data.",
            hidden_rows="keep",
        )


def reject_hidden_columns(headers: Iterable[tuple[str, str]], sheet_name: str) -> None:
    """Raise `AmbiguousInputError` if there are any `headers`: (role, header) of hidden columns."""
    if columns := [f'the {role} column "{header}"' for role, header in headers]:
        raise AmbiguousInputError(
            f"{sheet_name} hides {' and '.join(columns)}.\n"
            "To use hidden columns, give --hidden-columns keep. To read only the visible ones, "
            "give --hidden-columns drop. In params.yaml, the key is hidden_columns under the "
            "study's data.",
            hidden_columns="keep",
        )
