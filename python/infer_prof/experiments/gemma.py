"""The whole picture of one model: a profile, its parts alone, a prediction, and other runtimes beside it."""

import gc
import importlib.util
import random
import time
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from typing_extensions import Unpack

from infer_prof import defaults
from infer_prof.context import require_context
from infer_prof.errors import InferProfError
from infer_prof.experiments import ceilings, plan, record, timing
from infer_prof.experiments.harness import Harness, Question
from infer_prof.experiments.request_journal import RequestJournal
from infer_prof.kv_policy import Policy
from infer_prof.model import Model, load
from infer_prof.models import E2B, resolve
from infer_prof.models.hub import HubError
from infer_prof.models.tokenizer import NoTokenizerError
from infer_prof.reports import Report, privacy
from infer_prof.reports.schema import Candidate, KvSharing, OllamaInfo, Part, Prediction, ReportData
from infer_prof.runtimes import ollama_runtime, registry, torch_runtime
from infer_prof.runtimes.kv import specs as kv_specs
from infer_prof.runtimes.memory import PeakMemory
from infer_prof.runtimes.protocol import RuntimeSpec, Unavailable, Workload

_TOP_TOKENS = 5
_ANSWER_TOKENS = 12
_PART_SAMPLES = 7
# What the default question comes to in Gemma 4's vocabulary, with BOS.
_STAND_IN_TOKENS = 6
_F16_BYTES = 2


def gemma(
    model: plan.ModelLike | None = None,
    runtimes: plan.RuntimeLike | Iterable[plan.RuntimeLike] | None = None,
    *,
    progress: record.Progress | None = None,
    **settings: Unpack[plan.Settings],
) -> Report:
    """Profiles `model` on the native engine, times its parts alone, and continues `prompt`.

    With no model it is Gemma 4 E2B, with random weights unless the real ones are in the hub's cache. Beside it stand
    `runtimes`, Ollama if it has a Gemma 4, and torch if there is a GPU. `kv` is for the native engine's run alone.
    """
    progress = progress or record.silent
    if (text := settings.pop("prompt", None)) is None:
        text, settings["keep_prompt"] = defaults.QUESTION, True
    plan.check_prompt(text)
    if model is None:
        model = E2B
        settings["random_weights"] = settings.get("random_weights") or not resolve(E2B).weights_cached()
    native = registry.parse("native")
    others = [spec for spec in plan.specs_of(runtimes) if spec != native]
    ollama = _find_ollama()
    natives = kv_specs.with_policies([native], settings.pop("kv", None))
    planned = plan.make(model, [*natives, *others, *_references(others, ollama)], settings)
    if len(planned.workloads) > 1 or len(natives) > 1:
        raise InferProfError("gemma measures one workload under one KV policy. Use profile or bench to sweep.")

    data = timing.begin("gemma", planned)
    data["settings"] |= privacy.prompt_settings(text, planned.keeps_prompt)
    data["ollama"], journal = ollama, RequestJournal(data, planned)
    with timing.keeping_finished(data):
        _measure(data, planned, model if isinstance(model, Model) else None, text, journal, progress)
        # A model that was loaded here is gone now, so its memory and that of the probes don't add up.
        gc.collect()
        ceilings.measure(data, progress)
    journal.finish(keeps_others=False)
    return timing.finish(data)


def _measure(
    data: ReportData,
    planned: plan.Plan,
    given: Model | None,
    text: str,
    journal: RequestJournal,
    progress: record.Progress,
) -> None:
    loading = PeakMemory()
    with loading.watching():
        loaded = given or _load(planned, progress)
    ids, reason = _question_ids(loaded, text)
    planned = replace(planned, specs=plan.with_loaded(planned.specs, loaded, is_cold=given is None))
    question = Question(text, _ANSWER_TOKENS)
    callers_threads, workload = loaded.threads, planned.workloads[0]
    harness = Harness(planned, progress, lambda spec: spec is planned.specs[0], journal, question)
    timing.collect(data, harness, journal)
    ours = data["runs"][0]
    if ours["status"] != "ok":
        raise InferProfError(ours["reason"])
    try:
        loaded.threads = workload.threads
        progress("Timing each part alone")
        data["parts"], data["kv_sharing"] = _parts(loaded, workload), _kv_sharing(loaded, workload)
        progress("Predicting")
        data["prediction"] = _predict(loaded, text, ids, reason, planned.repeat, planned.specs[0].options.kv)
        if not planned.keeps_prompt:
            data["prediction"]["prompt"] = None
    finally:
        loaded.threads = callers_threads
    ours["peak_memory_bytes"] = max(loading.bytes, ours["peak_memory_bytes"] or 0)


