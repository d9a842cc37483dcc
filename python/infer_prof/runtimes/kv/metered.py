"""What both backends share: generating, scoring, timing and keeping peaks, so that their figures mean the same."""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from infer_prof.kv_policy import Policy
from infer_prof.runtimes.kv.protocol import Cache, Compressed, Context, Generation, Logits
from infer_prof.runtimes.protocol import Stopwatch

# The engine's own pass, and 256 MiB of logits in Gemma's vocabulary.
_SCORED_TOKENS = 256


class MeteredCache(Cache):
    """Each of the calls that a backend adds returns only when its device has finished."""

    def __init__(self) -> None:
        self.peak_bytes = self.kv_bytes

    @abstractmethod
    def run(self, ids: Sequence[int], *, every_row: bool) -> Logits: ...

    @abstractmethod
    def compress(self, policy: Policy) -> None: ...

    @abstractmethod
    def watch_memory(self) -> Callable[[], int | None]:
        """Returns a function that gives this cache's peak since now."""

    @abstractmethod
    def fork(self) -> MeteredCache: ...

    @contextmanager
    def metered(self) -> Iterator[None]:
        read_peak = self.watch_memory()
        yield
        peak_bytes = read_peak()
        self.peak_bytes = None if peak_bytes is None else max(peak_bytes, self.peak_bytes or 0)

    def feed(self, ids: Sequence[int]) -> Logits:
        with self.metered():
            return self.run(ids, every_row=False)

    def feed_all(self, ids: Sequence[int]) -> Logits:
        with self.metered():
            return self.run(ids, every_row=True)

    def generate(self, prompt: Sequence[int], new_tokens: int, stop_ids: Collection[int] = ()) -> Generation:
        ids: list[int] = []
        with self.metered():
            watch = Stopwatch()
            while len(ids) < new_tokens and not (ids and ids[-1] in stop_ids):
                ids.append(int(self.run(ids[-1:] or prompt, every_row=False).argmax()))
                watch.tick()
        return Generation(ids, watch.arrivals_s)


class MeteredContext(Context):
    def __init__(self, empty: MeteredCache, ids: Sequence[int], score: bool) -> None:
        self._cache = empty
        self.seconds = self.peak_bytes = self.nll = None
        if score and ids:
            self.nll = _nll(empty, ids)
        else:
            self.seconds, self.peak_bytes = _measured(empty, lambda: empty.run(ids, every_row=False))

    def compress(self, policy: Policy) -> Compressed:
        cache = self._cache.fork()
        seconds, peak_bytes = _measured(cache, lambda: cache.compress(policy))
        cache.peak_bytes = None if peak_bytes is None else cache.kv_bytes
        return Compressed(cache, seconds, peak_bytes)


def _measured(cache: MeteredCache, work: Callable[[], object]) -> tuple[float, int | None]:
    with cache.metered():
        start_s = time.perf_counter()
        work()
        seconds = time.perf_counter() - start_s
    return seconds, cache.peak_bytes


def _nll(cache: MeteredCache, ids: Sequence[int]) -> float:
    total = 0.0
    for start in range(0, len(ids), _SCORED_TOKENS):
        end = start + _SCORED_TOKENS
        for row, target in zip(cache.run(ids[start:end], every_row=True), ids[start + 1 : end + 1], strict=False):
            shifted = row - row.max()
            total += float(np.log(np.exp(shifted).sum(dtype=np.float64)) - shifted[target])
    return total
