"""Schemas: each is refused, or else the jsonschema library accepts every random walk through its automaton."""

import enum
import itertools
import json
import random
import re
import typing
from datetime import date, datetime, time, timedelta
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import jsonschema
import numpy as np
import pydantic
import pytest
from infer_prof import Automaton, InferProfError
from support.masks import END, PERSON, byte_tokenizer, spells, walks
from support.schemas import random_document

DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{number}/schema#" for number in (4, 7))
DRAFT_2019 = "https://json-schema.org/draft/2019-09/schema"
# JSON's own characters are where a regex goes wrong, so walks take them more often.
BIAS = np.array([2.5 * (chr(byte) in '"\\,:[]{}.-0') + 2.0 * (byte < 128) for byte in range(END + 1)])


def build(schema):
    return Automaton.from_schema(schema, byte_tokenizer())


def outputs(schema, count=40):
    fsm = build(schema)
    budgets = fsm.min_budget + 60 * np.arange(count) ** 2 // count**2
    return [bytes(ids).decode() for ids in walks(fsm, budgets, np.random.default_rng(0), BIAS)]


def check_outputs(schema, count=40):
    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    for text in outputs(schema, count):
        assert kind(schema, format_checker=kind.FORMAT_CHECKER).is_valid(json.loads(text)), (schema, text)


def takes(fsm, value):
    return spells(fsm, json.dumps(value, ensure_ascii=False).encode())


