"""What the users ask, and when."""

import itertools
import math
import random
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from infer_prof.measure.plan import with_fresh_prefix
from infer_prof.runtimes.servers.server import ServerRuntime

# After random words alone a model often repeats one token, and Ollama then gives up. After these it tells a story.
_CUE, _CUE_TOKENS = " Once upon a time", 4


class Question(NamedTuple):
    prompt: str
    new_tokens: int


@dataclass(frozen=True)
class Traffic:
    prompt_tokens: list[int]
    new_tokens: list[int]
    """Each is the least and the most."""
    texts: list[str] = field(default_factory=list)
    """The user's own prompts, in place of `prompt_tokens`."""
    prefix: str = ""
    seed: int = 0

    def questions(self, runtime: ServerRuntime[Any]) -> Iterator[Question]:
        """The seed fixes the lengths and the order. The words are new each time, or a rerun would hit a cache."""
        rng = random.Random(self.seed)
        texts = itertools.cycle(rng.sample(self.texts, len(self.texts)))

        def question(_: int) -> Question:
            fresh = secrets.randbits(64)
            if self.texts:
                prompt = with_fresh_prefix(fresh, next(texts))
            elif (tokens := rng.randint(*self.prompt_tokens)) >= runtime.added_tokens + 2 * _CUE_TOKENS:
                prompt = runtime.words(fresh, tokens - _CUE_TOKENS) + _CUE
            else:
                prompt = runtime.words(fresh, tokens)
            return Question(self.prefix + prompt, rng.randint(*self.new_tokens))

        return map(question, itertools.count())


def arrivals(count: int, ramp_s: float, window_s: float, seed: int) -> list[float]:
    """A Poisson process, given that `count` fall in the window, so that the rate is exact. It goes on as long again."""
    times_s = []
    for period in range(-math.ceil(ramp_s / window_s), 2):
        rng = random.Random(f"{seed} {period}")
        times_s += [ramp_s + (period + rng.random()) * window_s for _ in range(count)]
    return sorted(at_s for at_s in times_s if at_s >= 0)
