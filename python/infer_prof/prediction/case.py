"""One model, runtime and device: where the weights go, and what the times add up to."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from infer_prof import defaults
from infer_prof.analysis import retest
from infer_prof.pages.text import size
from infer_prof.prediction import memory, prices
from infer_prof.prediction.devices import Device
from infer_prof.prediction.prices import Calibrated, Prices
from infer_prof.prediction.work import SMALL, Group, Op, Work
from infer_prof.record.predictions import CURVE_PROMPT_TOKENS, CurvePoint, Memory, PredictedComponent, PredictedPhase
from infer_prof.record.schema import PHASES, Estimate
from infer_prof.runtimes.protocol import Workload

_CURVE_DEPTHS = (0, *(1 << power for power in range(10, 21)))
# llama.cpp sends a pass of so many tokens to the GPU with its weights, over PCIe: 4.0 x8 or 3.0 x16 is taken.
_SENT_FROM_TOKENS, _PCIE_BYTES_S = 32, 16e9


def _estimate(times_s: NDArray[np.float64]) -> Estimate:
    low, value, high = times_s.tolist()
    return {"value": value, "low": low, "high": high}


def rate(name: str, phase: PredictedPhase | None, workload: Workload) -> Estimate | None:
    if phase is None:
        return None
    tokens, seconds = workload.batch * (workload.prompt_tokens if name == "prefill" else 1), phase["seconds"]
    return _estimate(tokens / np.array([seconds["high"], seconds["value"], seconds["low"]]))


@dataclass
class Case:
    here: Callable[[], Device]
    """With its ceilings, which are probed when it is first asked for."""
    prices_on: Callable[[Device], Prices]
    work: Work
    device: Device
    prices: Prices | None

    @cached_property
    def _host(self) -> Device:
        return self.device.host or self.here()

    @cached_property
    def _expert_bytes(self) -> float:
        return min(memory.expert_bytes(self.work), self.work.plan.weight_bytes)

    def memory(self, workload: Workload, *, with_copies: bool = True) -> Memory:
        start, copied = 0.0, 0.0
        if isinstance(self.prices, Calibrated):
            own = self.prices.prices
            start = own[SMALL].peak_bytes
            for name, size_bytes in self.work.plan.weight_types.items() if with_copies else ():
                price = own.get(Group("experts", name)) or own.get(Group("matrices", name))
                copied += size_bytes * (price.copies - 1) if price else 0
        return memory.needs(self.work, workload, on_gpu=self.device.kind != "cpu", copied=copied, start=start)

    def fits(self, workload: Workload) -> bool | None:
        """A second copy of the weights is the mapped file, which the system can drop."""
        capacity = self.device.capacity_bytes
        return None if capacity is None else self.memory(workload, with_copies=False)["total"] <= capacity

    def longest_context(self, workload: Workload) -> int:
        return memory.longest_context(self.work, workload, lambda each: bool(self.fits(each)))

    def gpu_shares(self, workload: Workload) -> tuple[float, float] | None:
        """What the device holds of all but the experts, and of those. They leave it first. None if nothing has room."""
        if self.fits(workload) is not False:
            return 1.0, 1.0
        needs, capacity = self.memory(workload), self.device.capacity_bytes or 0
        over = needs["total"] - capacity
        if not (self.prices and self.device.has_own_memory) or needs["scratch"] > capacity:
            return None
        if (room := self._host.capacity_bytes) is not None and over > room:
            return None
        others = needs["weights"] + needs["kv"] - self._expert_bytes
        return min(1 - (over - self._expert_bytes) / others, 1), max(1 - over / (self._expert_bytes or 1), 0)

    def weight_share(self, shares: tuple[float, float]) -> float:
        experts = self._expert_bytes / self.work.plan.weight_bytes
        return shares[0] * (1 - experts) + shares[1] * experts

    def _times_s(
        self, name: str, op: Op, workload: Workload, shares: tuple[float, float]
    ) -> NDArray[np.float64] | None:
        """The least, the likeliest and the most."""

        def on(own: Prices, part: Op) -> NDArray[np.float64] | None:
            seconds, (low, high) = own.seconds(part), own.spread(name)
            return None if seconds is None else seconds * np.array([low, 1, high])

        assert self.prices
        share, whole = shares[op.group.work == "experts"], on(self.prices, op)
        if share == 1 or whole is None:
            return whole
        if name == "prefill" and min(workload.prompt_tokens, self.work.chunk) >= _SENT_FROM_TOKENS:
            return np.asarray(whole + (1 - share) * op.stored_bytes / _PCIE_BYTES_S * np.array([0.5, 1, 2]))
        rest = on(self._host_prices, op)
        return None if rest is None else share * whole + (1 - share) * rest

    @cached_property
    def _host_prices(self) -> Prices:
        return self.prices_on(self._host)

    def phase(self, name: str, workload: Workload) -> PredictedPhase | None:
        if (shares := self.gpu_shares(workload)) is None:
            return None
        ops: list[Op] = getattr(self.work, name)(workload)
        sums: dict[str, NDArray[np.float64]] = defaultdict(lambda: np.zeros(5))
        for op in ops:
            if (times_s := self._times_s(name, op, workload, shares)) is None:
                return None
            sums[op.component] += [*times_s, op.flops, op.stored_bytes + op.activation_bytes]
        components = [
            PredictedComponent(component=key, seconds=_estimate(each[:3]), flops=round(each[3]), bytes=round(each[4]))
            for key, each in sorted(sums.items(), key=lambda item: -item[1][1])
        ]
        device = self.here() if self.device.is_here else self.device
        floor_s = prices.floor_s(ops, device, self.work.plan.weight_bytes) if shares == (1, 1) else None
        total_s = np.sum(list(sums.values()), axis=0)[:3]
        total_s[0] = min(max(total_s[0], floor_s or 0), total_s[1])
        return {"seconds": _estimate(total_s), "floor_s": floor_s, "components": components}

    def curve(self, workload: Workload) -> Iterator[CurvePoint]:
        base = replace(workload, prompt_tokens=min(workload.prompt_tokens, CURVE_PROMPT_TOKENS))
        deepest = self.work.spec.context_length - base.prompt_tokens - base.new_tokens
        is_split = self.fits(workload) is False
        for depth in sorted({min(depth, max(deepest, 0)) for depth in _CURVE_DEPTHS}):
            at = replace(base, depth=depth)
            if (self.fits(at) is False and not is_split) or self.gpu_shares(at) is None:
                return
            prefill, decode = (rate(name, self.phase(name, at), at) for name in PHASES)
            yield {"depth": depth, "prefill_tok_s": prefill, "decode_tok_s": decode}

    def notes(self, workload: Workload) -> Iterator[str]:
        if self.work.runtime.is_server:
            shares_kv = self.work.name == "ollama" and any(
                each.kv_source is not None for each in self.work.spec.attentions
            )
            older = " Ollama before 0.30 runs the KV-shared layers in full, so its prefill is slower." * shares_kv
            yield f"It is predicted as llama.cpp.{older}"
        if self.device.kind == "cuda" and self.device.has_given_peak:
            yield "tflop_s is taken as FP16 with FP16 sums, which for a GeForce is twice its rate with FP32 sums."
        if self.work.policy and self.work.policy.name != "none":
            yield "A KV policy acts after the prompt, so it does not lower the peak memory."
        if self.fits(workload) is False:
            over = self.memory(workload, with_copies=False)["total"] - (self.device.capacity_bytes or 0)
            remedies = " Or use ".join(self._remedies(workload)) or "a smaller model or file."
            yield f"It needs {size(over)} more memory. Use {remedies}"

    def _remedies(self, workload: Workload) -> Iterator[str]:
        """What to use."""
        own_bytes, source = self.work.plan.weight_bytes, self.work.source
        others = [replace(self, work=self.work.converted(each)) for each in defaults.SMALLER_WEIGHT_TYPES]
        smaller = [case for case in others if case.work.plan.weight_bytes < own_bytes and self.work.name != "torch"]
        if case := next((case for case in smaller if case.fits(workload)), None):
            where = retest.where_to_get(source.argument, source.format == "gguf", case.work.weight_type)
            most = case.longest_context(workload)
            yield f"{case.work.weights}, which fits with a context of up to {most:,}. {where}".rstrip()
        if longest := self.longest_context(workload):
            yield f"a context of up to {longest:,} tokens."
        elif case is None and smaller and (longest := smaller[-1].longest_context(workload)):
            yield f"{smaller[-1].work.weights} and a context of up to {longest:,} tokens."
