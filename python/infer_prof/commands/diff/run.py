"""Sets one saved report against another."""

import copy
import math
from collections.abc import Callable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np

from infer_prof import defaults
from infer_prof.analysis import breakdown, comparison, stats
from infer_prof.commands.diff import Diff, levels, noise
from infer_prof.commands.diff.changes import METRICS, change_of
from infer_prof.commands.diff.schema import Change, DiffSection, Pair, Side
from infer_prof.commands.diff.section import Data
from infer_prof.commands.result import Report, blaming_files, finish
from infer_prof.errors import InferProfError
from infer_prof.measure import recording, warnings
from infer_prof.measure.flags import Progress
from infer_prof.record import names
from infer_prof.record.schema import PHASES, WORKLOAD_KEYS, Phase, ReportData, Run, Span

_MACHINE_KEYS = ("cpu", "cores", "usable_cpus", "cpu_quota", "isa", "os")
_MODEL_KEYS = ("name", "architecture", "random_weights", "hidden_size", "vocab_size")
# These say that the figures of a report are in doubt.
_DOUBTS = ("noisy", "drift", "busy_machine", "oversubscribed", "page_faults", "swapping", "interrupted")
# A part's time also depends on where its buffers lie, and on what ran before it.
_PART_NOISE, _PART_UNREST = 0.10, 0.3
_RESOLUTION = 0.15
_MEMORY_TOLERANCE = 0.05
_LAYERS_TO_OUTVOTE = 3
# Settings whose difference another note tells of.
_IMPLIED = ("prompt_tokens", "new_tokens", "threads", "model", "weight_bytes", "weight_types", "kernels")


def run(asked: Diff, progress: Progress) -> Report:
    progress("Comparing")
    (old, old_side), (new, new_side) = _open(asked.old, "OLD"), _open(asked.new, "NEW")
    data: Data = recording.begin("diff", {"fail_above": asked.fail_above, "noise": asked.noise}, 1)
    limit = None if asked.fail_above is None else asked.fail_above / 100
    spread = _PART_NOISE if asked.noise is None else asked.noise / 100
    data["diff"] = DiffSection(
        old=old_side, new=new_side, noise=spread, fail_above=limit, pairs=[], broken=[], resolution=_RESOLUTION
    )
    with blaming_files(old, new):
        data["machine"], data["model"] = copy.deepcopy((new.machine, new.model))
        (_compare_loads if "capacity" in (old.kind, new.kind) else _compare)(data, old.data, new.data)
        return finish(data)


def _compare_loads(data: Data, before: Any, after: Any) -> None:
    if before["kind"] != after["kind"]:
        raise InferProfError(f"OLD is a report of {before['kind']}, and NEW of {after['kind']}. Give two of capacity.")
    levels.compare(diff := data["diff"], before, after)
    if not (diff["pairs"] or diff["broken"] or diff["held"]) and diff["fail_above"] is None:
        raise InferProfError("The reports have no level in common. Measure both with the same servers and loads.")
    if unlike := _unlike(before["settings"], after["settings"], levels.WORKLOAD_KEYS):
        diff["uncompared"].append(f"NEW did other work than OLD: {', '.join(unlike)}.")
    for change in (change for pair in diff["pairs"] for change in pair["changes"] if data["settings"]["noise"] is None):
        change["noise"] = stats.process_noise(change["new_samples"], change["old_samples"], defaults.LOAD_NOISE)
    for message in diff["uncompared"] if diff["fail_above"] is None else ():
        warnings.add(data, "unmatched_runs", message)
    for part, keys in (("machine", _MACHINE_KEYS), ("model", _MODEL_KEYS)):
        if unlike := _unlike(before[part] or {}, after[part] or {}, keys):
            warnings.add(data, f"unlike_{part}", f"The {part} differs, NEW against OLD, in {', '.join(unlike)}.")


def _compare(data: Data, before: ReportData, after: ReportData) -> None:
    matches = _matches(before["runs"], after["runs"])
    pairs = [_pair(before, after, *match) for match in matches]
    is_given = data["settings"]["noise"] is not None
    unrest = max((noise.add(pair, before, after, is_noise_given=is_given) for pair in pairs), default=0.0)
    data["diff"]["noise"] += 0.0 if is_given else _PART_UNREST * unrest
    matched = {old_run for old_run, _ in matches}
    failed = {_identity(run) for run in after["runs"] if run["status"] == "failed"}
    broken = [
        names.title(before["runs"], index)
        for index in _done(before["runs"])
        if index not in matched and _identity(before["runs"][index]) in failed
    ]
    if not pairs and not broken and data["diff"]["fail_above"] is None:
        raise InferProfError("The reports have no run in common. Measure both with the same runtimes and workloads.")
    for pair in pairs:
        if data["diff"]["fail_above"] is not None and not any(map(_has_spread, pair["changes"])):
            raise InferProfError(
                f"{pair['label']} has one repeat, so a slow-down can't be told from noise. Measure with --repeat 5."
            )
    data["diff"]["pairs"], data["diff"]["broken"] = pairs, broken
    data["diff"]["uncompared"] = [*_unmatched(before, after, pairs, broken), *_lacking(before, after, pairs)]
    for code, message in _notes(before, after, pairs):
        warnings.add(data, code, message)


