"""Judges whether a time has changed between two processes.

A machine's speed drifts from one process to the next, which the samples of either can't show, so every interval is
widened by a noise, and a metric's also by what the ceilings moved. That drift moves like work together. So a part is
also set against its peers in the same pass, where the drift cancels and a much smaller change stands out.
"""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Final, TypeAlias

import numpy as np

from infer_prof.analysis import stats
from infer_prof.commands.diff.schema import Change, DiffSection, Held
from infer_prof.record.schema import Estimate

METRICS = ("ttft_s", "tpot_s", "latency_s")
"""The rates are the inverses of these times, so they would only repeat them."""
LARGE_SHARE = 0.05
"""A part below this share of its pass is no peer, and fails no diff."""

# What is left of the noise in a part's time over its peers'.
_PEER_NOISE = 0.2
# A part of a few microseconds also depends on where its buffers happen to lie.
_SMALL_PART_NOISE = 2.0
# The 5% of false alarms that a whole diff may have. The many small parts get little, or they would blunt the rest.
_FALSE_ALARMS = {"metric": 0.02, "large": 0.025, "small": 0.005}
# A pass needs every metric to be within the limit, so testing several needs no correction.
_ONE_SIDED = 0.90
_LEAST_PEERS = 2
# Enough to tell the usual spread. Asking every layer about every other would be slow.
_SPREAD_PEERS = 7
_LARGEST_LOG = 100.0
# Peers that moved by more than this many times the noise have probably changed themselves.
_DRIFT_SPREADS = 2.0

_SIDES: Final = ("new_samples", "old_samples")
_Logs: TypeAlias = list[list[float]]
"""Logarithms of samples, for each of `_SIDES`."""


def change_of(
    scope: Any, phase: str | None, name: str, peers: str | None, times: Iterable[list[float]], shown_s: Iterable[float]
) -> Change:
    """`times` and `shown_s` each have the old side and then the new."""
    old, new = map(list, times)
    return Change(
        scope=scope, phase=phase, name=name, peer_group=peers, old_samples=old, new_samples=new, reported_s=[*shown_s]
    )


def judge(diff: DiffSection) -> None:
    """Writes the derived fields of every change."""
    passes: list[list[Change]] = []
    for pair in diff["pairs"]:
        for change in pair["changes"]:
            change["old_s"], change["new_s"] = (_typical(change[side]) for side in ("old_samples", "new_samples"))
        keys = dict.fromkeys((change["scope"], change["phase"]) for change in pair["changes"])
        passes += [[each for each in pair["changes"] if (each["scope"], each["phase"]) == key] for key in keys]
    for parts in passes:
        old_s, new_s = sum(part["old_s"] for part in parts), sum(part["new_s"] for part in parts)
        for part in parts:
            part["share"] = None if part["scope"] == "metric" else max(part["old_s"] / old_s, part["new_s"] / new_s)
    counts = Counter(_family(change) for parts in passes for change in parts)
    for parts in passes:
        peers = {part["name"]: _peers(part, parts) for part in parts}
        ratios = {part["name"]: _ratios(part, peers[part["name"]]) for part in parts if peers[part["name"]]}
        for part in parts:
            family = _family(part)
            confidence = 1 - _FALSE_ALARMS[family] / counts[family]
            noise = diff["noise"] * (_SMALL_PART_NOISE if family == "small" else 1.0)
            part["change"] = _own_change(part, part.get("noise", noise), confidence)
            part["relative"] = _relative(part, peers[part["name"]], ratios, noise, confidence)
            _decide(part, peers[part["name"]], diff)
            if "resolution" in diff and family == "metric":
                part["most"] = _own_change(part, part.get("noise", noise), _ONE_SIDED)["high"]
                if part["most"] is not None and part["old_samples"] == part["new_samples"]:  # One run, on both sides.
                    part["most"] = 0.0
                if part["verdict"] == "same" and (part["most"] is None or part["most"] >= diff["resolution"]):
                    part["verdict"] = "unknown"
        for part in parts:
            _show_as_reported(part)


def _own_change(change: Change, noise: float, confidence: float) -> Estimate:
    """The machine's drift may explain all that it would, or nothing, so the interval covers both."""
    estimate = _estimate([np.log(change[side]).tolist() for side in _SIDES], noise, confidence)
    low, high, factors = estimate["low"], estimate["high"], [math.exp(-drift) for drift in change.get("drifts", [])]
    if low is not None and high is not None and factors:
        estimate["low"], estimate["high"] = (1 + low) * min(1, *factors) - 1, (1 + high) * max(1, *factors) - 1
    return estimate


