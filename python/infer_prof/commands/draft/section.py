"""The section of a `draft` report, and its derived fields."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

from typing_extensions import NotRequired, TypedDict

from infer_prof.analysis import stats
from infer_prof.record.schema import Derived, Estimate, ReportData

DRAFT_STAGES = ("draft", "verify", "rollback")
SWEPT = {1: "prompt_tokens", 2: "batch", 3: "hit", 4: "budget", 5: "budget"}
"""Group -> the field of its cells that varies."""
_TARGET_S = 10e-6
_TARGET_SIZE = (16, 131_072)


class DraftTiming(TypedDict):
    samples: list[float]
    """Seconds for one step of the whole batch."""
    reason: str | None
    """Why there are none."""
    wrong: bool
    """Whether the drafts were not the expected ones."""
    median_s: NotRequired[Derived[float | None]]
    p25_s: NotRequired[Derived[float | None]]
    p75_s: NotRequired[Derived[float | None]]


class DraftCell(TypedDict):
    group: Literal[1, 2, 3, 4, 5]
    prompt_tokens: int
    batch: int
    hit: str
    budget: int
    lengths: list[int]
    """Each row's draft and its current token."""
    index_bytes: int | None
    timings: dict[str, DraftTiming]
    """By method. `index_build` is paid once, and `round_trip` only copies."""
    overtakes_after: NotRequired[Derived[int | None]]
    """The steps after which the index has paid for its build, against the SIMD scan. None if it never does."""


class DraftTarget(TypedDict):
    """The index with a moving query, at the longest prompt of group 1."""

    cell: int
    limit_s: float
    met: bool


class DraftSide(TypedDict):
    """One generation."""

    prefill_s: float
    decode_s: float
    pass_tokens: list[int]
    """The tokens that each pass after the prefill was fed."""
    pass_s: list[float]
    """The sum of each one's laps."""
    stages_s: dict[str, float]
    """By `DRAFT_STAGES`, over all passes."""
    drafted: int
    accepted: int
    emitted: int
    """Without the token that the prefill picks."""


class DraftRepeat(TypedDict):
    plain: DraftSide
    drafted: DraftSide
    first_difference: int | None
    """The index of the first new token in which the two differ."""


class DraftPassCost(TypedDict):
    tokens: int
    passes: int
    relative: float
    """Its median time over that of plain decoding's passes."""


class DraftPrompt(TypedDict):
    name: str
    repetition: Literal["much", "little"] | None
    prompt_tokens: int
    output: str | None
    """None without a tokenizer."""
    repeats: list[DraftRepeat]
    # None where no pass followed the prefill; `acceptance` also where nothing was drafted.
    new_tokens: NotRequired[Derived[int]]
    lossless: NotRequired[Derived[bool]]
    acceptance: NotRequired[Derived[float | None]]
    tokens_per_step: NotRequired[Derived[float | None]]
    draft_share: NotRequired[Derived[float | None]]
    """Of the passes, those with a draft."""
    plain_tok_s: NotRequired[Derived[float | None]]
    drafted_tok_s: NotRequired[Derived[float | None]]
    step_s: NotRequired[Derived[dict[str, float] | None]]
    """The mean pass of drafted decoding, by `DRAFT_STAGES` and `other`."""
    decode_speedup: NotRequired[Derived[Estimate | None]]
    total_speedup: NotRequired[Derived[Estimate]]
    """With the prefill."""


class DraftSection(TypedDict):
    cells: list[DraftCell]
    """Without a model."""
    gpu: str | None
    prompts: list[DraftPrompt]
    """With a model."""
    weight_types: list[str]
    target: NotRequired[Derived[DraftTarget | None]]
    pass_costs: NotRequired[Derived[list[DraftPassCost]]]


class Data(ReportData):
    draft: DraftSection


def summarise(data: Data) -> None:
    section = data["draft"]
    for cell in section["cells"]:
        _cell(cell)
    for prompt in section["prompts"]:
        _prompt(prompt)
    section["target"] = _target(section["cells"])
    section["pass_costs"] = _pass_costs(section["prompts"])
    is_wrong = any(timing["wrong"] for timing in _timings(section))
    if is_wrong or not all(prompt["lossless"] for prompt in section["prompts"]):
        data["status"] = "failed"


