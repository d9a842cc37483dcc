"""A model loaded into the native engine."""

from __future__ import annotations

import numbers
import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infer_prof import _core, defaults, host, options
from infer_prof.context import require_context
from infer_prof.engine import drafters, kv_policy
from infer_prof.engine.generation import Generation
from infer_prof.engine.integers import integer_list
from infer_prof.engine.masking import Automaton
from infer_prof.errors import BudgetWarning, InferProfError, ModelError
from infer_prof.models import Source, Spec, TransformersSource, describe, resolve
from infer_prof.options import whole
from infer_prof.record.schema import ModelInfo


def _token_ids(ids: Iterable[int], vocab_size: int) -> list[int]:
    return integer_list("ids", ids, vocab_size, "Model.encode makes one from text.")


def _prompt(ids: Iterable[int], spec: Spec, position: int, new_tokens: int) -> list[int]:
    prompt = _token_ids(ids, spec.vocab_size)
    require_context(
        spec.context_length, position + len(prompt), new_tokens, "Use a shorter prompt or fewer new tokens."
    )
    return prompt


def _policy_json(kv: str | None) -> str | None:
    return None if kv is None else kv_policy.parse(kv).to_json()


class Session:
    """One sequence and its KV cache. `Model.session` makes one."""

    def __init__(self, core: _core.Session, spec: Spec) -> None:
        self._core = core
        self._spec = spec

    def feed(self, ids: Iterable[int]) -> NDArray[np.float32]:
        """Appends `ids` to the sequence, and returns the logits [vocab] after the last one."""
        return self._core.feed(_prompt(ids, self._spec, self.position, 0))

    @property
    def position(self) -> int:
        """The number of tokens fed so far."""
        return self._core.position

    @property
    def kv_bytes(self) -> int:
        """What the cache holds."""
        return self._core.kv_bytes