def _open(source: object, role: str) -> tuple[Report, Side]:
    if isinstance(source, Report):
        report, name = source, None
    elif isinstance(source, str | PathLike):
        report, name = Report.load(source), Path(source).name
    else:
        raise InferProfError(f"{role} must be a Report or the path of one, not {type(source).__name__}.")
    if not (data := report.data)["runs"] and report.kind != "capacity":
        raise InferProfError(
            f"{name or role} is a report of {data['kind']}, which has no runs. Give one of gemma, profile, "
            "bench or capacity."
        )
    software = data["software"]
    return report, Side(
        name=name, kind=data["kind"], created=data["created"], version=software["version"], commit=software["commit"]
    )


def _done(runs: list[Run]) -> list[int]:
    return [index for index, run in enumerate(runs) if run["status"] == "ok"]


def _workload(run: Run) -> tuple[Any, ...]:
    return tuple(run["settings"].get(key) for key in WORKLOAD_KEYS)


def _identity(run: Run) -> tuple[Any, ...]:
    return run["label"], _workload(run)


def _matches(old: list[Run], new: list[Run]) -> list[tuple[int, int]]:
    """The same runtime on the same work; then, where that leaves no doubt, runs that differ in one or both."""
    keys: list[Callable[[Run], object]] = [_identity, lambda run: run["label"], _workload, lambda _: None]
    olds, news = dict(enumerate(old)), dict(enumerate(new))
    matches = []
    for key in keys:
        for value in dict.fromkeys(map(key, olds.values())):
            ours, theirs = ([index for index, run in side.items() if key(run) == value] for side in (olds, news))
            if len(ours) == len(theirs) == 1:
                # A run that failed still takes its partner, which must not be set against a stranger.
                statuses = {olds.pop(ours[0])["status"], news.pop(theirs[0])["status"]}
                if statuses == {"ok"}:
                    matches.append((ours[0], theirs[0]))
    return sorted(matches, key=lambda match: match[1])


def _has_spread(change: Change) -> bool:
    return min(len(change["old_samples"]), len(change["new_samples"])) > 1


def _pair(before: ReportData, after: ReportData, old_run: int, new_run: int) -> Pair:
    old, new = before["runs"][old_run], after["runs"][new_run]
    changes = [
        change_of("metric", None, name, None, (ours["samples"], theirs["samples"]), (ours["median"], theirs["median"]))
        for name in METRICS
        if (ours := old["metrics"][name]) and (theirs := new["metrics"][name])
    ]
    old_phases, new_phases = old["phases"] or {}, new["phases"] or {}
    for name in PHASES:
        if name in old_phases and name in new_phases:
            fused = [*old["fused"].items(), *new["fused"].items()]
            changes += _parts(name, old_phases[name], new_phases[name], fused)
    old_title, new_title = names.title(before["runs"], old_run), names.title(after["runs"], new_run)
    return {
        "label": new_title if old["label"] == new["label"] else f"{old_title} → {new_title}",
        "old_run": old_run,
        "new_run": new_run,
        "workload": dict(zip(WORKLOAD_KEYS, _workload(new), strict=True)),
        # What took no time on one side has no ratio. The others and the metrics carry its change.
        "changes": [change for change in changes if min(change["old_samples"] + change["new_samples"]) > 0],
    }


def _parts(name: str, old: Phase, new: Phase, fused: list[tuple[str, str]]) -> Iterator[Change]:
    def spans(phase: Phase, field: Literal["component", "layer"], wanted: list[Any]) -> list[Span]:
        return [span for span in phase["spans"] if span[field] in wanted]

    def reported_s(field: Literal["component", "layer"], wanted: list[Any]) -> list[float]:
        return [sum(span["seconds"] for span in spans(phase, field, wanted)) for phase in (old, new)]

    for group in comparison.component_groups(new, old, fused):
        bound = breakdown.totals(spans(old, "component", group), old)["bound"]
        peer_group = f"products, {bound or 'unknown'} bound" if breakdown.PRODUCTS.intersection(group) else None
        samples = (_steadied(spans(phase, "component", group), phase) for phase in (old, new))
        yield change_of("component", name, "+".join(group), peer_group, samples, reported_s("component", group))
    for layer in sorted({span["layer"] for span in old["spans"] if span["layer"] is not None}):
        samples = (breakdown.samples_of(spans(phase, "layer", [layer]), phase) for phase in (old, new))
        yield change_of("layer", name, f"L{layer}", "layers", samples, reported_s("layer", [layer]))


