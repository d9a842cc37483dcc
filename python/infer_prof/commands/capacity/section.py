"""The derived fields of a `capacity` report, and its parts for other formats."""

import heapq
from collections.abc import Iterator
from typing import Any

from infer_prof.commands.capacity import figures, limit
from infer_prof.commands.capacity.schema import Data as Data
from infer_prof.commands.capacity.schema import Level
from infer_prof.record.trace_file import Track


def levels_of(data: Data, runtime: str) -> list[Level]:
    return [level for level in data["levels"] if level["runtime"] == runtime]


def summarise(data: Data) -> None:
    slo, data["capacity"] = data["settings"]["slo"], []
    for server in data["servers"]:
        for level in (levels := levels_of(data, server["runtime"])):
            figures.summarise(level, slo, server["alone"])
        data["capacity"].append(limit.of(server, levels, slo))


def csv_tables(data: Data) -> dict[str, Any]:
    """Without the raw records, whose figures are there as the metrics' samples."""

    def without(records: list[Any], *keys: str) -> list[dict[str, Any]]:
        return [{key: value for key, value in each.items() if key not in keys} for each in records]

    levels = without(data["levels"], "records", "timer_lags_s")
    return {"levels": levels, "servers": without(data["servers"], "alone", "burst")}


def tracks(data: Data) -> Iterator[Track]:
    """A level's requests, each on the track that has been free the longest."""
    for number, level in enumerate(data["levels"], 1):
        lanes: list[list[tuple[str, float, float]]] = []
        free: list[tuple[float, int]] = []
        for record in level["records"]:
            due_s, end_s = record["due_s"], record["end_s"]
            lane = heapq.heappop(free)[1] if free and free[0][0] <= due_s else len(lanes)
            lanes += [[]] * (lane == len(lanes))
            heapq.heappush(free, (end_s, lane))
            spans: list[tuple[str, float, float]] = [(record["outcome"], due_s, end_s)]
            if len(at_s := figures.tokens_s(record)):
                spans = [("queue and prefill", due_s, at_s[0]), ("decode", at_s[0], at_s[-1])]
            origin_s = level["records"][0]["due_s"]
            lanes[lane] += [(name, start_s - origin_s, stop_s - origin_s) for name, start_s, stop_s in spans]
        for place, spans in enumerate(lanes, 1):
            yield f"level {number}: {level['runtime']}, {limit.title(level)} #{place}", spans
