"""The page of `predict`."""

import statistics
from collections.abc import Iterator
from typing import Any

from infer_prof.commands.predict.section import Data
from infer_prof.pages.blocks import Block, Column, Heading, TextLike, bars, details, facts, label, styled, table, text
from infer_prof.pages.charts import Chart, axis, log_axis, plot, series, whiskers
from infer_prof.pages.charts import label as tooltip
from infer_prof.pages.text import count, counted, duration, interval, joined, number, rounded, signed, size
from infer_prof.record import names
from infer_prof.record.predictions import CURVE_PROMPT_TOKENS, DOES_NOT_FIT
from infer_prof.record.schema import PHASES
from infer_prof.views import overview, predicted

_KEYS = ("device", "runtime", "weights")
_FIRST_COMPONENTS = 5
# Beyond this, the slow devices would lie on the axis.
_LOG_RATIO = 20

Row = dict[str, Any]
"""A `SpeedPrediction`, whose fields are looked up by computed names."""


def _titled(data: Data) -> list[tuple[Row, str]]:
    """Each with what tells it from the others. A device's figures are left out if its name alone does that."""
    rows: list[Any] = data["predictions"]
    is_brief = len({row["device_title"] for row in rows}) == len({row["device"] for row in rows})
    keys = [key for key in _KEYS if len({row[key] for row in rows}) > 1]
    keys = ["device_title" if key == "device" and is_brief else key for key in keys]
    return [(row, ", ".join(names.without_folders(row[key]) for key in keys)) for row in rows]


def _start(each: Row, title: str) -> dict[str, Any]:
    return {**{key: each[key] for key in _KEYS}, **each["settings"], "_title": title}


def _fit(row: dict[str, Any]) -> TextLike:
    if row["gpu_share"] is not None:
        return styled("yellow", f"{rounded(row['gpu_share'])} on GPU")
    return {True: styled("green", "yes"), False: styled("bold red", "no"), None: text("?")}[row["fits"]]


def page(data: Data) -> Iterator[Block]:
    settings, model, titled = data["settings"], data["model"], _titled(data)
    shared = [
        (key.capitalize(), values.pop()) for key in _KEYS if len(values := {each[key] for each, _ in titled}) == 1
    ]
    about = model and joined(model["name"], model["architecture"], counted(len(model["layers"]), "layer"))
    here = [("Machine", overview.machine_line(data["machine"]))] if data["machine"]["ceilings"] else []
    yield facts([("Model", about or ""), *here, *shared])

    work = counted(settings["prompt_tokens"], "prompt token"), f"{settings['new_tokens']:,} new"
    more = (f"{key} {settings[key]:,}" for key, usual in (("depth", 0), ("batch", 1)) if settings[key] != usual)
    rows = [
        _start(each, title)
        | {key: each[key] for key in ("fits", "gpu_share", "max_context", "basis", "prefill_tok_s", "decode_tok_s")}
        | {f"{key}_bytes": value for key, value in each["memory_bytes"].items()}
        for each, title in titled
    ]
    yield Heading("Predicted", joined(*work, *more, "nine in ten lie in the range"))
    yield table(
        "predictions",
        rows,
        *(label("_title", ""), label("fits", of_row=_fit), Column("total_bytes", "memory", size)),
        Column("max_context", "max context", count),
        *(Column(f"{phase}_tok_s", f"{phase} tok/s", predicted.ranged) for phase in PHASES),
    )
    yield from _remarks(titled)
    yield from _checks(titled)
    parts = (
        Column(f"{key}_bytes", title, size)
        for key, title in (("weights", "weights"), ("kv", "KV and state"), ("scratch", "scratch"))
    )
    yield Heading("Memory")
    yield from details(table("memory", rows, label("_title", ""), *parts, Column("total_bytes", "total", size)))
    for each, title in titled:
        blocks = _components(each, title)
        yield from blocks if len(titled) == 1 else details(blocks)


def _said_of(each: Row) -> list[str]:
    basis = predicted.BASES.get(each["basis"]) if each["phases"] else None
    remarks = dict.fromkeys([basis, *each["notes"], *each["missing"].values()])
    return [remark for remark in remarks if remark and remark != DOES_NOT_FIT]


