"""Checks what `mask` was asked, and runs the grid or the generation."""

import importlib.metadata

from infer_prof.commands.mask import Mask, automata, generation, grid
from infer_prof.commands.mask.section import Data, MaskGeneration
from infer_prof.engine.masking.automaton import vocabulary_of
from infer_prof.errors import InferProfError
from infer_prof.measure import loading, recording, warnings
from infer_prof.measure.flags import ModelLike, Progress
from infer_prof.record import privacy

_OUTPUTS = 8


def run(asked: Mask, progress: Progress) -> Data:
    return grid.measure(asked, progress) if asked.model is None else _generate(asked, asked.model, progress)


def _generate(asked: Mask, given: ModelLike, progress: Progress) -> Data:
    if asked.schema is not None and asked.regex is not None:
        raise InferProfError("Give a schema or a regex, not both.")
    setup = loading.setup_of(given, asked.threads, asked.weights, asked.random_weights, asked.seed)
    if asked.regex is None:
        constraint = generation.Constraint.of_schema(automata.SCHEMA if asked.schema is None else asked.schema)
    else:
        constraint = generation.Constraint.of_regex(asked.regex)

    # All that can be refused comes before the weights, which may be a long download.
    source, budget, repeat = loading.source_of(given), asked.budget, asked.repeat or _OUTPUTS
    progress(f"Building the automaton for {source.name}")
    ids = generation.prompt_ids(source, asked.prompt or constraint.request, budget)
    vocabulary_of(source)  # It is kept, and so is no part of the time to build.
    automaton, build = automata.built(constraint.kind, lambda: constraint.build(source))
    automaton._core.check_budget(budget)

    settings = {constraint.kind: constraint.given, "temperature": asked.temperature, "budget": budget, "repeat": repeat}
    settings |= privacy.prompt_settings(asked.prompt or constraint.request, asked.keep_prompt or asked.prompt is None)
    settings |= {"threads": setup.threads, "weights": setup.weights, "seed": asked.seed}
    data: Data = recording.begin("mask", settings, setup.threads)
    data["software"]["libraries"]["jsonschema"] = importlib.metadata.version("jsonschema")
    section = MaskGeneration(constraint=constraint.kind, automaton=build, prompt_tokens=len(ids), outputs=[])
    data["mask"] = {"budget": budget, "grid": None, "generation": section}
    warnings.of_threads(data, [setup.threads])
    with loading.loaded(given, setup, progress, source) as model:
        data["model"], data["machine"]["isa"] = model._facts(), model._engine.isa
        generator = generation.Generator(model, automaton, constraint, ids, budget, asked.temperature)
        with recording.keeping_finished(data, lambda: section["outputs"]):
            generator.run(section["outputs"], repeat, asked.seed, progress)
            automata.survey(automaton, build)
    return data
