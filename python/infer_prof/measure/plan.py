"""Checks what the user asked for, and turns it into runtimes and workloads."""

from __future__ import annotations

import itertools
import math
import secrets
from collections import Counter
from dataclasses import asdict, dataclass, replace
from typing import Any

from infer_prof import defaults, host, options
from infer_prof.context import default_prompt_tokens
from infer_prof.engine.model import Model
from infer_prof.errors import InferProfError
from infer_prof.measure import flags, loading
from infer_prof.measure.flags import ModelLike
from infer_prof.measure.settings import Runtimes, Settings
from infer_prof.models import Source, describe, resolve
from infer_prof.record import privacy
from infer_prof.record.schema import ModelInfo
from infer_prof.runtimes import policies, prompts, registry
from infer_prof.runtimes import policies as kv_specs
from infer_prof.runtimes.native import LoadedModel, NativeOptions, NativeRuntime
from infer_prof.runtimes.protocol import Request, RuntimeSpec, Setup, Workload
from infer_prof.runtimes.torch.matrix import Scenario

FRESH_PREFIX_WORDS = 4
_MAX_WORKLOADS = 10_000


@dataclass(frozen=True)
class Plan:
    specs: list[RuntimeSpec]
    setup: Setup
    workloads: list[Workload]
    model: ModelInfo | None
    asked: Settings

    @property
    def needs_fresh_prefix(self) -> bool:
        """A server would answer the user's text from its cache. All runtimes get it, to keep counts alike."""
        return self.asked.prompt is not None and any(spec.is_server for spec in self.specs)

    def describe(self) -> dict[str, Any]:
        """The report's `settings`."""
        return {
            "model": self.setup.model,
            "runtimes": [spec.label for spec in self.specs],
            "workloads": [asdict(workload) for workload in self.workloads],
            **privacy.prompt_settings(self.asked.prompt, self.asked.keep_prompt),
            "repeat": self.asked.repeat,
            "warmup": self.asked.warmup,
            "weights": self.setup.weights,
            "random_weights": self.setup.random_weights,
            "seed": self.setup.seed,
            "threads_given": self.setup.threads_given,
            "default_threads": host.default_threads(),
            "load_noise": defaults.LOAD_NOISE,
        }


def specs_of(runtimes: Runtimes) -> list[RuntimeSpec]:
    def specs(runtime: object) -> list[RuntimeSpec]:
        if isinstance(runtime, str):
            return kv_specs.parse(runtime)
        if isinstance(runtime, Scenario):
            return [runtime._spec()]
        if isinstance(runtime, RuntimeSpec):
            return [runtime]
        raise InferProfError(f'A runtime is a string such as "torch:dtype=bf16", or a Scenario, not {runtime!r}.')

    return [spec for each in options.listed(runtimes) for spec in specs(each)]


def make(asked: Settings, specs: list[RuntimeSpec]) -> Plan:
    """Loads no weights. With no `specs`, the runtime is native."""
    model, text, counts = asked.model, asked.prompt, options.listed(asked.threads)
    flags.require_one_prompt(text, asked.prompt_tokens)
    setup = loading.setup_of(model, next(iter(counts), None), asked.weights, asked.random_weights, asked.seed)
    specs = labelled(policies.with_policies(specs or [registry.parse("native")], asked.kv))
    source = _source(model, specs)
    info = describe(source, setup.random_weights) if source else None
    new_tokens, depths, batches = map(options.listed, (asked.new_tokens, asked.depth, asked.batch))
    if text is not None:
        length = _most_tokens(text, source, specs)
    else:
        length = default_prompt_tokens(info["context_length"] if info else None, max(depths), max(new_tokens))

    axes = [options.listed(asked.prompt_tokens) or [length], new_tokens, depths, batches, counts or [setup.threads]]
    if math.prod(map(len, axes)) > _MAX_WORKLOADS:
        raise InferProfError(f"The comma lists make more than {_MAX_WORKLOADS} workloads. Shorten them.")
    workloads = list(itertools.starmap(Workload, itertools.product(*axes)))
    return Plan(with_loaded(specs, model) if isinstance(model, Model) else specs, setup, workloads, info, asked)


def with_loaded(specs: list[RuntimeSpec], model: Model, *, is_cold: bool = False) -> list[RuntimeSpec]:
    """Lets plain `native` use a model that this process has loaded."""
    return [
        replace(spec, options=replace(spec.options, loaded=LoadedModel(model, is_cold)), in_process=True)
        if spec.runtime_type is NativeRuntime and spec.options == NativeOptions(kv=spec.options.kv)
        else spec
        for spec in specs
    ]


def _has_own_model(spec: RuntimeSpec) -> bool:
    return spec.is_server or getattr(spec.options, "model", None) is not None


def _source(model: ModelLike | None, specs: list[RuntimeSpec]) -> Source | None:
    """None if no runtime reads MODEL's files, as when MODEL is only a server's name for it."""
    if isinstance(model, Model):
        return model._source
    readers = [spec for spec in specs if not _has_own_model(spec)]
    if readers and model is None:
        raise InferProfError(f"{readers[0].label} needs MODEL: a hub id, a folder, a .gguf file or ollama:NAME.")
    return resolve(model) if readers and model is not None else None


def _most_tokens(text: str, source: Source | None, specs: list[RuntimeSpec]) -> int:
    room = 2 + 4 * FRESH_PREFIX_WORDS  # For BOS, a leading space and the fresh prefix.
    if source is None or not source.has_tokenizer:
        return len(text.encode()) + room  # No token is shorter than a byte.
    count = len(source.tokenizer.encode(text))
    # Another runtime's own model may have another vocabulary.
    return count + count // 4 + room if any(map(_has_own_model, specs)) else count


def labelled(specs: list[RuntimeSpec]) -> list[RuntimeSpec]:
    """Tells apart runtimes that are given twice, as for a measure of the noise."""
    seen: Counter[str] = Counter()
    result = []
    for spec in specs:
        seen[spec.label] += 1
        result.append(spec if seen[spec.label] == 1 else replace(spec, label=f"{spec.label} #{seen[spec.label]}"))
    return result


def with_fresh_prefix(seed: int, text: str) -> str:
    return f"{prompts.random_words(seed, FRESH_PREFIX_WORDS)}\n{text}"


def fresh_request(workload: Workload, text: str | None, needs_prefix: bool, instrumented: bool = False) -> Request:
    """Its seed is from the system, not from --seed: a server remembers prompts from one invocation to the next."""
    seed = secrets.randbits(63)
    if text is not None and needs_prefix:
        text = with_fresh_prefix(seed, text)
    return Request(workload, seed, text, instrumented)
