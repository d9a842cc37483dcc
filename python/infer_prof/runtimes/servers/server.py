"""What the runtimes that are servers share: prompts of a known length from text alone, and checked completions."""

import random
from abc import abstractmethod
from contextlib import closing
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

from infer_prof.runtimes.prompts import random_words
from infer_prof.runtimes.protocol import OptionsT, Request, RunFailed, Runtime, Sample, Unavailable, Workload
from infer_prof.runtimes.servers.endpoint import Endpoint, Reads
from infer_prof.runtimes.servers.stream import LEAST_STEP_S, MOST_PREFILL_TOK_S, UNCOUNTED, Arrivals

DEFAULT_TIMEOUT_S = 300.0
Timeout = Annotated[float, Field(gt=0, le=1_000_000)]
_ATTEMPTS = 4
_PROBE_WORDS = (4, 24)


class StuckOnOneToken(RunFailed):
    """The server gave up on a model that repeats itself, which another prompt may avoid."""


@dataclass
class Completion:
    """One streamed answer, with the server's own counts."""

    text: str
    arrivals: Arrivals
    prompt_tokens: int
    """Cached ones included."""
    cached_tokens: int
    new_tokens: int
    figures: dict[str, float] = field(default_factory=dict)
    warnings: dict[str, str] = field(default_factory=dict)

    @property
    def has_placed_tokens(self) -> bool:
        return self.arrivals.missing.get("tpot_s") != UNCOUNTED

    def sample(self) -> Sample:
        computed, (times_s, decoded, missing) = self.prompt_tokens - self.cached_tokens, self.arrivals
        if computed < 0:
            raise RunFailed(
                f"The server counts {self.cached_tokens} cached tokens in a prompt of {self.prompt_tokens}."
            )
        if computed > MOST_PREFILL_TOK_S * times_s[0]:
            missing["prefill_tok_s"] = "No hardware is that fast, so the server did not compute the prompt."
        return Sample(times_s, computed, self.new_tokens, None, self.figures, self.warnings, decoded, missing)


def server_figures(prompt_tokens: int, prefill_s: float, new_tokens: int, decode_s: float) -> dict[str, float]:
    """Rates by our definitions from a server's durations, unless it gave none or they are beyond any hardware.

    The prefill picks the first token, so `decode_s` spans one step fewer than there are tokens.
    """
    figures: dict[str, float] = {}
    if 0 < prompt_tokens <= MOST_PREFILL_TOK_S * prefill_s:
        figures |= {"server_ttft_s": prefill_s, "server_prefill_tok_s": prompt_tokens / prefill_s}
    if 0 < (new_tokens - 1) * LEAST_STEP_S <= decode_s:
        figures |= {"server_tpot_s": decode_s / (new_tokens - 1), "server_decode_tok_s": (new_tokens - 1) / decode_s}
    return figures


class ServerRuntime(Runtime[OptionsT]):
    is_server = True
    is_cold = False

    endpoint: Endpoint
    added_tokens = 0.0
    """What the server puts around any text: BOS, or a chat template."""
    _tokens_per_word: float | None = None

    @abstractmethod
    def call(self, prompt: Any, new_tokens: int) -> tuple[str, dict[str, Any]]:
        """The path and the body of a greedy, streamed request."""

    @abstractmethod
    def read(self, prompt: Any, new_tokens: int, reads: Reads) -> Completion:
        """The answer to that request."""

    @abstractmethod
    def weight_bytes(self) -> int | None:
        """The size of the model, if the server tells it."""

    def allow_cache(self) -> None:
        """Lets the server reuse what it has computed of an earlier prompt."""

    def complete(self, prompt: str | list[int], new_tokens: int) -> Completion:
        with closing(self.endpoint.reads(*self.call(prompt, new_tokens))) as reads:
            return self.read(prompt, new_tokens, reads)

    def settle(self) -> None:
        """One untimed token. If other settings or another model have displaced ours, the reload happens here."""
        self.complete(random_words(1, 1), 1)

    def check(self, workload: Workload) -> None:
        if workload.batch > 1:
            raise Unavailable(f"{self.name} is measured one request at a time. Leave out -b.")
        if workload.depth:
            raise Unavailable(f"A server's cache can't be filled untimed. Give {self.name} a longer -p instead of -d.")

    def calibrate(self) -> None:
        """Learns from the server's counts how many words make a token count. No tokenizer is needed here."""
        if self._tokens_per_word is None:
            few, many = _PROBE_WORDS
            low, high = (self.complete(random_words(0, words), 1).prompt_tokens for words in _PROBE_WORDS)
            self._tokens_per_word = max((high - low) / (many - few), 1.0)
            self.added_tokens = max(low - few * self._tokens_per_word, 0.0)

    def run(self, request: Request) -> Sample:
        wanted = request.workload.new_tokens
        if request.text is not None:
            return self.whole(request.text, self.complete(request.text, wanted)).sample()
        # Few servers can be told to ignore the stop token, so a prompt that ends early is replaced by another. So is
        # one that leads to tokens without a chunk of their own, such as parts of a character.
        seeds = random.Random(request.seed)
        finished: list[Completion] = []
        for attempt in range(_ATTEMPTS):
            text = self.words(seeds.getrandbits(64), request.workload.prompt_tokens)
            try:
                finished.append(self.whole(text, self.complete(text, wanted)))
            except StuckOnOneToken:
                if attempt == _ATTEMPTS - 1 and not finished:
                    raise
            if finished and finished[-1].new_tokens >= wanted and finished[-1].has_placed_tokens:
                break
        return max(finished, key=lambda each: (each.has_placed_tokens, each.new_tokens)).sample()

    def words(self, seed: int, tokens: int) -> str:
        """A prompt that the server counts as `tokens`."""
        return random_words(seed, max(round((tokens - self.added_tokens) / (self._tokens_per_word or 1.0)), 1))

    def whole(self, text: str, completion: Completion) -> Completion:
        """Fails if the server counts clearly fewer tokens than the text has words: it has cut the prompt."""
        words = len(text.split())
        if completion.prompt_tokens < 0.9 * words:
            raise RunFailed(
                f"{self.name} counted {completion.prompt_tokens} tokens in a prompt of {words} words, so it has cut "
                "the prompt. Give the server a longer context, or shorten the prompt."
            )
        return completion
