"""What the harness asks of a runtime, and what it gets back.

A runtime is a module, listed in `registry.py`, that sets `RUNTIME` to a subclass of `Runtime`. The module is
imported to parse options, so it imports its library only inside methods. The harness calls, usually in a worker process
that it suspends between calls:

    __init__, memory_bytes, fits_device, load, (prepare, (run, facts)...) for each workload, close

A runtime measures and never summarises: warm-ups, repeats, fresh prompts and statistics belong to the harness. It says
that it can't be run here by raising `Unavailable` (the run is "skipped"), that the user's input is wrong by raising
`InferProfError`, and that it failed by raising anything else. An error from `run` fails that repeat alone.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from infer_prof.models import Source, resolve

OptionsT = TypeVar("OptionsT")

DECODE_METRICS = ("tpot_s", "decode_tok_s")


class Unavailable(Exception):
    """This runtime, or this setting or workload of it, can't be run here. The message names the remedy."""


class RunFailed(Exception):
    """A failure whose message is complete, so that it is reported without the name of its type."""


@dataclass(frozen=True)
class Setup:
    """What all runtimes of one comparison share."""

    model: str | None
    """MODEL as the user gave it. A runtime's own `model` option overrides it."""
    threads: int
    """The first workload's thread count."""
    weights: str | None = None
    random_weights: bool = False
    seed: int = 0
    """For random weights."""
    threads_given: bool = True
    """Whether the user chose the thread counts. If not, they are the native engine's, and a peer keeps its own."""


@dataclass(frozen=True)
class Workload:
    """One point of a sweep. Token counts are for each of the `batch` sequences."""

    prompt_tokens: int
    """Timed, and with BOS if `depth` is 0. With a user's `text` it is an upper bound, for sizing caches."""
    new_tokens: int
    """The prefill picks the first, so there are `new_tokens - 1` decode steps. Greedy, and no token stops it."""
    depth: int
    """Tokens put in the cache, untimed, before the prompt."""
    batch: int
    threads: int

    @property
    def context_tokens(self) -> int:
        return self.depth + self.prompt_tokens + self.new_tokens


@dataclass(frozen=True)
class Request:
    """One repeat. `prompts.py` turns it into ids or text."""

    workload: Workload
    seed: int
    """New for every request, also across invocations and runtimes, two of which may share a server."""
    text: str | None = None
    """The user's prompt, to be fed raw with BOS exactly once. None asks for random tokens."""
    instrumented: bool = False
    """Whether to record laps. Only asked of a runtime that `has_laps`."""


class Lap(NamedTuple):
    """One stretch of one pass. Laps never overlap, and the harness books the time between them as `other`."""

    layer: int | None
    component: str
    start_s: float
    """Since the start of its pass."""
    seconds: float
    flops: int | None = None
    bytes: int | None = None
    """All bytes that must move, `activation_bytes` included."""
    activation_bytes: int | None = None
    kind: str | None = None
    """The number format whose peak bounds `flops`: a key of `_core.peak_flops`."""


@dataclass
class Sample:
    """What one request did."""

    arrivals_s: list[float]
    """From a `Stopwatch`: when each pass's tokens, or each streamed chunk that holds a token, arrived."""
    prompt_tokens: int
    """Tokens of one sequence that were really computed in the timed part: cached ones don't count."""
    new_tokens: int
    """Tokens that one sequence really got."""
    laps: list[list[Lap]] | None = None
    """For an instrumented request, one list for each arrival."""
    figures: dict[str, float] = field(default_factory=dict)
    """Further measurements, each of which becomes a metric of that name. A server's own are `server_prefill_tok_s`,
    `server_decode_tok_s`, `server_ttft_s`, `server_tpot_s` and `server_latency_s`. A GPU's are `gpu_utilisation` (0 to
    1), `gpu_memory_bytes` and `gpu_power_w`."""
    warnings: dict[str, str] = field(default_factory=dict)
    """Code -> message with a remedy. The harness itself warns of token counts that differ from the workload's, and of
    chunks that hold several tokens."""
    decoded_tokens: int | None = None
    """The tokens that came after the first arrival. It is needed only if an arrival may hold several."""
    missing: dict[str, str] = field(default_factory=dict)
    """Metric -> why this request does not tell it."""


