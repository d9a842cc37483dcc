"""The page of `kv`."""

import math
from collections.abc import Callable, Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from infer_prof.render import kv_findings, overview, widgets
from infer_prof.render.text import ABSENT, counted, duration, interval, joined, number, percent, size
from infer_prof.reports.figures import Estimate
from infer_prof.reports.kv_figures import grouped
from infer_prof.reports.kv_schema import PERPLEXITY, KvContrast, KvResult, KvSpread, KvTask, KvTaskSummary
from infer_prof.reports.schema import ReportData

MIB = 1 << 20


def page(data: ReportData) -> Iterator[RenderableType]:
    kv = data["kv"]
    results = grouped(kv["results"], lambda result: result["task"])
    tasks = {task["label"]: task for task in kv["config"]["tasks"]}
    ran = [summary for summary in kv["tasks"] if summary["task"] in results]
    yield from overview.section(data, _setup(data))
    for summary in ran:
        yield from _quality(tasks[summary["task"]], summary, results[summary["task"]])
    # Memory and speed depend on the context's length, and hardly on what it says.
    for first, *_ in grouped(ran, lambda each: round(math.log2(each["context_tokens"] or 1))).values():
        yield from _memory(first["task"], results[first["task"]])
        yield from _speed(first, results[first["task"]])
    yield from kv_findings.section(data)


def _setup(data: ReportData) -> Iterator[tuple[str, str]]:
    kv = data["kv"]
    config, runtime = kv["config"], kv["runtime"]
    threads, first, count = runtime.get("threads"), config["seed"], config["seeds"]
    facts = (config["runtime"], runtime.get("device"), runtime.get("weights"), threads and f"threads: {threads}")
    yield "Runtime", joined(*(str(fact) for fact in facts if fact))
    ran, planned = sum(task["samples"] for task in kv["tasks"]), count * sum(task["count"] for task in config["tasks"])
    failed = sum(task["failed"] for task in kv["tasks"])
    yield (
        "Samples",
        joined(
            f"{ran:,}" if ran == planned else f"{ran:,} of {planned:,}",
            f"{failed:,} failed" if failed else None,
            f"seed {first}" if count == 1 else f"seeds {first} to {first + count - 1}",
            f"config {kv['config_sha256'][:12]}",
        ),
    )
    yield "Key", "* on the frontier · 95% bootstrap intervals · p: paired, against none"
    yield from (("Note", note) for note in kv["notes"])


def _mib(spread: KvSpread | None) -> str:
    return number(spread and spread["mean"] / MIB)


def _times(spread: KvSpread | None) -> str:
    return f"{spread['mean']:.2f}×" if spread else ABSENT


def _p(contrast: KvContrast | None) -> str:
    p = contrast["p"] if contrast else None
    return ABSENT if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"


def _with_interval(estimate: Estimate | None, show: Callable[[float], str]) -> tuple[str, str]:
    if estimate is None:
        return ABSENT, ABSENT
    return show(estimate["value"]), ABSENT if estimate["low"] is None else interval(estimate, show)


def _change(share: float) -> str:
    return percent(share, 1 if abs(share) < 1 else 0, signed=True)


def _score(share: float) -> str:
    return f"{100 * share:.1f}"


def _table(headers: tuple[str, ...], rows: list[tuple[str, ...]]) -> Table:
    table = widgets.table("policy", *(f">{header}" for header in headers))
    # If the page is too narrow, only the labels fold.
    for column in table.columns[1:]:
        column.no_wrap = True
    for row in rows:
        table.add_row(*row)
    return table


