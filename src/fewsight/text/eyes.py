"""Parsing of laterality (left or right eye) from ids, file names and cells."""

import re
import unicodedata

from fewsight.text.names import normalize_name, normalize_whitespace

_RIGHT_TOKENS = "od r re rt right righteye rechts dx der derecho droit"
_LEFT_TOKENS = "os l le lt left lefteye links sx izq izquierdo gauche oi og"
EYES_BY_TOKEN = {
    **dict.fromkeys(_RIGHT_TOKENS.split(), "right"),
    **dict.fromkeys(_LEFT_TOKENS.split(), "left"),
}
_TOKEN_PATTERN = re.compile(r"[^\W\d_]+|\d+")


def tokenize_name(text: str) -> list[str]:
    """Split `text` into runs of letters and runs of digits, normalised in case and width."""
    return _TOKEN_PATTERN.findall(normalize_name(unicodedata.normalize("NFKC", text)))


def parse_eye(text: str) -> str | None:
    """Return "left" or "right" if `text` names exactly one eye, and otherwise None."""
    eyes = {EYES_BY_TOKEN[token] for token in tokenize_name(text) if token in EYES_BY_TOKEN}
    return eyes.pop() if len(eyes) == 1 else None


def is_eye_column(header: str) -> bool:
    """Return whether `header` is a conventional name for a laterality column."""
    return "".join(tokenize_name(header)) in ("eye", "laterality", "osod", "odos", "side")


def remove_eye_tokens(text: str) -> str:
    """Return `text` without laterality tokens, or the punctuation that they leave at its ends."""
    remainder = _TOKEN_PATTERN.sub(
        lambda match: "" if normalize_name(match[0]) in EYES_BY_TOKEN else match[0], text
    )
    return normalize_whitespace(remainder).strip("-_ .()")


def get_loose_eye_pair_key(name: str) -> tuple[str, ...] | None:
    """Return a key that ignores the eye and leading zeros, so that 010_left equals 10_right.

    The result is None if `name` has no laterality token, or no other token.
    """
    tokens = tokenize_name(name)
    key = tuple(token.lstrip("0") or "0" for token in tokens if token not in EYES_BY_TOKEN)
    return key if 0 < len(key) < len(tokens) else None
