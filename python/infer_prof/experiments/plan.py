"""Checks what the user asked for, and turns it into runtimes and workloads."""

from __future__ import annotations

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias, TypedDict, cast

from infer_prof import defaults, host, options
from infer_prof.context import positions
from infer_prof.errors import InferProfError
from infer_prof.experiments.journal import path_of
from infer_prof.model import MAX_THREADS, Model
from infer_prof.models import WEIGHT_RECIPES, Source, describe, resolve
from infer_prof.reports import privacy
from infer_prof.reports.schema import ModelInfo
from infer_prof.runtimes import registry
from infer_prof.runtimes.kv import specs as kv_specs
from infer_prof.runtimes.native_runtime import LoadedModel, NativeOptions, NativeRuntime
from infer_prof.runtimes.protocol import RuntimeSpec, Setup, Workload
from infer_prof.runtimes.torch_matrix import Scenario

ModelLike: TypeAlias = str | os.PathLike[str] | Model
RuntimeLike: TypeAlias = str | Scenario | RuntimeSpec
Sweep: TypeAlias = int | Sequence[int]

FRESH_PREFIX_WORDS = 4
_MAX_TOKENS = 1 << 22
_RANGES = {
    "prompt_tokens": (1, _MAX_TOKENS),
    "new_tokens": (1, _MAX_TOKENS),
    "depth": (0, _MAX_TOKENS),
    "batch": (1, 4096),
    "threads": (1, MAX_THREADS),
    "repeat": (1, 100_000),
    "warmup": (0, 100_000),
    "seed": (0, 2**64 - 1),
}
_MAX_WORKLOADS = 10_000


class Settings(TypedDict, total=False):
    """The keyword arguments that `profile`, `bench` and `gemma` share. Each is the flag of the same name."""

    prompt: str | None
    prompt_tokens: Sweep | None
    new_tokens: Sweep | None
    depth: Sweep | None
    batch: Sweep | None
    threads: Sweep | None
    repeat: int
    warmup: int
    weights: str | None
    random_weights: bool
    seed: int
    kv: str | Sequence[str] | None
    keep_prompt: bool
    resume: bool
    journal: str | os.PathLike[str] | None


@dataclass(frozen=True)
class Plan:
    specs: list[RuntimeSpec]
    setup: Setup
    workloads: list[Workload]
    model: ModelInfo | None
    text: str | None
    repeat: int
    warmup: int
    keeps_prompt: bool
    resume: bool
    journal: Path | None

    @property
    def needs_fresh_prefix(self) -> bool:
        """A server would answer the user's text from its cache. All runtimes get it, to keep counts alike."""
        return self.text is not None and any(spec.runtime_type.is_server for spec in self.specs)

    def describe(self) -> dict[str, Any]:
        """The report's `settings`."""
        return {
            "model": self.setup.model,
            "runtimes": [spec.label for spec in self.specs],
            "workloads": [asdict(workload) for workload in self.workloads],
            **privacy.prompt_settings(self.text, self.keeps_prompt),
            "repeat": self.repeat,
            "warmup": self.warmup,
            "weights": self.setup.weights,
            "random_weights": self.setup.random_weights,
            "seed": self.setup.seed,
            "threads_given": self.setup.threads_given,
            "default_threads": host.default_threads(),
            "load_noise": defaults.LOAD_NOISE,
        }


def _whole(name: str, value: object) -> int:
    return options.whole(name.replace("_", " ").capitalize(), value, *_RANGES[name])


def sweep(name: str, value: object) -> list[int]:
    values = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return list(dict.fromkeys(_whole(name, item) for item in values or [value]))


def check_prompt(text: object) -> None:
    if not isinstance(text, str):
        raise InferProfError(f"The prompt must be text, not {type(text).__name__}. For a length, give prompt_tokens.")
    if not text.strip():
        raise InferProfError("The prompt is empty. Give some text, or a token count with -p.")
    if any("\ud800" <= char <= "\udfff" for char in text):
        raise InferProfError("The prompt is not valid Unicode. Give it in UTF-8.")


def specs_of(runtimes: RuntimeLike | Iterable[RuntimeLike] | None) -> list[RuntimeSpec]:
    def specs(runtime: object) -> list[RuntimeSpec]:
        if isinstance(runtime, str):
            return kv_specs.parse(runtime)
        if isinstance(runtime, Scenario):
            return [runtime._spec()]
        if isinstance(runtime, RuntimeSpec):
            return [runtime]
        raise InferProfError(f'A runtime is a string such as "torch:dtype=bf16", or a Scenario, not {runtime!r}.')

    if runtimes is None:
        return []
    is_many = isinstance(runtimes, Iterable) and not isinstance(runtimes, str)
    return [spec for each in (cast(Iterable[object], runtimes) if is_many else [runtimes]) for spec in specs(each)]


