"""The section of a `mask` report, and its derived fields."""

import statistics
from typing import Literal

from typing_extensions import NotRequired, TypedDict

from infer_prof.analysis import stats
from infer_prof.record.names import grouped
from infer_prof.record.schema import Derived, ReportData


class MaskTiming(TypedDict):
    samples: list[float]
    """Seconds for each step that was really run."""
    median: NotRequired[Derived[float]]
    p25: NotRequired[Derived[float]]
    p75: NotRequired[Derived[float]]
    p99: NotRequired[Derived[float]]


class MaskCell(TypedDict):
    name: str
    """The automaton: chain, sparse, dense or schema."""
    vocab_size: int
    batch: int
    states: int | None
    timings: dict[str, MaskTiming]
    """apply, cold, lookup, argmax, and processor_DEVICE for each device."""
    floor_bytes: list[int]
    """For each step of apply: the 64-byte lines that hold a forbidden token, and each row's bitmask."""
    write_samples: list[float]
    """Bytes a second in filling as many bytes as the logits have, just before and after apply."""
    step_s: NotRequired[Derived[float]]
    row_s: NotRequired[Derived[float]]
    argmax_row_s: NotRequired[Derived[float]]
    floor_s: NotRequired[Derived[float]]
    meets_target: NotRequired[Derived[bool]]
    near_floor: NotRequired[Derived[bool]]


class MaskBuild(TypedDict):
    name: str
    vocab_size: int
    states: int | None
    """None if they are too many to visit, and so are the edges."""
    edges: int | None
    min_budget: int | None
    bytes: int
    peak_bytes: int
    """The most that the engine had allocated for it while it was built."""
    samples: list[float]
    """Seconds to compile it and find `min_budget`."""
    seconds: NotRequired[Derived[float]]


class MaskGrid(TypedDict):
    target_s: float
    floor_factor: float
    """A cell is near its floor within this many times."""
    cells: list[MaskCell]
    automata: list[MaskBuild]
    """Those of the cells."""
    scaling: list[MaskBuild]
    unsatisfiable: str | None
    """The error for a chain whose goal is beyond the budget."""
    missing: dict[str, str]
    """Timing -> why no cell has it."""


class MaskOutput(TypedDict):
    rule: Literal["budget", "prefix"]
    """With the budget rule, or only kept a valid prefix."""
    seed: int | None
    """None for greedy decoding."""
    ids: list[int]
    """Without a stop id."""
    text: str
    complete: bool
    """The automaton ended at a goal."""
    valid: bool
    """The decoded text passed a check of its own."""
    budget_overrides: NotRequired[int]
    """The tokens at which the budget ruled out the likeliest valid one. Reports of the first release lack it."""
    step_samples: list[float]
    """Seconds for each step after the prefill."""
    mask_samples: list[float]
    """The mask's part of each. With greedy decoding it includes the argmax."""


class MaskRule(TypedDict):
    name: str
    outputs: int
    complete: float
    valid: float
    mean_tokens: float
    budget_overrides: NotRequired[float]
    """The mean of an output."""
    step_s: float | None
    """The median. None if every output ended with its first token."""
    mask_s: float | None
    mask_share: float | None
    """Of all steps' time together, so with the masks that had to be built."""


class MaskGeneration(TypedDict):
    constraint: Literal["schema", "regex"]
    automaton: MaskBuild
    prompt_tokens: int
    outputs: list[MaskOutput]
    rules: NotRequired[Derived[list[MaskRule]]]


class MaskSection(TypedDict):
    budget: int
    grid: MaskGrid | None
    """None with a model."""
    generation: MaskGeneration | None
    """None without one."""


class Data(ReportData):
    mask: MaskSection


def summarise(data: Data) -> None:
    mask = data["mask"]
    for build in _builds(mask):
        build["seconds"] = statistics.median(build["samples"])
    if grid := mask["grid"]:
        for cell in grid["cells"]:
            _cell(cell, grid)
    if generation := mask["generation"]:
        outputs = generation["outputs"]
        generation["rules"] = [_rule(*each) for each in grouped(outputs, lambda output: output["rule"]).items()]
        if data["status"] != "interrupted":
            is_kept = all(each["complete"] and each["valid"] for each in outputs if each["rule"] == "budget")
            data["status"] = "ok" if is_kept else "failed"


def _builds(mask: MaskSection) -> list[MaskBuild]:
    grid, generation = mask["grid"], mask["generation"]
    return (grid["automata"] + grid["scaling"] if grid else []) + ([generation["automaton"]] if generation else [])


def _cell(cell: MaskCell, grid: MaskGrid) -> None:
    for timing in cell["timings"].values():
        metric = stats.describe(timing["samples"])
        timing.update({"median": metric["median"], "p25": metric["p25"], "p75": metric["p75"], "p99": metric["p99"]})
    step_s = cell["step_s"] = cell["timings"]["apply"]["median"]
    floor_s = cell["floor_s"] = statistics.median(cell["floor_bytes"]) / max(cell["write_samples"])
    cell["row_s"] = step_s / cell["batch"]
    cell["argmax_row_s"] = cell["timings"]["argmax"]["median"] / cell["batch"]
    cell["meets_target"] = step_s < grid["target_s"]
    cell["near_floor"] = step_s < grid["floor_factor"] * floor_s


def _rule(name: str, outputs: list[MaskOutput]) -> MaskRule:
    steps_s = [seconds for output in outputs for seconds in output["step_samples"]]
    masks_s = [seconds for output in outputs for seconds in output["mask_samples"]]
    rule: MaskRule = {
        "name": name,
        "outputs": len(outputs),
        "complete": statistics.fmean(output["complete"] for output in outputs),
        "valid": statistics.fmean(output["valid"] for output in outputs),
        "mean_tokens": statistics.fmean(len(output["ids"]) for output in outputs),
        "step_s": statistics.median(steps_s) if steps_s else None,
        "mask_s": statistics.median(masks_s) if masks_s else None,
        "mask_share": sum(masks_s) / sum(steps_s) if steps_s else None,
    }
    if all("budget_overrides" in output for output in outputs):
        rule["budget_overrides"] = statistics.fmean(output["budget_overrides"] for output in outputs)
    return rule
