"""The page of `capacity`."""

from collections.abc import Iterator
from typing import Any

from infer_prof.analysis.metrics import TITLES
from infer_prof.commands.capacity import figures, limit
from infer_prof.commands.capacity.schema import Data, Level, ServerCapacity
from infer_prof.commands.capacity.section import levels_of
from infer_prof.pages.blocks import Block, Column, Heading, Text, details, facts, label, note, styled, table, text
from infer_prof.pages.charts import Chart, View, axis, colour, guide, series, view
from infer_prof.pages.charts import label as tooltip
from infer_prof.pages.text import ABSENT, count, counted, duration, joined, number, rounded, with_interval
from infer_prof.views import overview

_STATISTICS = ("median", "p90", "p95", "p99", "max")
_FIGURES = ("requests", "errors", "output_tok_s", "goodput_req_s", "attainment", "meets_slo", "is_saturated")
_CAUSES = ("most_in_flight", "most_decoding", "stall_share", "client_lag_s", "client_cpu")
_ROWS_A_PAGE = 16


def _names(data: Data) -> dict[str, str]:
    """Several servers go by letters, since their labels are long and alike."""
    labels = [server["runtime"] for server in data["servers"]]
    return {each: "" if len(labels) == 1 else chr(65 + place % 26) for place, each in enumerate(labels)}


def _workload(settings: dict[str, Any]) -> str:
    def span(ends: list[int]) -> str:
        return " to ".join(dict.fromkeys(map(count, ends)))

    prompts = settings["prompts"]
    return joined(
        counted(prompts, "prompt") + " from a file" if prompts else f"{span(settings['prompt_tokens'])} prompt tokens",
        f"{settings['shared_prefix']:,} shared" if settings["shared_prefix"] else None,
        f"{span(settings['new_tokens'])} new",
        f"{settings['seconds']:g} s a level",
    )


def _answer(found: ServerCapacity, levels: list[Level]) -> Text:
    best, miss = limit.bracket(levels)
    slots = f" The server has {counted(found['slots'], 'slot')}." if found["slots"] else ""
    if best is None or best["attainment"] is None:
        return text(styled("bold red", "No level met the SLO." if levels else "Not measured."), slots)
    words = f"{'Holds' if miss else 'Holds at least'} {limit.title(best)}{', confirmed' * found['is_confirmed']}."
    if (low := best["attainment"]["low"] or 0) < figures.ATTAINMENT:
        slots += f" {counted(best['requests'], 'request')} prove only that {rounded(low)} keep the SLO."
    return text(styled("bold green", words), slots)


def _row(level: Any, name: str) -> dict[str, Any]:
    load = f"{level['users']:,}" if level["users"] else f"{level['rate']:g}"
    return {key: level[key] for key in ("runtime", "users", "rate")} | {"_load": f"{name} {load}".strip()}


def _met(row: dict[str, Any]) -> Text:
    share = rounded(row["attainment"]["value"]) if row["attainment"] else ABSENT
    return styled("green", share) if row["meets_slo"] else styled("red", f"✗ {share}")


def page(data: Data) -> Iterator[Block]:
    names, settings = _names(data), data["settings"]
    limits = ", ".join(f"{TITLES[f'{key}_s']} {duration(value)}" for key, value in settings["slo"].items())
    servers = [
        (f"Server {names[each['runtime']]}".strip(), joined(each["runtime"], each["model"], each["version"]))
        for each in data["servers"]
    ]
    slo = f"{limits}, for {rounded(figures.ATTAINMENT)} of requests"
    yield facts([*servers, ("Workload", _workload(settings)), ("SLO", slo)])
    yield from details(facts([("Client", overview.machine_line(data["machine"]))]))

    yield Heading("Capacity")
    for found in data["capacity"]:
        name = names[found["runtime"]]
        yield note(text(f"{name}: " * bool(name), _answer(found, levels_of(data, found["runtime"]))), "")
        yield note(found["reason"], "")
    rows = [{key: value for key, value in each.items() if key != "missing"} for each in data["capacity"]]
    columns = (Column(key, key.replace("_", " "), "{:,g}".format) for key in ("slots", "max_users", "max_rate"))
    yield from details(table("capacity", rows, label("runtime"), *columns, label("cause")))
    if data["levels"]:
        yield from _tables(data, names)


