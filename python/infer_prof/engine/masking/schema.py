"""A JSON schema, from the forms in which people have one."""

import json
import os
from pathlib import Path
from typing import Any

from infer_prof import files
from infer_prof.errors import InferProfError

_MAX_CHARACTERS = 1 << 22
# OpenAI's response formats and tools, and the tools of Anthropic and MCP.
_WRAPPED = ("json_schema", "schema", "function", "parameters", "input_schema", "inputSchema")
_NOTES = {"$schema", "$id", "$comment", "$defs", "definitions", "title", "description", "default", "examples"}
_KEYWORDS = {
    *("type", "enum", "const", "$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "not", "if"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format"),
    *("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"),
    *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames", "required"),
    *("minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
}


def document_of(schema: object) -> Any:
    """Plain JSON values, without a wrapper."""
    document = _parsed(_of_class(schema) if isinstance(schema, type) else schema)
    while isinstance(document, dict) and (inner := _wrapped(document)) is not None:
        document = inner
    if isinstance(document, dict) and not _keywords(document) and (others := sorted(document.keys() - _NOTES)):
        declared = str(document.get("$schema"))
        if "json-schema.org" not in declared:
            raise InferProfError(
                f"The schema constrains nothing: {others[0][:60]!r} is no keyword of JSON Schema. If it is an example "
                'or a tool without parameters, describe the value, as in {"type": "object", "properties": {...}}.'
            )
    return document


def _keywords(document: dict[str, Any]) -> set[str]:
    return document.keys() & _KEYWORDS - ({"type"} if document.get("type") in ("json_schema", "function") else set())


def _wrapped(document: dict[str, Any]) -> dict[str, Any] | None:
    inner = (document[key] for key in _WRAPPED if isinstance(document.get(key), dict))
    return None if _keywords(document) else next(inner, None)


def _of_class(schema: type) -> Any:
    import pydantic

    try:
        return pydantic.TypeAdapter(schema).json_schema()
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
        cause = error.message.splitlines()[0].partition(". ")[0].rstrip(".")
        raise InferProfError(f"pydantic has no schema for {schema.__name__} ({cause}). Give a dict instead.") from None


def _parsed(schema: object) -> Any:
    is_file = isinstance(schema, os.PathLike)
    name = os.fspath(schema) if isinstance(schema, os.PathLike) else "The schema"
    content = files.read_text(Path(name)) if is_file else schema
    try:
        text = content if isinstance(content, str) else json.dumps(content)
        if len(text) > _MAX_CHARACTERS:
            raise InferProfError(f"{name} has over {_MAX_CHARACTERS:,} characters. Leave out what you don't need.")
        return json.loads(json.dumps(json.loads(text), allow_nan=False, ensure_ascii=False).encode())
    except (ValueError, TypeError, RecursionError) as error:
        remedy = "Mend the file." if is_file else "Give a dict, its JSON text, a pathlib.Path or a pydantic class."
        raise InferProfError(f"{name} is not JSON ({error}). {remedy}") from None
