"""Times a runtime on small models, for the price of each group of operations here. The prices are kept on disk."""

import importlib.metadata
import json
import math
import statistics
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from infer_prof import _core, files
from infer_prof.analysis import floors, metrics
from infer_prof.errors import InferProfError
from infer_prof.measure import timing
from infer_prof.measure.flags import Progress
from infer_prof.measure.settings import Settings
from infer_prof.models import GgufSource, resolve
from infer_prof.prediction import memory, probes
from infer_prof.prediction.work import RECURRENT, SMALL, Group, Op, Work
from infer_prof.record import privacy
from infer_prof.record.schema import PHASES, Machine, Run
from infer_prof.runtimes import registry
from infer_prof.runtimes.protocol import RuntimeSpec, Workload

_FORMAT = 3
_KEPT_S = 30 * 24 * 3600
# A machine whose ceilings have risen by this much was busy or throttled when its prices were measured.
_STALE_GAIN = 1.2
_REPEAT, _NEW_TOKENS = 2, 12
_LEAST_BYTES, _MOST_BYTES = 160 << 20, 1 << 30
_NARROW = 1024
# Starting and ending a query costs about what so many keys do. Each is 4 FLOPs for 8 bytes of activations.
_START_KEYS = 64
_PACKAGES = {"llama.cpp": "llama-cpp-python", "torch": "torch"}
# They say what to run or what to do afterwards, and change no price.
_UNPRICED = ("model", "weights", "kv", "dtype")


class Price(NamedTuple):
    first_s: float
    more_s: float
    """Seconds for each of the two `units`."""
    peak_bytes: float
    """The probe's peak memory beyond what its plan explains."""
    copies: int
    """Of its weights in memory."""
    pace: float
    """The machine's when it was measured: the geometric mean of its bandwidth and its f32 peak."""


def units(op: Op) -> tuple[float, float]:
    """What a pass of one token pays for, and what more tokens add."""
    if op.group == SMALL:
        return op.calls, op.activation_bytes if op.more_flops else 0
    if op.component == "attention":
        flops = op.flops + _START_KEYS * op.activation_bytes / 2
        return (0, flops) if op.more_flops else (flops, 0)
    return op.stored_bytes, op.more_flops


