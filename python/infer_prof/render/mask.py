"""The terminal page of `mask`."""

import itertools
from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from infer_prof.render import overview, widgets
from infer_prof.render.text import ABSENT, counted, duration, joined, number, percent, size
from infer_prof.reports.mask_schema import MaskBuild, MaskCell, MaskGeneration, MaskGrid, MaskOutput
from infer_prof.reports.schema import ReportData

RULES = {"budget": "with the budget rule", "prefix": "without it"}
_OTHERS = {"cold": "cold", "lookup": "lookup", "processor_cpu": "torch CPU", "processor_cuda": "torch CUDA"}
_SHOWN_OUTPUTS = 2
_SHOWN_CHARACTERS = 300


def page(data: ReportData) -> Iterator[RenderableType]:
    yield from overview.section(data)
    mask = data["mask"]
    if mask["grid"]:
        yield from _grid(mask["grid"], mask["budget"])
    if mask["generation"]:
        yield from _generation(mask["generation"], mask["budget"])


def _microseconds(seconds: float) -> str:
    return number(seconds * 1e6)


def _verdict(cell: MaskCell) -> Text:
    if cell["meets_target"]:
        return Text("pass", "green")
    return Text("fail, at floor", "yellow") if cell["near_floor"] else Text("fail", "red")


def _grid(grid: MaskGrid, budget: int) -> Iterator[RenderableType]:
    cells, target = grid["cells"], f"{grid['target_s'] * 1e3:g} ms"
    for vocab_size, group in itertools.groupby(cells, lambda cell: cell["vocab_size"]):
        yield widgets.heading(f"{vocab_size:,} tokens", f"µs, median · budget {budget} · one thread")
        table = widgets.table("automaton", ">batch", ">steps", ">a step", ">a row", ">floor", ">× floor", target)
        for cell in group:
            times = (_microseconds(seconds) for seconds in (cell["step_s"], cell["row_s"], cell["floor_s"]))
            counts = (str(cell["batch"]), f"{len(cell['timings']['apply']['samples']):,}")
            table.add_row(cell["name"], *counts, *times, number(cell["step_s"] / cell["floor_s"]), _verdict(cell))
        yield table
    yield widgets.note(
        "A step is Automaton.apply, called from Python with the masks cached. The floor is the lines that must be "
        "written, at the write bandwidth measured at the logits' size."
    )

    yield widgets.heading("Other paths", "µs a step, median")
    shown = [name for name in _OTHERS if name not in grid["missing"]]
    table = widgets.table("automaton", ">tokens", ">batch", ">argmax", *(f">{_OTHERS[name]}" for name in shown))
    for cell in cells:
        timings = (cell["timings"].get(name) for name in ("argmax", *shown))
        times = (_microseconds(timing["median"]) if timing else ABSENT for timing in timings)
        table.add_row(cell["name"], f"{cell['vocab_size']:,}", str(cell["batch"]), *times)
    yield table
    yield widgets.note(
        "argmax is fused with the mask, and writes nothing. cold is a step that must first build its masks, and lookup "
        "the part of a warm step that finds them. torch is MaskLogitsProcessor, which also copies the logits."
    )
    for name, reason in grid["missing"].items():
        yield widgets.note(f"{_OTHERS.get(name, name)} was not timed: {reason}")

    yield widgets.heading("Building", "the grid's automata, and then sparse ones by size")
    yield _builds(grid["automata"] + grid["scaling"])
    if grid["unsatisfiable"]:
        yield widgets.note(f"A chain whose goal is beyond the budget is refused: {grid['unsatisfiable']}")
    yield from _grid_summary(grid, target)


def _builds(builds: list[MaskBuild]) -> RenderableType:
    table = widgets.table("automaton", ">tokens", ">states", ">edges", ">time", ">held", ">at most")
    for build in builds:
        counts = (f"{count:,}" for count in (build["vocab_size"], build["states"], build["edges"]))
        table.add_row(
            build["name"], *counts, duration(build["seconds"]), size(build["bytes"]), size(build["peak_bytes"])
        )
    return table


def _grid_summary(grid: MaskGrid, target: str) -> Iterator[RenderableType]:
    cells = grid["cells"]
    passed = sum(cell["meets_target"] for cell in cells)
    bound = sum(cell["near_floor"] and not cell["meets_target"] for cell in cells)
    rows = [(f"Under {target}", f"{passed} of {counted(len(cells), 'cell')}")]
    if passed < len(cells):
        within = f"{bound} of the other {len(cells) - passed} are within {grid['floor_factor']:g} times their floor"
        rows.append(("At the floor", within))
    if cells:
        largest = max(cell["vocab_size"] for cell in cells)
        rows_s = [cell["argmax_row_s"] for cell in cells if cell["vocab_size"] == largest]
        rows.append(("With argmax", f"{duration(min(rows_s))} to {duration(max(rows_s))} a row at {largest:,} tokens"))
    for build in grid["scaling"][-1:]:
        cost = f"{duration(build['seconds'])} and {size(build['peak_bytes'])}"
        rows.append(("Building", f"{build['states']:,} sparse states take {cost}"))
    yield widgets.heading("Summary")
    yield widgets.facts(rows)


def _output(output: MaskOutput) -> tuple[Text, Text]:
    text = output["text"]
    state = "valid" if output["valid"] else "not valid" if output["complete"] else "cut off"
    picked = "greedy" if output["seed"] is None else f"seed {output['seed']}"
    about = Text(joined(state, picked, counted(len(output["ids"]), "token")), "green" if output["valid"] else "red")
    return about, Text(text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}…")


def _generation(generation: MaskGeneration, budget: int) -> Iterator[RenderableType]:
    build, rules = generation["automaton"], generation["rules"]
    yield widgets.heading("Automaton", f"of the {generation['constraint']}")
    yield widgets.facts(
        [
            ("Size", joined(counted(build["states"], "state"), counted(build["edges"], "edge"), size(build["bytes"]))),
            ("Built in", duration(build["seconds"])),
            ("Budget", f"{counted(budget, 'token')}; the smallest that can be met is {build['min_budget']}"),
        ]
    )

    yield widgets.heading("Outputs", "the first under each rule")
    rows: list[tuple[str, str | Text]] = []
    for name, title in RULES.items():
        for output in [each for each in generation["outputs"] if each["rule"] == name][:_SHOWN_OUTPUTS]:
            rows.append((title.split()[0].capitalize(), Text("\n").join(_output(output))))
    yield widgets.facts(rows)

    yield widgets.heading("Summary", f"within {counted(budget, 'token')}")
    table = widgets.table("", ">outputs", ">complete", ">valid", ">tokens", ">step", ">mask", ">share")
    for rule in rules:
        shares = (percent(rule["complete"], 0), percent(rule["valid"], 0), number(rule["mean_tokens"]))
        times = (duration(rule["step_s"]), duration(rule["mask_s"]), percent(rule["mask_share"], 2))
        table.add_row(RULES.get(rule["name"], rule["name"]), str(rule["outputs"]), *shares, *times)
    yield table
    judge = "the jsonschema library" if generation["constraint"] == "schema" else "matching its bytes"
    yield widgets.note(
        f"The decoded text is judged valid by {judge}. Times are medians. The share is the mask's part of all steps' "
        "time, with the building of masks."
    )
    if any(rule["step_s"] is None for rule in rules):
        yield widgets.note("Where every output ended with its first token, there was no step to time.")
    if any(rule["name"] == "budget" and min(rule["complete"], rule["valid"]) < 1 for rule in rules):
        yield widgets.note("An output under the budget rule is not valid. That is a fault in the mask.", "bold red")
