"""A level's figures, from its requests."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, cast

import numpy as np

from infer_prof.analysis import metrics, stats
from infer_prof.commands.capacity.schema import Level, LoadMetric, LoadRequest
from infer_prof.record.schema import Estimate, Repeat

METRICS = tuple(metrics.TITLES)
ATTAINMENT = 0.95
_LEAST_SAMPLES = {"p25": 4, "p75": 4, "p90": 10, "p95": 20, "p99": 100}
_LONG_GAP_STEPS = 3
_Z = 1.959964


def answers(records: Iterable[LoadRequest]) -> list[Repeat]:
    return [record["answer"] for record in records if record["answer"]]


def measured(level: Level) -> list[LoadRequest]:
    """Those that were due in the window. A user who waited through all of it, as at a stalled server, counts too."""
    outlasting_s = level["window_s"] if level["users"] else math.inf
    return [each for each in level["records"] if each["due_s"] >= 0 or each["end_s"] > outlasting_s]


def felt(answer: Repeat) -> dict[str, float]:
    """What the limits are held against: what the user saw, also where tokens came in bursts."""
    times_s = answer["arrivals_s"]
    tpot_s = (times_s[-1] - times_s[0]) / max(answer.get("decoded_tokens", answer["new_tokens"] - 1), 1)
    return {"ttft": times_s[0], "tpot": tpot_s, "itl": np.diff(times_s).max(initial=0.0), "latency": times_s[-1]}


def usual(records: Iterable[LoadRequest], name: str) -> float:
    """The median of one of those."""
    return float(np.median([felt(answer)[name] for answer in answers(records)] or [0.0]))


def missed(record: LoadRequest, slo: Mapping[str, float]) -> list[str]:
    seen = felt(record["answer"]) if record["answer"] else {}
    return [name for name, limit in slo.items() if seen.get(name, 0) > limit]


def tokens_s(record: LoadRequest) -> Any:
    """When each chunk came, since the window opened."""
    return record["due_s"] + np.array(record["answer"]["arrivals_s"] if record["answer"] else [])


def _most_at_once(spans: Iterable[tuple[float, float]]) -> int:
    steps = sorted(step for start, end in spans for step in ((start, 1), (end, -1)))
    return int(np.cumsum([change for _, change in steps]).max(initial=0))


def most_decoding(records: Iterable[LoadRequest]) -> int:
    """Between their first token and their last but one. The last may be stamped after the successor's first."""
    return _most_at_once((at_s[0], at_s[max(len(at_s) - 2, 1)]) for at_s in map(tokens_s, records) if len(at_s) > 1)


def in_flight(records: Iterable[LoadRequest], at_s: Any) -> Any:
    """Just before each instant."""
    dues_s, ends_s = np.sort(np.reshape([(each["due_s"], each["end_s"]) for each in records], (-1, 2)), axis=0).T
    return np.searchsorted(dues_s, at_s) - np.searchsorted(ends_s, at_s)


def _metric(samples: list[float]) -> LoadMetric:
    unsupported = {name: None for name, least in _LEAST_SAMPLES.items() if len(samples) < least}
    return cast(LoadMetric, {**stats.describe(samples), **unsupported})


def _wilson(good: int, count: int) -> Estimate:
    middle = (good + _Z**2 / 2) / (count + _Z**2)
    margin = _Z * math.sqrt(good * (count - good) / count + _Z**2 / 4) / (count + _Z**2)
    return {"value": good / count, "low": max(middle - margin, 0.0), "high": min(middle + margin, 1.0)}


def _stall_share(level: Level, prefill_s: float) -> float | None:
    streams = [times_s for times_s in map(tokens_s, level["records"]) if len(times_s)]
    starts_s, ends_s = (np.concatenate([[], *(each[cut] for each in streams)]) for cut in (np.s_[:-1], np.s_[1:]))
    firsts_s = np.sort([each[0] for each in streams])
    # Later prefills are those of requests that are not on record.
    is_within = (ends_s >= 0) & (starts_s < firsts_s.max(initial=level["window_s"]))
    starts_s, ends_s = starts_s[is_within], ends_s[is_within]
    if not (gaps_s := ends_s - starts_s).sum():
        return None
    step_s = np.percentile(gaps_s, 25)
    meets_prefill = np.searchsorted(firsts_s, ends_s + prefill_s) > np.searchsorted(firsts_s, starts_s, "right")
    return float((gaps_s - step_s)[meets_prefill & (gaps_s > _LONG_GAP_STEPS * step_s)].sum() / gaps_s.sum())


def _is_saturated(level: Level) -> bool:
    """The backlog grew by a tenth of the arrivals, and by more than chance would make it."""
    before, after = in_flight(level["records"], [0, level["window_s"]])
    return bool(level["rate"] and after - before > max(0.1 * level["requests"], 3 * math.sqrt(before + 2)))


def summarise(level: Level, slo: Mapping[str, float], alone: list[LoadRequest]) -> None:
    records, window_s, own = level["records"], level["window_s"], measured(level)
    done, good = answers(own), [each for each in own if each["answer"] and not missed(each, slo)]
    level["requests"], level["errors"] = len(own), len(own) - len(done)
    level["outcomes"] = dict(Counter(str(each["outcome"]) for each in own))
    tokens = (
        each["answer"]["new_tokens"] * np.mean((at_s >= 0) & (at_s < window_s))
        for each in records
        if each["answer"] and len(at_s := tokens_s(each))
    )
    level["output_tok_s"] = float(sum(tokens) / window_s)
    level["goodput_req_s"] = sum(each["due_s"] >= 0 for each in good) / window_s
    level["attainment"] = _wilson(len(good), len(own)) if own else None
    level["misses"] = dict.fromkeys(slo, 0) | Counter(name for each in own for name in missed(each, slo))
    level["is_saturated"] = _is_saturated(level)
    level["meets_slo"] = bool(own) and len(good) / len(own) >= ATTAINMENT and not level["is_saturated"]

    samples = metrics.samples_of(done, 1)
    level["metrics"] = {name: _metric(samples[name]) if samples[name] else None for name in METRICS}
    absent = (name for name in METRICS if not samples[name])
    level["missing"] = {name: metrics.why_absent(name, done) if done else "No request succeeded." for name in absent}
    level["most_in_flight"] = _most_at_once((each["due_s"], each["end_s"]) for each in records)
    level["most_decoding"] = most_decoding(records)
    level["stall_share"] = _stall_share(level, usual(alone, "ttft"))
    lags_s = (level["timer_lags_s"], [each["sent_s"] - each["due_s"] for each in records])
    level["client_lag_s"] = max(float(np.percentile(each or [0.0], 99)) for each in lags_s)
