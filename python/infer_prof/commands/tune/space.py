"""The settings that are worth trying, and those that the cost model rules out."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from infer_prof import defaults, host
from infer_prof.analysis import floors
from infer_prof.errors import InferProfError
from infer_prof.measure import ceilings
from infer_prof.measure.flags import Progress
from infer_prof.models import Source
from infer_prof.pages.text import duration, size
from infer_prof.prediction import memory, prices
from infer_prof.prediction.devices import Device
from infer_prof.prediction.work import Work, weights_of
from infer_prof.record.schema import Machine
from infer_prof.runtimes import policies
from infer_prof.runtimes.protocol import Facts, RuntimeSpec, Setup, Workload

Choice = dict[str, str]
"""Setting -> value, as it is written. `threads` is among them."""

KEPT = ""
"""The value that the start has."""
LOSSY = frozenset(("weights", "dtype", "kv_type"))
_BATCH_SIZES = (32, 128, 512, 2048)
_DRAFT_TOKENS = 3
# A floor needs the machine's ceilings. With quicker requests, the trials take less time than measuring those.
_WORTH_A_PROBE_S = 2.0
# A smaller KV type can't win where the cache is less than this of what a step reads.
_LEAST_KV_SHARE = 0.05


@dataclass
class Space:
    start: RuntimeSpec
    setup: Setup
    workload: Workload
    source: Source | None
    facts: Facts
    """Of the start, as it ran."""
    machine: Machine
    allows_loss: bool
    has_text: bool
    progress: Progress

    @cached_property
    def values(self) -> dict[str, list[str]]:
        """Setting -> its other values, the likeliest gains first."""
        name, used, cores = self.start.name, self.facts.settings, host.default_threads()
        counts = {cores, host.performance_cores(), cores // 2, 3 * cores // 4, int(floors.cpus_of(self.machine))}
        values: dict[str, tuple[Any, list[Any]]] = {"threads": (self.facts.threads, sorted(counts - {0}, reverse=True))}
        if name in ("llama.cpp", "ollama"):
            whole = self._whole_batch
            own = used["batch_size"] or defaults.GGML_BATCH_SIZE
            sizes = [each for each in _BATCH_SIZES[::-1] if each <= whole]
            values["batch_size"] = whole if own >= self.workload.prompt_tokens else own, sizes
            if self.facts.device != "gpu" and (
                self.facts.device == "cpu+gpu" or self.start.options.gpu_layers not in (None, -1)
            ):
                layers = len(self._work(self.start).spec.layers) + 1 if self._has_costs else 0
                shares = (1, 7 / 8, 3 / 4, 1 / 2) if layers and self.facts.device == "cpu+gpu" else ()
                values["gpu_layers"] = self.start.options.gpu_layers, [-1, *(int(share * layers) for share in shares)]
        if name == "llama.cpp":
            values["flash_attn"] = ["off", "on"][used["flash_attn"]], ["on", "off"]
            values["kv_type"] = self.facts.kv_type, ["q8_0", "q4_0"] if self._reads_much_kv() else []
        elif name == "ollama" and self.has_text:  # No drafter can guess random tokens.
            values["draft_tokens"] = used["draft_tokens"], [0, _DRAFT_TOKENS]
        elif name == "torch":
            values["attn"] = used["attn"], ["sdpa", "eager"]
            values["dtype"] = self.facts.weights, ["f32", "bf16", "f16"]
        elif name == "native" and not self.start.options.kv:
            own_bytes, types = self._work(self.start).plan.weight_bytes, defaults.SMALLER_WEIGHT_TYPES
            smaller = [each for each in types if self._work(self.start).converted(each).plan.weight_bytes < own_bytes]
            values["weights"] = self.facts.weights, smaller
        return {
            key: others
            for key, (own_value, listed) in values.items()
            if (others := [str(each) for each in listed if each != own_value])
            and (self.allows_loss or key not in LOSSY)
        }

    def likeliest(self) -> Choice:
        """All cores, the whole prompt in one pass and fused attention, where the start has something else."""
        usual = {"threads": str(host.default_threads()), "flash_attn": "on", "attn": "sdpa"}
        usual["batch_size"] = str(self._whole_batch)
        return {key: value for key, value in usual.items() if value in self.values.get(key, ())}

    @property
    def _whole_batch(self) -> int:
        """All that hold the whole prompt are one setting."""
        return min((each for each in _BATCH_SIZES if each >= self.workload.prompt_tokens), default=_BATCH_SIZES[-1])

    def settings(self, choice: Choice) -> tuple[RuntimeSpec, Setup, Workload]:
        spec, setup, workload = self.start, self.setup, self.workload
        for key, value in choice.items():
            if value != KEPT and key == "threads":
                setup = replace(setup, threads=int(value), threads_given=True)
                workload = replace(workload, threads=int(value))
            elif value != KEPT:
                spec = policies.with_option(spec, key, value)
        return spec, setup, workload

    def _work(self, spec: RuntimeSpec) -> Work:
        assert self.source
        return Work(self.source, spec, weights_of(spec))

    @cached_property
    def _has_costs(self) -> bool:
        with suppress(InferProfError):  # A model that only the runtime knows is searched without them.
            return bool(self.source and self._work(self.start))
        return False

    def _reads_much_kv(self) -> bool:
        ops = self._work(self.start).decode(self.workload) if self._has_costs else []
        read = sum(op.stored_bytes for op in ops if op.component == "attention")
        return read >= _LEAST_KV_SHARE * sum(op.stored_bytes for op in ops)

    @cached_property
    def _here(self) -> Device:
        ceilings.probe(self.machine, host.default_threads(), (), self.progress)
        return Device("", "cpu", ceilings=self.machine["ceilings"][-1])

    def objection(self, choice: Choice, best_s: float) -> str | None:
        """Why it can't fit, or can't beat a request of `best_s`."""
        spec, _, workload = self.settings(choice)
        if not self._has_costs or self.facts.device != "cpu" or choice.get("gpu_layers") or choice.get("draft_tokens"):
            return None
        work = self._work(spec)
        # A server holds the weights already.
        needs = memory.needs(work, workload)
        if (needed := needs["total"] - spec.is_server * needs["weights"]) > host.available_memory_bytes():
            return f"It needs {size(needed)} of memory, which is not free."
        if workload.threads >= (cores := host.default_threads()) or best_s < _WORTH_A_PROBE_S:
            return None
        # Fewer threads have less arithmetic in proportion, and at best the same bandwidth.
        prefill_s = prices.arithmetic_s(work.prefill(workload), self._here) * cores / workload.threads
        decode_s = prices.floor_s(work.decode(workload), self._here, work.plan.weight_bytes) or 0
        floor_s = prefill_s + (workload.new_tokens - 1) * decode_s
        return f"Its floor, {duration(floor_s)}, is above the best time." if floor_s > best_s else None
