"""Pairing of a sheet's image columns with its label and findings columns, by eye."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath

from fewsight.errors import FewsightError
from fewsight.text.eyes import EYES_BY_TOKEN, parse_eye, remove_eye_tokens, tokenize_name
from fewsight.text.names import normalize_name, normalize_whitespace

_RIGHT_WORDS = "right righteye rechts rechte rechtes rechter derecho derecha droit droite direito"
_LEFT_WORDS = "left lefteye links linke linkes linker izquierdo izquierda gauche esquerdo"
_FULL_WORDS = {
    **dict.fromkeys([*_RIGHT_WORDS.split(), "destro", "右", "右眼"], "right"),
    **dict.fromkeys([*_LEFT_WORDS.split(), "sinistro", "左", "左眼"], "left"),
}
_ABBREVIATIONS = EYES_BY_TOKEN | {"oe": "left"}
# Also a diagnosis, an article or a prefix: "dx", "der Befund", "le grade", "re-grade".
_HOMONYMS = re.compile(r"(?i:dx|der)|[RrLl]e|l")
# Splits camelCase and acronyms: "ODGrade" gives "OD" and "Grade".
_TOKENS = re.compile(r"[左右]眼?|[A-Z]+(?=[A-Z][a-z]{2})|[A-Z]?[a-zß-ÿ]+|[A-Z]+")


@dataclass(frozen=True)
class EyeColumn:
    """A column header, parsed."""

    header: str
    eye: str | None  # "left", "right", or None if the header names neither or both
    name: str  # the header without the eye


def parse_eye_columns(headers: Sequence[str]) -> list[EyeColumn]:
    """Parse the headers of one role. A homonym such as "dx" needs a column for the other eye."""
    parsed = [_parse_header(header) for header in headers]
    columns = []
    for column, is_homonym in parsed:
        has_counterpart = any(
            other.eye not in (None, column.eye)
            and normalize_name(other.name) == normalize_name(column.name)
            for other, _ in parsed
        )
        if is_homonym and not has_counterpart:
            column = EyeColumn(column.header, None, column.header)
        columns.append(column)
    return columns


def infer_eye(image_names: Sequence[str]) -> str | None:
    """Return the eye that every non-empty file name of one image column names, or None."""
    eyes = {parse_eye(PureWindowsPath(name).name) for name in image_names if name}
    return eyes.pop() if len(eyes) == 1 else None


def pair_label_columns(
    images: Sequence[EyeColumn], labels: Sequence[EyeColumn], sheet_name: str
) -> list[int]:
    """Return, for each image column, the index in `labels` of its label column.

    Columns of the same eye are paired first, and the remaining ones in the order given.

    Args:
        images: The image columns.
        labels: One label column, or one for each image column.
        sheet_name: The file name, for error messages.

    Raises:
        FewsightError: If an image would take a label of the other eye.
    """
    if len(labels) == 1:
        indices = [0] * len(images)
    else:
        unpaired = list(range(len(labels)))
        label_index_by_image = {}
        for index, image in enumerate(images):
            matches = [
                label_index
                for label_index in unpaired
                if image.eye and labels[label_index].eye == image.eye
            ]
            if matches:
                label_index_by_image[index] = matches[0]
                unpaired.remove(matches[0])
        indices = [
            label_index_by_image[index] if index in label_index_by_image else unpaired.pop(0)
            for index in range(len(images))
        ]
    for image, index in zip(images, indices, strict=True):
        label = labels[index]
        if image.eye and label.eye and image.eye != label.eye:
            raise FewsightError(
                f'{sheet_name}: the image column "{image.header}" is of the {image.eye} eye, '
                f'and the label column "{label.header}" is of the {label.eye} eye. '
                f"Give a --label-column for the {image.eye} eye, or remove the eye from the "
                "header if it is for both."
            )
    return indices


def check_class_columns(labels: Sequence[EyeColumn], sheet_name: str) -> None:
    """Reject one label column per eye where there should be one per class."""
    named_labels = [label for label in labels if tokenize_name(label.name) not in ([], ["eye"])]
    if pair := _find_eye_pair(named_labels):
        raise FewsightError(
            f"{sheet_name}: the label columns {pair} are one for each eye, but there is one image "
            "column. Give an --image-column for each eye, or merge the labels into one column."
        )


def check_finding_columns(
    images: Sequence[EyeColumn], findings: Sequence[EyeColumn], sheet_name: str
) -> None:
    """Reject per-eye findings columns that cannot be assigned to the image columns."""
    pair = _find_eye_pair(findings)
    for image in images:
        if pair and len(images) > 1 and not image.eye:
            raise FewsightError(
                f"{sheet_name}: the findings columns {pair} are one for each eye, but the "
                f'image column "{image.header}" names no eye. Add "left" or "right" to its header.'
            )
        if len(images) == 1 and image.eye and not pair:
            for finding in findings:
                if finding.eye not in (None, image.eye):
                    raise FewsightError(
                        f'{sheet_name}: the image column "{image.header}" is of the {image.eye} '
                        f'eye, and the findings column "{finding.header}" is of the {finding.eye} '
                        f"eye. Give --findings the columns of the {image.eye} eye."
                    )


def _find_eye_pair(columns: Sequence[EyeColumn]) -> str | None:
    """Return the quoted headers of two columns that differ only in the eye."""
    right_columns = {
        normalize_name(column.name): column for column in columns if column.eye == "right"
    }
    for column in columns:
        if column.eye == "left" and normalize_name(column.name) in right_columns:
            return f'"{right_columns[normalize_name(column.name)].header}" and "{column.header}"'
    return None


def _parse_header(header: str) -> tuple[EyeColumn, bool]:
    """Return the parsed header, and whether its eye depends only on a homonym.

    A full word outranks an abbreviation, so "OD pallor left" (optic disc) is of the left eye.
    """
    text = unicodedata.normalize("NFKC", header)
    tokens = list(_TOKENS.finditer(text))
    full_words = [token for token in tokens if normalize_name(token[0]) in _FULL_WORDS]
    abbreviations = [token for token in tokens if normalize_name(token[0]) in _ABBREVIATIONS]
    unambiguous = [token for token in abbreviations if not _HOMONYMS.fullmatch(token[0])]
    eye_tokens = full_words or unambiguous or abbreviations
    eyes = {(_ABBREVIATIONS | _FULL_WORDS)[normalize_name(token[0])] for token in eye_tokens}
    if len(eyes) != 1:
        return EyeColumn(header, None, header), False
    for token in reversed(eye_tokens):
        text = text[: token.start()] + text[token.end() :]
    name = remove_eye_tokens(text) or normalize_whitespace(text).strip("-_ .()")
    return EyeColumn(header, eyes.pop(), name), not (full_words or unambiguous)