def _timings(section: DraftSection) -> list[DraftTiming]:
    return [timing for cell in section["cells"] for timing in cell["timings"].values()]


def _cell(cell: DraftCell) -> None:
    for timing in cell["timings"].values():
        metric = stats.describe(timing["samples"]) if timing["samples"] else None
        timing["median_s"] = metric["median"] if metric else None
        timing["p25_s"] = metric["p25"] if metric else None
        timing["p75_s"] = metric["p75"] if metric else None
    build_s, scan_s, index_s = (cell["timings"][name]["median_s"] for name in ("index_build", "simd", "index_moving"))
    cell["overtakes_after"] = None
    if build_s is not None and scan_s is not None and index_s is not None and scan_s > index_s:
        cell["overtakes_after"] = math.ceil(build_s / (scan_s - index_s))


def _target(cells: Sequence[DraftCell]) -> DraftTarget | None:
    for index, cell in enumerate(cells):
        seconds = cell["timings"]["index_moving"]["median_s"]
        if (cell["batch"], cell["prompt_tokens"]) == _TARGET_SIZE and seconds is not None:
            return {"cell": index, "limit_s": _TARGET_S, "met": seconds < _TARGET_S}
    return None


def _speedup(pairs_s: Iterable[tuple[float, float]]) -> Estimate:
    """The geometric mean of plain / drafted. The two sides of a pair took turns, so its ratio is one sample."""
    # Against a side that never varies, Welch's interval is Student's for these samples alone.
    return stats.ratio([plain_s / drafted_s for plain_s, drafted_s in pairs_s], [1.0, 1.0])


def _prompt(prompt: DraftPrompt) -> None:
    pairs = [(repeat["plain"], repeat["drafted"]) for repeat in prompt["repeats"]]
    plain, drafted = zip(*pairs, strict=True)
    prompt["new_tokens"] = plain[0]["emitted"] + 1
    prompt["lossless"] = all(repeat["first_difference"] is None for repeat in prompt["repeats"])
    prompt["total_speedup"] = _speedup(
        (first["prefill_s"] + first["decode_s"], second["prefill_s"] + second["decode_s"]) for first, second in pairs
    )
    offered = sum(side["drafted"] for side in drafted)
    prompt["acceptance"] = sum(side["accepted"] for side in drafted) / offered if offered else None
    if not all(side["pass_tokens"] for side in (*plain, *drafted)):
        prompt["tokens_per_step"] = prompt["draft_share"] = prompt["plain_tok_s"] = prompt["drafted_tok_s"] = None
        prompt["step_s"] = prompt["decode_speedup"] = None
        return
    passes = [tokens for side in drafted for tokens in side["pass_tokens"]]
    prompt["tokens_per_step"] = sum(side["emitted"] for side in drafted) / len(passes)
    prompt["draft_share"] = sum(tokens > 1 for tokens in passes) / len(passes)
    # Geometric, so that their ratio is the speed-up.
    prompt["plain_tok_s"], prompt["drafted_tok_s"] = (
        statistics.geometric_mean(side["emitted"] / side["decode_s"] for side in sides) for sides in (plain, drafted)
    )
    prompt["decode_speedup"] = _speedup((first["decode_s"], second["decode_s"]) for first, second in pairs)
    step_s = {stage: sum(side["stages_s"][stage] for side in drafted) / len(passes) for stage in DRAFT_STAGES}
    step_s["other"] = sum(side["decode_s"] for side in drafted) / len(passes) - sum(step_s.values())
    prompt["step_s"] = step_s


def _pass_costs(prompts: Sequence[DraftPrompt]) -> list[DraftPassCost]:
    """Each pass is set against the plain ones of its own repeat, which had its context and the machine's load."""
    relative: dict[int, list[float]] = defaultdict(list)
    for repeat in (repeat for prompt in prompts for repeat in prompt["repeats"] if repeat["plain"]["pass_s"]):
        plain_s = statistics.median(repeat["plain"]["pass_s"])
        for tokens, seconds in zip(repeat["drafted"]["pass_tokens"], repeat["drafted"]["pass_s"], strict=True):
            relative[tokens].append(seconds / plain_s)
    return [
        {"tokens": tokens, "passes": len(ratios), "relative": statistics.median(ratios)}
        for tokens, ratios in sorted(relative.items())
    ]
