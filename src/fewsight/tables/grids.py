"""Reading of a label sheet in any supported format as candidate grids."""

import csv
import io
import re
from functools import partial
from pathlib import Path

from fewsight.errors import AmbiguousInputError, FewsightError
from fewsight.tables.cell_grid import MAX_SHEET_BYTES, Grid, NumberedRows, check_sheet_size
from fewsight.text.names import normalize_whitespace

ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # those that Excel writes, in order of preference
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # zip (xlsx, ods) and OLE2 (xls)
# Another code page decoded as cp1252: three consecutive accented letters or symbols, a word of
# only two, or a symbol inside a word. Western European text has none of these.
_MOJIBAKE = re.compile(
    r"[¡-ª¬-º¼-ÿ]{3}|(?<![A-Za-z0-9°])[¡-ª¬-¯±-º¼-ÿ]{2}(?![A-Za-z0-9])|[a-z][³¹£¥¾¿][a-z]"
)


def read_grids(path: Path, encoding: str | None = None) -> list[Grid]:
    """Return a grid per visible worksheet of a workbook, or per possible delimiter of a text file.

    Args:
        path: A delimited text, xlsx, xls or ods file. Its content determines the format.
        encoding: The encoding of a text file, or None to detect one of `ENCODINGS`.

    Raises:
        FewsightError: If the file is missing, too large or corrupt, or its encoding is unknown.
    """
    if not path.is_file():
        raise FewsightError(f"The label sheet {path} does not exist.")
    if path.stat().st_size > MAX_SHEET_BYTES:
        raise FewsightError(f"{path.name} is over the limit of {MAX_SHEET_BYTES // 10**6} MB.")
    content = path.read_bytes()
    if content.startswith(_WORKBOOK_SIGNATURES):
        # The light install lacks the workbook parsers.
        from fewsight.tables.workbooks import read_workbook_grids

        return read_workbook_grids(content, path.name)
    text = _decode_text(content, path.name, encoding)
    text = re.sub(r"\Asep=.(?=[\r\n])", "", text)  # Excel's delimiter directive
    return [
        Grid(
            partial(_parse_delimited_rows, text, delimiter, path.name),
            is_space_delimited=delimiter == " ",
        )
        for delimiter in ",;\t| "
    ]


def _decode_text(content: bytes, file_name: str, encoding: str | None) -> str:
    from charset_normalizer import from_bytes

    if encoding:
        try:
            return content.decode(encoding).removeprefix("\ufeff")
        except UnicodeError, LookupError:
            raise FewsightError(f"{file_name} is not text in the encoding {encoding}.") from None
    matches = from_bytes(content, cp_isolation=ENCODINGS, threshold=10)
    text = min(matches, key=lambda match: ENCODINGS.index(match.encoding), default=None)
    if text is None or (text.encoding == "cp1252" and _MOJIBAKE.search(str(text))):
        raise AmbiguousInputError(
            f"{file_name} is not UTF-8, and does not read as Western European text. Save it as "
            "xlsx or CSV UTF-8, or give --encoding: gbk or big5 for Chinese, cp932 for Japanese, "
            "cp949 for Korean, cp1251 for Cyrillic, cp1250 for Central European, cp1252 for "
            "Western.",
            encoding="cp1252",
        )
    return str(text)


def _parse_delimited_rows(text: str, delimiter: str, file_name: str) -> NumberedRows:
    sentinel = "\x00end"  # a row of its own, unless an unclosed quote includes it in a cell
    lines = io.StringIO(f"{text}\n{sentinel}", newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    row_number = 0
    try:
        for row_number, cells in enumerate(reader, start=1):
            if cells == [sentinel]:
                return
            if cells and cells[-1].endswith(sentinel):
                row_number -= 1
                break
            check_sheet_size(file_name, row_number, len(cells))
            yield row_number, [normalize_whitespace(_unwrap_text_formula(cell)) for cell in cells]
    except csv.Error:  # a cell exceeds the field size limit
        pass
    raise FewsightError(
        f'{file_name}, row {row_number + 1}: a quote (") is never closed. Remove it.'
    )


def _unwrap_text_formula(cell: str) -> str:
    """Return 0012 for ="0012", which exporters write so that Excel keeps the leading zeros."""
    return cell[2:-1] if cell[:2] == '="' and cell[-1] == '"' else cell
