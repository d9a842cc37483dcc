"""The page of `diff`."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from infer_prof.analysis import stats
from infer_prof.analysis.metrics import TITLES
from infer_prof.commands.diff.changes import fallen, has_failed, undecided
from infer_prof.commands.diff.charts import charts as charts
from infer_prof.commands.diff.schema import Change, DiffSection, Held, Pair, Side
from infer_prof.commands.diff.section import Data
from infer_prof.pages.blocks import (
    Block,
    Column,
    Heading,
    Paragraph,
    Text,
    details,
    facts,
    label,
    note,
    styled,
    table,
    text,
)
from infer_prof.pages.text import counted, duration, joined, percent, rounded, with_interval
from infer_prof.record.names import grouped
from infer_prof.record.schema import PHASES

_STYLES = {"slower": "bold red", "faster": "bold green"}
_SHOWN_SHARE = 0.01
_NAMED_CHANGES = 5


def page(data: Data) -> Iterator[Block]:
    diff = data["diff"]
    yield facts([("Old", _side(diff["old"])), ("New", _side(diff["new"])), *_allowances(diff)])
    yield Heading("Verdict")
    yield from _verdict(diff)
    for pair in diff["pairs"]:
        yield from _tables(pair)


def _allowances(diff: DiffSection) -> Iterator[tuple[str, str]]:
    metrics = [change for pair in diff["pairs"] for change in pair["changes"] if change["scope"] == "metric"]
    noises = sorted(change.get("noise", diff["noise"]) for change in metrics) or [diff["noise"]]
    noise = " to ".join(dict.fromkeys(map(percent, (noises[0], noises[-1]))))
    yield "Noise", f"{noise} between processes, on top of the spread of the samples"
    if drifts := [drift for change in metrics for drift in change.get("drifts", [])]:
        yield "Drift", f"the machine's ceilings moved by up to {_signed(math.expm1(-max(drifts, key=abs)))}"


def _side(side: Side) -> str:
    return joined(side["name"], side["kind"], side["created"], side["version"], (side["commit"] or "")[:12])


def _signed(share: float) -> str:
    return percent(round(share, 2) + 0.0, 0, signed=True)  # Adding zero turns -0 into +0.


def _table(pair: Pair, name: str, changes: list[Change], shown: Callable[[Change], bool] = bool) -> Block:
    def record(change: Any) -> dict[str, Any]:
        keys = ("phase", "name", "old_s", "new_s", "share", "change", "relative", "verdict", "fails")
        return {"runtime": pair["label"], **pair.get("workload", {}), **{key: change[key] for key in keys}}

    def verdict(row: dict[str, Any]) -> Text:
        return styled(_STYLES.get(row["verdict"], ""), row["verdict"].replace("same", ""))

    rows, estimate = list(map(record, filter(shown, changes))), partial(with_interval, show=_signed)
    return table(
        name,
        rows,
        label("name", "", lambda row: TITLES.get(row["name"], row["name"]).replace("+", " +")),
        *(Column("old_s", "old", duration), Column("new_s", "new", duration), Column("change", "change", estimate)),
        *[Column("relative", "against peers", estimate)] * any(row["relative"] for row in rows),
        label("verdict", "", verdict),
        records=map(record, changes),
    )


def _tables(pair: Pair) -> Iterator[Block]:
    def has_changed(change: Change) -> bool:
        return change["verdict"] in _STYLES

    def is_notable(change: Change) -> bool:
        return has_changed(change) or (change["share"] or 0) >= _SHOWN_SHARE

    groups = grouped(pair["changes"], lambda change: (change["scope"], change["phase"]))
    yield Heading("Speed", pair["label"])
    yield _table(pair, "metrics", groups.get(("metric", None), []))
    for phase in PHASES:
        if parts := sorted(groups.get(("component", phase), []), key=lambda change: -change["new_s"]):
            yield Heading(f"{phase.capitalize()} by component", f"{pair['label']} · of {rounded(_SHOWN_SHARE)} or more")
            yield from details(_table(pair, "components", parts, is_notable))
        if layers := groups.get(("layer", phase)):
            changed = sum(map(has_changed, layers))
            yield from details(note(f"{changed} of {counted(len(layers), 'layer')} changed beyond noise."))
            yield from details([_table(pair, "layers", layers, has_changed)] if changed else [])


def _named(change: Change) -> str:
    name = " ".join(filter(None, (change["phase"], TITLES.get(change["name"], change["name"]))))
    if change["relative"] and not stats.differs(change["change"], 0):
        return f"{name} {_signed(change['relative']['value'])} against its peers"
    return f"{name} {_signed(change['change']['value'])}"


def _listed(changes: list[Change]) -> str:
    """Metrics, then components, then layers, each by the time that moved."""
    scopes = ("metric", "component", "layer")
    ranked = sorted(changes, key=lambda each: (scopes.index(each["scope"]), -abs(each["new_s"] - each["old_s"])))
    rest = len(ranked) - _NAMED_CHANGES
    return ", ".join(map(_named, ranked[:_NAMED_CHANGES])) + (f" and {rest} more" if rest > 0 else "")


def _held(held: Held) -> str:
    old, new = (percent(held[side]) if held["name"] == "answered" else f"{held[side]:g}" for side in ("old", "new"))
    change = f"stayed at {new}" if held["old"] == held["new"] else f"went from {old} to {new}"
    return f"{held['label']}: {held['name'].replace('_', ' ')} {change}."


def _verdict(diff: DiffSection) -> Iterator[Block]:
    yield from (note(_held(each), "bold") for each in diff.get("held", []))
    for pair in diff["pairs"]:
        owner = f"{pair['label']}: " if len(diff["pairs"]) > 1 else ""
        verdicts = {change["verdict"] for change in pair["changes"]}
        for verdict, style in _STYLES.items():
            if changes := [change for change in pair["changes"] if change["verdict"] == verdict]:
                yield Paragraph(text(owner, styled(style, f"{verdict.capitalize()}: "), f"{_listed(changes)}."))
        metrics = [change for change in pair["changes"] if change["scope"] == "metric"]
        if unknown := [change for change in metrics if change["verdict"] == "unknown"]:
            yield note(f"{owner}Can't tell: {_left_open(unknown)}", "yellow")
        elif not verdicts & _STYLES.keys():
            yield note(f"{owner}No change is beyond noise.", "")
    for title in diff["broken"]:
        yield note(f"{title} ran in OLD, and failed in NEW.", "bold red")
    if diff["fail_above"] is not None:
        yield from _gate(diff, f"{100 * diff['fail_above']:g}%")


def _left_open(metrics: list[Change]) -> str:
    if any(change["change"]["high"] is None for change in metrics):
        return "there are too few repeats."
    mosts = (f"{TITLES[change['name']]} {_signed(change['most'] or 0)}" for change in metrics)
    return f"the samples leave open up to {', '.join(mosts)}. Measure again on a quieter machine, with more repeats."


def _gate(diff: DiffSection, limit: str) -> Iterator[Block]:
    changes = [change for pair in diff["pairs"] for change in pair["changes"]]
    if failing := [change for change in changes if change["fails"]]:
        yield note(f"Failed, on a real slow-down of over {limit}: {_listed(failing)}.", "bold red")
    elif metrics := undecided(diff):
        yield note(f"Failed, since a slow-down of over {limit} is not ruled out: {_left_open(metrics)}", "bold red")
    for held in fallen(diff):
        yield note(f"Failed, on a fall of over {limit}. {_held(held)}", "bold red")
    for message in diff.get("uncompared", []):
        yield note(f"Failed, since not all was compared. {message}", "bold red")
    if not has_failed(diff):
        mosts = [most for change in changes if (most := change.get("most")) is not None]
        bound = f" The samples rule out more than {_signed(max(mosts))}." if mosts else ""
        yield note(f"Passed: no real slow-down of over {limit}.{bound}", "bold green")
