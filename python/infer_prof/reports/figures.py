"""The summaries of samples that every kind of report is made of."""

from typing_extensions import TypedDict


class Metric(TypedDict):
    samples: list[float]
    median: float
    mean: float
    std: float | None
    """None for a single sample."""
    min: float
    max: float
    p25: float
    p75: float
    p90: float
    p95: float
    p99: float


class Estimate(TypedDict):
    """A value with its 95% confidence interval, which is None with fewer than two samples a side."""

    value: float
    low: float | None
    high: float | None