@dataclass
class Calibration:
    runtime: RuntimeSpec
    machine: Machine
    """With its ceilings on `threads`."""
    threads: int
    threads_given: bool
    progress: Progress
    is_fresh: bool = False
    """Whether to ignore saved prices."""

    def __post_init__(self) -> None:
        name, written = self.runtime.name, self.runtime.written or {}
        self._options = {key: value for key, value in written.items() if key not in _UNPRICED}
        version = importlib.metadata.version(_PACKAGES[name]) if name in _PACKAGES else _core.COMMIT
        here = [self.machine[key] for key in ("cpu", "isa", "usable_cpus", "cpu_quota")]
        identity = [_FORMAT, _core.VERSION, name, version, self._options, here, self.threads, self.threads_given]
        self.name = privacy.digest(identity)[:16]
        ceilings = floors.ceilings_at(self.machine, self.threads)
        assert ceilings
        self._pace = math.sqrt(floors.memory_bytes_s(ceilings) * floors.peaks(ceilings)["f32"])
        self._path = files.cache_folder("calibration") / f"{self.name}.json"

    @cached_property
    def _prices(self) -> dict[str, Price]:
        with suppress(OSError, ValueError):  # Then it is measured again.
            if not self.is_fresh and time.time() - self._path.stat().st_mtime < _KEPT_S:
                saved = TypeAdapter(dict[str, Price]).validate_json(self._path.read_bytes())
                return {name: price for name, price in saved.items() if self._pace < _STALE_GAIN * price.pace}
        return {}

    def prices(self, groups: Iterable[Group], float_type: str, hidden_size: int) -> dict[Group, Price]:
        """Measures those that it lacks. torch runs everything in `float_type`."""
        cache_bytes = max(self.machine["cache_bytes"].values(), default=0) * -(-self.threads // 8)
        size_bytes, found = min(max(5 * cache_bytes, _LEAST_BYTES), _MOST_BYTES), dict[Group, Price]()
        for group in dict.fromkeys([SMALL, *groups]):
            probe = probes.probe_of(group, self.threads, size_bytes, float_type, is_narrow=hidden_size < _NARROW)
            shape = f", {probe.dtype}, {probe.hidden}"
            if f"{group}{shape}" not in self._prices:
                self.progress(f"Calibrating {self.runtime.name}, once for this machine: {group}")
                measured = self._measure(group, probe, found.get(SMALL))
                self._prices.update({f"{each}{shape}": price for each, price in measured.items()})
                with suppress(OSError, InferProfError):  # It only saves time.
                    self._path.parent.mkdir(parents=True, exist_ok=True)
                    files.write_atomically(self._path, json.dumps(self._prices).encode())
            found[group] = self._prices[f"{group}{shape}"]
        return found

    def _measure(self, group: Group, probe: probes.Probe, small: Price | None) -> dict[Group, Price]:
        workload = Workload(probe.prompt_tokens, _NEW_TOKENS, probe.depth, 1, self.threads)
        try:
            with tempfile.TemporaryDirectory(prefix="infer-prof-") as folder:
                work, run = self._run(probe, Path(folder), workload)
        except OSError as error:
            raise InferProfError(f"Can't write a calibration's model: {error.strerror}. Set TMPDIR.") from None
        plain = memory.needs(work, workload)
        beyond = (run["peak_memory_bytes"] or 0) - plain["total"]
        copies = 1 + max(round((beyond - small.peak_bytes) / plain["weights"]), 0) if small else 1
        return {
            each: Price(*_solved(each, work, run, workload), max(beyond, 0), copies, self._pace)
            for each in (RECURRENT if group in RECURRENT else [group])
        }

    def _run(self, probe: probes.Probe, folder: Path, workload: Workload) -> tuple[Work, Run]:
        name, model = self.runtime.name, probe.write(folder / "probe.gguf")
        source, runtime = resolve(model), registry.spec_of(name, self._options)
        assert isinstance(source, GgufSource)
        asked = Settings(model, prompt_tokens=workload.prompt_tokens, new_tokens=_NEW_TOKENS, depth=workload.depth)
        asked = replace(asked, threads=self.threads if self.threads_given else None, repeat=_REPEAT)
        if name == "torch":
            (folder / "config.json").write_text(json.dumps(source.equivalent_config))
            asked = replace(asked, model=folder, random_weights=True, weights=probe.dtype.lower())
        (run,) = timing.runs_of(asked, [runtime], is_profiled=True)
        if not run["phases"]:
            raise InferProfError(f"{name} could not be calibrated. {run['reason'] or run['missing']['phases']}")
        return Work(source, runtime, asked.weights), run


def _solved(group: Group, work: Work, run: Run, workload: Workload) -> tuple[float, float]:
    """The decode step gives the first price, and what that leaves of the prefill gives the second."""
    seconds, amounts = {}, {}
    for name in PHASES:
        ops = getattr(work, name)(workload, without_last_layer=True)
        own = [op for op in ops if op.group == group]
        components = {op.component for op in own}
        if group == SMALL:  # Also what only another runtime has, such as an activation of its own.
            components = {span["component"] for span in (run["phases"] or {})[name]["spans"]}
            components -= {"other", *(op.component for op in ops if op.group != SMALL)}
        seconds[name] = _plain_seconds(run, name, components, len(work.spec.layers) - 1)
        amounts[name] = [math.fsum(each) for each in zip(*map(units, own), strict=True)]
    first_s, (first, more) = seconds["decode"] / amounts["decode"][0], amounts["prefill"]
    return first_s, max(seconds["prefill"] - first * first_s, seconds["prefill"] / 10) / more


def _plain_seconds(run: Run, name: str, components: set[str], layers: int) -> float:
    """Their share of the instrumented pass, of the time that a pass takes without instruments."""
    named = [span for span in (run["phases"] or {})[name]["spans"] if span["component"] != "other"]
    own = [span for span in named if span["component"] in components and span["layer"] in range(layers)]
    part, whole = (sum(statistics.median(span["samples"]) for span in spans) for spans in (own, named))
    return part / whole * statistics.median(metrics.samples_of(run["repeats"], 1)[metrics.PHASE_METRICS[name]])
