"""`mask`: what the budgeted mask costs, alone or in a model's decode loop."""

from __future__ import annotations

import importlib.metadata
import math
import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any

from infer_prof import host
from infer_prof.errors import InferProfError
from infer_prof.experiments import cautions, plan, record
from infer_prof.experiments.mask import automata, cell, generation, grid
from infer_prof.masking import Automaton
from infer_prof.model import MAX_SEED, MAX_THREADS, Model, load
from infer_prof.models import describe, resolve
from infer_prof.options import whole
from infer_prof.reports import Report, privacy
from infer_prof.reports.mask_schema import MaskGeneration

_BUDGET = 50
_VOCAB_SIZES = (32_000, 151_643, 262_144)
_MAX_VOCAB_SIZE = 1 << 20
_BATCHES = (1, 4, 16, 64)
_STEPS = 1000
_WARMUP = 100
_CELL_SECONDS = 0.7
_OUTPUTS = 8
_TEMPERATURE = 0.8
_MAX_REPEAT = 100_000


def mask(
    model: plan.ModelLike | None = None,
    *,
    schema: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    regex: str | None = None,
    budget: int | None = None,
    prompt: str | None = None,
    keep_prompt: bool = False,
    temperature: float | None = None,
    threads: int | None = None,
    weights: str | None = None,
    random_weights: bool = False,
    vocab_size: plan.Sweep | None = None,
    batch: plan.Sweep | None = None,
    warmup: int | None = None,
    cell_seconds: float | None = None,
    repeat: int | None = None,
    seed: int = 0,
    progress: record.Progress | None = None,
) -> Report:
    """Without a model, times the mask over a grid. With one, generates with and without the budget rule.

    `repeat` is the timed steps of a cell, or the outputs under each rule. The arguments from `schema` to
    `random_weights` need a model, and those from `vocab_size` to `cell_seconds` are the grid's. The status is "failed"
    if an output under the budget rule is not valid.
    """
    progress = progress or record.silent
    common: dict[str, Any] = {"seed": whole("Seed", seed, 0, MAX_SEED), "progress": progress}
    repeat = None if repeat is None else whole("Repeat", repeat, 1, _MAX_REPEAT)
    of_grid = _given(vocab_size=vocab_size, batch=batch, warmup=warmup, cell_seconds=cell_seconds)
    of_model = _given(schema=schema, regex=regex, budget=budget, prompt=prompt, temperature=temperature)
    of_model |= _given(threads=threads, weights=weights, random_weights=random_weights or None)
    for name in of_model if model is None else of_grid:
        problem = (
            "needs a MODEL. Name one" if model is None else "is for the grid, which takes no MODEL. Drop the MODEL"
        )
        raise InferProfError(f"--{name.replace('_', '-')} {problem}, or leave it out.")
    if model is None:
        return _grid(repeat=repeat or _STEPS, **of_grid, **common)
    return _generate(model, repeat=repeat or _OUTPUTS, keep_prompt=bool(keep_prompt), **of_model, **common)


def _given(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
        raise InferProfError(f"{name} must be a positive number, not {value!r}.")
    return float(value)


def _grid(
    *,
    repeat: int,
    seed: int,
    progress: record.Progress,
    vocab_size: plan.Sweep = _VOCAB_SIZES,
    batch: plan.Sweep = _BATCHES,
    warmup: int = _WARMUP,
    cell_seconds: float = _CELL_SECONDS,
) -> Report:
    sizes: list[Any] = (list(vocab_size) if isinstance(vocab_size, Iterable) else []) or [vocab_size]
    clock = cell.Clock(repeat, whole("Warm-up", warmup, 0, _MAX_REPEAT), _positive("A cell's time", cell_seconds))
    settings = {
        "vocab_size": sorted({whole("A vocabulary", size, automata.MIN_VOCAB_SIZE, _MAX_VOCAB_SIZE) for size in sizes}),
        "batch": sorted(plan.sweep("batch", batch)),
        **vars(clock),
        "seed": seed,
    }
    data = record.begin("mask", settings, 1)
    section = grid.empty()
    data["mask"] = {"budget": _BUDGET, "grid": section, "generation": None}
    with record.keeping_finished(data, lambda: section["cells"]):
        grid.run(data, section, clock, progress)
    return record.finish(data)


def _generate(
    model: plan.ModelLike,
    *,
    repeat: int,
    seed: int,
    progress: record.Progress,
    keep_prompt: bool,
    schema: object = None,
    regex: str | None = None,
    budget: int = _BUDGET,
    prompt: str | None = None,
    temperature: float = _TEMPERATURE,
    threads: int | None = None,
    weights: str | None = None,
    random_weights: bool = False,
) -> Report:
    if schema is not None and regex is not None:
        raise InferProfError("Give a schema or a regex, not both.")
    if isinstance(model, Model):
        if weights or threads not in (None, model.threads) or (random_weights and not model.random_weights):
            raise InferProfError("A loaded model is run as it is. To set its weights or threads, give mask its name.")
        threads, weights, random_weights = model.threads, model._weights, model.random_weights
    threads = host.default_threads() if threads is None else whole("Threads", threads, 1, MAX_THREADS)
    budget, temperature = whole("The budget", budget, 1, 2**31 - 1), _positive("The temperature", temperature)
    if prompt is not None:
        plan.check_prompt(prompt)
    if regex is None:
        constraint = generation.Constraint.of_schema(automata.SCHEMA if schema is None else schema)
    else:
        constraint = generation.Constraint.of_regex(regex)

    # All that can be refused comes before the weights, which may be a long download.
    source = model._source if isinstance(model, Model) else resolve(model)
    progress(f"Building the automaton for {source.name}")
    ids = generation.prompt_ids(source, prompt or constraint.request, budget)
    automaton, build = automata.built(constraint.kind, lambda: Automaton.from_regex(constraint.regex, source))
    automaton._core.check_budget(budget)
    if not isinstance(model, Model):
        progress(f"Loading {source.name}")
        model = load(source, threads=threads, weights=weights, random_weights=random_weights, seed=seed)

    settings = {constraint.kind: constraint.given, "temperature": temperature}
    settings |= privacy.prompt_settings(prompt or constraint.request, keep_prompt or prompt is None)
    settings |= {"budget": budget, "repeat": repeat, "threads": threads, "weights": weights, "seed": seed}
    data = record.begin("mask", settings, threads)
    data["software"]["libraries"]["jsonschema"] = importlib.metadata.version("jsonschema")
    data["machine"]["isa"] = model._engine.isa
    data["model"] = describe(source, model.random_weights)
    section = MaskGeneration(constraint=constraint.kind, automaton=build, prompt_tokens=len(ids), outputs=[])
    data["mask"] = {"budget": budget, "grid": None, "generation": section}
    cautions.of_threads(data, [threads])
    generator = generation.Generator(model, automaton, constraint, ids, budget, temperature)
    with record.keeping_finished(data, lambda: section["outputs"]):
        generator.run(section["outputs"], repeat, seed, progress)
    return record.finish(data)
