"""Normalisation of class, patient and file names, and formatting of names in messages."""

import os
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

_INVISIBLE_CHARACTERS = dict.fromkeys(map(ord, "\0\u200b\u200e\u200f\u2060\ufeff"))
_FULLWIDTH_TO_ASCII = {
    ord(character) + 0xFEE0: character for character in string.ascii_letters + string.digits
}


def normalize_whitespace(text: str) -> str:
    """Collapse the whitespace of `text`, remove invisible characters and convert it to NFC.

    NFC is needed because macOS stores file names with decomposed accents.
    """
    return " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE_CHARACTERS).split())


def normalize_name(text: str) -> str:
    """Return a comparison key that ignores case, character width, spacing and trailing dots."""
    text = normalize_whitespace(text).casefold().translate(_FULLWIDTH_TO_ASCII)
    return text.rstrip(".") or text


def normalize_label(text: str) -> str:
    """Normalise whitespace, and remove the ".0" that a spreadsheet or pandas adds to an integer."""
    text = normalize_whitespace(text)
    if match := re.fullmatch(r"(-?\d+)([.,]0+)?([eE]\+00?)?", text):
        return match[1].translate(_FULLWIDTH_TO_ASCII)
    return text


def find_matching_name(candidates: Iterable[str], name: str) -> str | None:
    """Return the first of `candidates` that equals `name` after normalisation, or None."""
    return next(
        (
            candidate
            for candidate in candidates
            if normalize_name(candidate) == normalize_name(normalize_label(name))
        ),
        None,
    )


def select_canonical_names(names: Iterable[str]) -> dict[str, str]:
    """Map each normalised name to its most frequent variant in `names`.

    Ties go to the variant that sorts first.
    """
    counts = Counter(map(normalize_whitespace, names))
    preferred_last = sorted(counts, key=lambda name: (-counts[name], name), reverse=True)
    return {normalize_name(name): name for name in preferred_last}


def is_placeholder(patient_id: str) -> bool:
    """Return whether `patient_id` is a placeholder that an anonymiser writes."""
    pattern = r"anon(ym\w*)?|unknown|none|null|n/?a|no ?id|removed|[x*_?-]+"
    return bool(re.fullmatch(pattern, normalize_name(patient_id)))


def escape_invalid_utf8(name: str) -> str:
    r"""Return the file name `name` with each byte that is not valid UTF-8 escaped, as in \xfc."""
    return os.fsencode(name).decode("utf-8", "backslashreplace")


def format_truncated_list(items: Sequence[str], max_items: int = 5) -> str:
    """Join the first `max_items` of `items` with commas, as in "a, b and 3 more"."""
    suffix = f" and {len(items) - max_items:,} more" if len(items) > max_items else ""
    return ", ".join(items[:max_items]) + suffix


def join_with_or(items: Sequence[str]) -> str:
    """Join one or more `items` as in "a, b or c"."""
    return " or ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def pluralize(count: int, noun: str) -> str:
    """Format `count` with a regular `noun`, as in "1 image" and "1,200 directories"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {re.sub(r'(?<=[^aeiou])y$', 'ie', noun)}s"
