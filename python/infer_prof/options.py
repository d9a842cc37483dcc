"""Checks settings, and parses `name[:key=value,...]` into a dataclass whose annotations give each option's type."""

import dataclasses
import difflib
import math
import numbers
import re
import types
import typing
from collections.abc import Iterable
from typing import Any, Literal, TypeVar

from infer_prof.errors import InferProfError

T = TypeVar("T")

_BOOLEANS = dict.fromkeys(("true", "on", "yes", "1"), True) | dict.fromkeys(("false", "off", "no", "0"), False)
# A comma ends a value only before another key, so that a path or a URL may hold one.
_SEPARATOR = re.compile(r",\s*(?=[\w-]+\s*=)")


def unknown(what: str, given: str, known: Iterable[str]) -> InferProfError:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    names = list(known)
    nearest = difflib.get_close_matches(given.lower(), names, n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    choices = f"Choose from {', '.join(names)}." if names else "There are none."
    return InferProfError(f"Unknown {what} {given!r}.{hint} {choices}")


def whole(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise InferProfError(f"{name} must be a whole number from {low} to {high}, not {value!r}.")
    return int(value)


def split(text: str) -> tuple[str, dict[str, str]]:
    """`"ollama:model=gemma4:e2b"` gives `("ollama", {"model": "gemma4:e2b"})`."""
    name, _, rest = (part.strip() for part in text.partition(":"))
    values: dict[str, str] = {}
    for item in _SEPARATOR.split(rest) if rest else []:
        key, _, value = (part.strip() for part in item.partition("="))
        if not key or not value:
            raise InferProfError(f"The options of {name} must be written {name}:key=value,key=value, not {item!r}.")
        key = key.replace("-", "_")
        if key in values:
            raise InferProfError(f"The option {key} of {name} is given twice. Give it once.")
        values[key] = value
    return name, values


def build(options_type: type[T], owner: str, values: dict[str, str]) -> T:
    """Converts `values` to the types of the dataclass's fields.

    A field is a str, int, float, bool or Literal, or one of them or None. Fields of any other type are for Python
    callers alone. The dataclass checks ranges in its `__post_init__`.
    """
    hints = typing.get_type_hints(options_type)
    fields = dataclasses.fields(options_type)  # type: ignore[arg-type]
    kinds = {field.name: kind for field in fields if (kind := _text_type(hints[field.name])) is not None}
    for key in values.keys() - kinds.keys():
        raise unknown(f"{owner} option", key, kinds)
    for field in fields:
        if field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise InferProfError(f"{owner} needs the option {field.name}, as in {owner}:{field.name}=VALUE.")
    return options_type(**{key: _convert(f"{owner} {key}", kinds[key], value) for key, value in values.items()})


def _text_type(hint: Any) -> Any:
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        kinds = [kind for kind in typing.get_args(hint) if kind is not types.NoneType]
        return _text_type(kinds[0]) if len(kinds) == 1 else None
    return hint if hint in (str, int, float, bool) or typing.get_origin(hint) is Literal else None


def _convert(what: str, kind: Any, value: str) -> object:
    if kind is str:
        return value
    if kind in (int, float):
        try:
            number = kind(value)
            if math.isfinite(number):
                return number
        except (ValueError, OverflowError):
            pass
        raise InferProfError(f"{what} must be a {'whole ' if kind is int else ''}number, not {value!r}.")
    choices = _BOOLEANS if kind is bool else {str(choice).lower(): choice for choice in typing.get_args(kind)}
    if value.lower() not in choices:
        raise unknown(what, value, choices)
    return choices[value.lower()]