def _show_as_reported(change: Change) -> None:
    """The verdict rests on times without stalls. A report's figure may hold one, which the interval then reaches."""
    if "reported_s" in change:
        change["old_s"], change["new_s"] = change["reported_s"]
        own, value = change["change"], change["new_s"] / change["old_s"] - 1
        if own["low"] is not None and own["high"] is not None:
            own["low"], own["high"] = min(own["low"], value), max(own["high"], value)
        own["value"] = value


def _typical(samples: Sequence[float]) -> float:
    return math.exp(stats.trimmed_mean(np.log(samples).tolist()))


def _family(change: Change) -> str:
    return "metric" if change["share"] is None else "large" if change["share"] >= LARGE_SHARE else "small"


def _peers(change: Change, parts: list[Change]) -> list[Change]:
    others = [part for part in parts if part is not change and change["scope"] != "metric"]
    if change["scope"] == "component":
        others = [part for part in others if _family(part) == "large"]
    alike = [part for part in others if part["peer_group"] == change["peer_group"] is not None]
    return alike if len(alike) >= _LEAST_PEERS else others if len(others) >= _LEAST_PEERS else []


def _estimate(logs: _Logs, noise: float, confidence: float, usual_variances: list[float] | None = None) -> Estimate:
    gap = stats.trimmed_difference(logs[0], logs[1], math.sqrt(2) * noise, confidence, usual_variances)
    low, high = (None if end is None else math.expm1(min(end, _LARGEST_LOG)) for end in (gap["low"], gap["high"]))
    return {"value": math.expm1(gap["value"]), "low": low, "high": high}


def _ratios(change: Change, peers: list[Change]) -> _Logs:
    """Its time over its peers' drift, request by request. The median passes over one peer that has changed too."""
    logs = []
    for side in _SIDES:
        drifts = np.median([np.log(peer[side]) - math.log(peer["old_s"]) for peer in peers], axis=0)
        logs.append((np.log(change[side]) - drifts).tolist())
    return logs


def _relative(
    change: Change, peers: list[Change], ratios: dict[str, _Logs], noise: float, confidence: float
) -> Estimate | None:
    if not peers:
        return None
    logs = ratios[change["name"]]
    if min(map(len, logs)) < 2 or not all(peer["peer_group"] == change["peer_group"] is not None for peer in peers):
        return _estimate(logs, noise, confidence)
    theirs = [ratios.get(peer["name"], logs) for peer in peers[:_SPREAD_PEERS]]
    usual = [statistics.median(map(stats.trimmed_variance, side)) for side in zip(*theirs, strict=True)]
    return _estimate(logs, noise * _PEER_NOISE, confidence, usual)


def _decide(change: Change, peers: list[Change], diff: DiffSection) -> None:
    own, relative = change["change"], change["relative"]
    real = own["value"] if stats.differs(own, 0) else None
    if real is None and relative and stats.differs(relative, 0):
        # If the peers moved further than this part did, it may as well be they that changed.
        drift = statistics.median(math.log(peer["new_s"] / peer["old_s"]) for peer in peers)
        if abs(drift) < max(abs(math.log1p(own["value"])), diff["noise"] * _DRIFT_SPREADS):
            real = relative["value"]
    if real is None:
        change["verdict"] = "unknown" if own["low"] is None else "same"
    else:
        change["verdict"] = "slower" if real > 0 else "faster"
    limit = diff["fail_above"]
    change["fails"] = limit is not None and real is not None and real > limit and _family(change) != "small"


def undecided(diff: DiffSection) -> list[Change]:
    """The metrics that are neither shown to be past the limit, nor to be within it."""
    limit = diff["fail_above"]
    if limit is None or "resolution" not in diff:
        return []
    metrics = (each for pair in diff["pairs"] for each in pair["changes"] if each["scope"] == "metric")
    return [
        each
        for each in metrics
        if not each["fails"]
        and (each["most"] is None or each["most"] >= max(limit, diff["resolution"]) or each["change"]["value"] > limit)
    ]


def fallen(diff: DiffSection) -> list[Held]:
    limit = diff["fail_above"]
    return [each for each in diff.get("held", []) if limit is not None and each["new"] < each["old"] * (1 - limit)]


def has_failed(diff: DiffSection) -> bool:
    slower = any(change["fails"] for pair in diff["pairs"] for change in pair["changes"])
    is_open = bool(diff["broken"] or diff.get("uncompared") or undecided(diff) or fallen(diff))
    return slower or (diff["fail_above"] is not None and is_open)
