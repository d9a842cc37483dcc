"""The `Automaton` class."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from infer_prof import _core
from infer_prof.engine.integers import integer_list
from infer_prof.engine.masking import arrays, tokens
from infer_prof.engine.masking.arrays import Ints
from infer_prof.engine.masking.schema import document_of
from infer_prof.errors import InferProfError
from infer_prof.options import is_unicode, whole

MAX_VOCAB_SIZE = 1 << 24
# Of a visit to every state. Each takes a few nanoseconds.
_SURVEY_STEPS = 1 << 30


class Automaton:
    """Allows a token only if a goal can still be reached with the tokens that remain. The start is state 0.

    `transitions` is [n, 3] of (state, token, next state). `stop_ids` are allowed exactly at a goal, and take no part of
    the budget. In every method, `states` and `remaining` have one number for each row of the batch, and `remaining`
    counts the token being chosen.
    """

    def __init__(
        self, transitions: ArrayLike, goals: Iterable[int], vocab_size: int, *, stop_ids: Iterable[int] = ()
    ) -> None:
        vocab_size = whole("vocab_size", vocab_size, 1, MAX_VOCAB_SIZE)
        edges = arrays.integers("transitions", transitions)
        edges = edges.reshape(0, 3) if edges.shape == (0,) else edges
        if edges.ndim != 2 or edges.shape[1] != 3:
            raise InferProfError(
                f"transitions must have the shape [n, 3], of (state, token, next state), not {list(edges.shape)}."
            )
        self._stop_ids = _ids("stop_ids", stop_ids, vocab_size)
        for token in self._stop_ids:
            if (edges[:, 1] == token).any():
                raise InferProfError(f"The stop id {token} is also on an edge. Remove the edge: a goal allows it.")
        if not (ends := _ids("goals", goals, 2**31)):
            raise InferProfError("There is no goal. Name at least one state in which the output is complete.")
        self._core = _core.Automaton(edges, ends, vocab_size)

    @classmethod
    def from_regex(
        cls, regex: str, tokenizer: Any, *, vocab_size: int | None = None, stop_ids: Iterable[int] | None = None
    ) -> Automaton:
        """The decoded output matches `regex` as a whole. The syntax is that of Rust's regex crate.

        `tokenizer` is a `Model`, a model's name or path, or a tokenizer of transformers or tokenizers. `vocab_size` is
        the width of the logits. It and `stop_ids` default to the model's, or else to the tokenizer's.
        """
        check_regex(regex)
        return cls._of_regex(regex, vocabulary_of(tokenizer, vocab_size, stop_ids))

    @classmethod
    def from_schema(
        cls,
        schema: Mapping[str, Any] | str | os.PathLike[str] | type,
        tokenizer: Any,
        *,
        vocab_size: int | None = None,
        stop_ids: Iterable[int] | None = None,
    ) -> Automaton:
        """The decoded output is JSON that is valid under `schema`: a dict, its JSON text, a `Path` or a pydantic class.

        A keyword that can't be enforced is an error. The other arguments are those of `from_regex`.
        """
        return cls._of_schema(document_of(schema), vocabulary_of(tokenizer, vocab_size, stop_ids))

    @classmethod
    def _of_schema(cls, document: Any, vocabulary: tokens.Vocabulary) -> Automaton:
        return cls._of(_core.Automaton.from_schema(document, vocabulary.core, vocabulary.strips_space), vocabulary)

    @classmethod
    def _of_regex(cls, regex: str, vocabulary: tokens.Vocabulary) -> Automaton:
        if vocabulary.strips_space:
            # The space that decoding drops is needed wherever it would otherwise take one of the regex's own.
            is_needed = _by_byte(regex).allowed(_ZERO, AMPLE, ())[0, ord(" ") // 8] & 1 << ord(" ") % 8
            body = regex.removeprefix("^")
            regex = f" (?:{body})" if is_needed else f" ?(?:{body})"
        return cls._of(_core.Automaton.from_regex(regex, vocabulary.core), vocabulary)

    @classmethod
    def _of(cls, core: _core.Automaton, vocabulary: tokens.Vocabulary) -> Automaton:
        if not core.reaches(_ZERO, AMPLE)[0]:
            raise InferProfError("No sequence of this tokenizer's tokens spells a match. Check the regex or schema.")
        self = cls.__new__(cls)
        self._core, self._stop_ids = core, vocabulary.stop_ids
        return self

    @cached_property
    def vocab_size(self) -> int:
        return self._core.vocab_size

    @property
    def states(self) -> int:
        """How many there are. Like `distances`, it visits them all, and is an error if they are too many."""
        return len(self.distances)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return self._stop_ids

    @cached_property
    def distances(self) -> Ints:
        """[states]: the fewest tokens to a goal. 0 marks a goal, and -1 a state that reaches none."""
        distances = self._core.survey(_SURVEY_STEPS)[0]
        distances.flags.writeable = False
        return distances

    @cached_property
    def min_budget(self) -> int | None:
        """The fewest tokens that make a complete output, or None if there is none."""
        return self._core.min_budget()

    def reaches(self, states: ArrayLike, remaining: ArrayLike) -> list[bool]:
        """Whether each row can reach a goal with its `remaining` tokens. With 0, that is whether it is at one."""
        at = arrays.per_row("states", states)
        return self._core.reaches(at, arrays.per_row("remaining", remaining, len(at)))

    def apply(self, logits: Any, states: ArrayLike, remaining: ArrayLike) -> None:
        """Sets the logits of all that is not allowed to -inf, in place. `logits` is float32 [batch, vocab_size].

        A row that can't reach a goal in time is allowed nothing.
        """
        array = arrays.logits_of(logits, self.vocab_size)
        at, left = arrays.per_row("states", states, len(array)), arrays.per_row("remaining", remaining, len(array))
        flags = array.flags
        if flags.carray:
            self._core.apply(array, at, left, self._stop_ids)
        elif not flags.writeable:
            raise InferProfError("The logits are read-only, so they can't be masked in place. Give a copy.")
        elif array[:1].flags.carray and flags.aligned and abs(array.strides[0]) >= array[0].nbytes:
            self._core.look_up(at, left)  # So that a bad state in a later row leaves the earlier rows as they were.
            for row in range(len(array)):
                self._core.apply(array[row : row + 1], at[row : row + 1], left[row : row + 1], self._stop_ids)
        else:
            raise InferProfError(
                "Each row of the logits must be contiguous to be masked in place. Use numpy.ascontiguousarray, and go "
                "on with its result."
            )

    def argmax(self, logits: Any, states: ArrayLike, remaining: ArrayLike) -> Ints:
        """Each row's best allowed token, or -1 where none is allowed. It writes nothing, so it beats `apply`."""
        array = arrays.logits_of(logits, self.vocab_size)
        at, left = arrays.per_row("states", states, len(array)), arrays.per_row("remaining", remaining, len(array))
        return self._core.argmax(array if array.flags.carray else array.copy(order="C"), at, left, self._stop_ids)

    def advance(self, states: ArrayLike, tokens: ArrayLike, remaining: ArrayLike) -> Ints:
        """The states after `tokens`. A token that was not allowed is an error. So is a stop id: it ends a row."""
        return self._core.advance(*map(arrays.per_row, ("states", "tokens", "remaining"), (states, tokens, remaining)))

    def __repr__(self) -> str:
        return f"<Automaton: {self.vocab_size} tokens, smallest budget {self.min_budget}>"


