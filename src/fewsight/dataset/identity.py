"""Assignment of each image to a patient and a split group.

A patient is an exact identity (`imaging/patient_ids.py`). A split group is a loose one: similar
ids, an equal name and birth date, related file names and duplicates all join patients into a group.
A false link costs a few images, whereas a missed link leaks a person into both training and test.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

from fewsight.dataset.related_files import FileName, link_related_files
from fewsight.imaging.multiframe import Tags
from fewsight.imaging.patient_ids import (
    PatientId,
    get_eye_pair_key,
    make_names_unique,
    resolve_patients,
)
from fewsight.text.eyes import EYES_BY_TOKEN, get_loose_eye_pair_key, tokenize_name
from fewsight.text.names import normalize_name

_SPREADSHEET_DECIMAL = re.compile(r"^(\d+)[.,]00?$")
_PREFIXED_KEY = re.compile(r"(\w+/)?(?:[^\W\d_]+ )+(\d.*)")  # scope, prefix, number
_GENERIC_PREFIX = re.compile(r"^(?:(?:mrn|id|pid|patient|pat|pt|no|nr) )+(?=\d)")
_ACCENTS = dict.fromkeys(range(0x300, 0x370)) | str.maketrans("øłđı", "oldi")
_DIGRAPHS = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "ø": "oe", "å": "aa", "æ": "ae"})


@dataclass(frozen=True, kw_only=True)
class PatientIdentifiers:
    """Everything that identifies the patient of one image."""

    ids: Sequence[str]  # as written; the first is the preferred patient name
    file: str  # or its case directory; the patient's name where there is no id
    pairing_path: str = ""  # the part of its path that may name an eye
    scope: str = ""  # ids in different scopes belong to different people
    tags: Tags = field(default_factory=Tags)
    person_key: str | None = None  # a digest of the name and birth date
    label: str = ""
    role: str = ""

    @property
    def keys(self) -> list[str]:
        """The sorted, normalised id keys, each prefixed with `scope`."""
        keys = {key for patient in self.ids for key in compute_id_keys(patient)}
        if self.person_key:
            keys.add(self.person_key)
        return sorted(self.scope + key for key in keys)


class IdIndex:
    """A set of keys, as in `Case.ids`, that also matches a number with and without a prefix."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._keys = set(keys)
        self._numbers = set(map(_remove_prefix, self._keys))

    def has_match(self, keys: Iterable[str]) -> bool:
        """Return whether `keys` would share a split group with an indexed patient."""
        return any(
            key in self._keys or key in self._numbers or _remove_prefix(key) in self._keys
            for key in keys
        )


def compute_id_keys(patient: str) -> set[str]:
    """Return the keys that an id shares with its other spellings.

    P-001_OD shares one with p1, 1000.0 with 1,000, MRN17 with 17, and "Peña, Ana" with "Ana Pena".
    Split histories store these keys, so none may be removed or changed.
    """
    text = normalize_name(_SPREADSHEET_DECIMAL.sub(r"\1", patient))
    keys = set()
    for variant in {text, _remove_accents(text), _remove_accents(text.translate(_DIGRAPHS))}:
        tokens = tokenize_name(variant)
        tokens = [word for word in tokens if word not in EYES_BY_TOKEN] or tokens
        key = " ".join(word.lstrip("0") or "0" for word in tokens) or normalize_name(patient)
        keys |= {key, _GENERIC_PREFIX.sub("", key)}
        if len(digits := "".join(tokens)) > 3 and digits.isdecimal():
            keys.add(digits.lstrip("0") or "0")
        if tokens and all(word.isalpha() for word in tokens):
            keys.add(" ".join(sorted(tokens)))
    return keys


def assign_patients_and_groups(
    images: Sequence[PatientIdentifiers], duplicate_pairs: Iterable[tuple[int, int]]
) -> tuple[list[str], list[str]]:
    """Return each image's patient and split group, as names that are unique to each.

    Args:
        images: The patient identifiers of each image.
        duplicate_pairs: Pairs of indices of duplicate images.
    """
    patients = _name_patients(images)
    same_patient = _link_by_shared_key([patient] for patient in patients)
    groups = find_connected_components(
        len(images), chain(same_patient, _link_similar_images(images), duplicate_pairs)
    )
    # A group is named after its first patient, and after an id in preference to a file.
    names: dict[int, tuple[bool, str]] = {}
    for group, patient, image in zip(groups, patients, images, strict=True):
        name = (not image.ids, patient)
        names[group] = min(name, names.get(group, name))
    return patients, [names[group][1] for group in groups]


