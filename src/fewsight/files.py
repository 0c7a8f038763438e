"""Atomic file writes, CSV and JSON formatting, and content digests.

A kill, a power failure or a full disk never leaves a partially written file under its final name.
"""

import atexit
import csv
import errno
import hashlib
import io
import json
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

_NUMBER_PATTERN = re.compile(r"[+-]?\d+(\.\d+)?")
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


@contextmanager
def write_atomically(path: Path, is_durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block succeeds.

    Args:
        path: The file to write.
        is_durable: If False, a power failure may undo the whole write, which saves one disk sync.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield temporary_path
        _sync_to_disk(temporary_path)  # otherwise a power failure could leave a file of zeros
        temporary_path.replace(path)
        if is_durable and os.name == "posix":  # Windows cannot open a directory
            _sync_to_disk(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


def _sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network drives lack fsync
            raise
    finally:
        os.close(descriptor)


def create_temporary_directory() -> Path:
    """Create a private directory that is removed when the process exits."""
    directory = tempfile.mkdtemp(prefix="fewsight-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically, as UTF-8 with LF line endings."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="\n")


def format_json(value: Any) -> str:
    """Serialise `value` as indented JSON. NaN and infinity raise `ValueError`."""
    return json.dumps(value, indent=1, allow_nan=False) + "\n"


def write_json(path: Path, value: Any) -> None:
    """Write `value` atomically as JSON."""
    write_text(path, format_json(value))


def write_arrays(path: Path, **arrays: Any) -> None:
    """Write `arrays` atomically as an uncompressed .npz file."""
    import numpy as np  # deferred, because every command imports this module

    with write_atomically(path) as temporary_path, temporary_path.open("wb") as stream:
        np.savez(stream, **arrays)


def read_json(path: Path) -> Any:
    """Parse the JSON file at `path`."""
    return json.loads(path.read_bytes())


def write_rows(stream: TextIO, rows: Iterable[Sequence[object]]) -> None:
    """Write `rows` as CSV, escaping text that a spreadsheet would evaluate as a formula."""
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerows([_escape_formula(cell) for cell in row] for row in rows)


def format_csv(rows: Iterable[Sequence[object]], for_excel: bool = True) -> str:
    """Return `rows` as CSV. With `for_excel`, non-ASCII text gets a byte order mark."""
    stream = io.StringIO()
    write_rows(stream, rows)
    text = stream.getvalue()
    return get_excel_bom([text]) + text if for_excel else text


def write_csv(path: Path, rows: Iterable[Sequence[object]], for_excel: bool = True) -> None:
    """Write the result of `format_csv` atomically."""
    write_text(path, format_csv(rows, for_excel))


def get_excel_bom(texts: Iterable[str]) -> str:
    """Return a byte order mark if any of `texts` is not ASCII, and otherwise "".

    Without the mark, Excel decodes a CSV file in the system's legacy encoding.
    """
    return "" if all(text.isascii() for text in texts) else "\ufeff"


def _escape_formula(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_PREFIXES)
    return f"'{cell}" if is_formula and not _NUMBER_PATTERN.fullmatch(str(cell)) else cell


def unescape_formula(cell: str) -> str:
    """Remove the leading apostrophe with which `write_rows` escaped `cell`, if it did."""
    return cell[1:] if cell[:1] == "'" and _escape_formula(cell[1:]) == cell else cell


def compute_json_digest(value: Any) -> str:
    """Return a truncated SHA-256 digest of a JSON-serialisable `value`."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def compute_code_digest(*patterns: str) -> str:
    """Return a digest of fewsight's source files, for cache keys that change with the code.

    Args:
        *patterns: Globs relative to the package directory.

    Raises:
        ValueError: A pattern matches no file, as after a module is moved.
    """
    package_directory = Path(__file__).parent
    digests: list[str] = []
    for pattern in patterns:
        paths = sorted(package_directory.glob(pattern))
        if not paths:
            raise ValueError(f"The pattern {pattern!r} matches no file in {package_directory}.")
        digests.extend(map(compute_file_digest, paths))
    return compute_json_digest(digests)


def compute_bytes_digest(content: bytes) -> str:
    """Return the digest that `compute_file_digest` gives a file with this content."""
    return hashlib.sha256(content).hexdigest()[:24]


def compute_file_digest(path: Path) -> str:
    """Return a truncated SHA-256 digest of the file's content."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:24]
