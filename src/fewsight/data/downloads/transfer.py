"""Resumable download of one large file over HTTP."""

import logging
from http import HTTPStatus
from pathlib import Path

import requests

from fewsight import __version__
from fewsight.console import track_progress
from fewsight.errors import FewsightError

logger = logging.getLogger(__name__)

CHUNK_BYTES = 1 << 16
MAX_STALLED_ATTEMPTS = 3  # consecutive attempts that make no progress
TIMEOUT_SECONDS = 60  # without receiving data

_RETRYABLE_ERRORS = (
    requests.ConnectionError,
    requests.Timeout,
    requests.exceptions.ChunkedEncodingError,
)


def download_file(url: str, path: Path, max_bytes: int) -> None:
    """Download `url` to `path`, resuming after the bytes that `path` already holds.

    The caller must verify the content, which may have been written by several runs.

    Raises:
        FewsightError: The request fails, stalls repeatedly, or exceeds `max_bytes`.
    """
    largest_size = _get_file_size(path)
    stalled_attempts = 0
    while True:
        try:
            return _resume_download(url, path, max_bytes)
        except _RETRYABLE_ERRORS as error:
            size = _get_file_size(path)
            stalled_attempts = 0 if size > largest_size else stalled_attempts + 1
            largest_size = max(largest_size, size)
            if stalled_attempts == MAX_STALLED_ATTEMPTS:
                raise FewsightError(
                    f"The download from {url} stopped after {size:,} bytes ({error}). "
                    "Run the same command to resume."
                ) from None
        except requests.RequestException as error:
            raise FewsightError(f"Cannot download {url}: {error}.") from None


def _resume_download(url: str, path: Path, max_bytes: int) -> None:
    offset = _get_file_size(path)
    headers = {"User-Agent": f"fewsight/{__version__}", "Accept-Encoding": "identity"}
    if offset:
        headers["Range"] = f"bytes={offset}-"
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        content_range = response.headers.get("Content-Range", "")
        if offset and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # the file has no bytes after `offset`
        response.raise_for_status()
        if offset and content_range.startswith(f"bytes {offset}-"):
            logger.info("Resuming after %s bytes.", f"{offset:,}")
        elif content_range and not content_range.startswith("bytes 0-"):
            raise FewsightError(
                f'{url} sent Content-Range "{content_range}" for a request from byte {offset}.'
            )
        elif offset:
            logger.info("The server cannot resume, so the download starts again.")
            offset = 0
        content_length = response.headers.get("Content-Length", "")
        remaining_bytes = int(content_length) if content_length.isdecimal() else 0
        size_error = FewsightError(
            f"{url} is over {max_bytes:,} bytes, the limit for this dataset."
        )
        if offset + remaining_bytes > max_bytes:
            raise size_error
        chunks = response.iter_content(CHUNK_BYTES)
        chunk_count = -(-remaining_bytes // CHUNK_BYTES)
        with path.open("ab" if offset else "wb") as stream:
            for chunk in track_progress(chunks, "downloading", chunk_count or None):
                if stream.tell() + len(chunk) > max_bytes:
                    raise size_error
                stream.write(chunk)


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
