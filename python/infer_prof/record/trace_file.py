"""Chrome's trace format, which Perfetto and speedscope open: one request of each run, on a track of its own."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from infer_prof.pages.text import printable
from infer_prof.record import names
from infer_prof.record.schema import Event, ReportData, Run

# Both viewers nest slices by their times alone, after adding and rounding floats, and drop or misplace a slice that
# then ends after its parent or its neighbour's start. So each level is drawn this much narrower at both ends.
_INSET_NS = 2
_PID = 1

Track = tuple[str, list[tuple[str, float, float]]]
"""A name, and the name, start and end of each span on it."""


@dataclass
class _Slice:
    name: str
    category: str
    start_s: float
    end_s: float
    args: dict[str, Any]
    children: list["_Slice"] = field(default_factory=list)


def render(data: ReportData, tracks: Sequence[Track] = ()) -> str:
    runs, subject = data["runs"], data["model"] and data["model"]["name"]
    events = [_label("process_name", 0, subject or f"infer-prof {data['kind']}")]
    done = [index for index, run in enumerate(runs) if run["repeats"] or run["events"]]
    for index in done:
        events.append(_label("thread_name", index + 1, names.title(runs, index)))
        phases = _phases(runs[index])
        events += _events(phases, index + 1, 0, round(phases[-1].end_s * 1e9), 0)
    for tid, (name, spans) in enumerate(tracks, len(runs) + 1):
        events.append(_label("thread_name", tid, name))
        slices = [_Slice(title, "request", start_s, end_s, {}) for title, start_s, end_s in spans]
        events += _events(slices, tid, 0, round(slices[-1].end_s * 1e9), 0)
    if not done and not tracks:
        note = printable(f"This {data['kind']} report holds no timed request")
        events.append({"ph": "X", "name": note, "pid": _PID, "tid": 1, "ts": 0, "dur": 0})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}, separators=(",", ":")) + "\n"


def _label(what: str, tid: int, name: str) -> dict[str, Any]:
    # Older versions of speedscope refuse a file in which any event lacks `ts`.
    return {"ph": "M", "name": what, "pid": _PID, "tid": tid, "ts": 0, "args": {"name": printable(name)}}


def _phases(run: Run) -> list[_Slice]:
    """Of the request whose laps were kept, or else of the one with the median latency."""
    if run["events_repeat"] is None:
        request = sorted(run["repeats"], key=lambda each: each["arrivals_s"][-1])[(len(run["repeats"]) - 1) // 2]
    else:
        request = run["instrumented"][run["events_repeat"]]
    laps: dict[int, list[Event]] = defaultdict(list)
    for event in run["events"]:
        laps[event["token"]].append(event)
    # A server may send several tokens at once.
    unit = "token" if len(request["arrivals_s"]) == request["new_tokens"] else "chunk"
    passes = []
    for index, (start_s, end_s) in enumerate(itertools.pairwise([0.0, *request["arrivals_s"]])):
        inner = list(_layers(laps[index]))
        passes.append(_Slice(f"{unit} {index}", "token", start_s, end_s, _work(inner), inner))
    parts = (("prefill", passes[:1]), ("decode", passes[1:]))
    return [_around(name, "phase", part) for name, part in parts if part]


def _layers(laps: list[Event]) -> Iterator[_Slice]:
    for layer, group in itertools.groupby(sorted(laps, key=lambda lap: lap["start"]), lambda lap: lap["layer"]):
        slices = [_component(lap) for lap in group]
        yield from slices if layer is None else [_around(f"layer {layer}", "layer", slices)]


def _component(lap: Event) -> _Slice:
    work = {key: count for key, count in (("flops", lap["flops"]), ("bytes", lap["bytes"])) if count is not None}
    return _Slice(printable(lap["component"]), "component", lap["start"], lap["start"] + lap["duration"], work)


def _around(name: str, category: str, children: list[_Slice]) -> _Slice:
    return _Slice(name, category, children[0].start_s, children[-1].end_s, _work(children), children)


def _work(slices: Sequence[_Slice]) -> dict[str, int]:
    """The sums that are known."""
    known = (key for key in ("flops", "bytes") if slices and all(key in each.args for each in slices))
    return {key: sum(each.args[key] for each in slices) for key in known}


def _events(slices: list[_Slice], tid: int, first_ns: int, last_ns: int, inset_ns: int) -> Iterator[dict[str, Any]]:
    """Each within `first_ns` to `last_ns`, and after the one before it."""
    for each in slices:
        start_ns, end_ns = max(round(each.start_s * 1e9), first_ns), min(round(each.end_s * 1e9), last_ns)
        drawn_ns = end_ns - start_ns - 2 * inset_ns - _INSET_NS
        if drawn_ns <= 0:
            continue
        event = {"ph": "X", "name": each.name, "cat": each.category, "pid": _PID, "tid": tid}
        yield event | {
            "ts": (start_ns + inset_ns) / 1e3,
            "dur": drawn_ns / 1e3,
            **({"args": each.args} if each.args else {}),
        }
        yield from _events(each.children, tid, start_ns, end_ns, inset_ns + _INSET_NS)
        first_ns = end_ns
