"""Runs the engine and transformers on the same ids.

Rounding errors add up from layer to layer, so the error so far can't tell a fault from depth. The verdict therefore
rests on each stage's own error: the reference runs a second time, with every stage given the engine's input to it.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
from importlib import resources
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from infer_prof import _core, host, options
from infer_prof.commands.check import Check
from infer_prof.commands.check.errors import logit_errors, token_errors
from infer_prof.commands.check.section import CheckStage, Data, diverges
from infer_prof.context import require_context
from infer_prof.engine.model import Model
from infer_prof.errors import InferProfError
from infer_prof.measure import flags, loading, recording, warnings
from infer_prof.measure.flags import Progress
from infer_prof.models import Source, describe
from infer_prof.runtimes.prompts import token_ids
from infer_prof.runtimes.protocol import Request, Workload

# Prefill and decode use different kernels, so the prompt's end is fed as decoding would feed it.
_DECODED_TOKENS = 16
_LEAST_TOKENS = 256
_PAST_WINDOW = 64
_LONGEST_DEFAULT_WINDOW = 1024

# The most error that a stage may add, by the precision of its activations, with room above what that rounding gives.
# In f32 it is the f16 KV cache that rounds.
_TOLERANCES = {"f32": 0.005, "bf16": 0.03, "int8": 0.08}


class _Native(NamedTuple):
    states: NDArray[np.float32]
    logits: NDArray[np.float32]
    weight_types: dict[str, int]
    isa: str
    activations: set[str]
    """The precisions that the products take their input in."""


def run(asked: Check, progress: Progress) -> Data:
    flags.require_one_prompt(asked.prompt, asked.prompt_tokens)
    setup, source = loading.setup_of(asked.model, asked.threads, asked.weights, False), loading.source_of(asked.model)
    if setup.random_weights:
        raise InferProfError("check needs real weights, and this model's are random. Give check its name.")
    libraries, spec, threads = _require_libraries(source), source.spec, setup.threads
    ids, prompt_kind = _prompt(source, asked.prompt, asked.prompt_tokens, asked.seed)
    with loading.loaded(asked.model, setup, progress, source) as model:
        _require_memory(source, len(ids))
        decoded = min(_DECODED_TOKENS, len(ids) // 2)
        progress(f"Running the native engine on {len(ids)} tokens")
        native = _run(model, ids, decoded)
    del model  # If it was loaded here, this frees its weights for the reference.

    from infer_prof.commands.check.reference import run_reference

    reference = run_reference(source, ids, native.states, threads, progress)
    limit = asked.tolerance or _tolerance(native, setup.weights)
    stages: list[CheckStage] = []
    for index, output in enumerate([*native.states, native.logits]):
        layer = index - 1 if 1 <= index <= len(spec.layers) else None
        error, own_error = (
            _stage_error(token_errors(output, wanted), decoded, spec.moe is not None) for wanted in reference[index]
        )
        stage: Any = "layer" if layer is not None else "head" if index else "embedding"
        has_diverged = diverges(own_error, limit)
        stages.append(CheckStage(stage=stage, layer=layer, error=error, own_error=own_error, diverged=has_diverged))

    settings = {"prompt_tokens": len(ids), "threads": threads, "weights": setup.weights}
    data: Data = recording.begin("check", settings | {"tolerance": asked.tolerance, "seed": asked.seed}, threads)
    data["software"]["libraries"] |= libraries
    data["machine"]["isa"] = native.isa
    data["model"] = describe(source, random_weights=False)
    first = next((stage for stage in stages if stage["diverged"]), None)
    data["status"] = "failed" if first else "ok"
    data["check"] = {
        "prompt": prompt_kind,
        "tokens": len(ids),
        "decoded_tokens": decoded,
        "weight_types": native.weight_types,
        "tolerance": limit,
        "stages": stages,
        "first_divergence": first,
        "logits": logit_errors(native.logits, reference[-1].free),
    }
    _warn(data, source, len(ids))
    return data


def _require_libraries(source: Source) -> dict[str, str]:
    names = ["torch", "transformers", "accelerate", *(["gguf"] if source.format == "gguf" else [])]
    if absent := [name for name in names if importlib.util.find_spec(name) is None]:
        raise InferProfError(f"check needs {' and '.join(absent)} for its reference: pip install 'infer-prof[torch]'.")
    return {name: importlib.metadata.version(name) for name in names}


def _window(source: Source) -> int:
    return max((layer.window or 0 for layer in source.spec.attentions), default=0)


def _prompt(
    source: Source, text: str | None, count: int | None, seed: int
) -> tuple[list[int], Literal["given", "built-in", "random"]]:
    context = source.spec.context_length
    if text is not None:
        ids = source.tokenizer.encode(text)
        require_context(context, len(ids), 0, "Shorten it.", "The prompt")
        return ids, "given"
    if count is None:
        window = _window(source)
        count = min(max(window + _PAST_WINDOW if window <= _LONGEST_DEFAULT_WINDOW else 0, _LEAST_TOKENS), context)
    count = options.whole("Prompt tokens", count, 1, context)
    # Prose, figures and code, with little repetition that a model could copy.
    built_in = resources.files(__package__).joinpath("prompt.txt").read_text(encoding="utf-8")
    if source.has_tokenizer and len(ids := source.tokenizer.encode(built_in)) >= count:
        return ids[:count], "built-in"
    request = Request(Workload(count, 1, 0, 1, 1), seed)
    return token_ids(request, source.vocab_size, source.bos_id, lambda _: []).timed[0], "random"


def _require_memory(source: Source, tokens: int) -> None:
    """The engine's run and the reference's two each keep every state and logit. The rest lasts for one module."""
    spec = source.spec
    kept = 3 * tokens * ((len(spec.layers) + 1) * spec.hidden_size + spec.vocab_size)
    head = spec.vocab_size * (spec.hidden_size + 2 * tokens)
    scores = 4 * max((layer.heads for layer in spec.attentions), default=0) * tokens**2
    host.require_memory(4 * (kept + max(head, scores)), f"Checking {tokens} tokens", "Use a shorter prompt (-p).")


def _run(model: Model, ids: list[int], decoded: int) -> _Native:
    session, split = model._engine.session(), len(ids) - decoded
    states, logits = zip(*map(session.feed_states, [ids[:split], *([token] for token in ids[split:])]), strict=True)
    engine = model._engine
    activations = {precision for phases in engine.kernels.values() for _, precision in phases.values()}
    return _Native(np.concatenate(states, axis=1), np.concatenate(logits), engine.weight_types, engine.isa, activations)


def _tolerance(native: _Native, converted_to: str | None) -> float:
    conversion = _core.file_types()[converted_to]["tolerance"] if converted_to else 0
    return max(conversion, *(_TOLERANCES[each] for each in native.activations))


def _stage_error(errors: NDArray[np.float64], decoded: int, has_experts: bool) -> float | None:
    """The worse of the prefilled and the decoded tokens, so that the few can't hide among the many.

    Where two experts nearly tie, rounding may pick the other, which is no fault; the median passes over such tokens.
    """
    if not np.isfinite(errors).all():
        return None
    groups = [group for group in np.split(errors, [len(errors) - decoded]) if len(group)]
    return max(float(np.median(group) if has_experts else np.sqrt(np.mean(group**2))) for group in groups)


def _warn(data: Data, source: Source, tokens: int) -> None:
    if tokens <= (window := _window(source)) < source.spec.context_length:
        message = f"The prompt fits in the window of {window} tokens, so sliding was not checked."
        warnings.add(data, "within_window", f"{message} Use -p {window + _PAST_WINDOW}.")
    if data["check"]["prompt"] == "random":
        message = "The tokens are random, so KL and top-1 agreement may differ on real text."
        warnings.add(data, "random_prompt", message + " Give text with --prompt-file." * source.has_tokenizer)