@pytest.mark.slow
def test_random_schemas_are_refused_or_enforced():
    rng, enforced = random.Random(0), 0
    for _ in range(500):
        schema = random_document(rng)
        try:
            check_outputs(schema, 12)
            enforced += 1
        except InferProfError as error:
            assert re.match(r".*(can't enforce \S+ at \$|No value fits .*\$|too large)", str(error))
    assert enforced > 250


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def nested_refs(depth, inner=record):
    definitions = {f"d{level}": inner(a={"$ref": f"#/$defs/d{level + 1}"}) for level in range(depth)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{depth}": {"type": "null"}}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schema", "valid"),
    [
        (record(a={}), {"a": [{"b": 1}]}),
        (record(**{'q"\n': {"type": "null"}}), {'q"\n': None}),
        ({"const": {"a.*": [1, 2**70]}}, {"a.*": [1, 2**70]}),
        ({"type": "string", "enum": ["a", 1]}, "a"),
        ({"type": "string", "pattern": "^a|b$"}, "b"),
        ({"type": "string", "pattern": "^.+$"}, 'é"\\'),
        ({"type": "string", "pattern": "^[a-z]{2,3}$", "maxLength": 3}, "abc"),
        ({"type": "object", "required": ["a"]}, {"a": 1.5}),
        ({"allOf": [record(a={"type": "integer"}), record(b={"type": "null"})]}, {"a": 1, "b": None}),
        ({"oneOf": [record(k={"const": 1}), record(k={"const": 2}), {"type": "null"}]}, {"k": 2}),
        ({"type": "array", "prefixItems": [{"const": 1}], "items": {"const": 2}, "minItems": 3}, [1, 2, 2]),
        ({"$schema": DRAFT_7, "type": "array", "items": [{"const": 1}, {"const": 2}]}, [1, 2]),
        ({"type": "array", "items": False}, []),
        ({"type": "object", "additionalProperties": False}, {}),
        ({"type": "integer", "enum": [3, 4, 6], "multipleOf": 3}, 6),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, 0.25),
        (nested_refs(6), {"a": {"a": {"a": {"a": {"a": {"a": None}}}}}}),
        (record(a={"type": "array", "items": {"$ref": "#"}}), {"a": [{"a": [{"a": []}]}]}),
        ({"$ref": "#/x/a~1b%20c", "x": {"a/b c": {"const": 1}}}, 1),
        ({"type": "number", "minimum": 0.01}, 289.98),
        ({"type": "integer", "multipleOf": 7, "minimum": 10}, 7007),
        ({"type": "integer", "multipleOf": 86400}, 259200),
        ({"type": "number", "multipleOf": 0.25}, -1.75),
        ({"type": "number", "multipleOf": 0.1, "minimum": 0, "maximum": 5}, 4.5),
        ({"type": "string", "pattern": "^a+$", "minLength": 2, "maxLength": 3}, "aaa"),
        ({"type": "string", "pattern": r"\S", "minLength": 5}, "a b c"),
        ({"type": "string", "pattern": "^https://"}, "https://a.org"),
        ({"type": "string", "pattern": "^(?=.*[0-9])(?!x).{3,}$"}, "ab1"),
        ({"type": "string", "format": "uri", "pattern": "^s3://", "maxLength": 20}, "s3://a/b"),
        ({"type": "string", "format": "password"}, "any text"),
        ({"type": "string", "maxLength": 10**30}, "abc"),
        ({"enum": list(range(20_000))}, 19_999),
        ({"type": "array", "items": {"type": "string"}, "uniqueItems": True, "minItems": 2}, ["red", "blue", "green"]),
        ({"type": "array", "items": {"enum": ["red", "rose", "rust"]}, "uniqueItems": True}, ["rust", "red", "rose"]),
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True, "minItems": 3}, [2022, 2021, 2023]),
        ({"type": "array", "items": record(id={"type": "integer"}), "uniqueItems": True}, [{"id": 2}, {"id": 1}]),
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True, "minItems": 14}, list(range(14))),
        ({"type": "array", "contains": {"const": 1}, "maxContains": 1}, [1, 2]),
        ({"type": "array", "prefixItems": [{"const": 1}, {"$ref": "#"}]}, [1]),
        ({"type": "object", "patternProperties": {"^x-": {"type": "null"}, "^y": False}}, {"x-a": None, "x-b": None}),
        ({"properties": {"x-a": {}}, "patternProperties": {"^x-": {"type": "null"}}}, {"x-a": None, "x-b": None}),
        ({"type": "object", "propertyNames": {"enum": ["a", "b"]}, "minProperties": 2}, {"b": 1, "a": 1}),
        ({"type": "object", "minProperties": 2, "maxProperties": 3}, {"name": 1, "age": 2, "nose": 3}),
        ({"properties": dict.fromkeys("abcd", True), "minProperties": 2, "maxProperties": 2}, {"b": 1, "d": 2}),
        ({"properties": dict.fromkeys("ab", True), "dependentRequired": {"a": ["b"]}}, {"a": 1, "b": 2}),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5),
        ({"oneOf": [record(a={"type": "null"}), record(b={"type": "null"})]}, {"b": None}),
        ({"properties": dict.fromkeys("ab", True), "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": 1}),
        ({"type": "integer", "oneOf": [{"multipleOf": 3}, {"multipleOf": 5}]}, 25),
        ({"oneOf": [{"enum": [0, "a"]}, {"type": "integer"}]}, -12),
        ({"type": "string", "not": {"enum": ["", "no"]}}, "not"),
        (record(k={"enum": [1, 2]}) | {"if": record(k={"const": 1}), "then": record(a={})}, {"k": 1, "a": 0}),
        ({"allOf": [record(a={})], "properties": {"b": {}}, "unevaluatedProperties": False}, {"a": 1, "b": 2}),
        (
            {
                "$schema": DRAFT_4,
                "id": "http://a.org/s",
                "properties": {"a": {"id": "a", "enum": [1]}, "b": {"$ref": "a"}},
            },
            {"b": 1},
        ),
        ({"$schema": DRAFT_4, "type": "integer", "minimum": 0, "exclusiveMinimum": True}, 1),
        ({"$schema": DRAFT_2019, "additionalProperties": {}, "unevaluatedProperties": {"const": 1}}, {"a": 1}),
        ({"$schema": DRAFT_4, "type": "integer", "minimum": 0, "maximum": 2, "exclusiveMaximum": 9}, 1),
        ({"$schema": DRAFT_4.replace("4", "3"), "properties": {"a": {"type": "any", "required": True}}}, {"a": 1}),
        ({"$schema": "http://json-schema.org/schema#", "$ref": "#x", "$defs": {"a": {"$anchor": "x", "const": 1}}}, 1),
    ],
)
def test_a_keyword_is_enforced_and_leaves_room_for_a_usual_value(schema, valid):
    check_outputs(schema)
    assert takes(build(schema), valid)