def _remarks(titled: list[tuple[Row, str]]) -> Iterator[Block]:
    """Each once, after the devices or the predictions that it is about, unless that is all."""
    said, rows = ((remark, pair) for pair in titled for remark in _said_of(pair[0])), []
    for remark, group in names.grouped(said, lambda each: each[0]).items():
        devices = dict.fromkeys(each["device_title"] for _, (each, _) in group)
        is_of_devices = len(group) == sum(each["device_title"] in devices for each, _ in titled)
        about = "; ".join(devices if is_of_devices else (title for _, (_, title) in group))
        rows.append(("·", remark if len(group) == len(titled) else text(styled("bold", about), f": {remark}")))
    yield from [facts(rows)] if rows else []


def _checks(titled: list[tuple[Row, str]]) -> Iterator[Block]:
    rows = []
    for each, title in titled:
        if not (measured := each.get("measured")):
            continue
        figures = [("peak memory", {"value": each["memory_bytes"]["total"]}, measured["peak_memory_bytes"])]
        for phase in PHASES:
            samples, estimate = measured[f"{phase}_tok_s"], each[f"{phase}_tok_s"]
            figures.append((f"{phase} tok/s", estimate, statistics.median(samples) if samples else None))
        rows += [
            _start(each, title)
            | {"figure": name, "predicted": estimate, "measured": value, "error": estimate["value"] / value - 1}
            for name, estimate, value in figures
            if estimate and value
        ]

    def shown(key: str) -> Column:
        def cell(row: dict[str, Any]) -> TextLike:
            if row["figure"] == "peak memory":
                return size(row[key]["value"] if key == "predicted" else row[key])
            return predicted.ranged(row[key]) if key == "predicted" else number(row[key])

        return Column(key, key, of_row=cell)

    if rows:
        yield Heading("Checked", "the median of the measured requests")
        columns = label("_title", ""), label("figure", ""), shown("predicted"), shown("measured")
        yield table("check", rows, *columns, Column("error", "error", signed))


def _components(each: Row, title: str) -> Iterator[Block]:
    for name, phase in each["phases"].items():
        total_s, floor_s = phase["seconds"]["value"], phase["floor_s"]
        rows = [
            _start(each, title) | {"phase": name, **part, "share": part["seconds"]["value"] / total_s}
            for part in phase["components"]
        ]
        time = Column("seconds", "time", lambda seconds: duration(seconds["value"]))
        span = Column("seconds", "range", lambda seconds: interval(seconds, duration))
        yield Heading(
            f"{name.capitalize()} by component",
            joined(title, duration(total_s), (floor_s and f"floor {duration(floor_s)}") or None),
        )
        columns = label("component"), time, span, Column("share", "share", rounded), bars("share", 20)
        yield table("components", rows, *columns, first=_FIRST_COMPONENTS)


def charts(data: Data) -> Iterator[Chart]:
    for phase in PHASES:
        traces = []
        for place, (each, title) in enumerate(_titled(data)):
            fed = min(each["settings"]["prompt_tokens"], CURVE_PROMPT_TOKENS)
            rates: dict[int, Any] = {
                point["depth"] + fed: rate for point in each["curve"] if (rate := point[f"{phase}_tok_s"])
            }
            texts = [
                tooltip(title, f"{tokens:,} tokens: {number(rate['value'])} tokens/s") for tokens, rate in rates.items()
            ]
            values = (rate["value"] for rate in rates.values())
            traces += [series(title, place, rates, values, texts, error_y=whiskers(rates.values()))] if rates else []
        every = [value for trace in traces for value in trace["y"]] or [1]
        is_spread = max(every) > _LOG_RATIO * min(every)
        y_axis = log_axis("tokens/s") if is_spread else axis("tokens/s", rangemode="tozero")
        axes = log_axis("tokens in the context"), y_axis
        yield plot(f"{phase.capitalize()} speed by context", "predicted, as far as it fits", traces, *axes)
