"""Runs every policy on one sample. Apart from times, the outcome depends only on the config, the seed and the index."""

from __future__ import annotations

import hashlib
import math
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import IO, Any, NamedTuple, cast

import numpy as np
from typing_extensions import TypedDict

from infer_prof import _core
from infer_prof.commands.kv.backends.protocol import Backend, Cache, Context, log_total, predictions
from infer_prof.commands.kv.schema import (
    BASELINE,
    KvFingerprint,
    KvHeld,
    KvMeasures,
    KvPrefill,
    KvReply,
    KvText,
    KvTrial,
    shape_of,
)
from infer_prof.commands.kv.tasks import Prompter, Sample, Task, scoring
from infer_prof.engine.kv_policy import Policy
from infer_prof.errors import InferProfError
from infer_prof.models import describe
from infer_prof.record import privacy
from infer_prof.record.schema import Machine, ModelInfo
from infer_prof.runtimes.protocol import Setup

# A scored prefill can't be timed, so these first samples of each seed are prefilled once more.
_TIMED_TEXTS = 2
_WARM_UP_TOKENS = 64
_LOGITS_IN_MEMORY_BYTES = 1 << 29
# 128 MiB of logits in Gemma's vocabulary.
_PIECE_TOKENS = 128


class Key(NamedTuple):
    task: str
    seed: int
    number: int


class Planned(NamedTuple):
    """A sample, with all that it takes to run it without its task or its data."""

    key: Key
    sample: Sample
    metric: str
    turn: int
    """Decides the order of the policies."""

    @classmethod
    def of(cls, key: Key, task: Task, prompter: Prompter) -> Planned:
        return cls(key, task.sample(prompter, key.seed, key.number), task.metric, key.seed * task.count + key.number)


class Loaded(TypedDict):
    """What a report says of a backend that has loaded the model."""

    runtime: dict[str, Any]
    notes: list[str]
    model: ModelInfo
    libraries: dict[str, str]


class Origin(TypedDict):
    """The worker of a cluster that ran a sample. `id` and `host` stay out of reports."""

    id: str
    host: str
    hardware: Machine
    model_sha256: str
    software_sha256: str
    loaded: Loaded


class Finished(NamedTuple):
    key: Key
    trials: list[KvTrial]
    origin: Origin | None = None


class _Reference(NamedTuple):
    """What `none` made of a continuation."""

    logits: IO[bytes]
    text: KvText
    end: KvHeld


def blank_trials(planned: Planned, policies: list[Policy], error: str | None = None) -> list[KvTrial]:
    key, sample = planned.key, planned.sample
    return [
        KvTrial(
            task=key.task,
            seed=key.seed,
            index=key.number,
            policy=policy.label,
            about=sample.about,
            context_tokens=len(sample.context),
            prefill=None,
            measures=None,
            error=error,
        )
        for policy in policies
    ]


@dataclass
class Sampler:
    backend: Backend
    policies: list[Policy]
    """`none` is the first."""
    new_tokens: int
    _is_warm: bool = False

    def loaded(self, setup: Setup) -> Loaded:
        backend, facts = self.backend, self.backend.facts()
        ran = {"version": facts.version, "device": facts.device, "weights": facts.weights, "threads": facts.threads}
        return {
            "runtime": {**facts.settings, **ran, "peak_method": backend.peak_method},
            "notes": list(backend.notes),
            "model": cast(ModelInfo, describe(backend.source, setup.random_weights) | facts.model),
            "libraries": facts.libraries,
        }

    def trials(self, planned: Planned) -> list[KvTrial]:
        """One for each policy. An error is kept in the trials that it stopped, since hours of others may follow."""
        if not self._is_warm:  # So that no policy pays for cold weights and first calls.
            ids, self._is_warm = planned.sample.context[:_WARM_UP_TOKENS], True
            self.backend.prefill(ids, self.policies).compress(self.policies[0]).cache.generate(ids[-1:], 1)
        trials = {trial["policy"]: trial for trial in blank_trials(planned, self.policies)}
        try:
            with tempfile.SpooledTemporaryFile(_LOGITS_IN_MEMORY_BYTES) as logits:
                self._fill(trials, planned, logits)
        except Exception as error:
            for trial in trials.values():
                trial["error"] = None if trial["measures"] else _reason(error)
        return list(trials.values())

    def _fill(self, trials: dict[str, KvTrial], planned: Planned, logits: IO[bytes]) -> None:
        key, sample = planned.key, planned.sample
        policies = [_for_sample(policy, key.seed, key.number) for policy in self.policies]
        context, prefill = self._prefill(sample, policies, key.number)
        for trial in trials.values():
            trial["prefill"] = prefill
        reference = _reference(context, policies[0], sample, logits) if sample.continuation else None
        for policy in in_turn(policies, planned.turn):
            try:
                trials[policy.label]["measures"] = self._measure(context, policy, planned, reference)
            except Exception as error:
                trials[policy.label]["error"] = _reason(error)

    def _prefill(self, sample: Sample, policies: list[Policy], index: int) -> tuple[Context, KvPrefill]:
        prefill = KvPrefill(seconds=None, peak_bytes=None, nll=None)
        if sample.turns or (self.new_tokens and index < _TIMED_TEXTS):
            context = self.backend.prefill(sample.context, policies)
            prefill["seconds"], prefill["peak_bytes"] = context.seconds, context.peak_bytes
            if sample.turns:
                return context, prefill
            del context
        context = self.backend.prefill(sample.context, policies, score=True)
        prefill["nll"] = context.nll
        return context, prefill

    def _measure(self, context: Context, policy: Policy, planned: Planned, reference: _Reference | None) -> KvMeasures:
        sample, compressed = planned.sample, context.compress(policy)
        cache = compressed.cache
        measures = KvMeasures(
            compress_s=compressed.seconds,
            compress_peak_bytes=compressed.peak_bytes,
            decode_peak_bytes=None,
            compressed=(held := _held(cache)),
            end=held,
            requests=[],
            replies=[],
            text=None,
            fingerprints=[_fingerprint(cache, layer) for layer in cache.layers()],
        )
        if reference:
            self._continue(measures, cache, sample.continuation, reference, policy)
        stop_ids, tokenizer = self.backend.source.stop_ids, self.backend.source.tokenizer
        for number, turn in enumerate(sample.turns, 1):
            ids = _generate(measures, cache, turn.question, turn.new_tokens, stop_ids)
            output = tokenizer.decode([token for token in ids if token not in stop_ids], skip_special=True)
            score = scoring.score(planned.metric, output, turn.expected)
            measures["replies"].append(KvReply(output=output, expected=turn.expected, score=float(score)))
            if turn.gold and number < len(sample.turns):
                cache.feed(turn.question + turn.gold)
        return measures

    def _continue(
        self, measures: KvMeasures, cache: Cache, ids: list[int], reference: _Reference, policy: Policy
    ) -> None:
        # Scoring feeds many tokens a pass, which says nothing about the speed of decoding.
        if self.new_tokens:
            _generate(measures, cache, ids[:1], min(self.new_tokens, len(ids) - 1), frozenset())
        if policy.name == BASELINE:
            measures["text"], measures["end"] = reference.text, reference.end
        else:
            measures["text"] = score_text(cache, ids, reference.logits)
            measures["end"] = _held(cache)


