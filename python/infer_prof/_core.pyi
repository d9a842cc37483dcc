"""The Rust engine. Private: only the names in `infer_prof.__all__` are kept stable.

Every slow call releases the GIL and raises KeyboardInterrupt soon after Ctrl-C. Bad input raises an error from
`infer_prof.errors`.
"""

from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, Literal, TypeAlias, TypedDict, final, type_check_only

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float32]
_Kind: TypeAlias = Literal["f32", "bf16", "int8", "int6"]

VERSION: str
COMMIT: str | None
"""The commit that the extension was built from, or None outside a git checkout."""

@type_check_only
class Work(TypedDict):
    flops: int
    """Operations really executed, a multiply-add counting as two."""
    bytes: int
    """All bytes that must move, `activation_bytes` included. The rest are weights and KV entries."""
    activation_bytes: int
    """The part of `bytes` that one operation hands to the next, so it is still in a CPU cache."""
    kind: _Kind
    """The instruction kind whose peak bounds `flops`."""

@type_check_only
class Lap(Work):
    layer: int | None
    component: str
    rows: int
    """Token rows that the operation ran on."""
    start_s: float
    """Since the start of the call that recorded it."""
    seconds: float

@type_check_only
class Part(Work):
    name: str
    """One of embedding, rms_norm, q_proj, k_proj, qk_norm, v_norm, rope_q, rope_k, rope_global, attention, ffn_gate,
    ffn, ple, layer_scalar and kv_sharing (the work that a shared layer would do if it owned its cache)."""
    layer: int | None
    """The layer whose shapes were used."""
    samples: list[float]
    """Seconds for one call on one token."""
    working_set_bytes: int
    """Distinct bytes touched before any is touched again: a part cycles through every layer of the same shape."""
    threads: int

@final
class Checkpoint:
    """The tensors of safetensors files, or of the parts of one GGUF, told apart by content."""

    def __new__(cls, paths: Sequence[str | PathLike[str]]) -> Checkpoint: ...
    @property
    def format(self) -> Literal["safetensors", "gguf"]: ...
    def metadata(self) -> dict[str, Any]:
        """A GGUF's keys, from its first part. Empty for safetensors."""
    def tensors(self) -> dict[str, tuple[str, list[int]]]:
        """Name -> (type such as "BF16" or "Q4_K", shape with the outermost dimension first), unsupported types too."""
    def read(self, name: str, first_row: int = 0, rows: int | None = None) -> _Floats:
        """A tensor's values, flat. A row runs along the innermost dimension."""

@final
class Engine:
    """A model's weights, packed for the kernels, and the threads that run them.

    `spec` is the JSON of `rust/core/src/model/spec.rs`. Without a checkpoint the weights are random, of type
    `random_type`. `weights` is a recipe to convert to: f32, f16, bf16, q8_0, q4_0 or q4_k_m. `isa` None means the best
    kernel set. `progress` is called now and then with the bytes loaded so far.
    """

    def __new__(
        cls,
        spec: str,
        checkpoint: Checkpoint | None,
        *,
        threads: int,
        isa: str | None = None,
        weights: str | None = None,
        random_type: str = "bf16",
        seed: int = 0,
        progress: Callable[[int], object] | None = None,
    ) -> Engine: ...
    @staticmethod
    def planned_bytes(
        spec: str, checkpoint: Checkpoint | None, *, weights: str | None = None, random_type: str = "bf16"
    ) -> int:
        """The memory that loading would take. Checks every tensor's presence, type and shape, and reads no weights."""
    @property
    def isa(self) -> str: ...
    threads: int
    @property
    def weight_bytes(self) -> int:
        """Resident bytes. Embedding tables that are read from the file row by row are left out."""
    @property
    def weight_types(self) -> dict[str, int]:
        """Bytes of matrices by type, such as {"Q4_K": ..., "Q6_K": ...}."""
    @property
    def fused(self) -> dict[str, str]:
        """Component -> the component that it is timed in."""
    def session(self) -> Session: ...
    def decoder(
        self, batch: int = 1, *, temperature: float = 0.0, top_k: int = 0, top_p: float = 1.0, seed: int = 0
    ) -> Decoder:
        """Temperature 0 is greedy; top_k 0 and top_p 1 switch those filters off."""
    def parts(self, depth: int, repeat: int) -> list[Part]:
        """Times each part that the model has, alone, on one token with `depth` tokens in the cache."""

@final
class Session:
    """One sequence's KV cache. An interrupted or failed call leaves it unusable, and later calls say so."""

    def feed(self, ids: Sequence[int], chunk: int | None = None) -> _Floats:
        """Logits [vocab] after the last id. `chunk` overrides the number of tokens a pass."""
    def feed_all(self, ids: Sequence[int], chunk: int | None = None) -> _Floats:
        """Logits [len(ids), vocab] after every id."""
    def feed_states(self, ids: Sequence[int]) -> tuple[_Floats, _Floats]:
        """The residual stream [layers + 1, len(ids), hidden], after the embedding and after each layer (before the
        final norm), and the logits of `feed_all`."""
    @property
    def position(self) -> int: ...
    @property
    def kv_bytes(self) -> int: ...

@final
class Decoder:
    """The decode loop over a batch of sequences. It knows no stop tokens: the caller ends it."""

    record: bool
    """Whether calls record laps. Off at first."""
    def extend(self, prompts: Sequence[Sequence[int]]) -> None:
        """Adds one list of ids to each sequence's cache, and computes no logits."""
    def prefill(self, prompts: Sequence[Sequence[int]]) -> list[int]:
        """Feeds one list of ids to each sequence, and picks each one's first new token."""
    def step(self) -> list[int]:
        """Feeds the tokens last picked, all in one pass, and picks the next ones."""
    def logits(self) -> _Floats:
        """The logits [batch, vocab] that the last tokens were picked from."""
    def take_laps(self) -> list[list[Lap]]:
        """One list for each call recorded since the last `take_laps`. A (layer, component) can occur many times."""
    @property
    def kv_bytes(self) -> int: ...

def kernel_sets() -> list[str]:
    """The kernel sets that this CPU can run, best first."""

def read_bandwidth(threads: int, working_set_bytes: int, repeat: int, isa: str | None = None) -> list[float]:
    """Bytes a second, `repeat` samples, while all threads together read that many bytes over and over."""

def peak_flops(threads: int, repeat: int, isa: str | None = None) -> dict[_Kind, list[float]]:
    """Operations a second, `repeat` samples for each instruction kind that the kernel set uses."""

def lap_seconds() -> float:
    """The measured cost of recording one lap."""