def make(model: ModelLike | None, specs: list[RuntimeSpec], settings: Settings) -> Plan:
    """Loads no weights. With no `specs`, the runtime is native."""
    for name in settings.keys() - Settings.__annotations__.keys():
        raise options.unknown("argument", name, Settings.__annotations__)
    text = settings.get("prompt")
    if text is not None:
        check_prompt(text)
        if settings.get("prompt_tokens") is not None:
            raise InferProfError("Both a prompt and a number of prompt tokens (-p) are given. Give one of them.")
    repeat = _whole("repeat", settings.get("repeat", defaults.REPEAT))
    warmup = _whole("warmup", settings.get("warmup", defaults.WARMUP))

    def axis(name: str, default: int) -> list[int]:
        value = settings.get(name)
        return sweep(name, default if value is None else value)

    threads = axis("threads", model.threads if isinstance(model, Model) else host.default_threads())
    new_tokens, depths = axis("new_tokens", defaults.NEW_TOKENS), axis("depth", 0)
    setup = replace(setup_of(model, settings, threads[0]), threads_given=settings.get("threads") is not None)
    specs = _labelled(kv_specs.with_policies(specs or [registry.parse("native")], settings.get("kv")))
    source = _source(model, specs)
    info = describe(source, setup.random_weights) if source else None

    if text is not None:
        length = _most_tokens(text, source, specs)
    else:
        room = ((info and info["context_length"]) or _MAX_TOKENS) - positions(max(depths), max(new_tokens))
        length = max(min(defaults.PROMPT_TOKENS, room), 1)
    axes = [axis("prompt_tokens", length), new_tokens, depths, axis("batch", 1), threads]
    workloads = list(itertools.islice(itertools.starmap(Workload, itertools.product(*axes)), _MAX_WORKLOADS + 1))
    if len(workloads) > _MAX_WORKLOADS:
        raise InferProfError(f"The comma lists make more than {_MAX_WORKLOADS} workloads. Shorten them.")
    if isinstance(model, Model):
        specs = with_loaded(specs, model)
    keeps_prompt, resume = bool(settings.get("keep_prompt")), bool(settings.get("resume"))
    return Plan(
        specs, setup, workloads, info, text, repeat, warmup, keeps_prompt, resume, path_of(settings.get("journal"))
    )


def with_loaded(specs: list[RuntimeSpec], model: Model, *, is_cold: bool = False) -> list[RuntimeSpec]:
    """Lets plain `native` use a model that this process has loaded."""
    return [
        replace(spec, options=replace(spec.options, loaded=LoadedModel(model, is_cold)), in_process=True)
        if spec.runtime_type is NativeRuntime and spec.options == NativeOptions(kv=spec.options.kv)
        else spec
        for spec in specs
    ]


def setup_of(model: ModelLike | None, settings: Settings, threads: int) -> Setup:
    weights, is_random = settings.get("weights"), bool(settings.get("random_weights"))
    if weights is not None and (weights := str(weights).lower()) not in WEIGHT_RECIPES:
        raise options.unknown("weight type", weights, WEIGHT_RECIPES)
    seed = _whole("seed", settings.get("seed", 0))
    if isinstance(model, Model):
        if weights not in (None, model._weights) or (is_random and not model.random_weights):
            raise InferProfError("This model is loaded already. Give weights and random_weights to load() instead.")
        return Setup(model._source.argument, threads, model._weights, model.random_weights, model._seed)
    if model is not None and not isinstance(model, str | os.PathLike):
        raise InferProfError(f"The model must be a name, a path or what load() returns, not {type(model).__name__}.")
    return Setup(None if model is None else os.fspath(model), threads, weights, is_random, seed)


def _has_own_model(spec: RuntimeSpec) -> bool:
    return spec.runtime_type.is_server or getattr(spec.options, "model", None) is not None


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


def _labelled(specs: list[RuntimeSpec]) -> list[RuntimeSpec]:
    """Tells apart runtimes that are given twice, as for a measure of the noise."""
    seen: Counter[str] = Counter()
    result = []
    for spec in specs:
        seen[spec.label] += 1
        result.append(spec if seen[spec.label] == 1 else replace(spec, label=f"{spec.label} #{seen[spec.label]}"))
    return result