def test_hundreds_of_optional_properties_are_taken():
    fields = {f"field_{number}": (str | None, None) for number in range(250)}
    wide = pydantic.create_model("Wide", **fields)
    assert takes(build(wide), {"field_3": "a", "field_249": None})
    assert all(wide.model_validate_json(text) for text in outputs(wide))


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"]
    colour: Colour = Colour.RED
    weight: Annotated[float, pydantic.Field(gt=0, le=1)]


class Branch(pydantic.BaseModel):
    kind: Literal["branch"]
    span: tuple[int, bool] | None
    next: Annotated["Leaf | Branch", pydantic.Field(discriminator="kind")]


def test_pydantic_accepts_the_outputs_of_its_own_schema():
    trees = [Branch.model_validate_json(text) for text in outputs(Branch)]
    assert {type(tree.next) for tree in trees} == {Leaf, Branch}


@pytest.mark.parametrize(
    "kind",
    [
        *(date, time, datetime, timedelta, UUID, IPv4Address, IPv6Address, Path, set[str], frozenset[Colour]),
        *(pydantic.HttpUrl, pydantic.AnyUrl, pydantic.UUID4, pydantic.IPvAnyAddress, pydantic.Base64Bytes),
        *(
            pydantic.confloat(ge=0.01),
            pydantic.conint(multiple_of=5),
            pydantic.constr(pattern="^[A-Z]+$", max_length=3),
        ),
        *(dict[str, typing.Any], pydantic.conset(int, min_length=3), dict[Colour, int]),
    ],
)
def test_pydantic_reads_the_values_of_its_own_types(kind):
    model = pydantic.create_model("One", value=(kind, ...))
    check_outputs(model.model_json_schema())
    assert all(model.model_validate_json(text) for text in outputs(model))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "usual"),
    {
        **{"date": "2024-02-29", "time": "12:30:00Z", "date-time": "2024-01-31T23:59:59.5+01:00", "duration": "P1DT2H"},
        **dict.fromkeys(("email", "idn-email"), "a.b@example.org"),
        **dict.fromkeys(("hostname", "idn-hostname"), "www.example.org"),
        **dict.fromkeys(("uri", "iri"), "https://example.org/a?b=1#c"),
        **dict.fromkeys(("uri-reference", "iri-reference"), "../a/b.html"),
        **{"ipv4": "10.0.0.255", "ipv6": "2001:db8::1", "uuid": "123e4567-e89b-12d3-a456-426614174000"},
        **{"uri-template": "/a/{id}", "json-pointer": "/a/~0", "relative-json-pointer": "1/a", "regex": r"^\d+$"},
    }.items(),
)
def test_every_standard_format_passes_its_checker(name, usual):
    schema = {"type": "string", "format": name}
    assert name in jsonschema.Draft202012Validator.FORMAT_CHECKER.checkers
    check_outputs(schema)
    assert takes(build(schema), usual)


def test_dates_are_the_calendars():
    fsm = build({"format": "date"})
    for year, month, day in itertools.product([1900, 2000, 2023, 2024], range(14), [0, 1, 28, 29, 30, 31, 32]):
        try:
            exists = bool(date(year, month, day))
        except ValueError:
            exists = False
        assert takes(fsm, f"{year}-{month:02}-{day:02}") == exists


def test_ranges_take_exactly_the_numbers_within_them():
    rng, edges = random.Random(0), [-101, -10, -1.5, -0.01, 0, 0.01, 0.3, 1, 9, 19.99, 100, 123]
    for _ in range(120):
        keywords = [rng.choice([name, f"exclusive{name.title()}", "x"]) for name in ("minimum", "maximum")]
        bounds = sorted(rng.sample(edges, 2))
        schema = {"type": rng.choice(["integer", "number"]), **dict(zip(keywords, bounds, strict=True))}
        schema |= {"multipleOf": rng.choice([3, 0.25])} if rng.random() < 0.3 else {}
        steps = (-10, -1, -0.25, -0.001, 0, 0.001, 0.25, 1, 10)
        values = [round(edge + step, 3) for edge in (*bounds, *map(round, bounds), 0) for step in steps]
        values = [int(value) if value % 1 == 0 else value for value in values]
        valid = list(filter(jsonschema.Draft202012Validator(schema).is_valid, values))
        if valid:
            fsm = build(schema)
            assert [value for value in values if takes(fsm, value)] == valid, schema