def _tables(data: Data, names: dict[str, str]) -> Iterator[Block]:
    levels: list[Any] = [each for runtime in names for each in sorted(levels_of(data, runtime), key=limit.load_of)]
    load = Column("_load", "users" if levels[0]["users"] else "req/s")
    rows = [
        _row(level, names[level["runtime"]])
        | {key: level[key] for key in _FIGURES}
        | {name: metric and metric["median"] for name, metric in level["metrics"].items()}
        | {"ttft_p95_s": (level["metrics"]["ttft_s"] or {}).get("p95")}
        for level in levels
    ]
    yield Heading("Levels", "medians · a p95 needs 20 requests")
    yield table(
        "levels",
        rows,
        *(load, Column("requests", "sent", count), Column("errors", "errors", count)),
        *(Column("output_tok_s", "tok/s", number), Column("goodput_req_s", "good/s", number)),
        *(Column("ttft_s", "TTFT", duration), Column("ttft_p95_s", "p95", duration)),
        *(Column("tpot_s", "TPOT", duration), Column("attainment", "in SLO", of_row=_met)),
        first=_ROWS_A_PAGE,
    )
    spreads = [
        _row(level, names[level["runtime"]])
        | {"metric": name, "_metric": TITLES[name], "count": len(metric["samples"])}
        | {key: metric[key] for key in _STATISTICS}
        for level in levels
        for name, metric in level["metrics"].items()
        if metric
    ]
    if spreads:
        yield Heading("Latency", "from when a request was due · ITL is every gap between chunks")
        columns = (label("_metric", ""), Column("count", "n", count), *(Column(k, k, duration) for k in _STATISTICS))
        yield from details(table("metrics", spreads, load, *columns))
    yield Heading(
        "Queue and client", "the most at once · the share of gaps that prefill adds · the client's p99 and CPU"
    )
    yield from details(
        table(
            "queue",
            [_row(level, names[level["runtime"]]) | {key: level[key] for key in _CAUSES} for level in levels],
            *(load, Column("most_in_flight", "in flight", count), Column("most_decoding", "decoding", count)),
            *(Column("stall_share", "stalls", rounded), Column("client_lag_s", "lag", duration)),
            Column("client_cpu", "CPU", rounded),
        )
    )


def charts(data: Data) -> Iterator[Chart]:
    views = [each for name in TITLES if (each := _view(data, name))]
    subtitle = "medians, with whiskers to p95 · the ring marks the most that meets the SLO"
    yield Chart("Latency against throughput", subtitle, views, is_wide=True)


def _view(data: Data, name: str) -> View | None:
    traces, reach = [], 0.0
    for place, server in enumerate(data["servers"]):
        every = sorted(levels_of(data, server["runtime"]), key=limit.load_of)
        points = [(each, metric) for each in every if (metric := each["metrics"][name])]
        x, y = [each["output_tok_s"] for each, _ in points], [metric["median"] for _, metric in points]
        texts = [
            tooltip(
                limit.title(each),
                f"{number(each['output_tok_s'])} tok/s, {TITLES[name]} {duration(metric['median'])}",
                f"in SLO: {with_interval(each['attainment'], rounded)}" if each["attainment"] else None,
            )
            for each, metric in points
        ]
        above = [metric["p95"] and metric["p95"] - metric["median"] for _, metric in points]
        whiskers = {"array": above, "arrayminus": [0] * len(points), "thickness": 1}
        traces += [series(server["runtime"], place, x, y, texts, error_y=whiskers)] * bool(points)
        reach, best = max([reach, *x]), limit.bracket(every)[0]
        if best and (metric := best["metrics"][name]):
            ring = {"symbol": "circle-open", "size": 20, "color": colour(place), "line": {"width": 2}}
            words, at = f"limit: {limit.title(best)}", ([best["output_tok_s"]], [metric["median"]])
            traces.append(series(words, place, *at, [words], mode="markers", marker=ring))
    if not traces:
        return None
    if most_s := data["settings"]["slo"].get(name.removesuffix("_s")):
        traces.append(guide(f"SLO: {duration(most_s)}", [0, reach * 1.05], [most_s] * 2))
    axes = axis("output tokens a second", rangemode="tozero"), axis(f"{TITLES[name]}, seconds", rangemode="tozero")
    return view(TITLES[name], traces, *axes)
