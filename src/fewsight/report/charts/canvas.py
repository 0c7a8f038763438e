"""Plots at journal column widths, as byte-reproducible SVG, PDF and PNG."""

import io
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any
from unicodedata import east_asian_width

from matplotlib import font_manager, rc_context
from matplotlib.figure import Figure
from matplotlib.text import Text

from fewsight.fonts import DEFAULT_FONT, find_font_for_text

logger = logging.getLogger(__name__)

FORMATS = ("svg", "pdf", "png")
ONE_COLUMN = 85  # millimetres
TWO_COLUMNS = 174
# These colours are also distinct in greyscale.
LINE_COLOUR = "#0b5585"
BAND_COLOUR = "#c3d8e6"
REFERENCE_COLOUR = "#777777"
_STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.titley": 1.0,  # no axis has ticks on top, so a title's position need not be measured
    "figure.labelsize": 8,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.2,
    "text.parse_math": False,  # a class name is never parsed as TeX
    "svg.fonttype": "none",
    "svg.hashsalt": "fewsight",
    "pdf.fonttype": 42,
}
_REPRODUCIBLE_METADATA = {
    "svg": dict.fromkeys(("Date", "Creator", "Format", "Type")),
    "pdf": {"CreationDate": None},
}


class Chart:
    """A Matplotlib figure and its description."""

    def __init__(self, figure: Figure, description: str) -> None:
        self.figure = figure
        self.description = description

    def render_bytes(self, file_format: str) -> bytes:
        """Return the file content in one of FORMATS."""
        return self._svg if file_format == "svg" else self._save_figure(file_format)

    def render_inline_svg(self, name: str) -> str:
        """Return the SVG for embedding in HTML: no style sheet, and ids prefixed by `name`."""
        svg = self._svg.decode()
        svg = re.sub(r"<style.*?</style>", "", svg[svg.index("<svg") :], flags=re.S)

        def prefix_ids(tag: re.Match) -> str:  # only within tags, so text is unchanged
            return re.sub(r'( id="|url\(#|href="#)', rf"\1{name}-", tag[0])

        return re.sub(r"<[^>]+>", prefix_ids, svg)

    @cached_property
    def _svg(self) -> bytes:
        svg = self._save_figure("svg").decode()
        return re.sub(
            rf"(<text [^>]*'{DEFAULT_FONT}'[^;\"]*)", r"\1, Verdana, sans-serif", svg
        ).encode()

    def _save_figure(self, file_format: str) -> bytes:
        with _apply_style():
            self.figure.savefig(
                stream := io.BytesIO(),
                format=file_format,
                dpi=300,
                metadata=_REPRODUCIBLE_METADATA.get(file_format),
            )
        self.figure.set_layout_engine("none")  # so that all formats share the first layout
        return stream.getvalue()


@contextmanager
def create_chart(
    description: str, is_synthetic: bool, width: float, height: float
) -> Iterator[Chart]:
    """Yield an empty chart of `width` by `height` millimetres, and set its fonts on exit."""
    with _apply_style():
        figure = Figure(
            figsize=(width / 25.4, (height + 5 * is_synthetic) / 25.4), layout="constrained"
        )
        if is_synthetic:
            figure.suptitle("Synthetic images", fontsize=8, style="italic")
        yield Chart(figure, description)
        for text in figure.findobj(Text):
            text.set_parse_math(False)
            if not text.get_text().isascii():
                text.set_fontfamily(
                    [DEFAULT_FONT, *_find_font_families(text.get_text().replace("\n", ""))]
                )


def wrap_text(text: str, width: int) -> str:
    """Wrap `text` to `width` columns, at spaces if possible. A wide character counts as two."""
    lines: list[str] = []
    line = ""

    def measure_width(substring: str) -> int:
        return sum(1 + (east_asian_width(character) in "WF") for character in substring)

    for word in text.split():
        if line and measure_width(f"{line} {word}") > width:
            lines.append(line)
            line = ""
        for character in f" {word}" if line else word:
            if measure_width(line + character) > width:
                lines.append(line)
                line = ""
            line += character
    return "\n".join([*lines, line])


@cache
def _find_font_families(text: str) -> list[str]:
    if not (file := find_font_for_text(text)):
        _warn_missing_font()
        return []
    font_manager.fontManager.addfont(file)  # it may be newer than Matplotlib's list
    return [font_manager.get_font(file).family_name]


@cache
def _warn_missing_font() -> None:
    logger.warning(
        "no installed font has all the letters of these names, so the PDF and PNG figures "
        "show boxes. Install one, such as Noto Sans CJK. The SVG files and the report are correct."
    )


@contextmanager
def _apply_style() -> Iterator[None]:
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield
