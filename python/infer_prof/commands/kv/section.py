"""The derived fields of a `kv` report, and its place in a CSV file and in a bundle."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from infer_prof.commands.kv import figures, recheck, resampling
from infer_prof.commands.kv.figures import Done, spread_of_known
from infer_prof.commands.kv.schema import (
    BASELINE,
    PERPLEXITY,
    KvChoice,
    KvPrefill,
    KvResult,
    KvSection,
    KvTaskSummary,
    KvTiming,
    KvTrial,
    KvWorker,
)
from infer_prof.record import privacy
from infer_prof.record.bundle import Layout
from infer_prof.record.names import grouped
from infer_prof.record.schema import ReportData

# Keeps a loss of exactly the limit, such as 1 in 20, within it.
_ROUNDING = 1e-12
_GUESSING_SHARE = 0.5
_METRICS, _FINGERPRINTS = "records/metrics.jsonl", "records/kv_fingerprints.jsonl"
_TRIAL_KEYS = ("task", "seed", "index", "policy")


class Data(ReportData):
    kv: KvSection


def faults(data: Data, tolerance: float) -> Iterator[tuple[str, str]]:
    return ((f"kv.{where}", problem) for where, problem in recheck.faults(data["kv"], data["status"], tolerance))


def csv_tables(data: Data) -> dict[str, Any]:
    """Each list is a table, but for the trials."""
    rest = {key: value for key, value in data["kv"].items() if not isinstance(value, list)}
    lists = {f"kv.{key}": value for key, value in data["kv"].items() if key not in (*rest, "trials")}
    return {"kv": rest, **lists}


def summarise(data: Data) -> None:
    kv = data["kv"]
    config, by_task = kv["config"], grouped(kv["trials"], lambda trial: trial["task"])
    policies = {policy["label"]: policy for policy in config["policies"]}
    metrics = {task["label"]: task["metric"] for task in config["tasks"]}
    kv["config_sha256"] = privacy.digest(config)
    kv["tasks"], kv["results"], timings = [], [], list[KvTiming]()
    for label in metrics:
        trials = by_task.get(label, [])
        # Times are never pooled across machines.
        machines = _by_machine(trials, kv.get("workers"))
        main = max(machines, key=lambda number: len(machines[number]), default=1)
        kv["tasks"].append(_task(label, trials, machines.get(main, [])))
        if "workers" in kv and machines:
            kv["tasks"][-1]["machine"] = main
            timings += [timing for number, own in machines.items() for timing in _timings(label, number, own)]
        done, timed = _by_policy(trials), _by_policy(machines.get(main, []))
        results = [
            figures.result(own, timed.get(name, []), _baseline(name, done), policies[name], kv["layers"])
            for name, own in done.items()
        ]
        _mark_frontier(results, -1 if metrics[label] == PERPLEXITY else 1)
        kv["results"] += results
    kv["choices"] = [] if config["random_weights"] else _choices(kv, guessing_tasks(data))
    if "workers" in kv:
        kv["timings"] = timings


def _by_machine(trials: list[KvTrial], workers: list[KvWorker] | None) -> dict[int, list[KvTrial]]:
    if workers is None:
        return {1: trials}
    ran = (trial for trial in trials if trial["measures"] or "worker" in trial)
    return dict(sorted(grouped(ran, lambda trial: workers[trial["worker"]]["machine"]).items()))


def _by_policy(trials: list[KvTrial]) -> dict[str, list[Done]]:
    finished = (Done(trial, measures) for trial in trials if (measures := trial["measures"]))
    return grouped(finished, lambda each: each.trial["policy"])


def _baseline(policy: str, done: dict[str, list[Done]]) -> list[Done]:
    return [] if policy == BASELINE else done.get(BASELINE, [])


def _timings(task: str, machine: int, trials: list[KvTrial]) -> Iterator[KvTiming]:
    done, prefill_tok_s = _by_policy(trials), _prefill_tok_s(_prefills(trials))
    for policy, own in done.items():
        yield {
            "task": task,
            "policy": policy,
            "machine": machine,
            "samples": len(own),
            "prefill_tok_s": prefill_tok_s,
            "speed": figures.speed(own),
            "speedup": figures.speedup(own, _baseline(policy, done)),
        }


def guessing_tasks(data: Data) -> list[str]:
    """Those on which `none` predicts hardly better than picking any token, so that no policy has anything to lose."""
    kv, least = data["kv"], _GUESSING_SHARE * data["settings"].get("guessing_perplexity", math.inf)
    tasks = {task["label"] for task in kv["config"]["tasks"] if task["metric"] == PERPLEXITY}
    plain = (result for result in kv["results"] if result["policy"] == BASELINE and result["task"] in tasks)
    return [result["task"] for result in plain if result["quality"]["value"] >= least]


def _samples(trials: list[KvTrial]) -> list[list[KvTrial]]:
    return list(grouped(trials, lambda trial: (trial["seed"], trial["index"])).values())


def _prefills(trials: list[KvTrial]) -> list[tuple[int, KvPrefill]]:
    firsts = (sample[0] for sample in _samples(trials))
    return [(tokens, fill) for first in firsts if (tokens := first["context_tokens"]) and (fill := first["prefill"])]


def _prefill_tok_s(filled: list[tuple[int, KvPrefill]]) -> float | None:
    timed = [(tokens, seconds) for tokens, fill in filled if (seconds := fill["seconds"]) is not None]
    return sum(tokens for tokens, _ in timed) / sum(seconds for _, seconds in timed) if timed else None


def _task(label: str, trials: list[KvTrial], on_one_machine: list[KvTrial]) -> KvTaskSummary:
    samples, filled, timed = _samples(trials), _prefills(trials), _prefills(on_one_machine)
    # Nothing predicts the first token.
    scored = [(nll, tokens - 1) for tokens, fill in filled if (nll := fill["nll"]) is not None and tokens > 1]
    return {
        "task": label,
        "samples": len(samples),
        "failed": sum(any(trial["measures"] is None for trial in sample) for sample in samples),
        "context_tokens": statistics.fmean(tokens for tokens, _ in filled) if filled else None,
        "prefill_s": spread_of_known(fill["seconds"] for _, fill in timed),
        "prefill_tok_s": _prefill_tok_s(timed),
        "prefill_peak_bytes": spread_of_known(fill["peak_bytes"] for _, fill in timed),
        "prefill_perplexity": resampling.bootstrap(figures.perplexity, *zip(*scored, strict=True)) if scored else None,
        "sample_prefill_perplexity": spread_of_known(math.exp(nll / tokens) for nll, tokens in scored),
    }


def _mark_frontier(results: list[KvResult], sign: int) -> None:
    """A policy is on it if no other is as small and as good, and smaller or better."""
    points = [(each["compressed"]["held_bytes"]["mean"], -sign * each["quality"]["value"]) for each in results]
    frontier: list[tuple[float, float]] = []
    for point in sorted(points):
        if not frontier or point[1] < frontier[-1][1]:
            frontier.append(point)
    marked = set(frontier)
    for result, point in zip(results, points, strict=True):
        result["on_frontier"] = point in marked


def _choices(kv: KvSection, guessing: list[str]) -> list[KvChoice]:
    """A task on which `none` scores 0 can't tell. A policy that had an error on a task is no choice for it."""
    samples = {task["task"]: task["samples"] for task in kv["tasks"]}
    telling = [result for result in kv["results"] if result["versus"] and result["versus"]["loss"]]
    telling = [result for result in telling if result["task"] not in guessing]
    tasks = list(dict.fromkeys(result["task"] for result in telling))
    whole = [result for result in telling if result["samples"] == samples[result["task"]]]
    by_task = grouped(whole, lambda result: result["task"])
    overall = [_choice(None, len(tasks), whole, kv["max_loss"])] if len(tasks) > 1 else []
    return overall + [_choice(task, 1, by_task.get(task, []), kv["max_loss"]) for task in [*tasks, *guessing]]


