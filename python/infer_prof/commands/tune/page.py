"""The page of `tune`."""

import statistics
from collections.abc import Iterator
from typing import Any

from infer_prof.commands.tune.section import Data, Trial, is_gain, title
from infer_prof.pages.blocks import Block, Code, Column, Heading, bars, facts, label, note, styled, table, text
from infer_prof.pages.charts import Chart, axis, bar_series, plot, rows_axis
from infer_prof.pages.charts import label as tooltip
from infer_prof.pages.text import counted, duration, joined, times, with_interval
from infer_prof.views import overview

_FIRST_TRIALS = 10
_WORTH_SETTLING = 1.1


def _title(trial: Trial) -> str:
    return title(trial["runtime"], trial["threads"])


def _rows(data: Data) -> list[dict[str, Any]]:
    """The fastest first."""
    rows: list[dict[str, Any]] = [
        {"trial": number, "_title": _title(trial), **trial}
        | {"latency_s": statistics.median_low(trial["latency_s"]) if trial["latency_s"] else None}
        for number, trial in enumerate(data["tune"]["trials"], 1)
    ]
    return sorted(rows, key=lambda row: (row["status"] != "ok", row["latency_s"] or 0))


def page(data: Data) -> Iterator[Block]:
    settings, tune, model = data["settings"], data["tune"], data["model"]
    trials, tried, confirmation = tune["trials"], tune["tried_speedup"], tune["confirmation"]
    work = joined(
        counted(settings["prompt_tokens"], "prompt token"),
        f"{settings['new_tokens']:,} new",
        f"depth {settings['depth']:,}",
    )
    about = [
        ("Model", (model and model["name"]) or settings["model"]),
        ("Machine", overview.machine_line(data["machine"])),
    ]
    yield facts([*about, ("Workload", work), ("Start", _title(trials[0]))])

    yield Heading("Result", "a whole request · fresh runs in turns · 95% interval")
    if tried and confirmation and is_gain(tried):
        best = trials[confirmation["trial"]]
        loss = "" if best["loss"] is None else f" It changes the output: perplexity moves by {best['loss']:+.2f}%."
        yield note(
            text(styled("bold", _title(best)), f" is {with_interval(tried, times)} as fast as the start.{loss}"), ""
        )
    elif tried and confirmation:
        found = f"{_title(trials[confirmation['trial']])} gave {with_interval(tried, times)}."
        remedy = " To settle that, raise --seconds or close other programs." * (tried["value"] > _WORTH_SETTLING)
        yield note(f"Nothing won beyond the noise, so keep the start. {found}{remedy}", "")
    else:
        yield note("No other setting was shown to be faster, so keep the start.", "")
    is_file = len(tune["lines"]) > 1
    yield note("Save this as Modelfile, and run: ollama create NAME" if is_file else "To use these settings:", "")
    yield Code(tune["lines"])

    rows = _rows(data)
    losses = [Column("loss", "perplexity", "{:+.2f}%".format)] if settings["max_loss"] is not None else []
    yield Heading("Trials", "a few requests each, so only for ranking")
    yield table(
        "trials",
        rows,
        *(Column("trial", "trial"), label("_title", "settings"), Column("latency_s", "request", duration), *losses),
        bars("latency_s", 12, max(row["latency_s"] or 0 for row in rows)),
        label("status", "", lambda row: "" if row["status"] == "ok" else row["status"]),
        first=_FIRST_TRIALS,
    )
    if reasons := [(str(row["trial"]), row["reason"]) for row in rows if row["reason"]]:
        yield facts(reasons, "yellow", 3)


def charts(data: Data) -> Iterator[Chart]:
    rows = [row for row in _rows(data) if row["status"] == "ok"]
    texts = [tooltip(row["_title"], duration(row["latency_s"])) for row in rows]
    trace = bar_series("", 0, (row["latency_s"] for row in rows), range(len(rows)), texts, orientation="h")
    axes = axis("seconds a request"), rows_axis([row["_title"] for row in rows])
    yield plot(
        "Trials", "the fastest first", [trace], *axes, is_wide=True, height_px=100 + 28 * len(rows), showlegend=False
    )
