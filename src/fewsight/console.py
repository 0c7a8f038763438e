"""Log messages and progress bars. They go to standard error, so standard output holds only data."""

import logging
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_package_logger = logging.getLogger("fewsight")


class _StderrHandler(logging.Handler):
    """Writes to the current `sys.stderr`, which notebooks and tests replace."""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno >= logging.WARNING:
            message = f"{record.levelname.lower()}: {message}"
        print(message, file=sys.stderr, flush=True)


def install_log_handler() -> None:
    """Send the "fewsight" logger's records of level INFO and above to standard error."""
    _package_logger.addHandler(_StderrHandler())
    _package_logger.setLevel(logging.INFO)
    _package_logger.propagate = False


@contextmanager
def override_log_level(level: int | None) -> Iterator[None]:
    """Set the "fewsight" logger's level within the block. None leaves it unchanged."""
    previous_level = _package_logger.level
    if level is not None:
        _package_logger.setLevel(level)
    try:
        yield
    finally:
        _package_logger.setLevel(previous_level)


def track_progress[T](items: Iterable[T], title: str, total: int | None = None) -> Iterable[T]:
    """Iterate over `items`, and show a progress bar once that has taken one second.

    The bar is hidden if the log level is above INFO, and is updated rarely outside a terminal.
    """
    if "ipykernel" in sys.modules:
        with warnings.catch_warnings(action="ignore"):  # without ipywidgets, the bar is text
            from tqdm.auto import tqdm
        interval = 0.5
    else:
        from tqdm import tqdm

        interval = 0.1 if sys.stderr.isatty() else 10
    return tqdm(
        items,
        desc=title,
        total=total,
        delay=1,
        mininterval=interval,
        leave=False,
        disable=not _package_logger.isEnabledFor(logging.INFO),
    )
