"""The figures of one policy on one task, from the trials that finished."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from infer_prof.commands.kv import resampling
from infer_prof.commands.kv.resampling import Floats
from infer_prof.commands.kv.schema import (
    KvCache,
    KvContrast,
    KvHeld,
    KvMeasures,
    KvPolicy,
    KvResult,
    KvShape,
    KvSpeed,
    KvSpread,
    KvTrial,
    KvVersus,
)
from infer_prof.record.names import grouped
from infer_prof.record.schema import Estimate

_PLAIN_BITS = 16


class Done(NamedTuple):
    trial: KvTrial
    measures: KvMeasures

    @property
    def sample(self) -> tuple[int, int]:
        return self.trial["seed"], self.trial["index"]

    @property
    def sums(self) -> tuple[float, int]:
        """NLL and tokens, or the score and 1, which add up over samples."""
        text, replies = self.measures["text"], self.measures["replies"]
        return (text["nll"], text["tokens"]) if text else (statistics.fmean(reply["score"] for reply in replies), 1)

    @property
    def steps_s(self) -> list[float]:
        """A request's first token is left out: its pass also feeds the question."""
        arrivals_s = (request["arrivals_s"] for request in self.measures["requests"])
        return [later - earlier for each in arrivals_s for earlier, later in itertools.pairwise(each)]


def spread(samples: Sequence[float]) -> KvSpread:
    mean, std = resampling.mean(samples), statistics.stdev(samples) if len(samples) > 1 else None
    return {"mean": mean["value"], "std": std, "low": mean["low"], "high": mean["high"]}


def spread_of_known(samples: Iterable[float | None]) -> KvSpread | None:
    known = [sample for sample in samples if sample is not None]
    return spread(known) if known else None


def perplexity(nll: Floats, tokens: Floats) -> Floats:
    return np.exp(nll / tokens)


def result(
    done: list[Done], timed: list[Done], baseline: list[Done], policy: KvPolicy, layers: list[KvShape]
) -> KvResult:
    """`timed` is those of `done` that one machine ran. `baseline` is empty for `none` itself."""
    texts = [text for each in done if (text := each.measures["text"])]
    tokens = [text["tokens"] for text in texts]
    quality = perplexity if texts else np.divide

    def pooled(group: list[Done]) -> float:
        return float(quality(*np.sum([each.sums for each in group], axis=0)))

    turns = grouped((turn for each in done for turn in enumerate(each.measures["replies"])), lambda turn: turn[0])
    in_grid = (each for each in done if {"length", "depth"} <= each.trial["about"].keys())
    cells = grouped(in_grid, lambda each: (int(each.trial["about"]["length"]), int(each.trial["about"]["depth"])))
    exact = [statistics.fmean(reply["score"] == 1 for reply in each.measures["replies"]) for each in done if not texts]
    compressed = [each.measures["compressed"] for each in done]
    half_life = policy["options"].get("half_life")
    return {
        "task": done[0].trial["task"],
        "policy": policy["label"],
        "samples": len(done),
        "quality": resampling.bootstrap(quality, *zip(*(each.sums for each in done), strict=True)),
        "sample_quality": spread([pooled([each]) for each in done]),
        "by_seed": {str(seed): pooled(group) for seed, group in grouped(done, lambda each: each.sample[0]).items()},
        "by_turn": [statistics.fmean(reply["score"] for _, reply in turn) for turn in turns.values()],
        "cells": [
            {"length": length, "depth": depth, "samples": len(group), "score": pooled(group)}
            for (length, depth), group in sorted(cells.items())
        ],
        "exact_match": resampling.mean(exact) if exact else None,
        "kl": resampling.bootstrap(np.divide, [text["kl"] for text in texts], tokens) if texts else None,
        "top1_agreement": resampling.bootstrap(np.divide, [t["agreements"] for t in texts], tokens) if texts else None,
        "half_life_tokens": half_life and half_life * statistics.fmean(held["tokens"] for held in compressed),
        "compressed": _cache(compressed, layers),
        "end": _cache([each.measures["end"] for each in done], layers),
        "speed": speed(timed),
        "versus": _versus(done, timed, baseline, quality),
        "on_frontier": False,
    }


def plain_bytes(layers: Iterable[KvShape], tokens: int) -> int:
    """Of 16-bit keys and values, with nothing besides."""
    values = sum(2 * each["heads"] * each["head_dim"] * min(tokens, each["window"] or tokens) for each in layers)
    return values * _PLAIN_BITS // 8


