"""Time by component and by layer: one run against the ceilings, or several runtimes against each other."""

from collections.abc import Iterator
from typing import Any

from infer_prof.analysis import breakdown, stats
from infer_prof.analysis.metrics import PASSES, PHASE_METRICS
from infer_prof.pages.blocks import Block, Column, Heading, Text, bars, details, facts, label, note, styled, table, text
from infer_prof.pages.text import ABSENT, duration, joined, number, percent, rounded, signed, with_interval
from infer_prof.record import names
from infer_prof.record.schema import PHASES, Comparison, Phase, ReportData, Run

_FIRST_COMPONENTS = 5
_RUNS_IN_A_TABLE = 3
_EXPLAINED_SHARE = 0.8
_MOST_EXPLANATIONS = 4
_REAL_SHARE = 0.7


def of_peak(efficiency: float) -> Text:
    return styled("magenta" if efficiency > 1.05 else "green" if efficiency >= 0.7 else "", rounded(efficiency))


def _phases(run: Run) -> dict[str, Phase]:
    return run["phases"] or {}


def section(data: ReportData) -> Iterator[Block]:
    """The answer is about the last workload, as the findings are."""
    runs = data["runs"]
    workloads = list(names.grouped(breakdown.timed(runs, "prefill"), lambda index: runs[index]["point"]).values())
    for indices in workloads:
        if indices is workloads[-1] and len(indices) == 1:
            yield from _both_phases(data, indices[0])
        for phase in PHASES:
            timed = [index for index in indices if phase in _phases(runs[index])]
            if len(timed) == 1:
                yield from details(_against_ceilings(data, timed[0], phase))
            elif timed:
                blocks = _by_runtime(data, timed, phase)
                yield from (
                    blocks if indices is workloads[-1] and phase == _last_phase(runs, indices) else details(blocks)
                )
        yield from details(_layers(data, indices), *(_summary(data, index) for index in indices))


def _last_phase(runs: list[Run], indices: list[int]) -> str:
    return "decode" if all("decode" in _phases(runs[index]) for index in indices) else "prefill"


def _owner(runs: list[Run], index: int) -> str:
    return names.title(runs, index) if len({run["label"] for run in runs}) > 1 else names.workload(runs, index)


def _both_phases(data: ReportData, index: int) -> Iterator[Block]:
    run, columns = data["runs"][index], [label("component")]
    rows: dict[str, dict[str, Any]] = {}
    total, tops = {"component": "total"}, []
    for name, phase in _phases(run).items():
        own, keys = breakdown.by_component(phase, run["fused"]), ("seconds", "share", "efficiency")
        for row in own:
            merged = rows.setdefault(
                row["component"], names.columns(data["runs"], index) | {"component": row["component"]}
            )
            merged |= {f"{name}_{key}": row[key] for key in keys}
        whole = breakdown.totals(phase["spans"], phase)
        total |= {f"{name}_{key}": whole[key] for key in keys}
        bound = f" ({own[0]['bound']})" if own[0]["bound"] else ""
        tops.append(f"{own[0]['component']} in {name}{bound}")
        columns += [Column(f"{name}_seconds", name, duration), Column(f"{name}_share", "share", rounded)]
        columns += [Column(f"{name}_efficiency", "% of peak", of_peak)] * any(row["efficiency"] for row in own)
    ranked = sorted(rows.values(), key=lambda row: -max(row.get(f"{name}_share", 0) for name in PHASES))
    yield Heading("Time by component", joined(_owner(data["runs"], index), "the whole prompt, and one token"))
    yield table("time", ranked, *columns, totals=[total], first=_FIRST_COMPONENTS)
    yield note(f"The bottleneck is {', '.join(tops)}.", "")


def _against_ceilings(data: ReportData, index: int, name: str) -> Iterator[Block]:
    phase, rows = _phases(data["runs"][index])[name], breakdown.component_records(data, index, name)
    work = [Column("gb_s", "GB/s", number), Column("gflop_s", "GFLOP/s", number), label("bound")]
    yield Heading(f"{name.capitalize()} by component", joined(_owner(data["runs"], index), PASSES[name]))
    yield table(
        "components",
        rows,
        label("component", of_row=lambda row: row["component"] + "*" * bool(row.get("fused"))),
        *(Column("seconds", "time", duration), Column("share", "share", percent), bars("share", 8)),
        *[*work, Column("efficiency", "% of peak", of_peak)] * any(row["bytes"] for row in rows),
        totals=[{"component": "total", **breakdown.totals(phase["spans"], phase)}],
    )
    if fused := [f"{row['component']} includes {' and '.join(row['fused'])}" for row in rows if row["fused"]]:
        yield note(f"* Fused: {'; '.join(fused)}.")