@dataclass
class Facts:
    """What really ran. None means that the runtime can't tell."""

    version: str | None
    device: str | None
    """`cpu`, `cuda`, `mps`, `gpu` or `cpu+gpu`. Only `cpu` is set against this machine's ceilings."""
    weights: str | None
    """In lower case, as in `f32`, `bf16`, `q8_0` or `q4_k_m`."""
    threads: int | None
    kv_type: str | None = None
    skips_shared_layers: bool | None = None
    """Whether prefill leaves out the KV-shared layers for rows whose logits nobody wants. None without such layers."""
    compile_s: float | None = None
    fused: dict[str, str] = field(default_factory=dict)
    """Component -> the component that it is timed in."""
    libraries: dict[str, str] = field(default_factory=dict)
    """Name -> version."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Every other setting in effect, as JSON values: the attention kernel, the GPU's name, the batch size."""
    model: dict[str, Any] = field(default_factory=dict)
    """What it knows of `record.schema.ModelInfo`, such as `name`, `architecture` and `random_weights`."""
    converted: dict[str, list[Any]] = field(default_factory=dict)
    """As in `record.schema.Run`."""


@dataclass
class Answer:
    """A greedy continuation of a raw prompt, which may end at a stop token."""

    text: str
    sample: Sample


class Runtime(ABC, Generic[OptionsT]):
    name: ClassVar[str]
    options_type: ClassVar[type]
    """A frozen dataclass: see `infer_prof.options.build`."""
    has_laps: bool = False
    """Read after `load`."""
    is_cold: bool = True
    """Read after `load`: whether the next request is the first that these weights serve."""
    load_s: float | None = None
    """Read after `load`: the time that loading took, if it happened elsewhere."""
    held_bytes: int = 0
    """Read after `__init__`: memory that it uses and that was filled before, as by a model that the caller loaded."""
    is_server: ClassVar[bool] = False
    """It runs in another process, which may remember prompts and whose memory we can't see."""
    address: str | None = None
    """A server's `host:port`, read after `__init__`. Runtimes with one address don't take turns, since each turn could
    make the server reload its model."""

    def __init__(self, options: OptionsT, setup: Setup) -> None:
        """Finds the library, the server and the files, and loads no weights."""
        self.options = options
        self.setup = setup

    def _source_of(self, own_model: str | None) -> Source | None:
        """A runtime's own `model` option overrides MODEL."""
        return resolve(name) if (name := own_model or self.setup.model) else None

    @abstractmethod
    def memory_bytes(self) -> int:
        """About how much of this machine's main memory `load` will take."""

    def fits_device(self) -> bool:
        """Whether the GPU that it will use has room for it now. If not, the loaded runtimes finish and leave first."""
        return True

    @abstractmethod
    def load(self) -> None:
        """Loads the weights and makes them resident. The harness times this call."""

    def prepare(self, workload: Workload) -> None:
        """Untimed: sets threads, sizes caches, compiles, calibrates. Every later request is for this workload."""

    @abstractmethod
    def run(self, request: Request) -> Sample:
        """Starts from an empty cache."""

    @abstractmethod
    def facts(self) -> Facts:
        """Called after every request, so it must be quick."""

    def answer(self, text: str, new_tokens: int) -> Answer:
        raise Unavailable(f"{self.name} shows no text.")

    def perplexity(self, text: str, most_tokens: int) -> float:
        """Of the start of `text`, under this runtime's settings."""
        raise Unavailable(f"{self.name} shows no logits.")

    def close(self) -> None:
        """Gives back what outlives the process, such as a model loaded in a server. Also called after a failure."""


@dataclass(frozen=True)
class RuntimeSpec:
    """A runtime with its options: one column of a comparison. `bench` and `profile` take these beside strings."""

    runtime_type: type[Runtime[Any]]
    options: Any
    label: str
    written: dict[str, str] | None = None
    """The options as the user wrote them. None for a scenario."""
    in_process: bool = False
    """Run it in the caller's process. Options that hold callbacks need this, both to arrive and for their effects to
    be seen, and give up the protection from crashes."""

    @property
    def name(self) -> str:
        return self.runtime_type.name

    @property
    def is_server(self) -> bool:
        return self.runtime_type.is_server