def _steadied(spans: list[Span], phase: Phase) -> list[float]:
    """Their time in each request, without stalls, which strike one layer of one request. The metrics keep those."""
    times_s = np.array([span["samples"] for span in spans])
    if len(spans) < _LAYERS_TO_OUTVOTE or times_s.min() <= 0:
        return breakdown.samples_of(spans, phase)
    paces = np.median(times_s / np.median(times_s, axis=1, keepdims=True), axis=0)
    return [float(seconds) for seconds in paces * np.median(times_s / paces, axis=1).sum()]


def _unlike(old: Any, new: Any, keys: tuple[str, ...]) -> list[str]:
    return [
        f"{key.replace('_', ' ')} ({new.get(key)} against {old.get(key)})"
        for key in keys
        if old.get(key) != new.get(key)
    ]


def _unmatched(before: ReportData, after: ReportData, pairs: list[Pair], broken: list[str]) -> Iterator[str]:
    for role, data, side in (("OLD", before, "old_run"), ("NEW", after, "new_run")):
        paired = {pair[side] for pair in pairs}  # type: ignore[literal-required]
        titles = [names.title(data["runs"], index) for index in _done(data["runs"]) if index not in paired]
        if alone := [title for title in titles if role == "NEW" or title not in broken]:
            yield f"Only {role} has results for {', '.join(alone)}, so there is no comparison."
    if not pairs and not broken:
        yield "The reports have no run in common."


def _lacking(before: ReportData, after: ReportData, pairs: list[Pair]) -> Iterator[str]:
    # Beside a server, one text comes to a few tokens more or less.
    is_one_text = before["settings"].get("prompt_sha256", 0) == after["settings"].get("prompt_sha256")
    for pair in pairs:
        old, new = before["runs"][pair["old_run"]], after["runs"][pair["new_run"]]
        if unlike := _unlike(old["settings"], new["settings"], WORKLOAD_KEYS[is_one_text:]):
            yield f"{pair['label']} did other work in NEW than in OLD: {', '.join(unlike)}."
        for name in (name for name in METRICS if bool(old["metrics"][name]) != bool(new["metrics"][name])):
            yield f"{pair['label']} has {name} in only one report. {(old['missing'] | new['missing'])[name]}"


def _notes(before: ReportData, after: ReportData, pairs: list[Pair]) -> Iterator[tuple[str, str]]:
    machine = _unlike(before["machine"], after["machine"], _MACHINE_KEYS)
    if not math.isclose(before["machine"]["memory_bytes"], after["machine"]["memory_bytes"], rel_tol=_MEMORY_TOLERANCE):
        machine += _unlike(before["machine"], after["machine"], ("memory_bytes",))
    model = _unlike(before["model"] or {}, after["model"] or {}, _MODEL_KEYS)
    if before["model"] and after["model"] and before["model"]["layers"] != after["model"]["layers"]:
        model.append("its layers")
    unlike = [("unlike_machine", "The machine", machine), ("unlike_model", "The model", model)]
    for pair in pairs:
        old, new = before["runs"][pair["old_run"]], after["runs"][pair["new_run"]]
        own = tuple(key for key in old["settings"] | new["settings"] if key not in comparison.SHARED_KEYS)
        settings = [*_unlike(old, new, ("runtime",)), *comparison.unlike(new, old)]
        if old["runtime"] == new["runtime"]:
            settings += _unlike(old["settings"], new["settings"], tuple(key for key in own if key not in _IMPLIED))
        else:
            settings += _unlike(old["settings"], new["settings"], ("depth", "batch"))
        unlike.append(("unlike_runs", pair["label"], settings))
        if bool(old["phases"]) != bool(new["phases"]):
            yield "no_components", f"{pair['label']}: only one report has components. Use profile for both."
        if not all(map(_has_spread, pair["changes"])):
            yield "few_samples", f"{pair['label']}: one repeat gives no interval. Measure with --repeat 5."
    for code, subject, differences in unlike:
        if differences:
            yield code, f"{subject} differs, NEW against OLD, in {', '.join(differences)}. The changes include that."

    yield from (("unmatched_runs", message) for message in _unmatched(before, after, pairs, []))
    for role, data in (("OLD", before), ("NEW", after)):
        if doubts := sorted({notice["code"] for notice in data["warnings"]}.intersection(_DOUBTS)):
            yield "doubtful_input", f"{role} has warnings of its own: {', '.join(doubts)}. Mend them and measure again."
