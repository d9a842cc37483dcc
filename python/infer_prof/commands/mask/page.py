"""The page of `mask`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from infer_prof.commands.mask.charts import RULES
from infer_prof.commands.mask.charts import charts as charts
from infer_prof.commands.mask.section import Data, MaskCell, MaskGeneration, MaskGrid, MaskOutput
from infer_prof.pages.blocks import Block, Column, Heading, Text, details, facts, label, note, styled, table, text
from infer_prof.pages.text import count, counted, duration, joined, microseconds, number, percent, rounded, size
from infer_prof.record.names import grouped
from infer_prof.views import overview

_OTHERS = {"cold": "cold", "lookup": "lookup", "processor_cpu": "torch CPU", "processor_cuda": "torch CUDA"}
_SHOWN_OUTPUTS = 2
_SHOWN_CHARACTERS = 300
_TOKENS, _BATCH = Column("vocab_size", "tokens", count), Column("batch", "batch")


def page(data: Data) -> Iterator[Block]:
    mask = data["mask"]
    yield from overview.setup(data)
    yield from _grid(mask["grid"], mask["budget"]) if mask["grid"] else ()
    yield from _generation(mask["generation"], mask["budget"]) if mask["generation"] else ()


def _work(cell: MaskCell, budget: int) -> dict[str, Any]:
    return {"automaton": cell["name"], "vocab_size": cell["vocab_size"], "batch": cell["batch"], "budget": budget}


def _verdict(row: dict[str, Any]) -> Text:
    if row["meets_target"]:
        return styled("green", "pass")
    return styled("yellow", "fail, at floor") if row["near_floor"] else styled("red", "fail")


def _grid(grid: MaskGrid, budget: int) -> Iterator[Block]:
    target = f"{grid['target_s'] * 1e3:g} ms"
    by_vocabulary = grouped(grid["cells"], lambda cell: cell["vocab_size"])
    yield Heading("Summary")
    yield facts(_grid_summary(grid, target))
    for vocab_size, cells in by_vocabulary.items():
        rows = [
            _work(cell, budget)
            | {key: cell.get(key) for key in ("step_s", "row_s", "floor_s", "meets_target", "near_floor")}
            | {"steps": len(cell["timings"]["apply"]["samples"]), "over_floor": cell["step_s"] / cell["floor_s"]}
            for cell in cells
        ]
        titles = {"step_s": "a step", "row_s": "a row", "floor_s": "floor"}
        figures = [Column("steps", "steps", count), *(Column(*each, microseconds) for each in titles.items())]
        verdict = Column("over_floor", "× floor", number), label("meets_target", target, _verdict)
        steps = table("steps", rows, label("automaton"), _BATCH, *figures, *verdict)
        yield Heading(f"{vocab_size:,} tokens", f"µs, median · budget {budget} · one thread")
        yield from [steps] if vocab_size == max(by_vocabulary) else details(steps)
    yield from details(_grid_details(grid, budget))


def _grid_details(grid: MaskGrid, budget: int) -> Iterator[Block]:
    yield note(
        "A step is Automaton.apply, called from Python with the masks cached. The floor is the lines that must be "
        "written, at the write bandwidth measured at the logits' size."
    )
    titles = {"argmax": "argmax"} | {name: title for name, title in _OTHERS.items() if name not in grid["missing"]}
    rows = [
        _work(cell, budget) | {f"{name}_s": timing["median"] for name, timing in cell["timings"].items()}
        for cell in grid["cells"]
    ]
    paths = (Column(f"{name}_s", title, microseconds) for name, title in titles.items())
    yield Heading("Other paths", "µs a step, median")
    yield table("paths", rows, label("automaton"), _TOKENS, _BATCH, *paths)
    yield note(
        "argmax is fused with the mask, and writes nothing. cold is a step that must first build its masks, and lookup "
        "the part of a warm step that finds them. torch is MaskLogitsProcessor, which also copies the logits."
    )
    yield from (note(f"{_OTHERS.get(name, name)} was not timed: {why}") for name, why in grid["missing"].items())
    builds = [{key: each.get(key) for key in each if key != "samples"} for each in grid["automata"] + grid["scaling"]]
    sizes = Column("states", "states", count), Column("edges", "edges", count)
    costs = Column("seconds", "time", duration), Column("bytes", "held", size), Column("peak_bytes", "at most", size)
    yield Heading("Building", "the grid's automata, and then sparse ones by size")
    yield table("builds", builds, label("name", "automaton"), _TOKENS, *sizes, *costs)
    if grid["unsatisfiable"]:
        yield note(f"A chain whose goal is beyond the budget is refused: {grid['unsatisfiable']}")


def _grid_summary(grid: MaskGrid, target: str) -> Iterator[tuple[str, str]]:
    cells = grid["cells"]
    passed = sum(cell["meets_target"] for cell in cells)
    bound = sum(cell["near_floor"] and not cell["meets_target"] for cell in cells)
    yield f"Under {target}", f"{passed} of {counted(len(cells), 'cell')}"
    if others := len(cells) - passed:
        yield "At the floor", f"{bound} of the other {others} are within {grid['floor_factor']:g} times their floor"
    if cells:
        largest = max(cell["vocab_size"] for cell in cells)
        rows_s = [cell["argmax_row_s"] for cell in cells if cell["vocab_size"] == largest]
        yield "With argmax", f"{duration(min(rows_s))} to {duration(max(rows_s))} a row at {largest:,} tokens"
    for build in grid["scaling"][-1:]:
        cost = f"{duration(build['seconds'])} and {size(build['peak_bytes'])}"
        yield "Building", f"{build['states']:,} sparse states take {cost}"


def _output(output: MaskOutput) -> Text:
    words = output["text"]
    state = "valid" if output["valid"] else "not valid" if output["complete"] else "cut off"
    picked = "greedy" if output["seed"] is None else f"seed {output['seed']}"
    about = styled("green" if output["valid"] else "red", joined(state, picked, counted(len(output["ids"]), "token")))
    if overrides := output.get("budget_overrides"):
        about = text(about, styled("yellow", f" · the budget chose {overrides} of them"))
    return text(about, "\n", words if len(words) <= _SHOWN_CHARACTERS else f"{words[:_SHOWN_CHARACTERS]}…")


def _generation(generation: MaskGeneration, budget: int) -> Iterator[Block]:
    build, rules = generation["automaton"], generation["rules"]
    sizes = "too many states to count"
    if build["states"] is not None and build["edges"] is not None:
        sizes = joined(counted(build["states"], "state"), counted(build["edges"], "edge"))
    cost = joined(size(build["bytes"]), f"built in {duration(build['seconds'])}")
    least = f"{counted(budget, 'token')}; the smallest that can be met is {build['min_budget']}"
    yield facts([("Automaton", joined(sizes, cost)), ("Budget", least)])
    yield Heading("Summary", f"of the {generation['constraint']} · within {counted(budget, 'token')}")
    yield table(
        "rules",
        (
            {"budget": budget, "prompt_tokens": generation["prompt_tokens"], "budget_overrides": None, **rule}
            for rule in rules
        ),
        *(label("name", "", lambda row: RULES.get(row["name"], row["name"])), Column("outputs", "outputs")),
        *(Column("complete", "complete", rounded), Column("valid", "valid", rounded)),
        *(Column("mean_tokens", "tokens", number), Column("budget_overrides", "forced", number)),
        Column("step_s", "step", duration),
        *(Column("mask_s", "mask", duration), Column("mask_share", "share", partial(percent, decimals=2))),
    )
    judge = "the jsonschema library" if generation["constraint"] == "schema" else "matching its bytes"
    share = "The share is the mask's part of all steps' time, with the building of masks."
    yield from details(note(f"The decoded text is judged valid by {judge}. Times are medians. {share}"))
    if overridden := sum(bool(output.get("budget_overrides")) for output in generation["outputs"]):
        yield note(
            f"In {counted(overridden, 'output')} the budget ruled out the model's choice of a token. Such an output is "
            "valid, but may be wrong. Raise --budget if that matters.",
            "yellow",
        )
    if any(rule["step_s"] is None for rule in rules):
        yield note("Where every output ended with its first token, there was no step to time.")
    if any(rule["name"] == "budget" and min(rule["complete"], rule["valid"]) < 1 for rule in rules):
        yield note("An output under the budget rule is not valid. That is a fault in the mask.", "bold red")
    outputs = grouped(generation["outputs"], lambda output: output["rule"])
    yield Heading("Outputs", "the first under each rule")
    yield facts(
        ("With" if rule == "budget" else "Without", _output(output))
        for rule, own in sorted(outputs.items())
        for output in own[:_SHOWN_OUTPUTS]
    )
