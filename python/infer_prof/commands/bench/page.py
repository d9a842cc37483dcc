"""The page of `bench`."""

import re
from collections.abc import Iterator
from typing import Any

from infer_prof.pages.blocks import Block, Column, Heading, details, label, note, table
from infer_prof.pages.charts import Chart, axis, log_axis, plot, series
from infer_prof.pages.charts import label as tooltip
from infer_prof.pages.text import counted, joined, number, percent, size
from infer_prof.record import names
from infer_prof.record.schema import PHASES, ReportData
from infer_prof.views import overview, speed, speed_charts


def page(data: ReportData) -> Iterator[Block]:
    yield from overview.setup(data)
    yield from _quality(data)
    yield from speed.section(data)
    yield from speed.spreads(data) if len(data["runs"]) == 1 else details(speed.spreads(data))


def _scored(data: ReportData) -> list[dict[str, Any]]:
    runs = data["runs"]
    return [
        names.columns(runs, index)
        | {
            "_title": re.sub("^native:(model=|weights=)", "", names.title(runs, index)),
            "weight_bytes": sum(run["settings"]["weight_types"].values()),
            **quality,
        }
        | {key: speed.statistic(run, key) for key in ("prefill_tok_s", "decode_tok_s")}
        for index, run in enumerate(runs)
        if (quality := run.get("quality")) and run["status"] == "ok"
    ]


def _quality(data: ReportData) -> Iterator[Block]:
    if rows := _scored(data):
        against = f"against {names.without_folders(rows[0]['reference'])}"
        yield Heading("Size, speed and loss", joined(against, counted(rows[0]["tokens"], "token")))
        yield table(
            "quality",
            rows,
            *(label("_title", "run"), Column("weight_bytes", "matrices", size)),
            *(Column(f"{phase}_tok_s", f"{phase} tok/s", number) for phase in PHASES),
            *(Column("kl", "KL", number), Column("top1", "top-1", percent), Column("perplexity", "perplexity", number)),
        )
        reasons = (run["missing"].get("quality") for run in data["runs"] if run["status"] == "ok")
        yield from map(note, filter(None, dict.fromkeys(reasons)))


def charts(data: ReportData) -> Iterator[Chart]:
    rows = [row for row in _scored(data) if row["decode_tok_s"]]
    # The reference loses nothing, which a logarithmic axis can't show.
    least = min((row["kl"] for row in rows if row["kl"] > 0), default=1.0) / 10
    traces = []
    for place, row in enumerate(rows):
        about = tooltip(
            row["_title"], f"{size(row['weight_bytes'])}, KL {number(row['kl'])}, top-1 {percent(row['top1'])}"
        )
        trace = series(row["_title"], place, [max(row["kl"], least)], [row["decode_tok_s"]], [about])
        trace["marker"]["size"] = 8 + 22 * (row["weight_bytes"] / max(each["weight_bytes"] for each in rows)) ** 0.5
        traces.append(trace)
    axes = log_axis("KL divergence"), axis("decode tokens/s", rangemode="tozero")
    yield plot(
        "Speed against loss", "larger marks are larger weights · the reference is at the left edge", traces, *axes
    )
    yield from speed_charts.charts(data)