def _by_runtime(data: ReportData, timed: list[int], name: str) -> Iterator[Block]:
    runs = data["runs"]

    def column(index: int) -> Column:
        def cell(row: dict[str, Any]) -> Text:
            if row.get(key) is None:
                owner = runs[index]["fused"].get(row["component"])
                return text(f"in {owner}" if owner else ABSENT, " " * 5)
            share = rounded(row[f"{key} share"]) if f"{key} share" in row else ""
            return text(
                (signed if row["component"] == "overhead" else duration)(row[key]), styled("dim", f"{share:>5}")
            )

        return Column(key := str(index), names.short(runs, index), of_row=cell)

    yield Heading(f"{name.capitalize()} by component", joined(names.workload(runs, timed[0]), PASSES[name]))
    for indices in (timed[first : first + _RUNS_IN_A_TABLE] for first in range(0, len(timed), _RUNS_IN_A_TABLE)):
        records = [row for index in indices for row in breakdown.component_records(data, index, name)]
        rows: dict[str, dict[str, Any]] = {}
        for record in sorted(records, key=lambda record: -record["share"]):
            row = rows.setdefault(record["component"], {"component": record["component"]})
            row |= {str(record["run"]): record["seconds"], f"{record['run']} share": record["share"]}
        totals: list[dict[str, Any]] = [{"component": each} for each in ("instrumented", "overhead", "plain total")]
        for index in indices:
            phase, plain = _phases(runs[index])[name], runs[index]["metrics"][PHASE_METRICS[name]]
            figures = phase["seconds"], phase["overhead"] and phase["overhead"]["value"], plain and plain["mean"]
            for total, figure in zip(totals, figures, strict=True):
                total[str(index)] = figure
        columns = label("component"), *map(column, indices)
        yield table("components", rows.values(), *columns, totals=totals, first=_FIRST_COMPONENTS, records=records)
    for each in data["comparisons"]:
        if each["run"] in timed and name in each["differences"]:
            yield note(_explanation(runs, each, name), "")


def _explanation(runs: list[Run], comparison: Comparison, name: str) -> str:
    sides = (comparison["run"], comparison["baseline"])
    ours, theirs = (_phases(runs[index])[name] for index in sides)
    our_name, their_name = (names.short(runs, index) for index in sides)
    gap_s = ours["seconds"] - theirs["seconds"]
    if not gap_s:
        return f"{our_name} and {their_name} take the same time."

    def more(seconds: float) -> str:
        return f"{duration(abs(seconds))} {'more' if seconds > 0 else 'less'}"

    causes: list[str] = []
    explained = 0.0
    for difference in comparison["differences"][name]:
        share = difference["share"] or 0.0
        if share > 0 and explained < _EXPLAINED_SHARE and len(causes) < _MOST_EXPLANATIONS:
            explained += share
            causes.append(f"{' + '.join(difference['components'])} ({duration(abs(difference['seconds']['value']))})")
    words = f"With instruments, {our_name} takes {more(gap_s)} than {their_name}, above all in {', '.join(causes)}."
    if not stats.differs(stats.ratio(ours["samples"], theirs["samples"]), 1.0):
        return f"{words} These repeats can't tell that from noise."
    our_plain, their_plain = (runs[index]["metrics"][PHASE_METRICS[name]] for index in sides)
    if our_plain and their_plain and (plain_gap_s := our_plain["mean"] - their_plain["mean"]) / gap_s < _REAL_SHARE:
        return f"{words} Much of that is the instruments' own cost: without them it takes {more(plain_gap_s)}."
    return words


def _layers(data: ReportData, indices: list[int]) -> Iterator[Block]:
    runs, is_alone = data["runs"], len(indices) == 1
    last = _last_phase(runs, indices)
    records = [
        row for index in indices for name in _phases(runs[index]) for row in breakdown.layer_records(data, index, name)
    ]
    shown = [record for record in records if is_alone or record["phase"] == last]
    rows: dict[int, dict[str, Any]] = {}
    titles = {}
    for record in sorted(shown, key=lambda record: record["layer"]):
        key = record["phase"] if is_alone else str(record["run"])
        titles[key] = key if is_alone else names.short(runs, record["run"])
        rows.setdefault(record["layer"], dict(record))[key] = record["seconds"]
    if rows:
        columns = [Column("layer", "layer", "L{}".format), label("attention"), label("kv_source", "KV", _kv_source)]
        columns += [Column(key, title, duration) for key, title in titles.items()]
        columns += [bars(last, 28, max(row.get(last, 0.0) for row in rows.values()))] * is_alone
        yield Heading("Layers", joined(names.workload(runs, indices[0]), f"bars show {last}" if is_alone else last))
        yield table("layers", rows.values(), *columns, records=records)


def _kv_source(row: dict[str, Any]) -> str:
    if row["attention"] not in ("sliding", "global"):
        return ABSENT
    return "own" if row["kv_source"] is None else f"KV←L{row['kv_source']}"


def _summary(data: ReportData, index: int) -> Iterator[Block]:
    """What bounds each phase, and what measuring it cost."""
    run, rows, costs = data["runs"][index], [], []
    for name, phase in _phases(run).items():
        top, whole = breakdown.by_component(phase, run["fused"])[0], breakdown.totals(phase["spans"], phase)
        words = f"The bottleneck is {top['component']}: {rounded(top['share'])} of {duration(phase['seconds'])}"
        words += f", {top['bound']}-bound, at {rounded(top['efficiency'])} of peak." if top["efficiency"] else "."
        if whole["floor_s"]:
            words += (
                f" The pass's floor, set mostly by {breakdown.BOUNDS[whole['bound']]}, is {duration(whole['floor_s'])},"
                f" or {rounded(whole['efficiency'])} of its time."
            )
        rows.append((name.capitalize(), words))
        cost = f"In {name}, components cover {percent(phase['coverage'])}"
        if phase["lap_overhead"] is not None:
            cost += f"; {phase['laps']:,.0f} timed spans cost {percent(phase['lap_overhead'], 2)}"
        if overhead := phase["overhead"]:
            cost += f"; instrumented against plain requests {with_interval(overhead, signed)}"
        costs.append(f"{cost}.")
    yield Heading("Summary", _owner(data["runs"], index))
    yield facts([*rows, ("Overhead", "\n".join(costs))])
    if data["model"] and data["model"]["random_weights"]:
        yield note("The weights are random. They cost about the time that real ones do.", "yellow")
