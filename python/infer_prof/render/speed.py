"""End-to-end figures: one run in depth, or several side by side with their ratios."""

from collections.abc import Callable, Iterator

from rich.console import RenderableType
from rich.text import Text

from infer_prof.render import widgets
from infer_prof.render.text import ABSENT, counted, duration, interval, joined, number, percent, size
from infer_prof.reports import names, stats
from infer_prof.reports.figures import Estimate, Metric
from infer_prof.reports.schema import PHASES, ReportData, Run

_ROWS: dict[str, tuple[str, Callable[[float | None], str]]] = {
    "prefill_tok_s": ("prefill tokens/s", number),
    "decode_tok_s": ("decode tokens/s", number),
    "ttft_s": ("TTFT", duration),
    "tpot_s": ("TPOT", duration),
    "itl_s": ("ITL", duration),
    "latency_s": ("latency", duration),
}
_GPU_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "gpu_utilisation": ("GPU busy", lambda share: percent(share, 0)),
    "gpu_memory_bytes": ("GPU memory", size),
    "gpu_power_w": ("GPU power", lambda watts: f"{number(watts)} W"),
}


def work_line(data: ReportData) -> str:
    """What all workloads have in common."""
    runs = [run for run in data["runs"] if run["status"] == "ok"]

    def shared(key: str) -> int:
        values = {run["settings"][key] for run in runs}
        return int(values.pop()) if len(values) == 1 else 0

    return joined(
        counted(shared("prompt_tokens"), "prompt token") if shared("prompt_tokens") else None,
        f"{shared('new_tokens'):,} new" if shared("new_tokens") else None,
        f"depth {shared('depth'):,}" if shared("depth") else None,
        f"batch {shared('batch')}" if shared("batch") > 1 else None,
        counted(data["settings"]["repeat"], "repeat"),
    )


def section(data: ReportData) -> Iterator[RenderableType]:
    if len(data["runs"]) == 1:
        yield from in_depth(data)
    elif any(run["status"] == "ok" for run in data["runs"]):
        yield widgets.heading("Speed", f"{work_line(data)} · median ± std")
        yield from side_by_side(data)
    yield from not_run(data)


def in_depth(data: ReportData) -> Iterator[RenderableType]:
    """The first run."""
    run = data["runs"][0]
    if run["status"] != "ok":
        return
    table = widgets.table("", ">median", ">std", ">min", ">max", ">p95")
    for name, (label, show) in _ROWS.items():
        if metric := run["metrics"][name]:
            rest = (metric["std"], metric["min"], metric["max"], metric["p95"])
            table.add_row(label, Text(show(metric["median"]), style="bold"), *map(show, rest))
    yield widgets.heading("Speed", work_line(data))
    yield table
    yield from (widgets.note(f"No {phase} figures. {cause}") for phase, cause in _absent(run))
    if figures := _other_figures(run):
        yield widgets.note(figures)


def _absent(run: Run) -> Iterator[tuple[str, str]]:
    rates = {phase: f"{phase}_tok_s" for phase in PHASES}
    return ((phase, run["missing"][rate]) for phase, rate in rates.items() if run["metrics"][rate] is None)


def _with_spread(metric: Metric | None) -> Text:
    if metric is None:
        return Text(ABSENT)
    spread = "" if metric["std"] is None else f"±{metric['std'] / metric['mean']:.0%}"
    return Text.assemble((number(metric["median"]), "bold"), (f" {spread:>4}", "dim"))


def _median(run: Run, name: str) -> float | None:
    metric = run["metrics"].get(name)
    return metric["median"] if metric else None


def _other_figures(run: Run) -> str:
    """A server's own rates, a GPU's gauges, and what a KV policy holds."""
    own = ", ".join(
        f"{phase} {number(rate)}" for phase in ("prefill", "decode") if (rate := _median(run, f"server_{phase}_tok_s"))
    )
    gauges = (
        f"{label} {show(value)}"
        for name, (label, show) in _GPU_FIGURES.items()
        if (value := _median(run, name)) is not None
    )
    held_bytes = "kv" in run["settings"] and _median(run, "kv_bytes")
    cache = f"KV cache {size(held_bytes)} at the end" if held_bytes else None
    return joined(f"by the server's own clock: {own} tokens/s" if own else None, *gauges, cache)


def _ratio(estimate: Estimate | None) -> Text:
    if estimate is None:
        return Text(ABSENT)
    style = "" if not stats.differs(estimate, 1.0) else "bold green" if estimate["value"] > 1 else "bold red"
    return Text.assemble((f"{number(estimate['value'])}×", style), (f" ({interval(estimate, number)})", "dim"))


def side_by_side(data: ReportData) -> Iterator[RenderableType]:
    runs = data["runs"]
    done = [(index, run) for index, run in enumerate(runs) if run["status"] == "ok"]
    table = widgets.table("run", ">prefill tok/s", ">decode tok/s", ">TTFT", ">TPOT")
    for index, run in done:
        table.add_row(
            names.title(runs, index),
            *(_with_spread(run["metrics"][name]) for name in ("prefill_tok_s", "decode_tok_s")),
            *(duration(_median(run, name)) for name in ("ttft_s", "tpot_s")),
        )
    yield table
    for index, run in done:
        for phase, cause in _absent(run) if run["settings"]["new_tokens"] > 1 else ():
            yield widgets.note(f"{names.title(runs, index)} has no {phase} rate. {cause}")
        if figures := _other_figures(run):
            yield widgets.note(f"{names.title(runs, index)}, {figures}")

    for baseline in dict.fromkeys(names.short(runs, each["baseline"]) for each in data["comparisons"]):
        table = widgets.table("run", ">prefill", ">decode", "")
        remarks = []
        for each in data["comparisons"]:
            if names.short(runs, each["baseline"]) == baseline:
                ratios = (_ratio(each["ratios"][name]) for name in ("prefill_tok_s", "decode_tok_s"))
                mark = Text("!" if each["unlike"] else "", style="bold yellow")
                table.add_row(names.title(runs, each["run"]), *ratios, mark)
                if each["unlike"]:
                    remarks.append(f"{names.short(runs, each['run'])} differs in {', '.join(each['unlike'])}.")
        yield widgets.heading(f"Speed against {baseline}", "above 1 is faster · 95% interval")
        yield table
        if remarks:
            yield widgets.facts((("!", remark) for remark in dict.fromkeys(remarks)), "bold yellow")


def not_run(data: ReportData) -> Iterator[RenderableType]:
    runs = data["runs"]
    by_reason: dict[tuple[str, str], list[str]] = {}
    for index, run in enumerate(runs):
        if run["status"] != "ok":
            is_whole = all(other["reason"] == run["reason"] for other in runs if other["label"] == run["label"])
            name = names.short(runs, index) if is_whole else names.title(runs, index)
            by_reason.setdefault((run["status"], run["reason"] or ""), []).append(name)
    if by_reason:
        yield widgets.heading("Not measured")
        yield widgets.facts(
            (
                (status, Text.assemble(("; ".join(dict.fromkeys(titles)), "bold"), "\n", reason))
                for (status, reason), titles in by_reason.items()
            ),
            "yellow",
        )
