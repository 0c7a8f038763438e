"""Writes to user-named paths, which never replace or delete a file that fewsight did not write.

An output directory holds a manifest: the digest of each file that one producer wrote there. A file
may be replaced or deleted only while it still has that digest, so an edited output is kept too.
"""

import mmap
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from fewsight.errors import FewsightError
from fewsight.files import (
    compute_bytes_digest,
    compute_file_digest,
    read_json,
    write_atomically,
    write_json,
)

Manifest = dict[str, list[str]]  # relative POSIX path to the digests that it may have


def check_outputs(
    directory: Path, producer: str, names: Iterable[str], input_paths: Iterable[Path] = ()
) -> None:
    """Raise `FewsightError` unless `producer` can write `names` in `directory` without loss.

    Args:
        directory: The output directory, which need not exist.
        producer: Name of the manifest, such as "check".
        names: POSIX paths relative to `directory`.
        input_paths: Files that this run reads. They are protected even if `producer` wrote them.
    """
    manifest = _read_manifest(directory, producer)
    inputs = [path for path in input_paths if path.exists()]
    conflicts = []
    for name in names:
        path = directory / name
        if blocker := next((parent for parent in path.parents if parent.is_file()), None):
            raise FewsightError(f"{blocker} is a file. Name another output directory.")
        if path.exists() and any(map(path.samefile, inputs)):
            raise FewsightError(
                f"{path} is an input of this run, and would be replaced by an output of the same "
                "name. Name another output directory."
            )
        if os.path.lexists(path) and not _has_digest(path, manifest.get(name, [])):
            conflicts.append(name)
    if conflicts:
        raise FewsightError(
            f"The output directory {directory} holds {', '.join(conflicts)}, which would be "
            "replaced and which fewsight has no record of writing in that state. Name another "
            "output directory, or move or delete those files."
        )


def write_outputs(
    directory: Path,
    producer: str,
    files: Mapping[str, bytes],
    *,
    input_paths: Iterable[Path] = (),
    overwrite: bool = False,
) -> None:
    """Write `files`, and delete the unmodified files of `producer`'s earlier run that they lack.

    Args:
        directory: The output directory, which is created if necessary.
        producer: Name of the manifest, such as "check".
        files: Content by POSIX path relative to `directory`.
        input_paths: Files that this run reads, as in `check_outputs`.
        overwrite: Replace existing files named in `files`, as a stage does its declared outputs.

    Raises:
        FewsightError: From `check_outputs`, before anything is written.
    """
    if not overwrite:
        check_outputs(directory, producer, files, input_paths)
    manifest_path = _get_manifest_path(directory, producer)
    previous = _read_manifest(directory, producer)
    current = {name: [compute_bytes_digest(content)] for name, content in files.items()}
    # Both versions are recorded first, so that a run can follow an interrupted one.
    pending = {name: previous.get(name, []) + digests for name, digests in current.items()}
    write_json(manifest_path, previous | pending)
    for name, content in files.items():
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_bytes(content)
    for name in previous.keys() - current.keys():
        path = directory / name
        if path.resolve().is_relative_to(directory.resolve()) and _has_digest(path, previous[name]):
            path.unlink()
    write_json(manifest_path, current)


def check_replaceable(path: Path, signature: bytes, description: str) -> None:
    """Raise `FewsightError` unless `path` is absent, is empty or contains `signature`.

    Args:
        path: A single output file.
        signature: Bytes that every file of this kind contains.
        description: That kind, for the message, such as "a fewsight model".
    """
    if not path.exists():
        return
    if path.is_file():
        if path.stat().st_size == 0:
            return
        with (
            path.open("rb") as stream,
            mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            if content.find(signature) >= 0:
                return
    raise FewsightError(
        f"{path} exists and is not {description}, so it was not replaced. Name another path, or "
        "move or delete it."
    )


def _get_manifest_path(directory: Path, producer: str) -> Path:
    return directory / f".fewsight-{producer}.json"


def _read_manifest(directory: Path, producer: str) -> Manifest:
    """Read the manifest. A missing or corrupt one is empty, which protects every file."""
    try:
        manifest = read_json(_get_manifest_path(directory, producer))
    except FileNotFoundError, NotADirectoryError, ValueError:
        return {}
    if not isinstance(manifest, dict):
        return {}
    return {name: digests for name, digests in manifest.items() if isinstance(digests, list)}


def _has_digest(path: Path, digests: list[str]) -> bool:
    return bool(digests) and path.is_file() and compute_file_digest(path) in digests
