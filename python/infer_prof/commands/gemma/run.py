"""The whole picture of one model: a profile, its parts alone, a prediction, and other runtimes beside it."""

import gc
import importlib.util
import random
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from infer_prof.commands.gemma import section
from infer_prof.commands.gemma.section import Candidate, Data, KvSharing, OllamaInfo, Part, Prediction
from infer_prof.context import require_context
from infer_prof.engine.generation import Generation
from infer_prof.engine.kv_policy import Policy
from infer_prof.engine.model import Model
from infer_prof.errors import InferProfError
from infer_prof.measure import ceilings, loading, plan, timing
from infer_prof.measure.flags import Progress
from infer_prof.measure.harness import Harness, Question
from infer_prof.measure.request_journal import RequestJournal
from infer_prof.measure.settings import Settings
from infer_prof.models import E2B, resolve
from infer_prof.models.hub import HubError
from infer_prof.models.text.tokenizer import NoTokenizerError
from infer_prof.record import privacy
from infer_prof.runtimes import policies, registry
from infer_prof.runtimes.memory import PeakMemory
from infer_prof.runtimes.protocol import RuntimeSpec, Unavailable, Workload
from infer_prof.runtimes.servers.ollama import find_gemma
from infer_prof.runtimes.torch.runtime import gpu_present

_QUESTION = "The capital of France is"
_TOP_TOKENS = 5
_ANSWER_TOKENS = 12
_PART_SAMPLES = 7
# What the default question comes to in Gemma 4's vocabulary, with BOS.
_STAND_IN_TOKENS = 6
_F16_BYTES = 2


def run(asked: Settings, progress: Progress) -> Data:
    text, keeps_prompt = asked.prompt or _QUESTION, asked.keep_prompt or asked.prompt is None
    if asked.model is None:
        asked = replace(asked, model=E2B, random_weights=asked.random_weights or not resolve(E2B).weights_cached())
    native, ollama = registry.parse("native"), _find_ollama()
    others = [spec for spec in plan.specs_of(asked.runtimes) if spec != native]
    natives = policies.with_policies([native], asked.kv)
    planned = plan.make(replace(asked, prompt=None, kv=None), [*natives, *others, *_references(others, ollama)])
    if len(planned.workloads) > 1 or len(natives) > 1:
        raise InferProfError("gemma measures one workload under one KV policy. Use profile or bench to sweep.")

    data: Data = timing.begin("gemma", planned)
    data["settings"] |= privacy.prompt_settings(text, keeps_prompt)
    data["ollama"] = ollama
    with timing.journalled(data, planned) as journal:
        _measure(data, planned, text, journal, progress)
        # A model that was loaded here is gone now, so its memory and that of the probes don't add up.
        gc.collect()
        ceilings.measure(data, progress, data["parts"], lambda: section.summarise(data))
    return data


def _measure(data: Data, planned: plan.Plan, text: str, journal: RequestJournal, progress: Progress) -> None:
    given, workload, peak = planned.asked.model, planned.workloads[0], PeakMemory()
    assert given is not None
    with ExitStack() as stack:
        with peak.watching():
            model = stack.enter_context(loading.loaded(given, planned.setup, progress))
        ids, reason = _question_ids(model, text)
        planned = replace(planned, specs=plan.with_loaded(planned.specs, model, is_cold=model is not given))
        harness = Harness(
            planned, progress, lambda spec: spec is planned.specs[0], journal, Question(text, _ANSWER_TOKENS)
        )
        timing.collect(data, harness, journal)
        ours = data["runs"][0]
        if ours["status"] != "ok":
            raise InferProfError(ours["reason"])
        ours["peak_memory_bytes"] = max(peak.bytes, ours["peak_memory_bytes"] or 0)
        progress("Timing each part alone")
        data["parts"], data["kv_sharing"] = _parts(model, workload), _kv_sharing(model, workload)
        progress("Predicting")
        kept = data["settings"]["prompt"]
        data["prediction"] = _predict(model, kept, ids, reason, planned.asked.repeat, planned.specs[0].options.kv)


