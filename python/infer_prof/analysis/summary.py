"""Works out the derived fields that every kind of report has."""

import statistics

from infer_prof.analysis import breakdown, comparison, floors, metrics, stats
from infer_prof.record.schema import Ceilings, Machine, Metric, Phase, ReportData, Run


def summarise(data: ReportData) -> None:
    """In place."""
    _machine(data["machine"])
    for run in data["runs"]:
        _run(run, data["machine"])
    data["comparisons"] = comparison.compare(data["runs"], data["settings"].get("load_noise", 0.0))


def _machine(machine: Machine) -> None:
    ceilings = floors.ceilings_at(machine, machine["threads"])
    peaks = {kind: peak / 1e9 for kind, peak in floors.peaks(ceilings).items()} if ceilings else {}
    machine["read_gb_s"] = floors.memory_bytes_s(ceilings) / 1e9 if ceilings else None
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
