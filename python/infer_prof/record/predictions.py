"""A prediction, as reports hold it."""

from typing import Any, Literal

from typing_extensions import NotRequired, TypedDict

from infer_prof.record.schema import Estimate

DOES_NOT_FIT = "It does not fit."
CURVE_PROMPT_TOKENS = 512
Basis = Literal["calibrated", "scaled", "published"]
"""A calibration on this machine; the same, scaled by another CPU's ceilings; or a fit to others' measurements."""


class Memory(TypedDict):
    weights: int
    kv: int
    """With recurrent states, and before a KV policy acts."""
    scratch: int
    total: int


class PredictedComponent(TypedDict):
    component: str
    seconds: Estimate
    flops: int
    bytes: int


class PredictedPhase(TypedDict):
    """The whole prompt, or one step."""

    seconds: Estimate
    floor_s: float | None
    components: list[PredictedComponent]
    """The slowest first."""


class CurvePoint(TypedDict):
    depth: int
    prefill_tok_s: Estimate | None
    decode_tok_s: Estimate | None


class Measured(TypedDict):
    """The samples of `--check`."""

    prefill_tok_s: list[float]
    decode_tok_s: list[float]
    peak_memory_bytes: int | None
    """Without the tables that only random weights keep in memory."""


class SpeedPrediction(TypedDict):
    device: str
    device_title: str
    """Without the figures that were given after it."""
    runtime: str
    weights: str
    settings: dict[str, Any]
    basis: Basis | None
    fits: bool | None
    """In the device's own memory."""
    capacity_bytes: int | None
    max_context: int | None
    memory_bytes: Memory
    gpu_share: float | None
    """Of the weights, if they are split between a GPU and the CPU."""
    prefill_tok_s: Estimate | None
    decode_tok_s: Estimate | None
    phases: dict[str, PredictedPhase]
    curve: list[CurvePoint]
    notes: list[str]
    missing: dict[str, str]
    """Field -> why it is null."""
    measured: NotRequired[Measured | None]


class Diagnosis(TypedDict):
    """What a server's run is set against."""

    run: int
    predicted: SpeedPrediction | None
    smaller: SpeedPrediction | None
    """The same in Q4_K_M, if that is much smaller."""
    reason: str | None
    """Why there is no prediction."""
