"""Checks that JSON is a report, and gives the JSON Schema. Both come from the types in `schema.py`."""

import functools
import json
from typing import Any, NoReturn, cast

from pydantic import TypeAdapter, ValidationError

from infer_prof.errors import InferProfError
from infer_prof.reports import summary
from infer_prof.reports.schema import SCHEMA, ReportData

_REMEDY = "Give a file that was written with -o FILE.json or -o FILE.zip."
_SECTIONS = {"gemma": "ollama", **{kind: kind for kind in ("check", "diff", "verify", "kv", "mask", "draft")}}
"""Kind -> the section that it always has."""
FAULTS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
"""What working out a summary raises if the fields have the right types but don't fit together."""


@functools.cache
def _adapter() -> TypeAdapter[ReportData]:
    return TypeAdapter(ReportData)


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


def _refuse(text: str) -> NoReturn:
    raise ValueError(f"{text[:20]} is not a finite number")


def parse_json(text: str | bytes, name: str) -> Any:
    try:
        return json.loads(text, parse_constant=_refuse, parse_float=_finite)
    except (ValueError, RecursionError) as error:
        raise InferProfError(f"{name} is not JSON ({error}). {_REMEDY}") from None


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
        _adapter().validate_python(data, strict=True)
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
            f"{name} is a damaged report: its samples can't be summarised ({error!r}). {_REMEDY}"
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
