"""What follows from the record's types: whether JSON is a report, the JSON Schema, and which fields are raw."""

import functools
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import NoneType
from typing import Any, NoReturn, cast, get_args, get_origin

from pydantic import TypeAdapter, ValidationError
from pydantic_core import SchemaValidator
from typing_extensions import get_type_hints, is_typeddict

from infer_prof import files
from infer_prof.errors import InferProfError
from infer_prof.record import limits
from infer_prof.record.schema import SCHEMA, ReportData

REMEDY = "Give a file that was written with -o FILE.json or -o FILE.zip."
# A generator turns StopIteration into RuntimeError.
FAULTS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RuntimeError,
    StopIteration,
    TypeError,
    ValueError,
)
"""What working with a report raises if its fields have the right types but don't fit together."""


@functools.cache
def _validator(data_type: Any) -> SchemaValidator:
    """Stops at a list's first fault. To name every fault of a long one could take all the memory."""

    def impatient(schema: Any) -> Any:
        if isinstance(schema, list):
            return list(map(impatient, schema))
        if not isinstance(schema, dict):
            return schema
        copy = {key: impatient(value) for key, value in schema.items()}
        return copy | {"fail_fast": True} if schema.get("type") in ("list", "dict") else copy

    return SchemaValidator(impatient(TypeAdapter(data_type).core_schema))


def json_schema(data_types: Iterable[Any]) -> dict[str, Any]:
    """Of a report of any of these types."""
    schema = TypeAdapter(ReportData).json_schema()
    for own in (TypeAdapter(each).json_schema() for each in data_types):
        schema["$defs"] |= own["$defs"]
        schema["properties"] |= own["properties"]
    for definition in (schema, *schema["$defs"].values()):
        del definition["title"]
        for field in definition["properties"].values():
            field.pop("title", None)
    schema["properties"]["schema"]["const"] = SCHEMA
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "infer-prof report", **schema}


def _finite(text: str) -> float:
    if abs(value := float(text)) == float("inf"):
        _refuse(text)
    return value


def _whole(text: str) -> int:
    if len(text) > limits.MAX_DIGITS:
        raise ValueError(f"{text[:20]}… has more than {limits.MAX_DIGITS} digits")
    return int(text)


def _refuse(text: str) -> NoReturn:
    raise ValueError(f"{text[:20]} is not a finite number")


def parse_json(text: str | bytes, name: str) -> Any:
    try:
        value = json.loads(text, parse_constant=_refuse, parse_float=_finite, parse_int=_whole)
        if not limits.is_too_deep(value):
            return value
    except ValueError as error:
        raise InferProfError(f"{name} is not JSON ({error}). {REMEDY}") from None
    except RecursionError:
        pass
    raise InferProfError(f"{name} nests deeper than {limits.MAX_DEPTH} levels, which no report does. {REMEDY}")


def read_json(path: Path) -> Any:
    with suppress(OSError, ValueError):  # Reading it will say why.
        limits.check_size(str(path), files.expanded(path).stat().st_size)
    text = files.read_text(path, limits.MAX_BYTES).encode()
    limits.check_texts(str(path), [text])
    return parse_json(text, str(path))


def check_schema_number(data: object, name: str) -> None:
    if not isinstance(data, dict) or type(data.get("schema")) is not int or data["schema"] < 1:
        raise InferProfError(f"{name} is not an infer-prof report. {REMEDY}")
    if data["schema"] > SCHEMA:
        raise InferProfError(
            f"{name} has schema {data['schema']}, and this version reads up to {SCHEMA}. Upgrade infer-prof."
        )


def typed(data: Any, data_type: Any, name: str) -> ReportData:
    """`data` itself, if every field has its type. Fields that this version doesn't know are kept."""
    if absent := sorted(data_type.__required_keys__ - data.keys()):
        raise InferProfError(f"{name} is not a whole report: it lacks {', '.join(absent)}. {REMEDY}")
    try:
        _validator(data_type).validate_python(data, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise InferProfError(f"{name} is a damaged report, at {where}: {first['msg']}. {REMEDY}") from None
    return cast(ReportData, data)


@functools.cache
def _fields(data_type: Any) -> dict[str, Any]:
    """Their types, without `NotRequired`."""
    hints = get_type_hints(data_type, include_extras=True)
    return {key: get_args(hint)[0] if key in data_type.__optional_keys__ else hint for key, hint in hints.items()}


def without_derived(value: Any, hint: Any) -> Any:
    """A copy, though not a deep one, of a `value` of that type. Fields that this version doesn't know are kept."""
    if not isinstance(value, dict | list):
        return value
    if is_typeddict(hint) and isinstance(value, dict):
        typed_items = ((key, inner, _fields(hint).get(key)) for key, inner in value.items())
        return {key: without_derived(inner, own) for key, inner, own in typed_items if "derived" not in get_args(own)}
    if get_origin(hint) is list:
        return [without_derived(each, get_args(hint)[0]) for each in value]
    if get_origin(hint) is dict and isinstance(value, dict):
        return {key: without_derived(each, get_args(hint)[1]) for key, each in value.items()}
    return without_derived(value, get_args(hint)[0]) if NoneType in get_args(hint) else value