@dataclass(eq=False, repr=False)
class Model:
    """Weights in memory and the threads that run them. `load` makes one."""

    _source: Source
    _spec: Spec
    _engine: _core.Engine
    _weights: str | None
    _random_weights: bool
    _seed: int
    _load_s: float
    _drafter: tuple[tuple[str, str | None], Model] | None = None
    """The last model that drafted for this one, after its name and its weight type."""
    budget_overrides: int = 0
    """In the last `generate`: the tokens at which a mask's budget ruled out the likeliest valid one."""

    @property
    def name(self) -> str:
        return self._source.name

    @property
    def random_weights(self) -> bool:
        return self._random_weights

    @property
    def vocab_size(self) -> int:
        return self._spec.vocab_size

    @property
    def threads(self) -> int:
        return self._engine.threads

    @threads.setter
    def threads(self, count: int) -> None:
        self._engine.threads = whole("threads", count, 1, defaults.MAX_THREADS)

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, starting with exactly one BOS if the model wants one."""
        return self._source.tokenizer.encode(text)

    def decode(self, ids: Iterable[int], *, skip_special: bool = False) -> str:
        tokenizer = self._source.tokenizer
        return tokenizer.decode(_token_ids(ids, max(self.vocab_size, tokenizer.size)), skip_special=skip_special)

    def chat(self, messages: str | Sequence[Mapping[str, Any]]) -> list[int]:
        """The ids that prompt a reply to one user message, or to a list of `{"role": ..., "content": ...}`."""
        from infer_prof.models.text.chat import render_chat

        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        if not (isinstance(turns, Sequence) and turns and all(isinstance(m, Mapping) and "role" in m for m in turns)):
            raise InferProfError('A chat is a str, or a list of one or more {"role": ..., "content": ...}.')
        tokenizer, template = self._source.tokenizer, self._source.chat_template
        if not template:
            raise ModelError(f"{self.name} has no chat template. Write the prompt out and use encode().")
        return tokenizer.encode(render_chat(template, turns, tokenizer.named_tokens))

    def session(self, kv: str | None = None) -> Session:
        """A sequence with an empty KV cache. Its first feed is the context, which the policy `kv` then compresses."""
        return Session(self._engine.session(_policy_json(kv)), self._spec)

    def generate(
        self,
        ids: Iterable[int],
        new_tokens: int = 32,
        *,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int = 0,
        stop_ids: Iterable[int] | None = None,
        kv: str | None = None,
        mask: Automaton | None = None,
        draft: str | None = None,
    ) -> list[int]:
        """Up to `new_tokens` ids that follow `ids`: greedy at temperature 0, and otherwise sampled by `seed`.

        `top_k` 0 and `top_p` 1 filter nothing. The result ends early with the first of `stop_ids`, which are the
        model's own unless given; pass `()` never to stop.

        `kv` is a policy that compresses the prompt's cache. With a `mask`, the output reaches one of its goals within
        `new_tokens`. `draft="ngram"` gives the same greedy output, sooner where it repeats earlier text, and
        `draft="model:path=MODEL"` where that small model guesses it.
        """
        new_tokens = whole("new_tokens", new_tokens, 0, self._spec.context_length)
        prompt = _prompt(ids, self._spec, 0, new_tokens)
        for name, value in (("temperature", temperature), ("top_p", top_p)):
            if not isinstance(value, numbers.Real):  # The core checks their ranges.
                raise InferProfError(f"{name} must be a number, not {value!r}.")
        if not isinstance(mask, Automaton | None):
            raise InferProfError(
                f"mask must be an Automaton, not {type(mask).__name__}. Automaton.from_regex and from_schema make one."
            )
        own_stops = [*self._source.stop_ids, *(mask.stop_ids if mask else ())]
        decoder = self._engine.decoder(
            temperature=temperature,
            top_k=whole("top_k", top_k, 0, 2**31),
            top_p=top_p,
            seed=whole("seed", seed, 0, defaults.MAX_SEED),
            kv=_policy_json(kv),
            new_tokens=new_tokens,
            stop_ids=own_stops if stop_ids is None else integer_list("stop_ids", stop_ids, self.vocab_size),
            mask=mask._core if mask else None,
            draft=None if draft is None else self._drafting(drafters.parse(draft)),
        )
        made = Generation(decoder, [prompt]).run().ids
        self.budget_overrides = count = decoder.budget_overrides
        if count:
            message = f"The budget of {new_tokens} tokens ruled out the model's choice at {count} of them."
            warnings.warn(f"{message} The output is valid, but may be wrong. Raise new_tokens.", BudgetWarning, 2)
        return made

    def _drafting(self, asked: drafters.Ngrams | drafters.ByModel) -> tuple[int | _core.Engine, int, bool]:
        """As the decoder takes it."""
        if isinstance(asked, drafters.Ngrams):
            return asked.max_ngram, asked.max_draft, asked.adaptive
        if self._drafter is None or self._drafter[0] != (asked.path, asked.weights):
            drafters.require_one_vocabulary(source := resolve(asked.path), self._source)
            is_random = self._random_weights and isinstance(source, TransformersSource)
            loaded = load(
                source, threads=self.threads, weights=asked.weights, random_weights=is_random, seed=self._seed
            )
            loaded.threads = 1  # It runs on this model's threads.
            self._drafter = (asked.path, asked.weights), loaded
        return self._drafter[1]._engine, asked.max_draft, asked.adaptive

    def _facts(self) -> ModelInfo:
        return describe(self._source, self._random_weights)

    def __repr__(self) -> str:
        weights = "+".join(self._engine.weight_types)
        return f"<Model {self.name}: {'random ' * self._random_weights}{weights} weights, {self.threads} threads>"


def load(
    model: str | os.PathLike[str] | Source,
    *,
    threads: int | None = None,
    weights: str | None = None,
    random_weights: bool = False,
    seed: int = 0,
    progress: Callable[[int, int], object] | None = None,
) -> Model:
    """Loads a folder, a `.gguf` file, a hub id, `owner/repo:Q4_K_M` or `ollama:NAME`.

    `threads` defaults to the physical cores that this process may use. `weights` converts the weights as they load, to
    f32, f16, bf16, q8_0, q4_0, q4_k_m, iq4_nl, iq4_xs or mxfp4. With `random_weights`, only the config or a GGUF's
    header is read, and `seed` picks the weights. `progress` is called now and then with the bytes loaded so far and
    the bytes in all.
    """
    threads = host.default_threads() if threads is None else whole("threads", threads, 1, defaults.MAX_THREADS)
    seed, isa = whole("seed", seed, 0, defaults.MAX_SEED), host.forced_isa()
    weights = None if weights is None else options.weight_type("weights", weights)
    source = resolve(model)

    def plan_bytes(spec: Spec, checkpoint: _core.Checkpoint | None) -> int:
        size = source.planned_bytes(spec, checkpoint, weights, random_weights)
        can_shrink = source.format != "gguf" and (weights is None or _core.file_types()[weights]["bits"] >= 8)
        remedy = (
            "quantise it as it loads with --weights q8_0 or q4_k_m" if can_shrink else "choose a smaller model or file"
        )
        host.require_memory(size, source.name, f"Close other programs, or {remedy}.", ModelError)
        return size

    if not random_weights and not source.weights_cached():
        # Refuse what won't fit before a long download, and keep the download out of the load time.
        plan_bytes(*source.preview())
        source.weight_files()

    start_s = time.perf_counter()
    spec, checkpoint = source.preview() if random_weights else source.open()
    planned_bytes = plan_bytes(spec, checkpoint)
    engine = _core.Engine(
        spec.to_json(),
        checkpoint,
        threads=threads,
        isa=isa,
        weights=weights,
        random_type=source.float_type if random_weights else None,
        seed=seed,
        progress=(lambda done_bytes: progress(done_bytes, planned_bytes)) if progress else None,
    )
    if progress:
        progress(planned_bytes, planned_bytes)
    return Model(source, spec, engine, weights, bool(random_weights), seed, time.perf_counter() - start_s)
