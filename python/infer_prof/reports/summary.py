"""Works out every derived field of a report from its raw ones."""

import copy
import statistics
from collections.abc import Iterable
from typing import Any

from infer_prof.reports import (
    breakdown,
    changes,
    comparison,
    draft_summary,
    floors,
    kv_summary,
    mask_summary,
    metrics,
    stats,
)
from infer_prof.reports.figures import Metric
from infer_prof.reports.schema import (
    Ceilings,
    Change,
    KvSharing,
    Machine,
    Part,
    Phase,
    Prediction,
    ReportData,
    Run,
    Span,
)

_SECTIONS = {"kv": kv_summary, "mask": mask_summary, "draft": draft_summary}
"""The sections that have a module to summarise them."""


def summarise(data: ReportData) -> None:
    """In place. It reads no derived field that it has not just written, so it also rechecks a saved report."""
    _machine(data["machine"])
    for run in data["runs"]:
        _run(run, data["machine"])
    data["comparisons"] = comparison.compare(data["runs"], data["settings"].get("load_noise", 0.0))
    _parts(data)
    _kv_sharing(data)
    if prediction := data.get("prediction"):
        layers = len(data["model"]["layers"]) if data["model"] else 1
        prediction["latency_s"] = statistics.median(prediction["samples"])
        prediction["queries_s"] = 1 / prediction["latency_s"]
        prediction["layer_mean_s"] = statistics.median(prediction["layer_samples"]) / layers
    if diff := data.get("diff"):
        changes.judge(diff)
        data["status"] = "failed" if changes.has_failed(diff) else "ok"
    for section, module in _SECTIONS.items():
        if section in data:
            module.summarise(data)


def raw(data: ReportData) -> ReportData:
    """A copy without the derived fields. In the types below, those are the optional ones."""
    data = copy.deepcopy(data)
    phases = [phase for run in data["runs"] for phase in (run["phases"] or {}).values()]
    pairs = data["diff"]["pairs"] if "diff" in data else []
    holders: list[tuple[Iterable[str], Iterable[Any]]] = [
        (("comparisons", "findings"), [data]),
        (Machine.__optional_keys__, [data["machine"]]),
        (Run.__optional_keys__, data["runs"]),
        (Phase.__optional_keys__, phases),
        (Span.__optional_keys__, [span for phase in phases for span in phase["spans"]]),
        (Part.__optional_keys__, data.get("parts", [])),
        (KvSharing.__optional_keys__, [data.get("kv_sharing") or {}]),
        (Prediction.__optional_keys__, [data.get("prediction", {})]),
        (
            Change.__optional_keys__ - {"reported_s", "noise", "drifts"},
            [change for pair in pairs for change in pair["changes"]],
        ),
        *(holder for section, module in _SECTIONS.items() if section in data for holder in module.derived(data)),
    ]
    for keys, items in holders:
        for item in items:
            for key in keys:
                item.pop(key, None)
    return data


def _machine(machine: Machine) -> None:
    ceilings = floors.ceilings_at(machine, machine["threads"])
    peaks = {kind: max(samples) / 1e9 for kind, samples in ceilings["peak"].items()} if ceilings else {}
    machine["read_gb_s"] = max(ceilings["read"][-1]["samples"]) / 1e9 if ceilings else None
    machine["cache_gb_s"] = floors.read_bytes_s(ceilings, 0) / 1e9 if ceilings else None
    machine["f32_gflop_s"] = peaks.get("f32")
    machine["peak_gflop_s"] = peaks


def _run(run: Run, machine: Machine) -> None:
    repeats = run["repeats"]
    run["metrics"] = {}
    for name, samples in metrics.samples_of(repeats, run["settings"]["batch"]).items():
        run["metrics"][name] = stats.describe(samples) if samples else None
        if not samples:
            run["missing"][name] = run["reason"] or metrics.why_absent(name, repeats)
    run["prompt_tokens"] = statistics.median_low(repeat["prompt_tokens"] for repeat in repeats) if repeats else None
    run["new_tokens"] = statistics.median_low(repeat["new_tokens"] for repeat in repeats) if repeats else None
    requests = run["warmups"] + repeats
    run["cold_ttft_s"] = requests[0]["arrivals_s"][0] if requests and "cold_ttft_s" not in run["missing"] else None
    for name, phase in (run["phases"] or {}).items():
        _phase(phase, floors.ceilings_for(machine, run), run["metrics"][metrics.PHASE_METRICS[name]], run["lap_s"])


def _phase(phase: Phase, ceilings: Ceilings | None, plain: Metric | None, lap_s: float | None) -> None:
    limits = floors.Limits.of(ceilings, phase["working_set_bytes"])
    for span in phase["spans"]:
        span["seconds"] = statistics.fmean(span["samples"])
        floors.set_floor(span, span["seconds"], limits)
    seconds = phase["seconds"] = statistics.fmean(phase["samples"])
    named_s = sum(span["seconds"] for span in phase["spans"] if span["component"] != "other")
    floor_s = phase["floor_s"] = breakdown.floor_of(phase["spans"])
    phase["coverage"] = named_s / seconds
    phase["efficiency"] = floor_s / seconds if floor_s else None
    phase["kernel_efficiency"] = floor_s / named_s if floor_s and named_s else None
    phase["overhead"] = stats.ratio(phase["samples"], plain["samples"], less=1.0) if plain else None
    phase["lap_overhead"] = None if lap_s is None else phase["laps"] * lap_s / seconds


def _parts(data: ReportData) -> None:
    machine, parts = data["machine"], data.get("parts", [])
    largest_cache_bytes = max(machine["cache_bytes"].values(), default=None)
    for part in parts:
        part["seconds"] = statistics.median(part["samples"])
        part["in_cache"] = None if largest_cache_bytes is None else part["working_set_bytes"] <= largest_cache_bytes
        ceilings, set_bytes = floors.ceilings_at(machine, machine["threads"]), part["working_set_bytes"]
        # Others use that cache too, so a probe as large as the part may find no room where the part had found some.
        if ceilings and part["in_cache"]:
            set_bytes = min(set_bytes, ceilings.get("resident_set_bytes", set_bytes))
        floors.set_floor(part, part["seconds"], floors.Limits.of(ceilings, set_bytes))


def _kv_sharing(data: ReportData) -> None:
    sharing, model = data.get("kv_sharing"), data["model"]
    part = next((part for part in data.get("parts", []) if part["name"] == "kv_sharing"), None)
    if not (sharing and model and part):
        return
    # The part is timed on one layer's shapes, and its work grows with the width of the keys and values.
    widths = [layer["kv_heads"] * layer["head_dim"] for layer in model["layers"]]
    shared = [width for width, layer in zip(widths, model["layers"], strict=True) if layer["kv_source"] is not None]
    scale = sum(shared) / widths[part["layer"] or 0]
    sharing["weight_bytes"] = round(scale * ((part["bytes"] or 0) - (part["activation_bytes"] or 0)))
    sharing["seconds"] = scale * part["seconds"]
    # Alone, those weights may sit in a cache. In a real pass they would come from wherever the others do.
    run = data["runs"][0]
    for phase in (run["phases"] or {}).values():
        if limits := floors.Limits.of(floors.ceilings_for(data["machine"], run), phase["working_set_bytes"]):
            sharing["seconds"] = max(sharing["seconds"], sharing["weight_bytes"] / limits.stream_bytes_s)
