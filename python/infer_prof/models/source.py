"""A model that has been named but not loaded."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

from infer_prof._core import Checkpoint, Engine, Plan
from infer_prof.errors import ModelError, UnsupportedModelError
from infer_prof.models.damage import with_cache_remedy
from infer_prof.models.families import find_family
from infer_prof.models.families.common import Family
from infer_prof.models.hub import HubError, HubRepo
from infer_prof.models.spec import Attention, Delta, LayerSpec, Spec
from infer_prof.models.text.tokenizer import NoTokenizerError, Tokenizer
from infer_prof.record.schema import LayerInfo, ModelInfo

T = TypeVar("T")


class Source(ABC):
    """Reads or fetches each file when it is first needed. Only `spec` and `open` need an architecture that the engine
    implements, so the other runtimes use a source too."""

    format: ClassVar[Literal["safetensors", "gguf"]]

    def __init__(self, argument: str, name: str, hub: HubRepo | None = None) -> None:
        self._hub = hub
        self.argument = argument
        """What the user gave, and what resolves to this source again."""
        self.name = name
        """For reports, so it holds no path."""

    @abstractmethod
    def weights_cached(self) -> bool:
        """Whether the weights are on this machine. Never uses the network."""

    @abstractmethod
    def weight_files(self) -> list[Path]:
        """Downloads them if need be."""

    @abstractmethod
    def open(self) -> tuple[Spec, Checkpoint]:
        """The weights, and the spec with what only they tell, such as the names that they have there."""

    def preview(self) -> tuple[Spec, Checkpoint | None]:
        """What is known of `open` without downloading the weights: enough to plan their memory, or to refuse them."""
        return self.spec, None

    def planned_bytes(self, spec: Spec, checkpoint: Checkpoint | None, weights: str | None, is_random: bool) -> int:
        """The most memory that loading what `open` or `preview` gave would take."""
        plan = partial(Engine.planned_bytes, spec.to_json(), checkpoint, weights=weights)
        with self.offering_another_runtime():
            # Random weights can't stand in for a file whose own would be refused.
            as_stored = plan() if checkpoint else 0
            return as_stored if checkpoint and not is_random else plan(random_type=self.float_type)

    def plan(self, weights: str | None, *, as_stored: bool = False) -> tuple[Spec, Plan]:
        """What runs would cost, from `preview` alone."""
        spec, checkpoint = self.preview()
        random_type = None if checkpoint else self.float_type
        with self.offering_another_runtime():
            return spec, Plan(spec.to_json(), checkpoint, as_stored=as_stored, weights=weights, random_type=random_type)

    def stored_type(self, bytes_by_type: Mapping[str, int]) -> str:
        """The file type, as in `q4_k_m`. Where the file names none, the type that most of its matrices have."""
        return max(bytes_by_type, key=bytes_by_type.__getitem__).lower()

    @property
    def float_type(self) -> str:
        """That of random weights."""
        return "bf16"

    @property
    @abstractmethod
    def peer(self) -> str | None:
        """Another runtime that can run these files."""

    @property
    @abstractmethod
    def architecture(self) -> str: ...

    @property
    @abstractmethod
    def vocab_size(self) -> int: ...

    @property
    @abstractmethod
    def context_length(self) -> int | None: ...

    @property
    @abstractmethod
    def bos_id(self) -> int | None:
        """The id that every prompt must start with, if the model wants one."""

    @property
    @abstractmethod
    def stop_ids(self) -> frozenset[int]: ...

    @abstractmethod
    def _read_spec(self) -> Spec: ...

    @abstractmethod
    def _read_tokenizer(self) -> Tokenizer: ...

    @abstractmethod
    def _read_chat_template(self) -> str | None: ...

    @property
    def family(self) -> Family | None:
        return find_family(self.architecture)

    @cached_property
    def spec(self) -> Spec:
        with self.offering_another_runtime():
            return self._read_spec()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Raises a `NoTokenizerError` that says why, if there is none."""
        return self._mending(self._read_tokenizer)

    @property
    def has_tokenizer(self) -> bool:
        """Raises if it has a damaged one."""
        try:
            return self.tokenizer is not None
        except (NoTokenizerError, HubError):
            return False

    @cached_property
    def chat_template(self) -> str | None:
        return self._read_chat_template() or (self.family.chat_template if self.family else None)

    @contextmanager
    def offering_another_runtime(self) -> Iterator[None]:
        """Adds to a refusal the command that profiles the model all the same."""
        try:
            yield
        except UnsupportedModelError as error:
            if self.peer is None:
                raise
            command = f"infer-prof profile {shlex.quote(self.argument)} -r {self.peer}"
            raise UnsupportedModelError(f"{str(error).rstrip('.')}. Profile it with: {command}") from error

    def _mending(self, read: Callable[[], T]) -> T:
        """For reading a file that may be damaged in a cache, where downloading it again changes nothing."""
        try:
            return read()
        except ModelError as error:
            if type(error) is not ModelError:
                raise
            if self._hub is None or not self._hub.mend():
                raise ModelError(with_cache_remedy(str(error))) from error.__cause__
        return read()

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out what is cached, which is large or can't be pickled, and which a child process can read again."""
        return {k: v for k, v in vars(self).items() if not isinstance(getattr(type(self), k, None), cached_property)}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.argument}>"


def describe(source: Source, random_weights: bool) -> ModelInfo:
    """The "model" section of a report. It loads no weights, and has layers only for the engine's families."""
    try:
        spec = source.spec
    except UnsupportedModelError:
        spec = None
    return {
        "name": source.name,
        "architecture": source.architecture.removesuffix("_text"),
        "format": source.format,
        "peer": source.peer,
        "random_weights": random_weights,
        "vocab_size": source.vocab_size,
        "context_length": source.context_length,
        "hidden_size": spec.hidden_size if spec else None,
        "layers": [_describe_layer(spec, layer) for layer in spec.layers] if spec else [],
    }


def _describe_layer(spec: Spec, layer: LayerSpec) -> LayerInfo:
    mixer, width = layer.mixer, layer.ffn.width or (spec.moe.width if spec.moe else 0)
    info = LayerInfo(attention="conv", kv_source=None, window=None, heads=0, kv_heads=0, head_dim=0, ffn_width=width)
    if isinstance(mixer, Delta):
        info |= {
            "attention": "linear",
            "heads": mixer.value_heads,
            "kv_heads": mixer.key_heads,
            "head_dim": mixer.value_dim,
        }
    elif isinstance(mixer, Attention):
        info |= {
            "attention": "sliding" if mixer.window else "global",
            "kv_source": mixer.kv_source,
            "window": mixer.window,
        }
        info |= {"heads": mixer.heads, "kv_heads": mixer.kv_heads, "head_dim": mixer.head_dim}
    return info
