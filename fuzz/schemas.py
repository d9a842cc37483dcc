"""JSON schemas: each is refused, or every walk through its automaton is complete and valid."""

import random
from contextlib import suppress

import numpy as np
from infer_prof import Automaton, InferProfError
from infer_prof.commands.mask.generation import is_valid
from infer_prof.engine.masking.schema import document_of
from support.masks import byte_tokenizer, walks
from support.schemas import DRAFTS, PATTERNS, random_document

_WORDS = [
    *("type", "string", "integer", "array", "object", "items", "properties", "required", "pattern", "enum", "oneOf"),
    *("$ref", "#", "#/$defs/one", "$id", "minItems", "minLength", "minProperties", "multipleOf", "uniqueItems", "not"),
    *PATTERNS,
    *DRAFTS,
]
_PATTERN_PARTS = [*"^$.|()[]{}*+?-\\ab1,", "(?:", "(?!", "(?=", "[^", r"\d", r"\W", r"\s", "{2}", "{0,9999}", "é"]
_MOST_BUDGET = 300


def prepare(_folder):
    def target(draw):
        schema = draw.edited(random_document(random.Random(draw.below(1 << 24))), _WORDS)
        if draw.below(4) == 1:
            pattern = "".join(draw.pick(_PATTERN_PARTS) for _ in draw.times(10))
            schema = draw.pick([{"pattern": pattern}, {"type": "string", "not": {"pattern": pattern}}])
        with suppress(InferProfError):
            fsm = Automaton.from_schema(schema, byte_tokenizer())
            if fsm.min_budget <= _MOST_BUDGET:
                for ids in walks(fsm, fsm.min_budget + np.array([0, 5, 40]), np.random.default_rng(0)):
                    assert is_valid(document_of(schema), bytes(ids).decode()), (schema, bytes(ids))

    return target
