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
_Ints: TypeAlias = NDArray[np.int64]
_Search: TypeAlias = Literal["plain", "simd", "index"]
_Kind: TypeAlias = Literal["f32", "f16", "bf16", "int8", "int6"]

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

@type_check_only
class FileType(TypedDict):
    bits: float
    """For a weight, in the type that most matrices get."""
    tolerance: float
    """The most relative error that converting may add to one stage of a model."""

@type_check_only
class Operation(Work):
    layer: int | None
    component: str
    rows: int
    dtype: str | None
    """For products: the type of the matrix, or of the largest."""

@type_check_only
class KvLayer(TypedDict):
    """One layer that owns a cache. Counts of entries are for one KV head."""

    layer: int
    window: int | None
    """None for full attention."""
    heads: int
    head_dim: int
    entries: dict[int, int]
    """By bits a value: 16, 8, 4 or 2. A sliding layer counts what its window holds."""
    bytes: int
    """All that is allocated, unused capacity included. The layers add up to `kv_bytes`."""
    auxiliary_bytes: int
    """The part of `bytes` in scales, minima, positions, kept queries and the lists of blocks."""
    requantisations: int
    """Maintenance points at which a block went down to fewer bits."""

@type_check_only
class DraftCounts(TypedDict):
    """Of `Decoder.step` calls, so without the token that `prefill` picks."""

    passes: int
    passes_with_draft: int
    drafted: int
    accepted: int
    emitted: int

@final
class Checkpoint:
    """The tensors of safetensors files, or of the parts of one GGUF, told apart by content."""

    def __new__(cls, paths: Sequence[str | PathLike[str]]) -> Checkpoint: ...
    @staticmethod
    def of_headers(starts: Sequence[tuple[str, bytes]]) -> Checkpoint | None:
        """From the name and first bytes of each part of a GGUF, to plan with. None if a header needs more bytes."""
    @property
    def file_count(self) -> int: ...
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

    `spec` is the JSON of `rust/core/src/spec/mod.rs`. `weights` is one of `file_types()` to convert to. The weights are
    random if there is no checkpoint or if `random_type` names a float type for them. A checkpoint's header then gives
    each matrix its type. `isa` None means the best kernel set. `progress` is called now and then with the bytes loaded.
    """

    def __new__(
        cls,
        spec: str,
        checkpoint: Checkpoint | None,
        *,
        threads: int,
        isa: str | None = None,
        weights: str | None = None,
        random_type: str | None = None,
        seed: int = 0,
        progress: Callable[[int], object] | None = None,
    ) -> Engine: ...
    @staticmethod
    def planned_bytes(
        spec: str, checkpoint: Checkpoint | None, *, weights: str | None = None, random_type: str | None = None
    ) -> int:
        """The most memory that loading would take. Checks every tensor's presence, type and shape, and reads none."""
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
    def kernels(self) -> dict[str, dict[str, tuple[str, str]]]:
        """By type, and by "prefill" and "decode": the kernel, and the precision of its input (f32, bf16 or int8)."""
    @property
    def fused(self) -> dict[str, str]:
        """Component -> the component that it is timed in."""
    def session(self, kv: str | None = None, *, observe: int = 0) -> Session:
        """`kv` is `Policy.to_json()`, and compresses as the first feed returns.

        Without it, the session keeps the queries of its last `observe` tokens, for a later `compress`.
        """
    def decoder(
        self,
        batch: int = 1,
        *,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int = 0,
        kv: str | None = None,
        new_tokens: int | None = None,
        stop_ids: Sequence[int] = ...,
        mask: Automaton | None = None,
        budgeted: bool = True,
        draft: tuple[int | Engine, int, bool] | None = None,
    ) -> Decoder:
        """Temperature 0 is greedy; top_k 0 and top_p 1 switch those filters off. `kv` compresses as `prefill` ends.

        `new_tokens` and `stop_ids` decide `Decoder.done`. They, `mask` and `draft` need a batch of 1. The mask's budget
        is `new_tokens`; without `budgeted` it only keeps the output a valid prefix. `draft` is the longest n-gram or a
        model, the longest draft, and whether to shorten drafts by their acceptance and cost.
        """
    def parts(self, depth: int, repeat: int) -> list[Part]:
        """Times each part that the model has, alone, on one token with `depth` tokens in the cache."""