def in_turn(policies: list[Policy], number: int) -> list[Policy]:
    """Every second sample reverses the one before, which cancels a steady drift, and each pair starts one further."""
    pair, is_reversed = divmod(number, 2)
    first = pair % len(policies)
    return (policies[first:] + policies[:first])[:: -1 if is_reversed else 1]


def _for_sample(policy: Policy, seed: int, index: int) -> Policy:
    """A random policy draws anew for each sample. Else all would share one draw, whose luck no interval could show."""
    if "seed" not in policy.options:
        return policy
    drawn = int(privacy.digest([policy.options["seed"], seed, index])[:7], 16)
    return replace(policy, options={**policy.options, "seed": drawn})


def score_text(cache: Cache, ids: Sequence[int], reference: IO[bytes], *, is_reference: bool = False) -> KvText:
    """Of a true continuation, whose first id the prefill predicted. `reference` takes the logits of `none`, and gives
    them to the other policies."""
    text = KvText(tokens=0, nll=0.0, kl=0.0, agreements=0)
    reference.seek(0)
    for row, target in predictions(cache, ids[:-1], ids[1:], _PIECE_TOKENS):
        if is_reference:
            reference.write(row.tobytes())
        exact = row if is_reference else np.frombuffer(reference.read(row.nbytes), row.dtype)
        weights, own_log = np.exp(exact), log_total(row)
        exact_total = float(weights.sum(dtype=np.float64))
        mean_gap = float((weights * (exact - row)).sum(dtype=np.float64)) / exact_total
        text["tokens"] += 1
        text["nll"] += own_log - float(row[target])
        text["kl"] += mean_gap + (own_log - math.log(exact_total))
        text["agreements"] += int(row.argmax() == exact.argmax())
    return text


def _reference(context: Context, none: Policy, sample: Sample, logits: IO[bytes]) -> _Reference:
    cache = context.compress(none).cache
    return _Reference(logits, score_text(cache, sample.continuation, logits, is_reference=True), _held(cache))


def _generate(
    measures: KvMeasures, cache: Cache, prompt: list[int], new_tokens: int, stop_ids: frozenset[int]
) -> list[int]:
    """On a copy, so that what follows never sees the model's own reply."""
    copy = cache.fork()
    generation = copy.generate(prompt, new_tokens, stop_ids)
    measures["requests"].append({"prompt_tokens": len(prompt), "arrivals_s": generation.arrivals_s})
    measures["end"] = _held(copy)
    if copy.peak_bytes is not None:
        measures["decode_peak_bytes"] = max(measures["decode_peak_bytes"] or 0, copy.peak_bytes)
    return generation.ids


def _held(cache: Cache) -> KvHeld:
    layers = cache.layers()
    full = [layer for layer in layers if layer["window"] is None]
    entries = sum((Counter(layer["entries"]) for layer in full), Counter[int]())
    return {
        "tokens": cache.position,
        "bytes": cache.kv_bytes,
        "full_bytes": sum(layer["bytes"] for layer in full),
        "auxiliary_bytes": sum(layer["auxiliary_bytes"] for layer in layers),
        "entries": {str(bits): count for bits, count in sorted(entries.items())},
        "requantisations": max(layer["requantisations"] for layer in layers),
    }


def _fingerprint(cache: Cache, layer: _core.KvLayer) -> KvFingerprint:
    def hashed(array: np.ndarray, kind: str) -> str:
        return hashlib.sha256(np.ascontiguousarray(array, kind).data).hexdigest()

    entries = cache.entries(layer["layer"])
    return {
        **shape_of(layer),
        "entries": {str(bits): count for bits, count in sorted(layer["entries"].items()) if count},
        "bytes": layer["bytes"],
        "positions_sha256": hashed(entries.positions, "<u4"),
        "keys_sha256": hashed(entries.keys, "<f4"),
        "values_sha256": hashed(entries.values, "<f4"),
    }


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, InferProfError) else f"{type(error).__name__}: {error}"
