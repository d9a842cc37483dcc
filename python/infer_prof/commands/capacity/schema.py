"""The fields of a `capacity` report."""

from typing import Any, Literal

from typing_extensions import NotRequired, TypedDict

from infer_prof.record.schema import Derived, Estimate, Repeat, ReportData

Outcome = Literal["ok", "refused", "cut", "failed", "unfinished", "unsent"]
Cause = Literal["slots", "prefill", "bandwidth", "decode", "queue", "errors", "client"]


class LoadRequest(TypedDict):
    """Its instants are seconds since the window opened, and those of its answer are since it was due."""

    due_s: float
    sent_s: float
    end_s: float
    outcome: Outcome
    error: str | None
    answer: Repeat | None
    cached_tokens: int


class LoadMetric(TypedDict):
    """A percentile is None unless a whole sample lies beyond it."""

    samples: list[float]
    median: float
    mean: float
    std: float | None
    min: float
    max: float
    p25: float | None
    p75: float | None
    p90: float | None
    p95: float | None
    p99: float | None


class Level(TypedDict):
    runtime: str
    users: int | None
    rate: float | None
    window_s: float
    records: list[LoadRequest]
    """Those of the ramp too, which are due before 0."""
    timer_lags_s: list[float]
    client_cpu: float
    """The share of one core that the client took."""
    requests: NotRequired[Derived[int]]
    errors: NotRequired[Derived[int]]
    outcomes: NotRequired[Derived[dict[str, int]]]
    output_tok_s: NotRequired[Derived[float]]
    goodput_req_s: NotRequired[Derived[float]]
    attainment: NotRequired[Derived[Estimate | None]]
    """The share of `requests` that kept every limit."""
    misses: NotRequired[Derived[dict[str, int]]]
    """By limit, of the requests that succeeded."""
    is_saturated: NotRequired[Derived[bool]]
    """Whether the queue was still growing, so that the latencies measure the window's length."""
    meets_slo: NotRequired[Derived[bool]]
    metrics: NotRequired[Derived[dict[str, LoadMetric | None]]]
    missing: NotRequired[Derived[dict[str, str]]]
    most_in_flight: NotRequired[Derived[int]]
    most_decoding: NotRequired[Derived[int]]
    stall_share: NotRequired[Derived[float | None]]
    """Of the time between tokens, what long gaps add just before another request's first token."""
    client_lag_s: NotRequired[Derived[float]]
    """The 99th percentile of how late the client's timers and sends were."""


class LoadedServer(TypedDict):
    runtime: str
    kind: str
    model: str | None
    version: str | None
    settings: dict[str, Any]
    error: str | None
    """Why it got no load, or no more."""
    alone: list[LoadRequest]
    """Requests that had the server to themselves."""
    burst: list[LoadRequest]
    """Short prompts that were sent together, to count the slots."""
    burst_tokens: int
    weight_bytes: int | None
    bandwidth_gb_s: float | None


class ServerCapacity(TypedDict):
    runtime: str
    slots: int | None
    max_users: int | None
    max_rate: float | None
    is_confirmed: bool
    """Whether that level met the SLO twice."""
    cause: Cause | None
    """None if no level missed the SLO."""
    reason: str
    missing: dict[str, str]
    """Field -> why it is null."""


class Data(ReportData):
    servers: list[LoadedServer]
    levels: list[Level]
    capacity: NotRequired[Derived[list[ServerCapacity]]]
