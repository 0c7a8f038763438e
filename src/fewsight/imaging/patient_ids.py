"""Exact patient identity. Only images with equal ids may share a label or a prediction.

Similar ids, which share only a split group, are matched in `dataset/identity.py`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Self

from fewsight.imaging.multiframe import Tags
from fewsight.text.eyes import EYES_BY_TOKEN, tokenize_name
from fewsight.text.names import is_placeholder, normalize_label, normalize_name

_LAST_WORD = re.compile(r"(.*?[^\W_])[\W_]+([^\W\d_]+)\W*")
_UNAMBIGUOUS_EYES = ("od", "os", "left", "right")  # "L" or "Le" after a name may be part of it


@dataclass(frozen=True, kw_only=True)
class PatientId:
    """A normalised id, and the attributes that distinguish two people who both have it."""

    value: str
    scope: str = ""  # ids of different scopes are of different people
    second_id: str = ""  # from another source, such as a sheet in addition to a pattern
    issuer: str = ""
    birth_date: str = ""

    @classmethod
    def from_ids(cls, ids: Sequence[str], tags: Tags, scope: str = "") -> Self:
        """Create the id of one file.

        Args:
            ids: At least one id as written, the most authoritative first.
            tags: The file's tags. They qualify the id only if it equals `tags.patient`.
            scope: The namespace of the ids.
        """
        value, *other_ids = map(normalize_id, ids)
        tagged_id = normalize_id(tags.patient or "")
        second_id = next((other_id for other_id in other_ids if other_id != tagged_id), "")
        if value != tagged_id:
            return cls(value=value, scope=scope, second_id=second_id)
        birth_date = tags.birth_date or ""
        return cls(
            value=value,
            scope=scope,
            second_id=second_id,
            issuer=normalize_name(tags.issuer or ""),
            birth_date=birth_date if birth_date.isdecimal() else "",
        )


def normalize_id(patient: str) -> str:
    """Return `patient` without letter case, a spreadsheet's ".0" or an eye suffix such as "_OD"."""
    text = normalize_name(normalize_label(patient))
    match = _LAST_WORD.fullmatch(text)
    if not match or match[2] not in EYES_BY_TOKEN:
        return text
    return match[1] if match[2] in _UNAMBIGUOUS_EYES or re.search(r"\d", match[1]) else text


def get_tagged_id(tags: Tags) -> str | None:
    """Return the file's own patient id, unless it is an anonymiser's placeholder."""
    return tags.patient if tags.patient and not is_placeholder(tags.patient) else None


def resolve_patients(ids: Sequence[PatientId]) -> list[Hashable]:
    """Return a key for each id, equal only for the same person.

    An attribute separates the files with one id only if it has several non-empty values among
    them, so that an export that omits the issuer does not create a second person.
    """
    keys: list[Hashable] = [(patient.scope, patient.value) for patient in ids]
    for attribute in ("second_id", "issuer", "birth_date"):
        values = [getattr(patient, attribute) for patient in ids]
        known_values = defaultdict(set)
        for key, value in zip(keys, values, strict=True):
            if value:
                known_values[key].add(value)
        keys = [
            (key, value if len(known_values[key]) > 1 else "")
            for key, value in zip(keys, values, strict=True)
        ]
    return keys


def make_names_unique[Key](names: dict[Key, str], issuers: dict[Key, str]) -> dict[Key, str]:
    """Return the patients' `names`, with the issuer or a counter added to any that repeats."""
    counts = Counter(names.values())
    used_counts: Counter[str] = Counter()
    unique_names = {}
    for key, name in names.items():
        if counts[name] > 1 and issuers.get(key):
            name = f"{name} ({issuers[key]})"
        used_counts[name] += 1
        unique_names[key] = name if used_counts[name] == 1 else f"{name} [{used_counts[name]}]"
    return unique_names


def get_eye_pair_key(name: str) -> tuple[str, ...] | None:
    """Return a key that is equal for names that differ only in the eye, as 10_left and 10_right.

    A letter that starts an id, as in L001 and R001, is no eye. None if `name` has no eye.
    """
    tokens = tokenize_name(name)
    start = 1 if re.match(r"[^\W\d_]+\d", name) else 0
    key = (*tokens[:start], *(token for token in tokens[start:] if token not in EYES_BY_TOKEN))
    return key if 0 < len(key) < len(tokens) else None