def _choice(task: str | None, tasks: int, results: list[KvResult], max_loss: float) -> KvChoice:
    best = KvChoice(task=task, tasks=tasks, policy=BASELINE, memory_reduction=1.0, loss=0.0, loss_high=None)
    for policy, own in grouped(results, lambda result: result["policy"]).items():
        contrasts = [versus for result in own if (versus := result["versus"])]
        losses = [loss for versus in contrasts if (loss := versus["loss"])]
        reduction = statistics.geometric_mean(versus["memory_reduction"]["value"] for versus in contrasts)
        worst = max(loss["value"] for loss in losses)
        is_better = (reduction, -worst) > (best["memory_reduction"], -best["loss"])
        if len(own) == tasks and worst <= max_loss + _ROUNDING and reduction > 1 and is_better:
            highs = [high for loss in losses if (high := loss["high"]) is not None]
            high = max(highs) if len(highs) == len(losses) else None
            best |= {"policy": policy, "memory_reduction": reduction, "loss": worst, "loss_high": high}
    return best


def _split(data: Any) -> tuple[dict[str, Any], Iterable[tuple[str, object]]]:
    def lines() -> Iterator[tuple[str, object]]:
        for trial in data["kv"]["trials"]:
            measures, owner = dict(trial["measures"] or {}), {key: trial[key] for key in _TRIAL_KEYS}
            yield from ((_FINGERPRINTS, owner | layer) for layer in measures.pop("fingerprints", ()))
            yield _METRICS, {**trial, "measures": measures or None}

    return {**data, "kv": {key: value for key, value in data["kv"].items() if key != "trials"}}, lines()


def _places(data: Any) -> dict[str, Callable[[Any], None]]:
    data["kv"]["trials"] = []
    prints: dict[tuple[object, ...], list[object]] = {}

    def put_trial(trial: Any) -> None:
        data["kv"]["trials"].append(trial)
        if trial["measures"]:
            prints[tuple(trial[key] for key in _TRIAL_KEYS)] = trial["measures"]["fingerprints"] = []

    return {_METRICS: put_trial, _FINGERPRINTS: lambda item: prints[tuple(map(item.pop, _TRIAL_KEYS))].append(item)}


def _facts(data: Any) -> dict[str, Any]:
    return {key: value for key, value in data["kv"].items() if key in ("config", "config_sha256", "started", "ended")}


LAYOUT = Layout((_METRICS, _FINGERPRINTS), _split, _places, _facts)
"""In a bundle, each trial is a line, and so is each layer's fingerprint."""
