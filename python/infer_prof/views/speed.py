"""End-to-end figures: the runs side by side with their ratios, and one run in depth."""

from collections.abc import Callable, Iterator
from typing import Any

from infer_prof.analysis import stats
from infer_prof.analysis.metrics import TITLES
from infer_prof.pages.blocks import Block, Column, Heading, Headlines, Text, TextLike, facts, label, note, styled, table
from infer_prof.pages.text import counted, duration, interval, joined, number, rounded, size
from infer_prof.record import names
from infer_prof.record.schema import PHASES, Estimate, ReportData, Run

_METRICS: dict[str, tuple[str, Callable[[float | None], str]]] = {
    "prefill_tok_s": ("prefill tokens/s", number),
    "decode_tok_s": ("decode tokens/s", number),
    **{name: (title, duration) for name, title in TITLES.items()},
}
_GAUGES: dict[str, tuple[str, Callable[[float], str]]] = {
    "gpu_utilisation": ("GPU busy", rounded),
    "gpu_memory_bytes": ("GPU memory", size),
    "gpu_power_w": ("GPU power", lambda watts: f"{number(watts)} W"),
}
_STATISTICS = ("median", "std", "min", "max", "p95")


def section(data: ReportData) -> Iterator[Block]:
    runs = data["runs"]
    if done := [index for index, run in enumerate(runs) if run["status"] == "ok"]:
        if not names.workload(runs, done[0]):  # A sweep has no one figure.
            yield _headlines(runs[done[0]], names.short(runs, done[0]))
        yield Heading("Speed", f"{_work_line(data, done)} · median ± std")
        yield from _side_by_side(runs, done)
        yield from _ratios(data)
    yield from _not_run(runs)


def _work_line(data: ReportData, done: list[int]) -> str:
    """What all workloads have in common."""

    def shared(key: str) -> int:
        values = {data["runs"][index]["settings"][key] for index in done}
        return int(values.pop()) if len(values) == 1 else 0

    return joined(
        counted(shared("prompt_tokens"), "prompt token") if shared("prompt_tokens") else None,
        f"{shared('new_tokens'):,} new" if shared("new_tokens") else None,
        f"depth {shared('depth'):,}" if shared("depth") else None,
        f"batch {shared('batch')}" if shared("batch") > 1 else None,
        counted(data["settings"]["repeat"], "repeat"),
    )


def statistic(run: Run, name: str, key: str = "median") -> Any:
    metric: Any = run["metrics"].get(name)
    return metric and metric[key]


def _spread(run: Run, name: str) -> str:
    std = statistic(run, name, "std")
    return "" if std is None else f"±{std / statistic(run, name, 'mean'):.0%}"


def _headlines(run: Run, name: str) -> Headlines:
    figures = [
        (show(median), meaning, f"{name} · median {_spread(run, key)}".rstrip())
        for key, (meaning, show) in list(_METRICS.items())[:4]
        if (median := statistic(run, key))
    ]
    return Headlines(figures)


def _side_by_side(runs: list[Run], done: list[int]) -> Iterator[Block]:
    def rate(phase: str) -> Column:
        def with_spread(row: dict[str, Any]) -> TextLike:
            spread = _spread(runs[row["run"]], key)
            return (*styled("bold", number(row[key])), *styled("dim", f" {spread:>4}")) if row[key] else number(None)

        return Column(key := f"{phase}_tok_s", f"{phase} tok/s", of_row=with_spread)

    rows = [
        names.columns(runs, index)
        | {name: statistic(runs[index], name) for name in (*_METRICS, "output_tok_s")}
        | {f"{phase}_tok_s_std": statistic(runs[index], f"{phase}_tok_s", "std") for phase in PHASES}
        | {"peak_memory_bytes": runs[index]["peak_memory_bytes"]}
        for index in done
    ]
    times = Column("ttft_s", "TTFT", duration), Column("tpot_s", "TPOT", duration)
    yield table("speed", rows, _titles(runs), *map(rate, PHASES), *times)
    for index in done:
        run, title = runs[index], names.title(runs, index)
        for phase in PHASES[: 1 + (run["settings"]["new_tokens"] > 1 or len(runs) == 1)]:
            if run["metrics"][f"{phase}_tok_s"] is None:
                yield note(f"{title} has no {phase} rate. {run['missing'][f'{phase}_tok_s']}")
        if figures := _other_figures(run):
            yield note(f"{title}, {figures}")