def _find_ollama() -> OllamaInfo:
    try:
        version, tag = find_gemma()
    except (Unavailable, InferProfError) as error:
        return {"reachable": False, "version": None, "tag": None, "reason": str(error)}
    return {"reachable": True, "version": version, "tag": tag, "reason": None if tag else "It has no Gemma 4."}


def _references(asked: list[RuntimeSpec], ollama: OllamaInfo) -> list[RuntimeSpec]:
    names = {spec.name for spec in asked}
    specs = []
    if ollama["tag"] and "ollama" not in names:
        specs.append(registry.spec_of("ollama", {"model": ollama["tag"]}))
    if "torch" not in names and importlib.util.find_spec("torch") and gpu_present():
        specs.append(registry.parse("torch"))
    return specs


def _parts(model: Model, workload: Workload) -> list[Part]:
    depth = min(workload.depth + workload.prompt_tokens, model._spec.context_length - 1)
    parts: list[Any] = model._engine.parts(depth, _PART_SAMPLES)
    for part in parts:
        part["flops_by_kind"] = {part.pop("kind"): part["flops"]}
    return parts


def _kv_sharing(model: Model, workload: Workload) -> KvSharing | None:
    shared = [layer for layer in model._spec.attentions if layer.kv_source is not None]
    positions = workload.context_tokens - 1
    entries = sum(min(positions, layer.window or positions) * layer.kv_heads * layer.head_dim for layer in shared)
    return {"layers": len(shared), "cache_bytes": 2 * entries * _F16_BYTES * workload.batch} if shared else None


def _question_ids(model: Model, text: str) -> tuple[list[int], str | None]:
    """The ids to time, and why they predict nothing, if so. Without a tokenizer they only stand in for the text."""
    reason = "The weights are random, so they predict nothing." if model.random_weights else None
    try:
        ids = model.encode(text)
    except (NoTokenizerError, HubError) as error:
        rng = random.Random(0)
        return [rng.randrange(model.vocab_size) for _ in range(_STAND_IN_TOKENS)], reason or str(error)
    require_context(
        model._spec.context_length, len(ids), _ANSWER_TOKENS, "Shorten it.", "With its continuation, the prompt"
    )
    return ids, reason


def _predict(
    model: Model, text: str | None, ids: list[int], reason: str | None, repeat: int, kv: Policy | None
) -> Prediction:
    prediction: Prediction = {
        "prompt": text if model._source.has_tokenizer else None,
        "prompt_tokens": len(ids),
        "is_stand_in": not model._source.has_tokenizer,
        "top": None,
        "continuation": None,
        "reason": reason,
        "samples": [],
        "layer_samples": [],
    }
    for _ in range(repeat):
        decoder = model._engine.decoder(kv=kv.to_json() if kv else None, stop_ids=list(model._source.stop_ids))
        decoder.record = True
        generation = Generation(decoder, [ids], _ANSWER_TOKENS)
        generation.advance()
        prediction["samples"] += generation.passes_s
        in_layers = (lap["seconds"] for lap in decoder.take_laps()[0] if lap["layer"] is not None)
        prediction["layer_samples"].append(sum(in_layers))

    logits = decoder.logits()[0].astype(np.float64)
    if reason is None and not np.isfinite(logits).all():
        prediction["reason"] = "The logits are not finite. Find the layer at fault with: infer-prof check MODEL"
    if prediction["reason"] is None:
        weights = np.exp(logits - logits.max())
        prediction["top"] = [
            Candidate(id=index, token=model.decode([index]), probability=float(weights[index] / weights.sum()))
            for index in np.argsort(-logits, kind="stable")[:_TOP_TOKENS].tolist()
        ]
        decoder.record = False
        prediction["continuation"] = model.decode(generation.run().ids, skip_special=True)
    return prediction
