"""`draft`: how fast n-gram drafts are found, and what they gain on a model."""

from collections.abc import Sequence
from typing import Any

from infer_prof import defaults, kv_policy, options
from infer_prof.errors import InferProfError
from infer_prof.experiments import cautions, plan, record
from infer_prof.experiments.draft import generation, searches
from infer_prof.experiments.draft.groups import SEED
from infer_prof.model import MAX_SEED, MAX_THREADS, Model, load
from infer_prof.ngram import parse_draft
from infer_prof.reports import Report, privacy
from infer_prof.reports.draft_schema import SWEPT
from infer_prof.reports.schema import ReportData

NEW_TOKENS = 128
SAMPLES = 100
_MAX_REPEAT = 10_000
_MAX_TOKENS = 1 << 22


def draft(
    model: plan.ModelLike | None = None,
    *,
    groups: int | Sequence[int] | None = None,
    prompt: str | None = None,
    prompt_tokens: int | None = None,
    keep_prompt: bool = False,
    chat: bool = True,
    new_tokens: int | None = None,
    draft: str | None = None,
    kv: str | None = None,
    threads: int | None = None,
    repeat: int | None = None,
    warmup: int | None = None,
    weights: str | None = None,
    random_weights: bool = False,
    seed: int | None = None,
    progress: record.Progress | None = None,
) -> Report:
    """Without a model, times the searches on the benchmark's `groups`. With one, races drafted against plain decoding.

    The report's status is "failed" if a search gives a wrong draft, or if drafting changes a token.
    """
    progress = progress or record.silent
    threads = None if threads is None else options.whole("Threads", threads, 1, MAX_THREADS)
    seed = (SEED if model is None else 0) if seed is None else options.whole("Seed", seed, 0, MAX_SEED)
    repeat = SAMPLES if model is None and repeat is None else repeat
    repeat = options.whole("Repeat", defaults.REPEAT if repeat is None else repeat, 1, _MAX_REPEAT)
    if model is None:
        _refuse_without_model(
            prompt=prompt,
            prompt_tokens=prompt_tokens,
            no_chat=None if chat else True,
            new_tokens=new_tokens,
            draft=draft,
            kv=kv,
            warmup=warmup,
            weights=weights,
            random_weights=random_weights or None,
        )
        chosen = _groups(groups)
        # Our searches have one thread, so torch gets more only on request.
        data = _begin({"groups": chosen, "repeat": repeat, "seed": seed}, threads or 1)
        with record.keeping_finished(data, lambda: data["draft"]["cells"]):
            searches.measure(data, chosen, repeat, seed, progress)
        return record.finish(data)

    if groups is not None:
        raise InferProfError("The groups are timed without a model. Leave out MODEL or --groups.")
    if prompt is not None:
        plan.check_prompt(prompt)
        if prompt_tokens is not None:
            raise InferProfError("Both a prompt and a number of prompt tokens (-p) are given. Give one of them.")
    policy = None if kv is None else kv_policy.parse(kv)
    work = generation.Work(
        prompt=prompt,
        prompt_tokens=None if prompt_tokens is None else options.whole("Prompt tokens", prompt_tokens, 1, _MAX_TOKENS),
        chat=bool(chat),
        new_tokens=options.whole("New tokens", NEW_TOKENS if new_tokens is None else new_tokens, 2, _MAX_TOKENS),
        drafter=parse_draft("ngram" if draft is None else draft),
        kv=policy.to_json() if policy else None,
        repeat=repeat,
        warmup=options.whole("Warmup", defaults.WARMUP if warmup is None else warmup, 0, _MAX_REPEAT),
        seed=seed,
    )
    model = _loaded(model, threads, weights, random_weights, seed, progress)
    settings = {
        **{key: getattr(work, key) for key in ("prompt_tokens", "chat", "new_tokens", "repeat", "warmup")},
        **privacy.prompt_settings(prompt, bool(keep_prompt)),
        **dict(zip(("max_ngram", "max_draft", "adaptive"), work.drafter, strict=True)),
        "kv": policy.label if policy else None,
        "weights": model._weights,
        "random_weights": model.random_weights,
        "seed": seed,
    }
    own_threads = model.threads
    data = _begin(settings, threads or own_threads)
    data["model"], data["machine"]["isa"] = model._facts(), model._engine.isa
    try:
        model.threads = data["machine"]["threads"]
        with record.keeping_finished(data, lambda: data["draft"]["prompts"]):
            generation.measure(data, model, work, progress)
    finally:
        model.threads = own_threads
    return record.finish(data)


def _refuse_without_model(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise InferProfError(f"--{name.replace('_', '-')} needs MODEL. Name one, or leave that out.")


def _groups(given: int | Sequence[int] | None) -> list[int]:
    if given is None:
        return list(SWEPT)
    values = given if isinstance(given, Sequence) and not isinstance(given, str) and given else [given]
    return sorted({options.whole("A group", value, min(SWEPT), max(SWEPT)) for value in values})


def _loaded(
    model: plan.ModelLike,
    threads: int | None,
    weights: str | None,
    is_random: bool,
    seed: int,
    progress: record.Progress,
) -> Model:
    # The plan checks what was given, also against a model that is loaded already.
    plan.make(model, [], {"weights": weights, "random_weights": is_random})
    if isinstance(model, Model):
        return model
    progress("Loading the model")
    return load(model, threads=threads, weights=weights, random_weights=is_random, seed=seed)


def _begin(settings: dict[str, Any], threads: int) -> ReportData:
    data = record.begin("draft", settings | {"threads": threads}, threads)
    data["draft"] = {"cells": [], "gpu": None, "prompts": [], "weight_types": []}
    cautions.of_threads(data, [threads])
    if settings["repeat"] < 3:
        record.warn(data, "few_samples", "The figures rest on too few repeats to show noise. Use --repeat 5 or more.")
    return data
