"""What the users ask, and when."""

import csv
import io
import itertools
import json
import math
import random
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from infer_prof import files
from infer_prof.errors import InferProfError
from infer_prof.measure.plan import with_fresh_prefix
from infer_prof.runtimes.servers.server import ServerRuntime

_MAX_FILE_BYTES = 64 << 20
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


def read_prompts(path: Path) -> list[str]:
    text, ending = files.read_text(path, _MAX_FILE_BYTES), path.suffix.lower()
    rows: Any = [line for line in text.split("\n") if line.strip()]
    try:
        if ending == ".csv":
            rows = _records(text)
        elif ending in (".json", ".jsonl", ".ndjson"):
            rows = json.loads(text) if text.lstrip().startswith("[") else list(map(json.loads, rows))
    except (ValueError, RecursionError, csv.Error) as error:
        raise InferProfError(f"{path} is no sound {ending} file ({error}). Mend it, or name it .txt.") from None
    prompts: list[Any] = [row.get("prompt", row.get("text")) if isinstance(row, dict) else row for row in rows]
    for number, prompt in enumerate(prompts, 1):
        if not isinstance(prompt, str):
            raise InferProfError(f"Record {number} of {path} has no prompt. Put its text in a field named prompt.")
    if not (prompts := [prompt for prompt in prompts if prompt.strip()]):
        raise InferProfError(f"{path} holds no prompt. Write one on each line, or in a field named prompt.")
    return prompts


def _records(text: str) -> list[dict[str, str]]:
    """The separator is the one under which a column is named for the prompts."""
    for separator in ",;\t":
        table = [row for row in csv.reader(io.StringIO(text), delimiter=separator) if "".join(row).strip(",; \t")]
        if table and {"prompt", "text"} & set(names := [name.strip().lower() for name in table[0]]):
            for number, row in enumerate(table[1:], 1):
                if "".join(row[len(names) :]).strip():
                    raise ValueError(f"record {number} has more fields than the header: put its prompt in quotes")
            return [dict(zip(names, row, strict=False)) for row in table[1:]]
    raise ValueError("its first row names no column prompt or text")