def _titles(runs: list[Run]) -> Column:
    return label("runtime", "run", lambda row: names.title(runs, row["run"]))


def _other_figures(run: Run) -> str:
    """A server's own rates, a GPU's gauges, and what a KV policy holds."""
    own = [f"{phase} {number(rate)}" for phase in PHASES if (rate := statistic(run, f"server_{phase}_tok_s"))]
    gauges = (
        f"{title} {show(value)}" for key, (title, show) in _GAUGES.items() if (value := statistic(run, key)) is not None
    )
    held_bytes = "kv" in run["settings"] and statistic(run, "kv_bytes")
    cache = f"KV cache {size(held_bytes)} at the end" if held_bytes else None
    return joined(f"by the server's own clock: {', '.join(own)} tokens/s" if own else None, *gauges, cache)


def _ratio(estimate: Estimate) -> Text:
    style = "" if not stats.differs(estimate, 1.0) else "bold green" if estimate["value"] > 1 else "bold red"
    return *styled(style, f"{number(estimate['value'])}×"), *styled("dim", f" ({interval(estimate, number)})")


def _ratios(data: ReportData) -> Iterator[Block]:
    runs = data["runs"]
    baselines = names.grouped(data["comparisons"], lambda each: names.short(runs, each["baseline"]))
    for baseline, group in baselines.items():
        rows: list[dict[str, Any]] = [
            names.columns(runs, each["run"])
            | {"baseline": each["baseline"], "unlike": ", ".join(each["unlike"])}
            | {phase: each["ratios"][f"{phase}_tok_s"] for phase in PHASES}
            for each in group
        ]
        mark = label("unlike", "", lambda row: styled("bold yellow", "!" * bool(row["unlike"])))
        yield Heading(f"Speed against {baseline}", "above 1 is faster · 95% interval")
        yield table("ratios", rows, _titles(runs), *(Column(phase, phase, _ratio) for phase in PHASES), mark)
        if remarks := [f"{names.short(runs, row['run'])} differs in {row['unlike']}." for row in rows if row["unlike"]]:
            yield facts((("!", remark) for remark in dict.fromkeys(remarks)), "bold yellow")


def _not_run(runs: list[Run]) -> Iterator[Block]:
    def name(index: int) -> str:
        is_whole = len({run["reason"] for run in runs if run["label"] == runs[index]["label"]}) == 1
        return names.short(runs, index) if is_whole else names.title(runs, index)

    lost = (index for index, run in enumerate(runs) if run["status"] != "ok")
    if rows := [
        (status, (*styled("bold", "; ".join(dict.fromkeys(map(name, group)))), *styled("", f"\n{reason or ''}")))
        for (status, reason), group in names.grouped(lost, lambda i: (runs[i]["status"], runs[i]["reason"])).items()
    ]:
        yield Heading("Not measured")
        yield facts(rows, "yellow")


def spreads(data: ReportData) -> Iterator[Block]:
    """Every metric of each run."""
    runs = data["runs"]
    columns = [
        Column(key, key, of_row=lambda row, key=key: _METRICS[row["metric"]][1](row[key]))  # type: ignore[misc]
        for key in _STATISTICS
    ]
    for index, run in enumerate(runs):
        if rows := [
            names.columns(runs, index) | {"metric": name} | {key: statistic(run, name, key) for key in _STATISTICS}
            for name in _METRICS
            if run["metrics"][name]
        ]:
            yield Heading("Spread", names.title(runs, index) if len(runs) > 1 else "")
            yield table("metrics", rows, label("metric", "", lambda row: _METRICS[row["metric"]][0]), *columns)