@final
class Plan:
    """The laps of a run, without the run or the weights: see `rust/core/src/model/plan.rs`.

    It takes what `Engine` takes. With `as_stored` it is another runtime's: weights are counted as a file holds them, no
    head is screened, and all rows of a prompt attend in the last layer that has a cache.
    """

    def __new__(
        cls,
        spec: str,
        checkpoint: Checkpoint | None,
        *,
        as_stored: bool = False,
        weights: str | None = None,
        random_type: str | None = None,
    ) -> Plan: ...
    @property
    def weight_bytes(self) -> int:
        """Without `tables`."""
    @property
    def weight_types(self) -> dict[str, int]: ...
    @property
    def tables(self) -> list[tuple[int, int, int]]:
        """For each embedding table that is not the head: its values, its bytes, and those that a random one holds."""
    @property
    def pass_tokens(self) -> int: ...
    def prefill(self, depth: int, tokens: int, chunk: int | None = None) -> list[Operation]:
        """Of one sequence."""
    def step(self, depth: int, batch: int = 1) -> list[Operation]: ...
    def state_bytes(self, tokens: int) -> int:
        """What one sequence holds after so many: keys and values, and recurrent states."""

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
    def fork(self) -> Session:
        """A copy with a cache of its own."""
    def compress(self, kv: str) -> None:
        """Takes all that was fed as the context, compresses it, and keeps the policy for later feeds. Only once.

        From then on, a policy with maintenance points gives identical results whatever the size of the feeds. Any other
        does so with `chunk` up to 16.
        """
    def kv_layers(self) -> list[KvLayer]: ...
    def kv_entries(self, layer: int) -> tuple[NDArray[np.uint32], NDArray[np.uint8], _Floats, _Floats]:
        """What an owning layer holds, by position: positions and bits [heads, entries], then keys and values
        [heads, entries, head_dim], as attention reads them."""
    @property
    def position(self) -> int: ...
    @property
    def kv_bytes(self) -> int: ...

@final
class Decoder:
    """The decode loop over a batch of sequences. The caller steps until it has enough, or until `done`."""

    record: bool
    """Whether calls record laps. Off at first."""
    def extend(self, prompts: Sequence[Sequence[int]]) -> None:
        """Adds one list of ids to each sequence's cache, and computes no logits."""
    def prefill(self, prompts: Sequence[Sequence[int]]) -> list[int]:
        """Feeds one list of ids to each sequence, and picks each one's first new token."""
    def step(self) -> list[int]:
        """Feeds the tokens last picked, all in one pass, and picks the next: one a sequence, or with a draft, one or
        more for the only sequence. A mask that allows nothing from the start makes `prefill` return none."""
    @property
    def done(self) -> bool:
        """A stop id was picked, `new_tokens` are there, or the mask allows nothing more."""
    @property
    def complete(self) -> bool | None:
        """Whether the mask's automaton is at a goal. None without a mask."""
    @property
    def budget_overrides(self) -> int:
        """The tokens so far at which the mask's budget ruled out the likeliest valid one."""
    @property
    def draft_counts(self) -> DraftCounts: ...
    def logits(self) -> _Floats:
        """The logits [batch, vocab] that the last tokens were picked from. It computes any that a step skipped."""
    def take_laps(self) -> list[list[Lap]]:
        """One list for each call recorded since the last `take_laps`. A (layer, component) can occur many times."""
    @property
    def kv_bytes(self) -> int: ...

@final
class Vocabulary:
    def __new__(cls, pieces: Sequence[bytes]) -> Vocabulary:
        """`pieces[id]` is what the id decodes to, or empty for one that is never allowed."""

