"""Regular expressions that read ids and dates from paths."""

import re

from fewsight.text.names import normalize_whitespace

_DAY = r"(?:0[1-9]|[12]\d|3[01])"
_MONTH = r"(?:0[1-9]|1[0-2])"
_YEAR = r"(?:19|20)\d\d"
DATE_PATTERN = re.compile(
    rf"(?<!\d)(?:{_YEAR}([-_.]?){_MONTH}\1{_DAY}(?:[-_T ]?\d{{6}})?"
    rf"|{_DAY}([-_.]?){_DAY}\2{_YEAR})(?!\d)"
)
_HOUR = r"(?:[01]\d|2[0-3])"
_DELIMITED_TIME = rf"{_HOUR}[-_.:h][0-5]\d(?:[-_.:m][0-5]\ds?)?(?!\d)"
_TIMESTAMP = re.compile(
    rf"(?:{DATE_PATTERN.pattern})"
    rf"(?:[-_T ]{{1,3}}(?:{_DELIMITED_TIME}|{_HOUR}(?:[0-5]\d){{1,2}}(?!\d)))?"
    rf"|(?<![^\W_]){_HOUR}[-_.:h][0-5]\d[-_.:m][0-5]\ds?(?!\d)"
)
_REGEX_SYNTAX = re.compile(r"\\[dDwWsSbBAZz\W_]|\{\d*,?\d*\}|A-Z|a-z|[01]-9|\(\?(?:P<\w+>|i)")
_GENERIC_WORDS = re.compile(
    r"(?i)od|os|ou|lr|rl|left|right|eye|id|pid|mrn|pat|pt|patient|subj|subject|case|visit"
    r"|img|image|scan|oct|fundus|train|test|val|jpe?g?|png|tiff?|bmp|dcm"
)


def remove_timestamps(text: str) -> str:
    """Return `text` with each date, date and time, or delimited time replaced by a space."""
    return _TIMESTAMP.sub(" ", text)


def find_first_group(pattern: str, text: str) -> tuple[str, int]:
    """Return the first non-empty group of `pattern` in `text` and its offset, or ("", 0)."""
    if match := re.search(pattern, normalize_whitespace(text)):
        for index, group in enumerate(match.groups(), 1):
            if group:
                return normalize_whitespace(group), match.start(index)
    return "", 0


def is_generic_pattern(pattern: str) -> bool:
    """Return whether `pattern` describes only the format of an id, and so holds no name or id.

    Its literal text may be punctuation, a few fixed words such as "patient", and one letter.
    """
    literals = re.findall(r"[^\W_]+", _REGEX_SYNTAX.sub(" ", pattern))
    text = "".join(literal for literal in literals if not _GENERIC_WORDS.fullmatch(literal))
    return not text or (len(text) == 1 and text.isascii() and text.isalpha())
