"""What each run's weights lose: the native engine scores one text with each, against the most exact of them."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from infer_prof import host
from infer_prof.engine.likelihood import divergence, log_softmax
from infer_prof.engine.model import Model
from infer_prof.errors import InferProfError
from infer_prof.measure import loading, texts
from infer_prof.measure.flags import ModelLike, Progress
from infer_prof.measure.plan import Plan
from infer_prof.record.schema import Quality, ReportData, Run
from infer_prof.runtimes.protocol import RuntimeSpec

_SPANS, _SPAN_TOKENS = 4, 256
_SPAN_CHARACTERS = 8 * _SPAN_TOKENS


def _scored(plan: Plan) -> dict[str, RuntimeSpec]:
    return {spec.label: spec for spec in plan.specs if spec.name == "native" and not spec.options.kv}


def _model(spec: RuntimeSpec, plan: Plan) -> ModelLike:
    given = plan.asked.model
    assert given is not None or spec.options.model
    is_converted = spec.options.weights and isinstance(given, Model)
    model: ModelLike = spec.options.model or (plan.setup.model if is_converted else given)  # type: ignore[assignment]
    return model


def spans_of(plan: Plan) -> list[list[int]]:
    """Refuses now what would otherwise fail after the timing."""
    if plan.setup.random_weights:
        raise InferProfError("Random weights have no quality to lose. Leave out --random-weights or --quality.")
    if not (sources := [loading.source_of(_model(spec, plan)) for spec in _scored(plan).values()]):
        raise InferProfError("--quality is measured by the native engine, without a KV policy. Add -r native.")
    text = plan.asked.prompt or texts.language_reference("Give a text with --prompt-file.")
    starts = range(0, len(text), max(len(text) // _SPANS + 1, _SPAN_CHARACTERS))
    length = min(_SPAN_TOKENS, *(source.spec.context_length for source in sources))
    spans = [
        [source.tokenizer.encode(text[at : at + _SPAN_CHARACTERS])[:length] for at in starts] for source in sources
    ]
    for source, own in zip(sources, spans, strict=True):
        if (own, source.vocab_size) != (spans[0], sources[0].vocab_size):
            raise InferProfError(
                f"{source.name} and {sources[0].name} have different vocabularies, so their losses can't be compared. "
                "Give files of one model."
            )
    if not (scored := [span for span in spans[0] if len(span) > 1]):
        raise InferProfError("The prompt is one token, so nothing in it is predicted. Give a longer one.")
    needed_bytes = 4 * sources[0].vocab_size * (sum(map(len, scored)) + 2 * length)
    host.require_memory(needed_bytes, "Keeping the reference's logits", "Close other programs.")
    return scored


def _exactness(run: Run) -> tuple[int, bool]:
    """Of two of one size, that which was not converted."""
    return sum(run["settings"]["weight_types"].values()), "weights" not in (run.get("runtime_options") or {})


def add(data: ReportData, plan: Plan, spans: list[list[int]], progress: Progress) -> None:
    specs, found, reference = _scored(plan), dict[str, Quality](), list[NDArray[np.float32]]()
    done = {run["label"]: run for run in data["runs"] if run["status"] == "ok" and run["label"] in specs}
    labels = sorted(done, key=lambda label: _exactness(done[label]), reverse=True)
    for label in labels:
        setup = replace(plan.setup, weights=specs[label].options.weights or plan.setup.weights)
        with loading.loaded(_model(specs[label], plan), setup, progress) as model:
            progress(f"Scoring {label}")
            logits = (model._engine.session().feed_all(span[:-1]) for span in spans)
            reference = reference or list(logits)
            found[label] = _quality(labels[0], spans, reference if label == labels[0] else logits, reference)
        del model
    for run in data["runs"]:
        run["quality"] = found.get(run["label"])
        if run["quality"] is None:
            run["missing"]["quality"] = run["reason"] or "Only native runs without a KV policy are scored."


def _quality(
    label: str, spans: list[list[int]], logits: Iterable[NDArray[np.float32]], reference: list[NDArray[np.float32]]
) -> Quality:
    figures = []
    for span, own_rows, reference_rows in zip(spans, logits, reference, strict=True):
        for token, ours, theirs in zip(span[1:], own_rows, reference_rows, strict=True):
            own = log_softmax(ours)
            figures.append((divergence(own, log_softmax(theirs)), ours.argmax() == theirs.argmax(), -own[token]))
    kl, top1, surprisal = np.mean(figures, axis=0).tolist()
    perplexity = float(np.exp(min(surprisal, 700)))
    return Quality(reference=label, tokens=len(figures), kl=kl, top1=top1, perplexity=perplexity)
