"""The automata that the grid times. They need no download: their vocabulary is made up."""

import string
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from infer_prof import _core
from infer_prof.commands.mask.section import MaskBuild
from infer_prof.engine.masking import Automaton
from infer_prof.engine.masking.tokens import Vocabulary
from infer_prof.errors import InferProfError

STATES = 100
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "role": {"enum": ["engineer", "teacher", "doctor"]},
        "skills": {"type": "array", "items": {"type": "string"}},
        "biography": {"type": "string"},
    },
    "required": ["name", "age", "role", "skills", "biography"],
    "additionalProperties": False,
}
_SPARSE_EDGES = 4
_SURVEY_STEPS = 1 << 26
_JSON_PIECES = ('{"', '":', '":"', '": "', ' "', '",', '","', '", "', '"}', '"]', '["', '"],"', ',"', "],", '."')
_SCHEMA_WORDS = ("name", "age", "role", "engineer", "teacher", "doctor", "skills", "biography")
# One letter in 52 is in about a tenth of the words, so these forbid tokens all over the vocabulary.
DENSE_REGEX = f"[ -pr-~]{{{STATES - 1}}}"


def vocabulary(size: int, seed: int) -> Vocabulary:
    """Every byte, the schema's pieces, and words of 3 to 8 letters, half of them after a space. The last id stops."""
    rng = np.random.default_rng(seed)
    fixed = [*(bytes([byte]) for byte in range(256)), *(piece.encode() for piece in (*_JSON_PIECES, *_SCHEMA_WORDS))]
    count = size - len(fixed) - 1
    letters = rng.choice(np.frombuffer(string.ascii_letters.encode(), np.uint8), (count, 8))
    letters[rng.random(count) < 0.5, 0] = ord(" ")
    letters[np.arange(8) >= rng.integers(3, 9, (count, 1))] = 0
    pieces = [*fixed, *letters.view("S8").ravel().tolist(), b""]
    return Vocabulary(_core.Vocabulary(pieces), (size - 1,), strips_space=False)


def chain(vocab_size: int, goal: int, seed: int) -> Callable[[], Automaton]:
    """One token a state."""
    states = np.arange(STATES - 1)
    tokens = np.random.default_rng(seed).integers(vocab_size - 1, size=len(states))
    edges = np.stack([states, tokens, states + 1], axis=1)
    return lambda: Automaton(edges, [goal], vocab_size, stop_ids=[vocab_size - 1])


def sparse(vocab_size: int, states: int, seed: int) -> Callable[[], Automaton]:
    """A few tokens a state. Two lead to the states 2s + 1 and 2s + 2, so the goal is near; the rest lead anywhere."""
    rng, stride = np.random.default_rng(seed), (vocab_size - 1) // _SPARSE_EDGES
    sources, edge = np.indices((states, _SPARSE_EDGES))
    tokens = edge * stride + rng.integers(stride, size=edge.shape)
    successors = np.where(edge < 2, (2 * sources + 1 + edge) % states, rng.integers(states, size=edge.shape))
    edges = np.stack([sources, tokens, successors], axis=2).reshape(-1, 3)
    return lambda: Automaton(edges, [states - 1], vocab_size, stop_ids=[vocab_size - 1])


def built(name: str, make: Callable[[], Automaton], repeat: int = 1) -> tuple[Automaton, MaskBuild]:
    samples, peak_bytes = [], 0
    for _ in range(repeat):
        _core.reset_heap_peak()
        before_bytes, start_s = _core.heap_bytes()[0], time.perf_counter()
        automaton = make()
        least = automaton.min_budget
        samples.append(time.perf_counter() - start_s)
        peak_bytes = max(peak_bytes, _core.heap_bytes()[1] - before_bytes)
    return automaton, {
        "name": name,
        "vocab_size": automaton.vocab_size,
        "states": None,
        "edges": None,
        "min_budget": least,
        "bytes": automaton._core.bytes,
        "peak_bytes": peak_bytes,
        "samples": samples,
    }


def survey(automaton: Automaton, build: MaskBuild) -> None:
    """Counts the states and the edges, if that takes about a second or less."""
    with suppress(InferProfError):
        distances, build["edges"] = automaton._core.survey(_SURVEY_STEPS)
        build["states"] = len(distances)
