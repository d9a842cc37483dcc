"""Generates under a mask, with and without the budget rule."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import jsonschema
import referencing
from referencing.exceptions import Unresolvable

from infer_prof import defaults
from infer_prof.commands.mask.section import MaskOutput
from infer_prof.context import require_context
from infer_prof.engine.generation import Generation
from infer_prof.engine.masking import Automaton
from infer_prof.engine.masking.automaton import check_regex, matches
from infer_prof.engine.masking.schema import document_of
from infer_prof.engine.model import Model
from infer_prof.errors import InferProfError
from infer_prof.measure.flags import Progress
from infer_prof.models import Source
from infer_prof.models.text.chat import render_chat

Rule = Literal["budget", "prefix"]


class Constraint(NamedTuple):
    kind: Literal["schema", "regex"]
    given: object
    build: Callable[[Source], Automaton]
    request: str
    """The prompt, if the user gives none."""
    accepts: Callable[[str], bool]

    @classmethod
    def of_schema(cls, given: object) -> "Constraint":
        schema = document_of(given)
        request = f"Make up an example of this JSON schema. Reply with JSON only.\n{json.dumps(schema)}"
        return cls("schema", schema, partial(Automaton.from_schema, schema), request, partial(is_valid, schema))

    @classmethod
    def of_regex(cls, regex: str) -> "Constraint":
        check_regex(regex)
        request = f"Make up a text that matches this regular expression. Reply with the text only.\n{regex}"
        build = partial(Automaton.from_regex, regex)
        return cls("regex", regex, build, request, lambda text: matches(regex, [text])[0])


def is_valid(schema: Any, text: str) -> bool:
    """By the jsonschema library, so the mask has no part in the answer."""
    try:
        value = json.loads(text)
    except ValueError:
        return False
    try:
        kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
        # Without a registry of its own, a validator would fetch what a $ref names.
        return bool(kind(schema, registry=referencing.Registry(), format_checker=kind.FORMAT_CHECKER).is_valid(value))
    except (
        re.error,
        Unresolvable,
        jsonschema.exceptions.UnknownType,
        AttributeError,
        TypeError,
        RecursionError,
    ) as error:
        raise InferProfError(
            f"The jsonschema library, which judges the outputs, can't use the schema ({str(error)[:200]}). "
            "Name its draft in $schema, and write patterns that Python reads."
        ) from None


def prompt_ids(source: Source, text: str, budget: int) -> list[int]:
    """As a user's message, if the model has a chat template."""
    tokenizer = source.tokenizer
    if template := source.chat_template:
        text = render_chat(template, [{"role": "user", "content": text}], tokenizer.named_tokens)
    ids = tokenizer.encode(text)
    require_context(source.spec.context_length, len(ids), budget, "Use a shorter prompt or a smaller budget.")
    return ids


class Generator(NamedTuple):
    model: Model
    automaton: Automaton
    constraint: Constraint
    prompt: list[int]
    budget: int
    temperature: float

    def run(self, outputs: list[MaskOutput], count: int, seed: int, progress: Progress) -> None:
        """Appends `count` outputs under each rule: a greedy one, and then samples. Both rules get the same seeds."""
        for index in range(count):
            progress(f"Generating output {index + 1} of {count}, with and without the budget rule")
            own_seed = (seed + index - 1) % (defaults.MAX_SEED + 1) if index else None
            # The rules share one cache of masks, so they take turns at being the one that fills it.
            rules: tuple[Rule, ...] = ("prefix", "budget") if index % 2 else ("budget", "prefix")
            outputs += [self._output(rule, own_seed) for rule in rules]

    def _output(self, rule: Rule, seed: int | None) -> MaskOutput:
        stop_ids = self.automaton.stop_ids
        decoder = self.model._engine.decoder(
            temperature=0.0 if seed is None else self.temperature,
            seed=seed or 0,
            new_tokens=self.budget,
            stop_ids=stop_ids,
            mask=self.automaton._core,
            budgeted=rule == "budget",
        )
        generation = Generation(decoder, [self.prompt])
        generation.advance()
        decoder.record = True
        ids = [token for token in generation.run().ids if token not in stop_ids]
        text = self.model.decode(ids)
        return {
            "rule": rule,
            "seed": seed,
            "ids": ids,
            "text": text,
            "complete": bool(decoder.complete),
            "valid": self.constraint.accepts(text),
            "budget_overrides": decoder.budget_overrides,
            "step_samples": generation.passes_s[1:],
            "mask_samples": [
                sum((lap["seconds"] for lap in laps if lap["component"] == "mask"), 0.0) for laps in decoder.take_laps()
            ],
        }