_ZERO = np.zeros(1, np.int64)
AMPLE = np.full(1, 2**62, np.int64)
"""As the remaining tokens, it leaves only the rule that the output stays a valid prefix."""


def vocabulary_of(
    tokenizer: Any, vocab_size: int | None = None, stop_ids: Iterable[int] | None = None
) -> tokens.Vocabulary:
    origin = tokens.origin_of(tokenizer)
    vocab_size = whole("vocab_size", tokens.width(origin) if vocab_size is None else vocab_size, 1, MAX_VOCAB_SIZE)
    known_stops = [token for token in origin.stop_ids if token < vocab_size]
    return tokens.read(origin, vocab_size, _ids("stop_ids", known_stops if stop_ids is None else stop_ids, vocab_size))


def _ids(name: str, values: Any, limit: int) -> tuple[int, ...]:
    return tuple(sorted(set(integer_list(name, values, limit))))


def check_regex(regex: object) -> None:
    if not isinstance(regex, str):
        raise InferProfError(f"The regex must be a str, not {type(regex).__name__}.")
    if not is_unicode(regex):
        raise InferProfError("The regex is not valid Unicode. Give it in UTF-8.")


def _by_byte(regex: str) -> _core.Automaton:
    return _core.Automaton.from_regex(regex, _core.Vocabulary([bytes([byte]) for byte in range(256)]))


def matches(regex: str, texts: Iterable[str]) -> list[bool]:
    """Byte by byte, so no tokenizer has a part in the answer."""
    core = _by_byte(regex)

    def is_match(text: str) -> bool:
        state = _ZERO
        try:
            for byte in text.encode():
                state = core.advance(state, np.array([byte], np.int64), AMPLE)
        except InferProfError:
            return False
        return core.reaches(state, _ZERO)[0]

    return list(map(is_match, texts))
