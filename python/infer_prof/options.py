"""Checks the values of settings, and reads `name[:key=value,...]` into a dataclass."""

import dataclasses
import difflib
import itertools
import math
import numbers
import re
import typing
from collections.abc import Collection, Iterable
from typing import Any, Literal, TypeVar

from infer_prof import defaults
from infer_prof.errors import InferProfError

T = TypeVar("T")

NOT_TEXT = {"is_text": False}
"""The metadata of a field that only Python callers can set."""

_MAX_SWEEP = 256
# A comma ends a value only before another key, so that a path or a URL may hold one.
_SEPARATOR = re.compile(r",\s*(?=[\w-]+\s*=)")
_KINDS = {"integer": "a whole number", "number": "a number", "boolean": "true or false", "string": "text"}
_BOUNDS = {"minimum": " from {}", "exclusiveMinimum": " above {}, up", "maximum": " to {}"}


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


def _real(value: object) -> float:
    return float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan


def positive(name: str, value: object) -> float:
    if not 0 < _real(value) < math.inf:
        raise InferProfError(f"{name} must be a positive number, not {value!r}.")
    return _real(value)


def percentage(name: str, value: object, most: float = 1e6) -> float:
    if not 0 <= _real(value) <= most:
        raise InferProfError(f"{name} must be a percentage from 0 to {most:,.0f}, not {value!r}.")
    return _real(value)


def is_unicode(text: str) -> bool:
    """Python makes halves of surrogate pairs of the bytes in an argument that are not UTF-8."""
    return not re.search("[\ud800-\udfff]", text)


def weight_type(_: str, value: object) -> str:
    if (name := str(value).lower()) not in defaults.WEIGHT_TYPES:
        raise unknown("weight type", name, defaults.WEIGHT_TYPES)
    return name


def weight_types(name: str, value: object) -> list[str]:
    """One, a comma list, or several of those."""
    each = (part.strip() for item in listed(value) for part in str(item).split(","))
    return list(dict.fromkeys(weight_type(name, part) for part in each))


def listed(value: object) -> list[Any]:
    """For a setting that takes nothing, one value or several."""
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return list(value)
    return [] if value is None else [value]


def split(text: str, more: Iterable[tuple[str, str]] = ()) -> tuple[str, dict[str, str]]:
    """`"ollama:model=gemma4:e2b"` gives `("ollama", {"model": "gemma4:e2b"})`. `more` are further keys and values."""
    name, _, rest = (part.strip() for part in text.partition(":"))
    written, values = dict[str, str](), dict(more)
    for item in _SEPARATOR.split(rest) if rest else []:
        key, _, value = (part.strip() for part in item.partition("="))
        if not key or not value:
            raise InferProfError(f"The options of {name} must be written {name}:key=value,key=value, not {item!r}.")
        key = key.replace("-", "_")
        if key in written or key in values:
            raise InferProfError(f"The option {key} of {name} is given twice. Give it once.")
        written[key] = value
    return name, written | values


def join(name: str, values: dict[str, str]) -> str:
    """The inverse of `split`."""
    return f"{name}:{','.join(f'{key}={value}' for key, value in values.items())}" if values else name


def sweep(owner: str, values: dict[str, str], unswept: Collection[str] = ()) -> list[dict[str, str]]:
    """Every combination of the values in comma lists, as in `snapkv:keep=0.5,0.25,pool=7`."""
    lists = [[text] if key in unswept else [each.strip() for each in text.split(",")] for key, text in values.items()]
    if (count := math.prod(map(len, lists))) > _MAX_SWEEP:
        raise InferProfError(f"The lists in {owner} make {count} combinations. Sweep at most {_MAX_SWEEP} at a time.")
    return [dict(zip(values, chosen, strict=True)) for chosen in dict.fromkeys(itertools.product(*lists))]


def build(options_type: type[T], owner: str, values: dict[str, str]) -> T:
    """pydantic converts each value to its field's type, within the bounds that the annotation gives."""
    hints = typing.get_type_hints(options_type, include_extras=True)
    fields = [field for field in dataclasses.fields(options_type) if field.metadata != NOT_TEXT]  # type: ignore[arg-type]
    for key in values.keys() - (names := [field.name for field in fields]):
        raise unknown(f"{owner} option", key, names)
    for field in fields:
        if field.name not in values and field.default is dataclasses.MISSING:
            raise InferProfError(f"{owner} needs the option {field.name}, as in {owner}:{field.name}=VALUE.")
    return options_type(**{key: _convert(f"{owner} {key}", hints[key], value) for key, value in values.items()})


def _convert(what: str, hint: Any, text: str) -> object:
    from pydantic import TypeAdapter, ValidationError  # Late, for the sake of --help.

    adapter = TypeAdapter(hint, config={"allow_inf_nan": False})
    has_choices = any(typing.get_origin(each) is Literal for each in (hint, *typing.get_args(hint)))
    try:
        return adapter.validate_python(text.lower() if has_choices else text)
    except ValidationError:
        schema = adapter.json_schema()
        schema = schema.get("anyOf", [schema])[0]
        if has_choices:
            raise unknown(what, text, schema["enum"]) from None
        bounds = "".join(words.format(schema[key]) for key, words in _BOUNDS.items() if key in schema)
        raise InferProfError(f"{what} must be {_KINDS[schema['type']]}{bounds}, not {text!r}.") from None
