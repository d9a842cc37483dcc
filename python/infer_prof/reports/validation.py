"""Checks that JSON is a report, and gives the JSON Schema. Both come from the types in `schema.py`."""

import functools
import json
from typing import Any, NoReturn, cast

from pydantic import TypeAdapter, ValidationError
from pydantic_core import SchemaValidator

from infer_prof.errors import InferProfError
from infer_prof.reports import limits, summary
from infer_prof.reports.record import FAULTS
from infer_prof.reports.schema import SCHEMA, ReportData

_REMEDY = "Give a file that was written with -o FILE.json or -o FILE.zip."
_SECTIONS = {"gemma": "ollama", **{kind: kind for kind in ("check", "diff", "verify", "kv", "mask", "draft")}}
"""Kind -> the section that it always has."""


@functools.cache
def _adapter() -> TypeAdapter[ReportData]:
    return TypeAdapter(ReportData)


@functools.cache
def _validator() -> SchemaValidator:
    """Stops at a list's first fault. To name every fault of a long one could take all the memory."""

    def impatient(schema: Any) -> Any:
        if isinstance(schema, list):
            return list(map(impatient, schema))
        if not isinstance(schema, dict):
            return schema
        copy = {key: impatient(value) for key, value in schema.items()}
        return copy | {"fail_fast": True} if schema.get("type") in ("list", "dict") else copy

    return SchemaValidator(impatient(_adapter().core_schema))


def json_schema() -> dict[str, Any]:
    """`docs/report.schema.json`."""
    schema = _adapter().json_schema()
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
        raise InferProfError(f"{name} is not JSON ({error}). {_REMEDY}") from None
    except RecursionError:
        pass
    raise InferProfError(f"{name} nests deeper than {limits.MAX_DEPTH} levels, which no report does. {_REMEDY}")


def check_schema_number(data: object, name: str) -> None:
    if not isinstance(data, dict) or type(data.get("schema")) is not int or data["schema"] < 1:
        raise InferProfError(f"{name} is not an infer-prof report. {_REMEDY}")
    if data["schema"] > SCHEMA:
        raise InferProfError(
            f"{name} has schema {data['schema']}, and this version reads up to {SCHEMA}. Upgrade infer-prof."
        )


def typed(data: Any, name: str) -> ReportData:
    """`data` itself, if every field has its type. Fields that this version doesn't know are kept."""
    check_schema_number(data, name)
    if absent := sorted({*ReportData.__required_keys__, _SECTIONS.get(str(data.get("kind")), "kind")} - data.keys()):
        raise InferProfError(f"{name} is not a whole report: it lacks {', '.join(absent)}. {_REMEDY}")
    try:
        _validator().validate_python(data, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise InferProfError(f"{name} is a damaged report, at {where}: {first['msg']}. {_REMEDY}") from None
    return cast(ReportData, data)


def whole(data: Any, name: str) -> ReportData:
    """As `typed`, and with the derived fields that an older version did not write. Those that it did write stay."""
    report = typed(data, name)
    try:
        fresh = json.loads(json.dumps(report))
        summary.summarise(fresh)
    except (*FAULTS, RecursionError) as error:
        raise InferProfError(
            f"{name} is a damaged report: its samples can't be summarised ({error!r:.200}). {_REMEDY}"
        ) from None
    _fill(report, fresh)
    return report


def _fill(saved: Any, fresh: Any) -> None:
    if isinstance(saved, dict) and isinstance(fresh, dict):
        for key, value in fresh.items():
            if key in saved:
                _fill(saved[key], value)
            else:
                saved[key] = value
    elif isinstance(saved, list) and isinstance(fresh, list) and len(saved) == len(fresh):
        for pair in zip(saved, fresh, strict=True):
            _fill(*pair)
