"""What the `kv` experiment asks of a runtime.

    with open_backend("native", setup) as backend:      # `source` can be read before entering, which loads the weights
        context = backend.prefill(ids, policies)        # once for all policies
        for policy in policies:
            cache = context.compress(policy)            # a copy: the context stays as it is
            cache.fork().generate(question, 20, stops)  # the snapshot stays too

A backend measures and never summarises. It raises `InferProfError` for what it can't serve. Memory comes back when the
last reference to a context or a cache goes.

A peak is the most that one cache and its scratch took at once. Weights and all other caches are left out, so it does
not depend on what else is alive. It is of the GPU's memory if the model is there, and None where it can't be measured.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from infer_prof.kv_policy import Policy
from infer_prof.models import Source
from infer_prof.runtimes.protocol import Facts

if TYPE_CHECKING:
    from infer_prof._core import KvLayer

Logits = NDArray[np.float32]


class Entries(NamedTuple):
    """What one layer holds, in the order of the positions."""

    positions: NDArray[np.uint32]
    """[heads, entries]"""
    bits: NDArray[np.uint8]
    """[heads, entries]"""
    keys: NDArray[np.float32]
    """[heads, entries, head_dim], as attention reads them."""
    values: NDArray[np.float32]


class Generation(NamedTuple):
    ids: list[int]
    """With the stop id, if one ended it."""
    arrivals_s: list[float]
    """For each id, since the call began. The first covers feeding the prompt, and each later gap is one decode step."""


class Cache(ABC):
    """One sequence, under one policy. Feeding past the model's context is an error."""

    peak_bytes: int | None
    """Over this cache's own feeds and generations, so after compression. A fork starts again from what it holds.
    `feed_all` may count its logits, so read a decode peak from a cache that only generated."""

    @property
    @abstractmethod
    def position(self) -> int:
        """The number of tokens seen."""

    @property
    @abstractmethod
    def kv_bytes(self) -> int: ...

    @abstractmethod
    def fork(self) -> Cache: ...

    @abstractmethod
    def feed(self, ids: Sequence[int]) -> Logits:
        """[vocab], after the last id."""

    @abstractmethod
    def feed_all(self, ids: Sequence[int]) -> Logits:
        """[len(ids), vocab], after every id. Feed a long text in pieces, since a vocabulary can be large."""

    @abstractmethod
    def generate(self, prompt: Sequence[int], new_tokens: int, stop_ids: Collection[int] = ()) -> Generation:
        """Feeds `prompt`, which has at least one id, and picks greedily. The last new id is never fed."""

    @abstractmethod
    def layers(self) -> list[KvLayer]:
        """Those that own a cache. Their bytes add up to `kv_bytes`."""

    @abstractmethod
    def entries(self, layer: int) -> Entries:
        """Of one of `layers`, by its "layer"."""


@dataclass
class Compressed:
    cache: Cache
    seconds: float
    """Compression alone, without the copy."""
    peak_bytes: int | None
    """While compressing, with the copy of the context that it starts from, queries included."""


class Context(ABC):
    """An exact prefill, which policies share."""

    seconds: float | None
    """None if it was scored: logits at every position are work that a prefill doesn't do."""
    peak_bytes: int | None
    """With the queries that any of its policies needs. None if it was scored."""
    nll: float | None
    """If it was scored: the sum in nats over the ids after the first."""

    @abstractmethod
    def compress(self, policy: Policy) -> Compressed:
        """`policy` is one of those that `prefill` was given, or `none`."""


class Backend(ABC):
    source: Source
    """The tokenizer, chat template, stop ids, context length and vocabulary size."""
    notes: tuple[str, ...] = ()
    """Sentences that a reader of its figures needs."""
    peak_method: str
    """How peaks are measured, in a few words. Read after entering."""

    @abstractmethod
    def __enter__(self) -> Backend:
        """Loads the weights."""

    @abstractmethod
    def __exit__(self, *error: object) -> None: ...

    @abstractmethod
    def facts(self) -> Facts:
        """Read after entering. `Facts.model` is a whole `ModelInfo` where the native engine knows the family."""

    @abstractmethod
    def prefill(self, ids: Sequence[int], policies: Sequence[Policy], *, score: bool = False) -> Context:
        """Starts from an empty cache."""
