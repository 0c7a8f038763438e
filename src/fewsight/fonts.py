"""Lookup of an installed font that can render user-supplied names in any script."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache

DEFAULT_FONT = "DejaVu Sans"  # bundled with Matplotlib


@cache
def find_font_for_text(text: str) -> str | None:
    """Return the path of a font that has a glyph for every character of `text`, or None."""
    from matplotlib import font_manager

    def iter_font_paths() -> Iterator[str]:
        yield font_manager.findfont(DEFAULT_FONT)
        yield from sorted(
            font_manager.findSystemFonts(), key=lambda path: ("regular" not in path.lower(), path)
        )

    for path in iter_font_paths():
        with suppress(OSError, RuntimeError):  # a font that FreeType cannot scale
            font = font_manager.get_font(path)
            if "lastresort" not in path.lower() and all(map(font.get_char_index, map(ord, text))):
                return str(path)
    return None