def _cache(caches: list[KvHeld], layers: list[KvShape]) -> KvCache:
    full = [layer for layer in layers if layer["window"] is None]
    full_ratios = [plain_bytes(full, held["tokens"]) / held["full_bytes"] for held in caches if full]
    shares = {
        bits: statistics.fmean(held["entries"].get(bits, 0) / len(full) / held["tokens"] for held in caches)
        for bits in ("16", "8", "4", "2")
        if full
    }
    return {
        "held_bytes": spread([held["bytes"] for held in caches]),
        "ratio": spread([plain_bytes(layers, held["tokens"]) / held["bytes"] for held in caches]),
        "full_ratio": spread_of_known(full_ratios),
        "bits": statistics.fmean(_PLAIN_BITS / ratio for ratio in full_ratios) if full else None,
        "shares": shares or None,
        "auxiliary_bytes": statistics.fmean(held["auxiliary_bytes"] for held in caches),
        "requantisations": statistics.fmean(held["requantisations"] for held in caches),
    }


def speed(done: list[Done]) -> KvSpeed:
    steps_s = [step_s for each in done for step_s in each.steps_s]
    p50_s, p95_s = np.percentile(steps_s, (50, 95)).tolist() if steps_s else (None, None)
    latencies_s, tokens = [], 0
    for trial, measures in done:
        if (requests := measures["requests"]) and trial["prefill"] and (prefill_s := trial["prefill"]["seconds"]):
            latencies_s.append(prefill_s + measures["compress_s"] + sum(each["arrivals_s"][-1] for each in requests))
            tokens += measures["compressed"]["tokens"]
            tokens += sum(each["prompt_tokens"] + len(each["arrivals_s"]) for each in requests)
    return {
        "compress_s": spread_of_known(each.measures["compress_s"] for each in done),
        "compress_peak_bytes": spread_of_known(each.measures["compress_peak_bytes"] for each in done),
        "tpot_s": spread_of_known(statistics.fmean(each.steps_s) for each in done if each.steps_s),
        "tpot_p50_s": p50_s,
        "tpot_p95_s": p95_s,
        "decode_tok_s": len(steps_s) / math.fsum(steps_s) if steps_s else None,
        "decode_peak_bytes": spread_of_known(each.measures["decode_peak_bytes"] for each in done),
        "latency_s": spread_of_known(latencies_s),
        "total_tok_s": tokens / math.fsum(latencies_s) if latencies_s else None,
    }


def _contrast(estimate: Estimate, new: Sequence[float], old: Sequence[float]) -> KvContrast:
    return {**estimate, "p": resampling.sign_flip_p(new, old)}


def _reduction(pairs: list[tuple[float, float]]) -> KvContrast:
    """How many times smaller the first of each pair is."""
    new, old = zip(*pairs, strict=True)
    return _contrast(resampling.bootstrap(np.divide, old, new), new, old)


def _paired(done: list[Done], baseline: list[Done]) -> list[tuple[Done, Done]]:
    partners = {each.sample: each for each in baseline}
    return [(each, partners[each.sample]) for each in done if each.sample in partners]


def speedup(done: list[Done], baseline: list[Done]) -> KvContrast | None:
    steps_s = [(a.steps_s, b.steps_s) for a, b in _paired(done, baseline)]
    times_s = [(statistics.fmean(a), statistics.fmean(b)) for a, b in steps_s if a and b]
    return _reduction(times_s) if times_s else None


def _versus(
    done: list[Done], timed: list[Done], baseline: list[Done], quality: Callable[[Floats, Floats], Floats]
) -> KvVersus | None:
    if not (pairs := _paired(done, baseline)):
        return None
    new, old, counts = zip(*((ours.sums[0], *theirs.sums) for ours, theirs in pairs), strict=True)
    difference = resampling.bootstrap(lambda a, b, count: quality(a, count) - quality(b, count), new, old, counts)
    loss = None
    if quality is perplexity:
        loss = resampling.bootstrap(lambda a, b, count: np.expm1((a - b) / count), new, old, counts)
    elif (old_score := statistics.fmean(old)) > 0:
        # The divisor stays fixed, since in a resample `none` may score 0.
        loss = resampling.bootstrap(lambda a, b: (b - a) / old_score, new, old)
    sizes = [(a.measures["compressed"]["bytes"], b.measures["compressed"]["bytes"]) for a, b in pairs]
    return {
        "memory_reduction": _reduction(list(sizes)),
        "speedup": speedup(timed, baseline),
        "difference": _contrast(difference, new, old),
        "loss": loss,
    }