@final
class Automaton:
    """A deterministic token automaton. The start is 0. One from a regex or a schema numbers states as they are met.

    Batch arguments are C-contiguous. `stop_ids` are on no edge, and are allowed exactly at a goal. `remaining` includes
    the token being chosen. A row that can't reach a goal within it is allowed nothing.
    """

    def __new__(cls, transitions: _Ints, goals: Sequence[int], vocab_size: int) -> Automaton:
        """`transitions` is [n, 3] of (state, token, next)."""
    @staticmethod
    def from_regex(regex: str, vocabulary: Vocabulary) -> Automaton:
        """The whole output matches."""
    @staticmethod
    def from_schema(schema: object, vocabulary: Vocabulary, may_lead: bool) -> Automaton:
        """`schema` is what `json.loads` gives. With `may_lead`, a space may come before the value."""
    @property
    def vocab_size(self) -> int: ...
    @property
    def bytes(self) -> int:
        """So far, without the cache of masks and what it shares with others of its vocabulary."""
    def clear_cache(self) -> None: ...
    def survey(self, most_steps: int) -> tuple[_Ints, int]:
        """Visits every state. Each one's fewest tokens to a goal or -1, and the edges from which one can be reached."""
    def min_budget(self) -> int | None: ...
    def reaches(self, states: _Ints, remaining: _Ints) -> list[bool]: ...
    def check_budget(self, budget: int) -> None:
        """Raises, naming the smallest budget, if the start is further from a goal."""
    def apply(self, logits: _Floats, states: _Ints, remaining: _Ints, stop_ids: Sequence[int]) -> None:
        """Sets what is not allowed to -inf, on one thread. `logits` is [batch, vocab_size]."""
    def argmax(self, logits: _Floats, states: _Ints, remaining: _Ints, stop_ids: Sequence[int]) -> _Ints:
        """Each row's best allowed token, or -1 where none is allowed. Writes nothing."""
    def look_up(self, states: _Ints, remaining: _Ints) -> _Ints:
        """Only finds or builds each row's mask, and returns its key: rows with one key are allowed the same."""
    def allowed(self, states: _Ints, remaining: _Ints, stop_ids: Sequence[int]) -> NDArray[np.uint8]:
        """[batch, ceil(vocab_size / 8)], for `numpy.unpackbits(bitorder="little")`."""
    def advance(self, states: _Ints, tokens: _Ints, remaining: _Ints) -> _Ints:
        """The next states. A token that is no allowed edge, such as a stop id, is an error."""

@final
class NgramBatch:
    """Rows to draft for. `caps` is each row's longest draft, and `reserved` the tokens that it has in the step before
    any draft: 1 when decoding, 0 when finished, its chunk when prefilling."""

    def __new__(
        cls,
        prompts: Sequence[NDArray[np.uint32]],
        generated: Sequence[NDArray[np.uint32]],
        max_ngram: int,
        caps: Sequence[int],
        reserved: Sequence[int],
    ) -> NgramBatch: ...
    def draft(self, search: _Search, budget: int | None) -> list[list[int]]:
        """Rows that the budget leaves nothing for are not searched. "index" builds the index if there is none."""
    def build_index(self) -> float:
        """Builds it anew, and returns the seconds that took."""
    @property
    def index_bytes(self) -> int: ...
    def time(self, search: _Search, budget: int | None, repeat: int) -> list[float]:
        """Seconds for `draft`, by Rust's clock. For "index" that includes entering each row's last token."""
    def time_appending(self, search: _Search, budget: int | None, tokens: NDArray[np.uint32]) -> list[float]:
        """Seconds for each step of `tokens` [steps, batch]: append one to each row for good, and draft."""

def kv_policies() -> str:
    """JSON: a list of `{name: {option: default}}`."""

def check_kv_policy(kv: str) -> int:
    """Raises for an option out of range. Returns the number of the context's last queries that the policy needs."""

def heap_bytes() -> tuple[int, int]:
    """What the engine's allocator has handed out, now and at most since `reset_heap_peak`. Weights are not in it."""

def reset_heap_peak() -> None: ...
def write_bandwidth(working_set_bytes: int, repeat: int) -> list[float]:
    """Bytes a second, `repeat` samples, while one thread fills that many bytes over and over, through the caches."""

def weight_types() -> list[str]:
    """The types of tensor that the engine runs, as GGUF names them."""

def file_types() -> dict[str, FileType]:
    """What weights can be converted to as they load."""

def kernel_sets() -> list[str]:
    """The kernel sets that this CPU can run, best first."""

def read_bandwidth(threads: int, working_set_bytes: int, repeat: int) -> list[float]:
    """Bytes a second, `repeat` samples, while all threads together read that many bytes over and over."""

def memory_bandwidth(threads: int, buffer_bytes: int, repeat: int) -> list[float]:
    """The same for reading them once, just after they were evicted from every cache."""

def peak_flops(threads: int, repeat: int) -> dict[_Kind, tuple[str, list[float]]]:
    """For each number format, the CPU's best instruction and `repeat` samples of its operations a second."""

def lap_seconds() -> float:
    """The measured cost of recording one lap."""