@pytest.mark.parametrize(
    ("inner", "keyword"),
    [
        ({"type": "number", "multipleOf": 0.01}, "multipleOf"),
        ({"oneOf": [{"type": "integer"}, {"type": "integer"}]}, "oneOf"),
        ({"type": "string", "oneOf": [{"format": "date"}, {"format": "ipv4"}]}, "oneOf"),
        ({"type": "array", "uniqueItems": True, "minItems": 5000}, "uniqueItems"),
        *(({"pattern": text}, "pattern") for text in ("a(?!b)", r"(a)\1", r"\ba", "(?i)[^a]", r"\p{L}", "(", "a*+")),
        ({"pattern": "^[ab]*a[ab]{40}$"}, "pattern"),
        ({"enum": ["ab"], "pattern": "a(?!b)"}, "pattern"),
        *(({"$ref": ref}, r"\$ref") for ref in ("other.json", "#/$defs/none", "#/properties/field", "#anchor")),
        ({"minimum": 0, "exclusiveMinimum": True}, "exclusiveMinimum"),
        ({"$dynamicRef": "#a"}, r"\$dynamicRef"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name_and_path(inner, keyword):
    with pytest.raises(InferProfError, match=rf"can't enforce {keyword} at \$\.properties\.field\b"):
        build(record(field=inner))


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("person.json", "not JSON .* pathlib.Path"),
        ({"const": float("nan")}, "not JSON"),
        (random.Random, "pydantic has no schema for Random"),
        ([1], r"malformed at \$"),
        ({"name": "Ada", "age": 36}, "constrains nothing: 'age'"),
        ({"title": "Dune", "author": "Herbert"}, "constrains nothing: 'author'"),
        ({"name": "x", "schema": {"name": "Ada"}}, "constrains nothing: 'name'"),
        ({"type": "function", "function": {"name": "now"}}, "constrains nothing"),
        (record(a={"type": "text"}), r"malformed at \$\.properties\.a\.type"),
        ({"$ref": "#/x", "x": {"minItems": "1"}}, r"malformed at \$\.x\.minItems"),
        ({"enum": [1], "not": {"$ref": "#"}}, "leads back to itself"),
        (record(a={"$ref": "#"}), "hold itself without end"),
        (record(a={"type": "string", "minLength": 3, "maxLength": 2}), r"No value fits .* at \$\.properties\.a"),
        ({"items": {"type": "boolean"}, "uniqueItems": True, "minItems": 3}, "No value fits"),
        (False, "No value fits"),
        ({"const": json.loads("[" * 200 + "]" * 200), "$ref": "#/x", "x": {"items": {"$ref": "#/x"}}}, "too deeply"),
        ({"description": "a" * (1 << 22)}, "over 4,194,304 characters"),
        (nested_refs(40, lambda a: record(a=a, b=a)), "too large"),
        ({"type": "array", "minItems": 10**30}, "too large"),
        ({"type": "string", "minLength": 10**30}, "too large"),
        (json.loads('{"items":' * 300 + "{}" + "}" * 300), "too deeply"),
    ],
)
def test_a_bad_schema_gets_a_clear_error(schema, message):
    with pytest.raises(InferProfError, match=message):
        build(schema)


def test_a_schema_is_a_dict_its_text_or_its_file(tmp_path):
    (tmp_path / "person.json").write_text(json.dumps(PERSON), encoding="utf-16")
    for schema in (PERSON, json.dumps(PERSON), tmp_path / "person.json"):
        assert build(schema).min_budget == len('{"name":"","age":0,"hobbies":[""]}')


@pytest.mark.parametrize(
    "wrapped",
    [
        {"name": "person", "strict": True, "schema": PERSON},
        {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}},
        {"type": "function", "function": {"name": "greet", "description": "", "parameters": PERSON}},
        {"type": "function", "name": "greet", "parameters": PERSON},
        {"name": "greet", "input_schema": PERSON},
    ],
)
def test_a_wrapper_or_a_tool_stands_for_its_schema(wrapped):
    assert outputs(wrapped) == outputs(PERSON)


def test_a_schema_of_notes_alone_allows_any_value():
    assert takes(build({"title": "Anything"}), [1]) and takes(build({}), "a")
