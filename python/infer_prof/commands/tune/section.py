"""The fields of a `tune` report."""

from typing import Literal

from typing_extensions import NotRequired, TypedDict

from infer_prof.analysis import stats
from infer_prof.record import names
from infer_prof.record.schema import Derived, Estimate, ReportData


class Trial(TypedDict):
    runtime: str
    threads: int | None
    """None where a server kept its own default."""
    status: Literal["ok", "dropped", "failed"]
    """The cost model or the limit on the loss drops a trial."""
    reason: str | None
    latency_s: list[float]
    """Of whole requests."""
    loss: float | None
    """By how many percent the perplexity rose, for a setting that changes the output."""


class Confirmation(TypedDict):
    """Fresh requests of the start and of the best trial, in turns."""

    trial: int
    start_s: list[float]
    best_s: list[float]


class Tuning(TypedDict):
    runtime: str
    threads: int | None
    """The best trial's, if it was confirmed, and otherwise the start's."""
    lines: list[str]
    """The one for a shell, or those of a Modelfile."""
    trials: list[Trial]
    """The first is the start."""
    confirmation: Confirmation | None
    command: NotRequired[Derived[str]]
    """The lines as one text."""
    speedup: NotRequired[Derived[Estimate]]
    """Of what is advised, so exactly 1 if that is the start."""
    tried_speedup: NotRequired[Derived[Estimate | None]]
    """Of the best trial, whether it is advised or not."""


class Data(ReportData):
    tune: Tuning


def title(runtime: str, threads: int | None) -> str:
    return names.without_folders(runtime) + (f" -t {threads}" if threads else "")


def tried_speedup(confirmation: Confirmation | None, load_noise: float) -> Estimate | None:
    if confirmation is None or not (confirmation["start_s"] and confirmation["best_s"]):
        return None
    return stats.ratio(confirmation["start_s"], confirmation["best_s"], noise=load_noise)


def is_gain(speedup: Estimate | None) -> bool:
    return speedup is not None and (speedup["low"] or 0) > 1


def summarise(data: Data) -> None:
    tune = data["tune"]
    tune["command"] = "\n".join(tune["lines"])
    tried = tune["tried_speedup"] = tried_speedup(tune["confirmation"], data["settings"]["load_noise"])
    tune["speedup"] = tried.copy() if tried and is_gain(tried) else Estimate(value=1.0, low=1.0, high=1.0)