def _find_ollama() -> OllamaInfo:
    try:
        version, tag = ollama_runtime.find_gemma()
    except (Unavailable, InferProfError) as error:
        return {"reachable": False, "version": None, "tag": None, "reason": str(error)}
    return {"reachable": True, "version": version, "tag": tag, "reason": None if tag else "It has no Gemma 4."}


def _references(asked: list[RuntimeSpec], ollama: OllamaInfo) -> list[RuntimeSpec]:
    names = {spec.runtime_type.name for spec in asked}
    specs = []
    if ollama["tag"] and "ollama" not in names:
        specs.append(registry.parse(f"ollama:model={ollama['tag']}"))
    if "torch" not in names and importlib.util.find_spec("torch") and torch_runtime.gpu_present():
        specs.append(registry.parse("torch"))
    return specs


def _load(planned: plan.Plan, progress: record.Progress) -> Model:
    setup = planned.setup
    assert setup.model is not None and planned.model is not None
    step = f"{'Making random weights for' if setup.random_weights else 'Loading'} {planned.model['name']}"
    shown_s = time.monotonic()

    def show(done_bytes: int, total_bytes: int) -> None:
        nonlocal shown_s
        if time.monotonic() - shown_s > 2:
            shown_s = time.monotonic()
            progress(f"{step}: {done_bytes / total_bytes:.0%}")

    progress(step)
    return load(
        setup.model,
        threads=setup.threads,
        weights=setup.weights,
        random_weights=setup.random_weights,
        seed=setup.seed,
        progress=show,
    )


def _parts(model: Model, workload: Workload) -> list[Part]:
    depth = min(workload.depth + workload.prompt_tokens, model._spec.context_length - 1)
    return [
        {
            "name": part["name"],
            "layer": part["layer"],
            "samples": part["samples"],
            "flops": part["flops"],
            "bytes": part["bytes"],
            "activation_bytes": part["activation_bytes"],
            "flops_by_kind": {part["kind"]: part["flops"]},
            "working_set_bytes": part["working_set_bytes"],
            "threads": part["threads"],
        }
        for part in model._engine.parts(depth, _PART_SAMPLES)
    ]


def _kv_sharing(model: Model, workload: Workload) -> KvSharing | None:
    shared = [layer for layer in model._spec.layers if layer.kv_source is not None]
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


def _predict(model: Model, text: str, ids: list[int], reason: str | None, repeat: int, kv: Policy | None) -> Prediction:
    prediction: Prediction = {
        "prompt": text if model._source.has_tokenizer else None,
        "prompt_tokens": len(ids),
        "top": None,
        "continuation": None,
        "reason": reason,
        "samples": [],
        "layer_samples": [],
    }
    for _ in range(repeat):
        decoder = model._engine.decoder(kv=kv.to_json()) if kv else model._engine.decoder()
        decoder.record = True
        start_s = time.perf_counter()
        generated = decoder.prefill([ids])
        prediction["samples"].append(time.perf_counter() - start_s)
        prediction["layer_samples"].append(
            sum(lap["seconds"] for lap in decoder.take_laps()[0] if lap["layer"] is not None)
        )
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
        while len(generated) < _ANSWER_TOKENS and generated[-1] not in model._source.stop_ids:
            generated += decoder.step()
        prediction["continuation"] = model.decode(generated, skip_special=True)
    return prediction