def find_similar_patients(
    images: Sequence[PatientIdentifiers], patients: Sequence[str]
) -> list[list[str]]:
    """Return each set of two or more `patients` that similar ids or names put in one group."""
    same_patient = _link_by_shared_key([patient] for patient in patients)
    roots = find_connected_components(
        len(images), chain(same_patient, _link_similar_images(images))
    )
    members = defaultdict(set)
    for find_root, patient in zip(roots, patients, strict=True):
        members[find_root].add(patient)
    return [sorted(names) for names in members.values() if len(names) > 1]


def _name_patients(images: Sequence[PatientIdentifiers]) -> list[str]:
    ids = [PatientId.from_ids(image.ids, image.tags, image.scope) for image in images if image.ids]
    id_keys = iter(resolve_patients(ids))
    keys: list[list[Hashable]] = []
    for image in images:
        if image.ids:
            keys.append([("id", next(id_keys))])
        elif pair := get_eye_pair_key(image.pairing_path):
            keys.append([("file", image.file), ("pair", image.scope, pair)])
        else:
            keys.append([("file", image.file)])
    people = find_connected_components(len(images), _link_by_shared_key(keys))
    names: dict[int, str] = {}
    issuers: dict[int, str] = {}
    for person, image in zip(people, images, strict=True):
        name = image.scope + image.ids[0] if image.ids else image.file
        names[person] = min(name, names.get(person, name))
        issuers[person] = image.tags.issuer or issuers.get(person, "")
    names = make_names_unique(names, issuers)
    return [names[person] for person in people]


def _link_similar_images(images: Sequence[PatientIdentifiers]) -> Iterator[tuple[int, int]]:
    """Yield pairs of indices of images that may be of one person."""
    id_keys = [image.keys for image in images]
    known_keys = set(chain.from_iterable(id_keys))
    # A12 and B12 are joined only through a 12 that exists.
    yield from _link_by_shared_key(
        [
            *keys,
            *known_keys.intersection(map(_remove_prefix, keys)),
            *_get_eye_pair_keys(image),
            (image.file,),
        ]
        for image, keys in zip(images, id_keys, strict=True)
    )
    files: dict[FileName, int] = {}
    for index, image in enumerate(images):
        if not image.ids and image.pairing_path:
            file = FileName(
                path=image.pairing_path, label=image.label, role=image.role, scope=image.scope
            )
            yield files.setdefault(file, index), index
    indices = list(files.values())
    yield from (
        (indices[first], indices[second]) for first, second in link_related_files(list(files))
    )


def _remove_prefix(key: str) -> str:
    match = _PREFIXED_KEY.fullmatch(key)
    return f"{match[1] or ''}{match[2]}" if match else key


def _remove_accents(text: str) -> str:
    return unicodedata.normalize("NFD", text).translate(_ACCENTS)


def _link_by_shared_key(keys: Iterable[Iterable[Hashable]]) -> Iterator[tuple[int, int]]:
    """Return index pairs that link each item to the first item with one of its keys."""
    first_indices: dict[Hashable, int] = {}
    return (
        (first_indices.setdefault(key, index), index)
        for index, item_keys in enumerate(keys)
        for key in item_keys
    )


def find_connected_components(item_count: int, pairs: Iterable[tuple[int, int]]) -> list[int]:
    """Return, for each of `item_count` items, the lowest index that `pairs` connect it to."""
    parent = list(range(item_count))

    def find_root(index: int) -> int:
        while parent[index] != index:
            parent[index] = parent[parent[index]]
            index = parent[index]
        return index

    for first, second in pairs:
        low, high = sorted((find_root(first), find_root(second)))
        parent[high] = low
    return [find_root(index) for index in range(item_count)]


def _get_eye_pair_keys(image: PatientIdentifiers) -> list[tuple[str, ...]]:
    return (
        [("pair", image.scope, *key)] if (key := get_loose_eye_pair_key(image.pairing_path)) else []
    )
