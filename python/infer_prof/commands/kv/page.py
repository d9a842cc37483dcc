"""The page of `kv`."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from infer_prof.commands.kv import findings
from infer_prof.commands.kv.charts import MIB
from infer_prof.commands.kv.charts import charts as charts
from infer_prof.commands.kv.schema import (
    PERPLEXITY,
    KvContrast,
    KvResult,
    KvSection,
    KvSpread,
    KvTask,
    KvTaskSummary,
    KvWorker,
)
from infer_prof.commands.kv.section import Data
from infer_prof.pages.blocks import Block, Column, Heading, details, facts, label, note, table
from infer_prof.pages.text import (
    ABSENT,
    count,
    counted,
    duration,
    interval,
    joined,
    number,
    percent,
    rounded,
    size,
    times,
)
from infer_prof.record.names import grouped
from infer_prof.views import overview

_MOST_COLUMNS = 7
_TASKS_IN_A_TABLE = 3
_KEY = "* on the frontier · 95% bootstrap intervals · p: paired, against none"


def page(data: Data) -> Iterator[Block]:
    kv = data["kv"]
    results = grouped(kv["results"], lambda result: result["task"])
    tasks = {task["label"]: task for task in kv["config"]["tasks"]}
    ran = [summary for summary in kv["tasks"] if summary["task"] in results]
    yield from overview.setup(data)
    yield facts([*_setup(kv), *_workers(kv), *_scope(data)])
    yield from details(facts([("Key", _KEY)]))
    yield from findings.section(data)
    yield from _policies(kv, ran, results) if ran else ()
    for summary in ran:
        yield from details(_quality(tasks[summary["task"]], summary, results[summary["task"]]))
    # Memory and speed depend on the context's length, and hardly on what it says.
    for first, *_ in grouped(ran, lambda each: round(math.log2(each["context_tokens"] or 1))).values():
        yield from details(_memory(first, results[first["task"]]), _speed(kv, first, results[first["task"]]))


def _setup(kv: KvSection) -> Iterator[tuple[str, str]]:
    config, runtime = kv["config"], kv["runtime"]
    threads, first, seeds = runtime.get("threads"), config["seed"], config["seeds"]
    about = (config["runtime"], runtime.get("device"), runtime.get("weights"), threads and counted(threads, "thread"))
    yield "Runtime", joined(*(str(fact) for fact in about if fact))
    ran, planned = sum(task["samples"] for task in kv["tasks"]), seeds * sum(task["count"] for task in config["tasks"])
    failed = sum(task["failed"] for task in kv["tasks"])
    counts = f"{ran:,}" if ran == planned else f"{ran:,} of {planned:,}", f"{failed:,} failed" if failed else None
    seed_range = f"seed {first}" if seeds == 1 else f"seeds {first} to {first + seeds - 1}"
    yield "Samples", joined(*counts, seed_range, f"config {kv['config_sha256'][:12]}")
    yield from (("Note", each) for each in kv["notes"])


def _machines(kv: KvSection) -> dict[int, list[KvWorker]]:
    return grouped(kv.get("workers", []), lambda worker: worker["machine"])


def _workers(kv: KvSection) -> Iterator[tuple[str, str]]:
    """One for each machine of a cluster."""
    first = kv["config"]["policies"][0]["label"]
    ran = Counter(kv["workers"][t["worker"]]["machine"] for t in kv["trials"] if "worker" in t and t["policy"] == first)
    for place, own in (machines := _machines(kv)).items():
        hardware, device = own[0]["hardware"], str(own[0]["runtime"].get("device"))
        work = (
            f"{counted(len(own), 'worker')} of {counted(hardware['threads'], 'thread')}",
            counted(ran[place], "sample"),
        )
        yield (
            ("Cluster", joined(*work))
            if len(machines) == 1
            else (f"Machine {place}", joined(hardware["cpu"], device, *work))
        )


def _timed_on(kv: KvSection, summary: KvTaskSummary) -> str | None:
    return f"machine {summary['machine']}" if len(_machines(kv)) > 1 and "machine" in summary else None


def _scope(data: Data) -> Iterator[tuple[str, str]]:
    layers = data["model"]["layers"] if data["model"] else []
    if others := sum(layer["attention"] in ("linear", "conv") for layer in layers):
        attending = counted(len(layers) - others, "attention layer")
        yield "Layers", f"Policies and sizes are of the {attending}. The other {others} keep a state of fixed size."


def _mib(size_bytes: float) -> str:
    return number(size_bytes / MIB)


def _mean(spread: KvSpread | None) -> float | None:
    return spread["mean"] if spread else None


def _change(share: float) -> str:
    return percent(share, 1 if abs(share) < 1 else 0, signed=True)


def _score(share: float) -> str:
    return f"{100 * share:.1f}"


def _value(key: str, title: str, show: Callable[[float], str]) -> Column:
    return Column(key, title, lambda estimate: show(estimate["value"]))


def _estimate(key: str, title: str, show: Callable[[float], str]) -> tuple[Column, Column]:
    ends = Column(key, "interval", lambda estimate: ABSENT if estimate["low"] is None else interval(estimate, show))
    return _value(key, title, show), ends


def _p(key: str) -> Column:
    def show(contrast: KvContrast) -> str:
        return ABSENT if (p := contrast["p"]) is None else "<0.001" if p < 0.001 else f"{p:.3f}"

    return Column(key, "p", show)


def _start(summary: KvTaskSummary, result: KvResult) -> dict[str, Any]:
    """What every record of a policy on a task holds."""
    cache = result["compressed"]
    work = {"task": result["task"], "policy": result["policy"], "context_tokens": summary["context_tokens"]}
    return work | {"samples": result["samples"], "bytes": _mean(cache["held_bytes"]), "ratio": _mean(cache["ratio"])}


def _versus(result: KvResult, key: str) -> Any:
    return dict(result["versus"] or {}).get(key)


def _policies(kv: KvSection, ran: list[KvTaskSummary], results: dict[str, list[KvResult]]) -> Iterator[Block]:
    """Every policy on every task. The cache and the speed are those of the first task of each table."""
    metrics = {task["label"]: task["metric"] for task in kv["config"]["tasks"]}
    names = {task["label"]: task["name"] for task in kv["config"]["tasks"]}
    kinds = Counter(map(names.get, results))
    yield Heading("Policies", "perplexity: lower is better · scores: out of 100")
    for summaries in (ran[first : first + _TASKS_IN_A_TABLE] for first in range(0, len(ran), _TASKS_IN_A_TABLE)):
        rows, records = dict[str, dict[str, Any]](), []
        columns = [label("policy"), Column("ratio", "smaller", times), _value("speedup", "decode", times)]
        for summary in summaries:
            task, kind = summary["task"], names[summary["task"]]
            columns.append(
                _value(task, kind if kinds[kind] == 1 else task, number if metrics[task] == PERPLEXITY else _score)
            )
            for result in results[task]:
                own = {"quality": result["quality"], **{key: _versus(result, key) for key in ("loss", "speedup")}}
                records.append(_start(summary, result) | {"metric": metrics[task]} | own)
                rows.setdefault(result["policy"], dict(records[-1]))[task] = result["quality"]
        yield table("policies", rows.values(), *columns, records=records)
        if machine := _timed_on(kv, summaries[0]):
            yield note(f"decode is from {machine} alone. Speeds are not pooled across machines.")


def _quality(task: KvTask, summary: KvTaskSummary, results: list[KvResult]) -> Iterator[Block]:
    def policy(row: dict[str, Any]) -> str:
        part = "" if row["samples"] == summary["samples"] else f" ({counted(row['samples'], 'sample')})"
        return f"{row['policy']}{' *' * row['on_frontier']}{part}"

    rows = [
        _start(summary, result)
        | {key: result.get(key) for key in ("quality", "kl", "top1_agreement", "exact_match", "on_frontier")}
        | {key: _versus(result, key) for key in ("loss", "difference")}
        for result in results
    ]
    columns = [label("policy", of_row=policy), Column("ratio", "ratio", times)]
    if task["metric"] == PERPLEXITY:
        columns += [_value("quality", "ppl", number), *_estimate("loss", "change", _change), _p("difference")]
        columns += [_value("kl", "KL", number), _value("top1_agreement", "top-1", rounded)]
    else:
        columns.insert(1, Column("bytes", "MiB", _mib))
        change = _value("difference", "change", lambda gap: f"{100 * gap:+.1f}")
        columns += [*_estimate("quality", "score", _score), change, _p("difference")]
    inside = "the question is compressed too" if task["options"].get("question") == "inside" else None
    tokens = f"{summary['context_tokens'] or 0:,.0f} tokens"
    yield Heading(task["label"], joined(counted(summary["samples"], "sample"), tokens, inside))
    yield table("quality", rows, *columns)
    if control := summary["prefill_perplexity"]:
        yield note(f"The context itself, before compression: perplexity {number(control['value'])}.")
    if len(results[0]["by_turn"]) > 1:
        turns = [
            {"task": each["task"], "policy": each["policy"], "turn": turn, "score": score}
            for each in results
            for turn, score in enumerate(each["by_turn"], 1)
        ]
        numbers = range(1, min(len(results[0]["by_turn"]), _MOST_COLUMNS) + 1)
        yield _pivot("turns", turns, "turn", [Column(str(turn), f"turn {turn}", _score) for turn in numbers])
    cells = [{"task": each["task"], "policy": each["policy"], **cell} for each in results for cell in each["cells"]]
    if depths := sorted({cell["depth"] for each in results for cell in each["cells"]}):
        shown = depths[:: math.ceil(len(depths) / _MOST_COLUMNS)]
        scores = [Column(str(depth), f"at {depth}%", lambda score: f"{100 * score:.0f}") for depth in shown]
        yield _pivot("needle", cells, "depth", [Column("length", "length", count), *scores])


def _pivot(name: str, records: list[dict[str, Any]], key: str, columns: list[Column]) -> Block:
    """A row for each length and policy, and a column of scores for each value of `key`."""
    ordered = sorted(records, key=lambda record: record.get("length", 0))
    groups = grouped(ordered, lambda record: (record.get("length"), record["policy"])).values()
    rows = (group[0] | {str(record[key]): record["score"] for record in group} for group in groups)
    return table(name, rows, label("policy"), *columns, records=records)


def _memory(summary: KvTaskSummary, results: list[KvResult]) -> Iterator[Block]:
    rows = [
        _start(summary, result)
        | {"full_ratio": _mean(result["compressed"]["full_ratio"]), "bits": result["compressed"]["bits"]}
        | {"end_bytes": _mean(result["end"]["held_bytes"]), "end_ratio": _mean(result["end"]["ratio"])}
        | {"peak_bytes": _mean(result["speed"]["decode_peak_bytes"])}
        for result in results
    ]
    sizes = [Column("bytes", "MiB", _mib), Column("ratio", "ratio", times), Column("full_ratio", "full", times)]
    ends = Column("end_bytes", "end MiB", _mib), Column("end_ratio", "ratio", times)
    peak = Column("peak_bytes", "peak MiB", _mib)
    yield Heading("Memory", summary["task"])
    yield table("memory", rows, label("policy"), *sizes, Column("bits", "bits", number), *ends, peak)
    yield note("full, bits: full-attention layers alone. peak: in the timed decoding.")
    for result in results:
        cache, half_life = result["compressed"], result["half_life_tokens"]
        if half_life is not None and cache["shares"]:
            shares = ", ".join(f"{percent(share)} at {bits} bits" for bits, share in cache["shares"].items())
            yield note(
                f"{result['policy']} holds tokens: {shares}; {size(cache['auxiliary_bytes'])} auxiliary; "
                f"half-life {half_life:,.0f} tokens; {result['end']['requantisations']:g} requantisation passes."
            )


def _speed(kv: KvSection, summary: KvTaskSummary, results: list[KvResult]) -> Iterator[Block]:
    rows = [
        _start(summary, result)
        | {"compress_s": _mean(result["speed"]["compress_s"]), "speedup": _versus(result, "speedup")}
        | {key: result["speed"].get(key) for key in ("decode_tok_s", "tpot_p95_s")}
        for result in results
    ]
    own = Column("compress_s", "compress", duration), Column("decode_tok_s", "tok/s", number)
    gain = *_estimate("speedup", "speed-up", "{:.2f}".format), _p("speedup")
    yield Heading("Speed", joined(summary["task"], _timed_on(kv, summary)))
    yield table("speed", rows, label("policy"), *own, Column("tpot_p95_s", "p95", duration), *gain)
    if prefill := summary["prefill_s"]:
        peak = f", peak {_mib(peak_bytes['mean'])} MiB" if (peak_bytes := summary["prefill_peak_bytes"]) else ""
        rate = number(summary["prefill_tok_s"])
        yield note(f"The prefill, which all share: {duration(prefill['mean'])}, {rate} tok/s{peak}.")
    if _timed_on(kv, summary):
        timings = [
            {key: each.get(key) for key in ("task", "policy", "machine", "samples", "prefill_tok_s", "speedup")}
            | {"decode_tok_s": each["speed"]["decode_tok_s"]}
            for each in kv["timings"]
            if each["task"] == summary["task"]
        ]
        counts = Column("machine", "machine", count), Column("samples", "samples", count)
        rates = Column("prefill_tok_s", "prefill", number), Column("decode_tok_s", "decode", number)
        yield Heading("Speed by machine", joined(summary["task"], "tok/s"))
        yield table("machines", timings, label("policy"), *counts, *rates, gain[0])
