"""Running git and DVC in a project."""

import subprocess
import sys
from pathlib import Path

from fewsight.errors import FewsightError


def add_to_dvc(directory: Path, data_path: Path) -> None:
    """Track `data_path`, which is relative to the project `directory`, with DVC."""
    run_tool(directory, sys.executable, "-m", "dvc", "add", data_path.as_posix())


def run_tool(directory: Path, *command: str) -> str:
    """Run `command` in `directory` and return its standard output, or raise `FewsightError`."""
    process = subprocess.run(
        command, cwd=directory, capture_output=True, text=True, errors="replace"
    )
    if process.returncode:
        raise FewsightError(
            f"`{' '.join(command)}` failed: {(process.stderr or process.stdout).strip()}"
        )
    return process.stdout