def _quality(task: KvTask, summary: KvTaskSummary, results: list[KvResult]) -> Iterator[RenderableType]:
    is_text, rows = task["metric"] == PERPLEXITY, []
    for result in results:
        versus, cache, quality = result["versus"], result["compressed"], result["quality"]
        p = _p(versus["difference"] if versus else None)
        if is_text:
            kl, top1 = result["kl"], result["top1_agreement"]
            change = _with_interval(versus["loss"] if versus else None, _change)
            cells = [
                number(quality["value"]),
                *change,
                p,
                number(kl and kl["value"]),
                percent(top1 and top1["value"], 0),
            ]
        else:
            difference = f"{100 * versus['difference']['value']:+.1f}" if versus else ABSENT
            cells = [*_with_interval(quality, _score), difference, p]
        part = "" if result["samples"] == summary["samples"] else f" ({counted(result['samples'], 'sample')})"
        label = result["policy"] + " *" * result["on_frontier"] + part
        rows.append((label, *([] if is_text else [_mib(cache["held_bytes"])]), _times(cache["ratio"]), *cells))
    yield widgets.heading(
        task["label"],
        joined(
            counted(summary["samples"], "sample"),
            f"{summary['context_tokens'] or 0:,.0f} tokens",
            "the question is compressed too" if task["options"].get("question") == "inside" else None,
        ),
    )
    if is_text:
        yield _table(("ratio", "ppl", "change", "interval", "p", "KL", "top-1"), rows)
    else:
        yield _table(("MiB", "ratio", "score", "interval", "change", "p"), rows)
    if control := summary["prefill_perplexity"]:
        yield widgets.note(f"The context itself, before compression: perplexity {number(control['value'])}.")
    if (turns := len(results[0]["by_turn"])) > 1:
        headers = tuple(f"turn {turn + 1}" for turn in range(min(turns, 7)))
        yield Text()
        yield _table(headers, [(each["policy"], *map(_score, each["by_turn"][: len(headers)])) for each in results])
    if results[0]["cells"]:
        yield Text()
        yield _grid(results)


def _grid(results: list[KvResult]) -> Table:
    cells = [(result["policy"], cell) for result in results for cell in result["cells"]]
    depths = sorted({cell["depth"] for _, cell in cells})
    depths = depths[:: math.ceil(len(depths) / 7)]
    rows = []
    for length, of_length in sorted(grouped(cells, lambda pair: pair[1]["length"]).items()):
        for policy, own in grouped(of_length, lambda pair: pair[0]).items():
            scores = {cell["depth"]: f"{100 * cell['score']:.0f}" for _, cell in own}
            rows.append((policy, f"{length:,}", *(scores.get(depth, ABSENT) for depth in depths)))
    return _table(("length", *(f"at {depth}%" for depth in depths)), rows)


def _memory(task: str, results: list[KvResult]) -> Iterator[RenderableType]:
    rows: list[tuple[str, ...]] = []
    for result in results:
        cache, end = result["compressed"], result["end"]
        sizes = (_mib(cache["held_bytes"]), _times(cache["ratio"]), _times(cache["full_ratio"]), number(cache["bits"]))
        peak = _mib(result["speed"]["decode_peak_bytes"])
        rows.append((result["policy"], *sizes, _mib(end["held_bytes"]), _times(end["ratio"]), peak))
    yield widgets.heading("Memory", task)
    yield _table(("MiB", "ratio", "full", "bits", "end MiB", "ratio", "peak MiB"), rows)
    yield widgets.note("full, bits: full-attention layers alone. peak: in the timed decoding.")
    for result in results:
        cache, half_life = result["compressed"], result["half_life_tokens"]
        if half_life is not None and cache["shares"]:
            shares = ", ".join(f"{percent(share)} at {bits} bits" for bits, share in cache["shares"].items())
            yield widgets.note(
                f"{result['policy']} holds tokens: {shares}; {size(cache['auxiliary_bytes'])} auxiliary; "
                f"half-life {half_life:,.0f} tokens; {result['end']['requantisations']:g} requantisation passes."
            )


def _speed(summary: KvTaskSummary, results: list[KvResult]) -> Iterator[RenderableType]:
    rows: list[tuple[str, ...]] = []
    for result in results:
        speed, speedup = result["speed"], result["versus"]["speedup"] if result["versus"] else None
        times = (duration(speed["compress_s"]["mean"]), number(speed["decode_tok_s"]), duration(speed["tpot_p95_s"]))
        rows.append((result["policy"], *times, *_with_interval(speedup, "{:.2f}".format), _p(speedup)))
    yield widgets.heading("Speed", summary["task"])
    yield _table(("compress", "tok/s", "p95", "speed-up", "interval", "p"), rows)
    if prefill := summary["prefill_s"]:
        peak = f", peak {_mib(peak_bytes)} MiB" if (peak_bytes := summary["prefill_peak_bytes"]) else ""
        rate = number(summary["prefill_tok_s"])
        yield widgets.note(f"The prefill, which all share: {duration(prefill['mean'])}, {rate} tok/s{peak}.")
