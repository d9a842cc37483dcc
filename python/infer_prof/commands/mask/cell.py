"""Times one automaton at one batch size."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from infer_prof import _core
from infer_prof.commands.mask.section import MaskBuild, MaskCell, MaskTiming
from infer_prof.engine.masking import Automaton
from infer_prof.engine.masking.arrays import Ints

Step = Callable[[int], Callable[[], object]]
"""Prepares the step of this number, off the clock, and returns what to time."""

_WALK_STEPS = 1024
_WRITE_SAMPLES = 3
_LINE_BYTES = 64
_LEAST_STEPS = 5


@dataclass(frozen=True)
class Clock:
    repeat: int
    warmup: int
    cell_seconds: float

    def time(self, step: Step, share: float) -> tuple[range, MaskTiming]:
        """Up to `warmup` steps and `repeat` timed ones, within this share of a cell's time. With the timed numbers."""
        start_s, allowed_s = time.perf_counter(), share * self.cell_seconds
        first = 0
        while first < self.warmup and (not first or time.perf_counter() < start_s + allowed_s / 10):
            step(first)()
            first += 1
        samples: list[float] = []
        while len(samples) < self.repeat and (len(samples) < _LEAST_STEPS or time.perf_counter() < start_s + allowed_s):
            call = step(first + len(samples))
            start_ns = time.perf_counter_ns()
            call()
            samples.append((time.perf_counter_ns() - start_ns) / 1e9)
        return range(first, first + len(samples)), {"samples": samples}


class Walk(NamedTuple):
    """Random outputs, one after another. Each row of a batch joins it at a place of its own."""

    states: Ints
    remaining: Ints
    tokens: Ints

    @classmethod
    def through(cls, automaton: Automaton, budget: int, seed: int) -> "Walk":
        noise = np.random.default_rng(seed).random(2 * automaton.vocab_size, np.float32)
        offsets = np.random.default_rng(seed).integers(automaton.vocab_size, size=_WALK_STEPS + budget + 1)
        steps: list[tuple[int, int, int]] = []
        state, remaining = 0, budget
        for offset in offsets:
            token = int(automaton.argmax(noise[None, offset : offset + automaton.vocab_size], [state], [remaining])[0])
            steps.append((state, remaining, token))
            if token not in automaton.stop_ids:
                state, remaining = int(automaton.advance([state], [token], [remaining])[0]), remaining - 1
            elif len(steps) < _WALK_STEPS:
                state, remaining = 0, budget
            else:
                break
        return cls(*np.array(steps, np.int64).T)


def floor_bytes(automaton: Automaton, states: Ints, remaining: Ints) -> int:
    """The lines that hold a forbidden token, as if each row began on one, and the bitmasks."""
    bits = automaton._core.allowed(states, remaining, automaton.stop_ids)
    whole_lines = automaton.vocab_size // 16
    lines = np.count_nonzero(np.ascontiguousarray(bits[:, : 2 * whole_lines]).view(np.uint16) != 0xFFFF)
    return int(_LINE_BYTES * lines + bits.size)


def measure(build: MaskBuild, automaton: Automaton, walk: Walk, fresh: NDArray[np.float32], clock: Clock) -> MaskCell:
    """`fresh` is the logits [batch, vocab]. They are written anew before each step, as a model would write them."""
    batch, logits = len(fresh), fresh.copy()
    starts = np.random.default_rng(batch).integers(len(walk.states), size=batch)

    def places(step: int) -> tuple[Ints, Ints]:
        at = (starts + step) % len(walk.states)
        return walk.states[at], walk.remaining[at]

    def on_logits(method: Callable[..., object], step: int) -> Callable[[], object]:
        # From one row: a whole second batch would double the working set, which the floor's probe has not.
        np.copyto(logits, fresh[0])
        return partial(method, logits, *places(step))

    def cold(step: int) -> Callable[[], object]:
        automaton._core.clear_cache()
        # A stride, so that the few steps are of many states.
        return on_logits(automaton.apply, 37 * step)

    timings = {"cold": clock.time(cold, 0.1)[1]}
    automaton._core.look_up(np.ascontiguousarray(walk.states), np.ascontiguousarray(walk.remaining))
    timings["lookup"] = clock.time(lambda step: partial(automaton._core.look_up, *places(step)), 0.05)[1]
    timings["argmax"] = clock.time(partial(on_logits, automaton.argmax), 0.2)[1]
    before = _core.write_bandwidth(logits.nbytes, _WRITE_SAMPLES)
    steps, timings["apply"] = clock.time(partial(on_logits, automaton.apply), 0.45)
    after = _core.write_bandwidth(logits.nbytes, _WRITE_SAMPLES)
    return {
        "name": build["name"],
        "vocab_size": automaton.vocab_size,
        "batch": batch,
        "states": build["states"],
        "timings": timings,
        "floor_bytes": list(itertools.starmap(partial(floor_bytes, automaton), map(places, steps))),
        "write_samples": before + after,
    }


def measure_processor(
    automaton: Automaton, walk: Walk, fresh: NDArray[np.float32], clock: Clock, device: str
) -> MaskTiming:
    """`MaskLogitsProcessor`. As in `generate`, rows start together, and repeat the stop id until all have ended."""
    import torch

    from infer_prof.engine.masking.processor import MaskLogitsProcessor
    from infer_prof.runtimes.torch.devices import using_threads

    budget, stop = int(walk.remaining[0]), automaton.stop_ids[0]
    outputs = np.split(walk.tokens, np.flatnonzero(walk.tokens == stop)[:-1] + 1)
    rows = [outputs[row % len(outputs)] for row in range(len(fresh))]
    length = max(map(len, rows))
    padded = np.stack([np.pad(row, (1, length - len(row)), constant_values=stop) for row in rows])
    ids, logits = torch.from_numpy(padded).to(device), torch.from_numpy(fresh).to(device)
    processor = MaskLogitsProcessor(automaton, budget)

    def step(number: int) -> Callable[[], object]:
        if device == "cuda":
            torch.cuda.synchronize()
        so_far = ids[:, : 1 + number % length]
        # The processor ends by reading a result back, so a GPU has finished when it returns.
        return lambda: processor(so_far, logits)

    with using_threads(1):
        return clock.time(step, 0.2)[1]
