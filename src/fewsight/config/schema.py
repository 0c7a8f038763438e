"""The base class of parameter sections, and validation errors that suggest a valid key or value."""

import difflib
import re
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from fewsight.errors import FewsightError


class Section(BaseModel):
    """An immutable group of parameters that rejects unknown keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        defer_build=True,
        coerce_numbers_to_str=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                suggestion = suggest_closest_match(key, cls.model_fields)
                raise ValueError(f'unknown key "{key}". {suggestion}')
        return values


def suggest_closest_match(value: object, valid_values: Iterable[str]) -> str:
    """Return a message that lists `valid_values` and suggests the one closest to `value`."""
    options = list(valid_values)
    matches = difflib.get_close_matches(str(value).lower(), options, n=1, cutoff=0)
    if not matches:
        return "None is valid."
    return f'Did you mean "{matches[0]}"? Valid: {", ".join(options)}.'


def parse_section[S: Section](section: type[S], values: Any, source: str) -> S:
    """Validate `values` against `section`.

    Args:
        section: The schema.
        values: Parsed YAML or command-line options.
        source: Where `values` came from, such as "params.yaml". It starts each error line.

    Raises:
        FewsightError: With one line for each invalid key.
    """
    try:
        return section.model_validate(values)
    except ValidationError as validation_error:
        lines = [_format_error(error, source) for error in validation_error.errors()]
        raise FewsightError("\n".join(lines)) from None


def _format_error(error: Any, source: str) -> str:
    key = ".".join(map(str, error["loc"]))
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "literal_error" and isinstance(error["input"], str):
        options = re.findall(r"'([^']*)'", error["ctx"]["expected"])
        suggestion = suggest_closest_match(error["input"], options)
        message = f'"{error["input"]}" is not valid. {suggestion}'
    elif error["type"] not in ("value_error", "missing"):
        message += f", not {error['input']!r}."
    return f"{source}, {key}: {message}" if key else f"{source}: {message}"
