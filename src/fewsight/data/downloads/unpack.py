"""Extraction of a dataset's files from a zip archive that may be corrupt or malicious."""

import re
import shutil
import stat
import zlib
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from zipfile import BadZipFile, ZipFile, ZipInfo

from fewsight.console import track_progress
from fewsight.errors import FewsightError

MAX_FILE_COUNT = 500_000  # Kermany, the largest dataset, has about 115,000


def extract_archive(
    archive_path: Path, output_directory: Path, layout: Mapping[str, str], max_bytes: int
) -> int:
    """Extract the members that match `layout`, and return their count.

    Args:
        archive_path: The zip file.
        output_directory: The directory that the output paths are relative to.
        layout: Maps a regex for the end of a member's path to a template for its output path.
        max_bytes: The limit on the total size of the extracted files.
    """
    try:
        with ZipFile(archive_path) as archive:
            members_by_path = _map_output_paths(archive.infolist(), layout)
            # zipfile stops reading a member at its declared size, so this sum is an upper bound.
            total_bytes = sum(member.file_size for member in members_by_path.values())
            if total_bytes > max_bytes or len(members_by_path) > MAX_FILE_COUNT:
                raise FewsightError(
                    f"it would extract to {total_bytes:,} bytes in {len(members_by_path):,} files, "
                    f"and the limits are {max_bytes:,} bytes and {MAX_FILE_COUNT:,} files"
                )
            for relative_path, member in track_progress(members_by_path.items(), "extracting"):
                output_path = output_directory / relative_path
                output_path.parent.mkdir(parents=True, exist_ok=True)
                with archive.open(member) as source, output_path.open("xb") as target:
                    shutil.copyfileobj(source, target)
    except (BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise FewsightError(f"it is corrupt or encrypted ({error})") from None
    return len(members_by_path)


def _map_output_paths(members: list[ZipInfo], layout: Mapping[str, str]) -> dict[str, ZipInfo]:
    templates = {
        re.compile(rf"(?:^|/){suffix}$", re.IGNORECASE): template
        for suffix, template in layout.items()
    }
    unmatched = dict(templates)
    members_by_path: dict[str, ZipInfo] = {}
    for member in members:
        name = _validate_member_name(member)
        if any(part.startswith(".") or part == "__MACOSX" for part in name.split("/")):
            continue
        for pattern, template in templates.items():
            if match := pattern.search(name):
                existing = members_by_path.setdefault(match.expand(template), member)
                if existing is not member:
                    raise FewsightError(f"it holds both {existing.filename!r} and {name!r}")
                unmatched.pop(pattern, None)
    if unmatched:
        missing = ", ".join(template.removesuffix(r"\1") for template in unmatched.values())
        raise FewsightError(f"its layout is not this dataset's, and it has nothing for {missing}")
    return members_by_path


def _validate_member_name(member: ZipInfo) -> str:
    """Return the member's POSIX path, after rejecting path traversal and special files."""
    path = PureWindowsPath(member.filename)  # the stricter parser: both separators, and drives
    if path.anchor or ".." in path.parts or ":" in member.filename:
        raise FewsightError(f"its entry {member.filename!r} points outside the output directory")
    if stat.S_IFMT(member.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR):
        raise FewsightError(f"its entry {member.filename!r} is a link or a device")
    return path.as_posix() + ("/" if member.is_dir() else "")
