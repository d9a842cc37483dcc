"""The time of one operation: by a calibration on this machine, or by constants fitted to others' measurements."""

import functools
import json
import math
import statistics
from abc import ABC, abstractmethod
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple

from infer_prof.analysis import floors
from infer_prof.prediction import devices
from infer_prof.prediction.calibration import Price, units
from infer_prof.prediction.devices import Device
from infer_prof.prediction.work import FLOATS, SMALL, Group, Op
from infer_prof.record.predictions import Basis
from infer_prof.record.schema import Ceilings

# Nine in ten times lie within this factor of the prediction: see docs/predict.md.
_CALIBRATED_SPREAD = 1.4
_CPU_FLOP_S = 1e12


class Prices(ABC):
    basis: Basis

    @abstractmethod
    def seconds(self, op: Op) -> float | None:
        """None if it needs a peak that is not known."""

    @abstractmethod
    def spread(self, phase: str) -> tuple[float, float]:
        """The least and the most time, as factors."""


@functools.cache
def fitted() -> dict[str, Any]:
    """What `benches/fit_devices.py` wrote."""
    return dict(json.loads(resources.files(__package__).joinpath("fitted.json").read_bytes()))


def read_bytes_s(device: Device) -> float:
    """What a loop that only reads would get. Of a nominal figure, that is taken to be what the best weights get."""
    if device.ceilings:
        return floors.memory_bytes_s(device.ceilings)
    assert device.bandwidth_gb_s
    return float(1e9 * device.bandwidth_gb_s * fitted()["kinds"][device.kind]["constants"]["read_share"])


def _peak(device: Device, kind: str) -> float | None:
    if device.ceilings:
        return max(device.ceilings["peak"].get(kind) or device.ceilings["peak"]["f32"])
    return device.tflop_s and 1e12 * device.tflop_s


@dataclass
class Calibrated(Prices):
    prices: dict[Group, Price]
    ceilings: Ceilings
    """Of this machine."""
    device: Device

    def __post_init__(self) -> None:
        self.basis = "calibrated" if self.device.is_here else "scaled"
        self._here = Device("", "cpu", ceilings=self.ceilings)

    def seconds(self, op: Op) -> float | None:
        (first, more), price = units(op), self.prices[op.group]
        # A nominal peak is that of floats.
        kind = op.kind if self.device.ceilings else "f32"
        here, there = _peak(self._here, kind), _peak(self.device, kind)
        reading = read_bytes_s(self._here) / read_bytes_s(self.device)
        if not (here and there) and more:
            return None
        computing = here / there if here and there else reading
        if op.component == "attention":  # Its probe's keys stay in a cache.
            arithmetic_s = computing * (first * price.first_s + more * price.more_s)
            return arithmetic_s + op.stored_bytes / read_bytes_s(self.device)
        return first * price.first_s * (1 if op.group == SMALL else reading) + more * price.more_s * computing

    def spread(self, phase: str) -> tuple[float, float]:
        if self.device.is_here:
            return 1 / _CALIBRATED_SPREAD, _CALIBRATED_SPREAD
        low, high = fitted()["kinds"]["cpu"]["spread"][phase]
        return min(low, 1 / _CALIBRATED_SPREAD), max(high, _CALIBRATED_SPREAD)


class Constants(NamedTuple):
    """llama.cpp on one kind of device."""

    read_share: float
    """Of the nominal bandwidth, for weights."""
    kv_share: float
    """The same for keys and values."""
    call_s: float
    """For each operation."""
    step_share: float
    score_share: float
    """Of the peak, for a step's quantised products and for its attention. These add to its reading."""
    float_share: float
    quantised_share: float
    expert_share: float
    attention_share: float
    """Of the peak, in a pass of many tokens."""


def _step_peak(device: Device) -> float:
    """No CPU has a nominal peak, so all are fitted as one. A GPU without one is like others of its bandwidth."""
    if device.kind == "cpu":
        return _CPU_FLOP_S
    return 1e12 * (device.tflop_s or _usual_ratio(device.kind) * (device.bandwidth_gb_s or 0))


@functools.cache
def _usual_ratio(kind: str) -> float:
    rows = (row for row in devices.table().values() if row["kind"] == kind and row["tflop_s"])
    return statistics.median(float(row["tflop_s"]) / float(row["bandwidth_gb_s"]) for row in rows)


@dataclass
class Published(Prices):
    device: Device
    constants: Constants
    flop_s: float | None
    basis: Basis = "published"

    @classmethod
    def of(cls, device: Device) -> "Published":
        """A device whose prefill was published has the peak that explains it."""
        flop_s = None if device.has_given_peak else fitted()["flop_s"].get(device.title)
        constants = Constants(**fitted()["kinds"][device.kind]["constants"])
        return cls(device, constants, flop_s or (None if device.kind == "cpu" else _peak(device, "f16")))

    def seconds(self, op: Op) -> float | None:
        own, nominal = self.constants, self.device.bandwidth_gb_s
        bytes_s = 1e9 * nominal if nominal else read_bytes_s(self.device) / own.read_share
        is_quantised = op.is_product and op.group.dtype not in FLOATS
        step_s = op.calls * own.call_s + op.stored_bytes / bytes_s / (
            own.kv_share if op.component == "attention" else own.read_share
        )
        if is_quantised or op.component == "attention":
            share = own.step_share if is_quantised else own.score_share
            step_s += (op.flops - op.more_flops) / (share * _step_peak(self.device))
        if not op.more_flops or op.group == SMALL:
            return step_s
        share = own.attention_share if not op.is_product else own.quantised_share if is_quantised else own.float_share
        share = own.expert_share if op.group.work == "experts" else share
        return None if self.flop_s is None else step_s + op.more_flops / (share * self.flop_s)

    def spread(self, phase: str) -> tuple[float, float]:
        low, high = fitted()["kinds"][self.device.kind]["spread"][phase]
        return low, high


def floor_s(ops: list[Op], device: Device, working_set_bytes: int) -> float | None:
    """A nominal peak bounds no integer product, so a device of the table has a floor by its bandwidth alone."""
    if (limits := floors.Limits.of(device.ceilings, working_set_bytes)) is None:
        return device.bandwidth_gb_s and sum(op.stored_bytes for op in ops) / device.bandwidth_gb_s / 1e9
    return sum(
        max(
            op.stored_bytes / limits.stream_bytes_s,
            op.activation_bytes / limits.cache_bytes_s,
            op.flops / limits.flop_s.get(op.kind, math.inf),
        )
        for op in ops
    )


def arithmetic_s(ops: list[Op], device: Device) -> float:
    """At the peaks of a measured machine."""
    return sum(op.flops / (_peak(device, op.kind) or math.inf) for op in ops)
