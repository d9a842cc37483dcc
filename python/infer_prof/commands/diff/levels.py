"""Sets one `capacity` report against another."""

import itertools
import statistics
from collections.abc import Iterator

from infer_prof.commands.capacity import limit
from infer_prof.commands.capacity.section import Data
from infer_prof.commands.diff.changes import METRICS, change_of
from infer_prof.commands.diff.schema import DiffSection, Held, Pair

WORKLOAD_KEYS = ("slo", "prompt_tokens", "new_tokens", "prompts_sha256", "shared_prefix", "is_search")
_BLOCKS = 8


def compare(diff: DiffSection, before: Data, after: Data) -> None:
    olds, news = ({each["runtime"]: each for each in data["capacity"]} for data in (before, after))
    matches = [(label, label) for label in news if label in olds]
    old_rest, new_rest = [each for each in olds if each not in news], [each for each in news if each not in olds]
    held, uncompared = diff.setdefault("held", []), diff.setdefault("uncompared", [])
    if len(old_rest) == len(new_rest) == 1:
        matches.append((old_rest[0], new_rest[0]))
    else:
        for role, rest in (("OLD", old_rest), ("NEW", new_rest)):
            uncompared += [f"Only {role} has results for {label}, so there is no comparison." for label in rest]
    for old, new in matches:
        label = new if old == new else f"{old} → {new}"
        ours, theirs = _by_load(before, old), _by_load(after, new)
        if ours and not theirs:
            diff["broken"].append(label)
            continue
        for name in ("max_users", "max_rate"):
            if was := olds[old][name]:
                held.append(Held(label=label, name=name, old=was, new=news[new][name] or 0))
        for load in ours | theirs:
            if load in ours and load in theirs:
                _add_pair(
                    diff, f"{label} at {load}" if len(matches) > 1 else load, before, ours[load], after, theirs[load]
                )
            elif not (before["settings"]["is_search"] and after["settings"]["is_search"]):  # Each takes its own path.
                uncompared.append(f"Only {'OLD' if load in ours else 'NEW'} has {label} at {load}.")
    for role, data in (("OLD", before), ("NEW", after)):
        if data["status"] == "interrupted" or any(server["error"] for server in data["servers"]):
            uncompared.append(f"{role} lacks levels, since it was interrupted or a server failed.")


def _by_load(data: Data, runtime: str) -> dict[str, int]:
    """The index of each load's last level."""
    levels = sorted(enumerate(data["levels"]), key=lambda item: limit.load_of(item[1]))
    return {limit.title(level): index for index, level in levels if level["runtime"] == runtime}


def _add_pair(diff: DiffSection, label: str, before: Data, old_run: int, after: Data, new_run: int) -> None:
    old, new = before["levels"][old_run], after["levels"][new_run]
    changes = []
    for name in METRICS:
        ours, theirs = old["metrics"][name], new["metrics"][name]
        if ours and theirs:
            samples = (list(_block_medians(each["samples"])) for each in (ours, theirs))
            changes.append(change_of("metric", None, name, None, samples, (ours["median"], theirs["median"])))
        elif ours or theirs:
            diff["uncompared"].append(
                f"{label} has {name} in only one report. {(old['missing'] | new['missing'])[name]}"
            )
    if changes:
        diff["pairs"].append(Pair(label=label, old_run=old_run, new_run=new_run, changes=changes))
    was, now = (1 - each["errors"] / max(each["requests"], 1) for each in (old, new))
    if was != now:
        diff["held"].append(Held(label=label, name="answered", old=was, new=now))


def _block_medians(samples: list[float]) -> Iterator[float]:
    """Neighbours share a queue, so they are no independent samples. Stretches of time are nearer to that."""
    blocks = min(_BLOCKS, len(samples))
    for start, end in itertools.pairwise(len(samples) * place // blocks for place in range(blocks + 1)):
        yield statistics.median(samples[start:end])
