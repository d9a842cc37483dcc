"""Random JSON schemas. Keywords are thrown together, so that many meet which people seldom combine."""

NAMES = ["a", "b", "ab", 'q"\\', "é\n", "x.*"]
VALUES = [None, True, 0, 1, 1.0, -3, 2.5, 0.1 + 0.2, 2**70, "", "a", 'a"|\\', [], [1, "a"], [1, 1], {}, {"a": 1}]
PATTERNS = [
    *("^a|b$", ".", "^.{2}$", "[^a]+", r"\d\w\s", r"^\D\W\S$", r'^"\\\n$', r"[\W\d]{1,2}", r"[^\S\n]", "(a|^b)c?"),
    *("^a", "b$", "^(?!a)[ab]+$", "^(?=.*b)[ab]*$", r"a\b|c", r"^[a-c\-\]]{2,}?$", ""),
]
BOUNDS = [-120, -7, -1, -0.25, 0, 0.01, 1, 2.5, 19, 305, 1e-7, 2**63 - 1, 1e23]
DRAFTS = [f"http://json-schema.org/draft-0{number}/schema#" for number in (4, 6, 7)]
DRAFTS += ["https://json-schema.org/draft/2019-09/schema", "https://json-schema.org/draft-07/schema"]


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    def several():
        return [inner() for _ in range(rng.randint(1, 3))]

    def count():
        return rng.randint(0, 3)

    def names():
        return rng.sample(NAMES, rng.randint(0, 2))

    def maybe():
        return rng.choice([False, inner()])

    kinds = {
        "string": {"minLength": count, "maxLength": count, "pattern": lambda: rng.choice(PATTERNS)},
        "integer": dict.fromkeys(
            ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], lambda: rng.choice(BOUNDS)
        ),
        "null": {},
        "boolean": {},
    }
    kinds["number"] = kinds["integer"]
    extras = {
        "const": lambda: rng.choice(VALUES),
        "enum": lambda: rng.sample(VALUES, 6),
        "type": lambda: rng.sample(["string", "integer", "number", "null", "boolean", "array", "object"], 3),
        "multipleOf": lambda: rng.choice([3, 10, 0.5, 0.1, 2.0, 5000]),
        "format": lambda: rng.choice(["date", "ipv4", "no-such"]),
    }
    if depth:
        kinds["array"] = {"items": inner, "minItems": count, "maxItems": count, "uniqueItems": lambda: True}
        kinds["object"] = {
            "properties": lambda: {name: inner() for name in rng.sample(NAMES, 2)},
            "required": names,
            "additionalProperties": maybe,
        }
        extras |= dict.fromkeys(["minProperties", "maxProperties", "minContains", "maxContains"], count)
        extras |= dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], several)
        extras |= dict.fromkeys(["not", "if", "then", "else", "contains", "propertyNames"], inner)
        extras |= dict.fromkeys(["unevaluatedItems", "unevaluatedProperties"], maybe)
        extras["patternProperties"] = lambda: {each: maybe() for each in rng.sample(PATTERNS, 2)}
        extras["dependentRequired"] = extras["dependencies"] = lambda: {rng.choice(NAMES): names()}
        extras["dependentSchemas"] = lambda: {rng.choice(NAMES): inner()}
        extras["$ref"] = lambda: rng.choice(["#/$defs/one", "#/$defs/one", "#"])
    kind = rng.choice([*kinds, *["array", "object"] * 2 * bool(depth)])
    schema = {"type": kind} if rng.random() < 0.8 else {}
    schema |= {keyword: make() for keyword, make in kinds[kind].items() if rng.random() < 0.45}
    return schema | {keyword: make() for keyword, make in extras.items() if rng.random() < 0.06}


def random_document(rng):
    first, second = random_schema(rng, 1), random_schema(rng, 1)
    alike = second | {key: first[key] for key in first.keys() & {"type"}}
    joined = [{"oneOf": [first, alike]}, {"allOf": [first, alike]}, first | {"not": alike}]
    joined.append(first | {"if": alike, "then": random_schema(rng, 1)})
    schema = rng.choice(joined) if rng.random() < 0.4 else random_schema(rng, 2)
    return (
        schema
        | {"$defs": {"one": random_schema(rng, 1)}}
        | ({"$schema": rng.choice(DRAFTS)} if rng.random() < 0.25 else {})
    )
