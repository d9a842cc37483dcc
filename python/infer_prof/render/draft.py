"""The page of `draft`."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from infer_prof.render import overview, widgets
from infer_prof.render.text import ABSENT, counted, duration, interval, joined, number, percent, size
from infer_prof.reports import stats
from infer_prof.reports.draft_schema import DRAFT_STAGES, SWEPT, Draft, DraftCell, DraftPrompt
from infer_prof.reports.figures import Estimate
from infer_prof.reports.schema import ReportData

METHODS = {
    "plain": "plain",
    "simd": "SIMD",
    "index": "index",
    "index_moving": "moving",
    "torch": "torch",
    "transformers": "transformers",
}
GPU_METHODS = {"torch_gpu": "torch on the GPU", "round_trip": "copy to the CPU and back"}
FIELDS = {"prompt_tokens": "prompt", "batch": "batch", "hit": "hit", "budget": "budget"}


def page(data: ReportData) -> Iterator[RenderableType]:
    yield from overview.section(data)
    yield from _generation(data) if data["model"] else _searches(data)


def by_group(section: Draft) -> dict[int, list[DraftCell]]:
    groups: dict[int, list[DraftCell]] = {}
    for cell in section["cells"]:
        groups.setdefault(cell["group"], []).append(cell)
    return groups


def setting(cell: Mapping[str, Any], field: str | None = None) -> str:
    """Of the field that the cell's group varies, unless another is named."""
    value = cell[field or SWEPT[cell["group"]]]
    return value if isinstance(value, str) else f"{value:,}"


def fixed(cell: DraftCell) -> str:
    return joined(*(f"{word} {setting(cell, key)}" for key, word in FIELDS.items() if key != SWEPT[cell["group"]]))


def times(value: float) -> str:
    return f"{value:.2f}×"


def _microseconds(seconds: float | None) -> str:
    return number(None if seconds is None else seconds * 1e6)


def _spread(cell: DraftCell) -> float | None:
    spreads = (
        ((timing["p75_s"] or 0) - (timing["p25_s"] or 0)) / median_s
        for name, timing in cell["timings"].items()
        if name in METHODS and (median_s := timing["median_s"]) and len(timing["samples"]) > 1
    )
    return max(spreads, default=None)


def _searches(data: ReportData) -> Iterator[RenderableType]:
    section = data["draft"]
    for group, cells in by_group(section).items():
        swept = FIELDS[SWEPT[group]]
        yield widgets.heading(f"Group {group}", joined("µs a step", fixed(cells[0])))
        table = widgets.table(swept, ">drafted", *(f">{title}" for title in METHODS.values()), ">spread")
        for cell in cells:
            medians = (_microseconds(cell["timings"][name]["median_s"]) for name in METHODS)
            drafted = sum(cell["lengths"]) - cell["batch"]
            table.add_row(setting(cell), f"{drafted:,}", *medians, percent(_spread(cell), 0))
        yield table
        if spent := [cell["budget"] for cell in cells if cell["budget"] <= cell["batch"]]:
            yield widgets.note(f"Up to {max(spent)}, the current tokens use up the budget, and nothing is searched.")

    yield widgets.heading("Methods", "medians; the spread is a row's widest interquartile range")
    threads, libraries = counted(data["machine"]["threads"], "thread"), data["software"]["libraries"]
    yield widgets.facts(
        [
            ("plain, SIMD", f"scans on one thread, timed in Rust; {data['machine']['isa']} kernels"),
            ("index", "one query again and again, so its slots stay in the CPU's cache"),
            ("moving", "the index, with a random token added to each row at every step"),
            ("torch", joined("batched, on the CPU", threads, libraries.get("torch"))),
            ("transformers", joined("prompt lookup, row by row", threads, libraries.get("transformers"))),
        ]
    )
    yield from _index(section)
    if section["gpu"]:
        yield widgets.heading("GPU", joined("µs a step", section["gpu"]))
        table = widgets.table("group", "", *(f">{title}" for title in GPU_METHODS.values()))
        for cell in section["cells"]:
            table.add_row(*_place(cell), *(_microseconds(cell["timings"][name]["median_s"]) for name in GPU_METHODS))
        yield table
    yield from _search_verdict(section)


def _place(cell: DraftCell) -> tuple[str, str]:
    field = SWEPT[cell["group"]]
    return str(cell["group"]), f"{FIELDS[field]} {setting(cell)}"


def _index(section: Draft) -> Iterator[RenderableType]:
    yield widgets.heading("Index", "built once, on one thread")
    table = widgets.table("group", "", ">build", ">size", ">overtakes SIMD after")
    for cell in section["cells"]:
        steps, timings = cell["overtakes_after"], cell["timings"]
        is_known = all(timings[name]["samples"] for name in ("simd", "index_moving"))
        after = counted(steps, "step") if steps is not None else "never" if is_known else ABSENT
        table.add_row(*_place(cell), duration(timings["index_build"]["median_s"]), size(cell["index_bytes"]), after)
    yield table


