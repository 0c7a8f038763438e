"""Atomic creation of a directory."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fewsight.errors import FewsightError


@contextmanager
def stage_directory(output_directory: Path) -> Iterator[Path]:
    """Yield an empty directory that is renamed to `output_directory` if the block succeeds.

    If the block fails, the directory is removed. Its sibling files are kept, so that a download
    can resume.
    """
    if output_directory.exists() and (
        not output_directory.is_dir() or any(output_directory.iterdir())
    ):
        raise FewsightError(
            f"{output_directory} already exists and is not empty. Specify a new directory."
        )
    output_directory = output_directory.resolve()
    if output_directory == Path.cwd():
        raise FewsightError(
            f"The output directory {output_directory} is the working directory. Specify another."
        )
    workspace = output_directory.with_name(f"{output_directory.name}.fewsight-partial")
    workspace.mkdir(parents=True, exist_ok=True)
    lock = FileLock(workspace / "lock")
    staging_directory = workspace / "content"
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise FewsightError(
            f"Another download is writing {output_directory}. Wait for it to finish."
        ) from None
    try:
        shutil.rmtree(staging_directory, ignore_errors=True)  # left by a killed run
        staging_directory.mkdir()
        yield staging_directory
        if output_directory.exists():
            output_directory.rmdir()
        staging_directory.rename(output_directory)
        for archive_path in workspace.glob("*.zip"):
            archive_path.unlink()
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
        lock.release()
        with suppress(OSError):
            (workspace / "lock").unlink(missing_ok=True)
            workspace.rmdir()
