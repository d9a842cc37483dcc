"""The fields of a `diff` report."""

from typing import Literal

from typing_extensions import NotRequired, TypedDict

from infer_prof.record.schema import Derived, Estimate


class Change(TypedDict):
    scope: Literal["metric", "component", "layer"]
    phase: str | None
    name: str
    peer_group: str | None
    """Parts of one group do like work, so that the machine's drift moves them together."""
    old_samples: list[float]
    new_samples: list[float]
    reported_s: NotRequired[list[float]]
    """The old and the new time, as each report's own page gives it."""
    noise: NotRequired[float]
    """A metric's own, in place of the diff's."""
    drifts: NotRequired[list[float]]
    """The logarithms of how much slower the machine had become, by each ceiling that bears on a metric."""
    share: NotRequired[Derived[float | None]]
    """Of its pass, or of all layers, on the side where that is larger. None for a metric."""
    old_s: NotRequired[Derived[float]]
    new_s: NotRequired[Derived[float]]
    change: NotRequired[Derived[Estimate]]
    """New time / old time − 1."""
    relative: NotRequired[Derived[Estimate | None]]
    """The same, less the change of its peers in the pass."""
    verdict: NotRequired[Derived[Literal["slower", "faster", "same", "unknown"]]]
    fails: NotRequired[Derived[bool]]
    most: NotRequired[Derived[float | None]]
    """A metric's largest slow-down that the samples leave open, at 95% on one side."""


class Pair(TypedDict):
    label: str
    old_run: int
    new_run: int
    workload: NotRequired[dict[str, int | None]]
    """That of the new run."""
    changes: list[Change]


class Held(TypedDict):
    """A figure of `capacity` that must not fall."""

    label: str
    name: str
    """`max_users`, `max_rate`, or `answered`: the share of a level's requests that succeeded."""
    old: float
    new: float


class Side(TypedDict):
    name: str | None
    kind: str
    created: str
    version: str
    commit: str | None


class DiffSection(TypedDict):
    old: Side
    new: Side
    noise: float
    """The standard deviation of a time between processes, as a fraction."""
    fail_above: float | None
    """A fraction."""
    pairs: list[Pair]
    broken: list[str]
    """Runs that succeeded in the old report and failed in the new."""
    uncompared: NotRequired[list[str]]
    """Whatever else one report has and the other lacks, in words."""
    held: NotRequired[list[Held]]
    resolution: NotRequired[float]
    """A metric is only the same if a slow-down of this fraction is ruled out."""