def _search_verdict(section: Draft) -> Iterator[RenderableType]:
    yield widgets.heading("Verdict")
    timings = [(cell, name, timing) for cell in section["cells"] for name, timing in cell["timings"].items()]
    wrong = [(cell, name, timing) for cell, name, timing in timings if timing["wrong"]]
    for cell, name, timing in wrong:
        yield Text(f"{name} is wrong in group {', '.join(_place(cell))}. {timing['reason']}", "bold red")
    if not wrong:
        yield Text("Every method that was timed gave the expected draft for every row.", "bold green")
    if target := section["target"]:
        cell = section["cells"][target["cell"]]
        index, scan = (duration(cell["timings"][name]["median_s"]) for name in ("index_moving", "simd"))
        yield Text(
            f"At {cell['batch']} × {cell['prompt_tokens']:,} tokens the index takes {index} a step with a moving "
            f"query, which {'meets' if target['met'] else 'misses'} the target of {target['limit_s'] * 1e6:g} µs. "
            f"The SIMD scan takes {scan}.",
            "" if target["met"] else "yellow",
        )
    absent: dict[str, dict[str, None]] = {}
    for _, name, timing in timings:
        if timing["reason"] and not timing["wrong"]:
            absent.setdefault(timing["reason"], {})[name] = None
    for reason, names in absent.items():
        yield widgets.note(f"Not measured ({', '.join(names)}): {reason}")


def _speedup(estimate: Estimate | None) -> str:
    return ABSENT if estimate is None else f"{times(estimate['value'])} ({interval(estimate, '{:.2f}'.format)})"


def _generation(data: ReportData) -> Iterator[RenderableType]:
    section, settings = data["draft"], data["settings"]
    prompts = section["prompts"]
    engine = joined(
        f"{', '.join(section['weight_types'])} weights",
        f"{data['machine']['isa']} kernels",
        counted(data["machine"]["threads"], "thread"),
        settings["kv"] and f"KV {settings['kv']}",
    )
    drafter = joined(
        f"n-grams of up to {settings['max_ngram']}",
        f"drafts of up to {settings['max_draft']}",
        "adaptive" if settings["adaptive"] else "fixed rule",
    )
    yield widgets.facts([("Engine", engine), ("Drafter", drafter)])

    yield widgets.heading("Speed-up", "over plain greedy decoding, in turns with it · 95% intervals")
    table = widgets.table("prompt", ">plain tok/s", ">drafted", ">decode only", ">with prefill")
    for prompt in prompts:
        rates = number(prompt["plain_tok_s"]), number(prompt["drafted_tok_s"])
        table.add_row(prompt["name"], *rates, _speedup(prompt["decode_speedup"]), _speedup(prompt["total_speedup"]))
    yield table

    yield widgets.heading("Drafts")
    table = widgets.table("prompt", "repeats", ">in", ">out", ">accepted", ">tokens a step", ">steps with a draft")
    for prompt in prompts:
        table.add_row(
            prompt["name"],
            prompt["repetition"] or ABSENT,
            f"{prompt['prompt_tokens']:,}",
            f"{prompt['new_tokens']:,}",
            percent(prompt["acceptance"]),
            number(prompt["tokens_per_step"]),
            percent(prompt["draft_share"]),
        )
    yield table

    yield widgets.heading("A drafted step", "mean time · verifying is the whole forward pass")
    table = widgets.table("prompt", ">drafting", ">verifying", ">rollback", ">other")
    for prompt in prompts:
        step_s = prompt["step_s"] or {}
        table.add_row(prompt["name"], *(duration(step_s.get(stage)) for stage in (*DRAFT_STAGES, "other")))
    yield table
    if settings["kv"]:
        yield widgets.note("Rollback includes the KV policy's compression, which plain decoding pays for too.")

    if costs := section["pass_costs"]:
        yield widgets.heading("Cost of a step", "by the tokens in its pass · median, against a plain step")
        table = widgets.table(">tokens", ">steps", ">cost", "")
        dearest = max(cost["relative"] for cost in costs)
        for cost in costs:
            bar = widgets.bar(cost["relative"] / dearest, 30)
            table.add_row(str(cost["tokens"]), f"{cost['passes']:,}", times(cost["relative"]), bar)
        yield table
    yield from _generation_verdict(prompts)


def _generation_verdict(prompts: list[DraftPrompt]) -> Iterator[RenderableType]:
    yield widgets.heading("Verdict")
    for prompt in prompts:
        if places := [place for repeat in prompt["repeats"] if (place := repeat["first_difference"]) is not None]:
            yield Text(f"{prompt['name']}: drafting changed the output, from new token {min(places) + 1}.", "bold red")
    if all(prompt["lossless"] for prompt in prompts):
        yield Text("In every repeat, the drafted output equals plain greedy's token for token.", "bold green")
    for kind in ("much", "little"):
        speedups = (prompt["decode_speedup"] for prompt in prompts if prompt["repetition"] == kind)
        if estimates := [estimate for estimate in speedups if estimate]:
            values = sorted(estimate["value"] for estimate in estimates)
            span = " to ".join(dict.fromkeys(map(times, (values[0], values[-1]))))
            doubt = "" if any(stats.differs(estimate, 1.0) for estimate in estimates) else " That may be noise."
            yield Text(f"On prompts that repeat {kind}, decoding runs at {span} of its plain speed.{doubt}")
