"""The warnings of a `capacity` report."""

from collections.abc import Iterator

from infer_prof.commands.capacity import figures, limit
from infer_prof.commands.capacity.schema import Data, Level
from infer_prof.commands.capacity.section import levels_of
from infer_prof.measure import warnings
from infer_prof.pages.text import counted, duration, rounded

_CLIENT_LAG_S = 0.005
_CACHED_SHARE, _SHORT_SHARE = 0.1, 0.9


def add(data: Data) -> None:
    """One of each kind for a server, about the last level that calls for it."""
    for server in data["servers"]:
        levels, owner = levels_of(data, server["runtime"]), f"{server['runtime']}: " * (len(data["servers"]) > 1)
        found = {code: f"At {limit.title(each)}, {words}" for each in levels for code, words in _of(each, data)}
        if server["error"] and levels:
            found["server_lost"] = f"The server got no more load after {limit.title(levels[-1])}. {server['error']}"
        for code, message in found.items():
            warnings.add(data, code, owner + message)


def _of(level: Level, data: Data) -> Iterator[tuple[str, str]]:
    settings, own, gaps = data["settings"], figures.measured(level), level["metrics"]["itl_s"]
    if level["errors"]:
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in level["outcomes"].items() if kind != "ok")
        error = next(each["error"] for each in own if each["error"])
        yield "failed_requests", f"the times leave out requests that got no whole answer ({kinds}). {error}"
    if level["client_lag_s"] > max(_CLIENT_LAG_S, gaps["median"] / 2 if gaps else 0):
        lag = duration(level["client_lag_s"])
        yield "client_lag", f"the client ran up to {lag} late, which blurs the gaps. Give it a core of its own."
    if level["window_s"] < settings["seconds"] - 1 / (level["rate"] or 100):
        window = duration(level["window_s"])
        yield "short_window", f"the window was closed after {window}, as a report holds no more. Give fewer levels."
    if not (answers := figures.answers(own)):
        return
    if (latency_s := figures.usual(own, "latency")) > level["window_s"] / 2:
        yield "short_level", f"a request takes {duration(latency_s)}, so few fit in the window. Raise --seconds."
    cached, computed = sum(each["cached_tokens"] for each in own), sum(each["prompt_tokens"] for each in answers)
    if (share := (cached - settings["shared_prefix"] * len(answers)) / max(cached + computed, 1)) > _CACHED_SHARE:
        yield "cached_prompts", f"a cache held {rounded(share)} of the prompts, such as a template. Use longer ones."
    if (mean := sum(each["new_tokens"] for each in answers) / len(answers)) < _SHORT_SHARE * settings["new_tokens"][0]:
        yield "short_output", f"answers stopped after {counted(round(mean), 'token')} on average. Lower -n."
    if settings["new_tokens"][0] > 1 and "tpot_s" in level["missing"]:
        yield "no_tpot", f"there is no TPOT. {level['missing']['tpot_s']}"
