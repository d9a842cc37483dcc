"""What `verify` asks of a `kv` run's records, beyond giving the summary."""

import math
import re
from collections import Counter
from collections.abc import Iterator

from infer_prof.commands.kv.schema import (
    BASELINE,
    PERPLEXITY,
    KvMeasures,
    KvSection,
    KvTask,
    KvTrial,
    model_hash,
    shape_of,
)
from infer_prof.commands.kv.tasks import scoring

_SHA256 = re.compile(r"[0-9a-f]{64}")


def faults(kv: KvSection, status: str, tolerance: float) -> Iterator[tuple[str, str]]:
    """Where, and what."""
    config = kv["config"]
    tasks = {task["label"]: task for task in config["tasks"]}
    data_hashes = (value for task in tasks.values() for value in task["data_sha256"].values())
    hashes = [config["tokenizer_sha256"], *config["model_sha256"].values(), *data_hashes]
    if not (config["model_sha256"] and all(map(_SHA256.fullmatch, hashes))):
        yield "config", "A hash of the model, the tokenizer or the data is missing."
    yield from _coverage_faults(kv, tasks, status)
    yield from _worker_faults(kv)
    for number, trial in enumerate(kv["trials"]):
        if (trial["measures"] is None) == (trial["error"] is None):
            yield f"trials[{number}]", "It must have either measures or an error."
        elif measures := trial["measures"]:
            found = [*_cache_faults(trial, measures, kv), *_score_faults(measures, tasks[trial["task"]], tolerance)]
            yield from ((f"trials[{number}].{where}", problem) for where, problem in found)


def _coverage_faults(kv: KvSection, tasks: dict[str, KvTask], status: str) -> Iterator[tuple[str, str]]:
    """Every policy ran once on every sample, so that none was dropped for its result."""
    config, ran = kv["config"], dict[tuple[str, int, int], list[str]]()
    labels = [policy["label"] for policy in config["policies"]]
    for trial in kv["trials"]:
        ran.setdefault((trial["task"], trial["seed"], trial["index"]), []).append(trial["policy"])
    for (task, seed, index), policies in ran.items():
        is_planned = 0 <= seed - config["seed"] < config["seeds"] and 0 <= index < tasks[task]["count"]
        if not is_planned or policies != labels or BASELINE not in policies:
            yield "trials", f"Sample {index} of {task} at seed {seed} is not as the config plans it."
    planned = config["seeds"] * sum(task["count"] for task in tasks.values())
    if status != "interrupted":
        if len(ran) != planned:
            yield "trials", f"They cover {len(ran)} samples, but the config plans {planned}."
        if (status == "failed") != any(trial["error"] for trial in kv["trials"]):
            yield "trials", f"The status is {status}, which does not follow from their errors."


def _worker_faults(kv: KvSection) -> Iterator[tuple[str, str]]:
    workers = kv.get("workers", [])
    for number, worker in enumerate(workers):
        peer = next(each for each in workers if each["machine"] == worker["machine"])
        wanted = model_hash(kv["config"]), workers[0]["software_sha256"]
        if (worker["model_sha256"], worker["software_sha256"]) != wanted:
            yield f"workers[{number}]", "It had another model or another build than the rest."
        if (worker["hardware"], worker["runtime"]) != (peer["hardware"], peer["runtime"]):
            yield f"workers[{number}]", f"It is unlike the others of machine {worker['machine']}."
    if {trial["worker"] for trial in kv["trials"] if "worker" in trial} != set(range(len(workers))):
        yield "workers", "They are not those that the trials name."


def _cache_faults(trial: KvTrial, measures: KvMeasures, kv: KvSection) -> Iterator[tuple[str, str]]:
    prints, held = measures["fingerprints"], measures["compressed"]
    if not prints or list(map(shape_of, prints)) != kv["layers"]:
        yield "fingerprints", "There must be one for each layer that owns a cache."
        return
    for each in prints:
        hashes = (each["positions_sha256"], each["keys_sha256"], each["values_sha256"])
        if not (all(map(_SHA256.fullmatch, hashes)) and 0 < sum(each["entries"].values()) <= held["tokens"]):
            yield "fingerprints", f"That of layer {each['layer']} is empty, or has more entries than were fed."
        elif 8 * each["bytes"] < 2 * each["heads"] * each["head_dim"] * _bits(each["entries"]):
            yield "fingerprints", f"Layer {each['layer']} has too few bytes for its entries."
    full = [each for each in prints if each["window"] is None]
    sums = {
        "tokens": (held["tokens"], trial["context_tokens"]),
        "bytes": (held["bytes"], sum(each["bytes"] for each in prints)),
        "full_bytes": (held["full_bytes"], sum(each["bytes"] for each in full)),
        "entries": (held["entries"], dict(sum((Counter(each["entries"]) for each in full), Counter[str]()))),
    }
    for key, (claimed, true) in sums.items():
        if claimed != true:
            yield f"compressed.{key}", f"It has {claimed}, where the fingerprints and the context give {true}."


def _bits(entries: dict[str, int]) -> int:
    return sum(int(bits) * count for bits, count in entries.items())


def _score_faults(measures: KvMeasures, task: KvTask, tolerance: float) -> Iterator[tuple[str, str]]:
    text, replies = measures["text"], measures["replies"]
    if task["metric"] == PERPLEXITY:
        if replies or not (text and 0 <= text["agreements"] <= text["tokens"] == task["options"]["scored"]):
            yield "text", "It does not count the tokens that the task scores."
    elif text or not replies or len(replies) != len(measures["requests"]):
        yield "replies", "There must be one for each request."
    else:
        for turn, reply in enumerate(replies):
            score = scoring.score(task["metric"], reply["output"], reply["expected"])
            if not math.isclose(reply["score"], score, rel_tol=tolerance):
                yield f"replies[{turn}].score", f"It has {reply['score']:g}, but the output scores {score:g}."
