"""The shape of a report, which is plain JSON. `docs/report-format.md` describes it for readers.

A command adds its own fields in its `section.py`. `docs/report.schema.json` is generated from all those types.
"""

from typing import Annotated, Any, Literal, TypeVar

from typing_extensions import NotRequired, TypedDict

SCHEMA = 1

COMPONENTS = (
    *("embedding", "ple", "norm", "qkv_proj", "qk_norm", "v_norm", "rope", "kv_cache", "attention", "conv"),
    *("linear_attn", "o_proj", "ffn_gate_up", "ffn_act", "ffn_down", "moe_router", "residual", "layer_scalar"),
    *("lm_head", "mask", "draft", "sample", "idle", "other"),
)
PHASES = ("prefill", "decode")
WORKLOAD_KEYS = ("prompt_tokens", "new_tokens", "depth", "batch", "threads")

Bound = Literal["memory", "cache", "compute"]
T = TypeVar("T")
Derived = Annotated[T, "derived"]
"""Marks a field that is worked out from the raw ones alone. A bundle keeps those apart, and `verify` rechecks them."""


class Metric(TypedDict):
    samples: list[float]
    median: float
    mean: float
    std: float | None
    """None for a single sample."""
    min: float
    max: float
    p25: float
    p75: float
    p90: float
    p95: float
    p99: float


class Estimate(TypedDict):
    """A value with its 95% confidence interval, which is None with fewer than two samples a side."""

    value: float
    low: float | None
    high: float | None


class Notice(TypedDict):
    code: str
    message: str
    run: int | None
    """An index into `runs`."""


class Bandwidth(TypedDict):
    working_set_bytes: int
    samples: list[float]
    """Bytes a second."""


class Ceilings(TypedDict):
    """The probes of one thread count. A ceiling is the best of its samples."""

    threads: int
    read: list[Bandwidth]
    """By rising working set. The last is main memory."""
    peak: dict[str, list[float]]
    """Number format -> operations a second, with the CPU's best instruction for it."""
    instructions: NotRequired[dict[str, str]]
    """Number format -> that instruction."""
    resident_set_bytes: NotRequired[int]
    """A working set of `read` that is beyond L2, and small enough to stay in the last cache whoever else uses it."""
    probe_cpus: float
    """CPU time / wall time during the best probe of `peak`. Well under `threads`, other programs were in its way."""


class Machine(TypedDict):
    cpu: str
    cores: int | None
    usable_cpus: int
    cpu_quota: float | None
    cache_bytes: dict[str, int]
    memory_bytes: int
    os: str
    threads: int
    isa: str
    ceilings: list[Ceilings]
    # For `threads`. None if `ceilings` is empty: the command needs none, or it was cut short.
    read_gb_s: NotRequired[Derived[float | None]]
    cache_gb_s: NotRequired[Derived[float | None]]
    f32_gflop_s: NotRequired[Derived[float | None]]
    peak_gflop_s: NotRequired[Derived[dict[str, float]]]
    """By number format."""


class Software(TypedDict):
    version: str
    commit: str | None
    python: str
    libraries: dict[str, str]


class LayerInfo(TypedDict):
    attention: Literal["sliding", "global", "linear", "conv"]
    kv_source: int | None
    window: int | None
    heads: int
    kv_heads: int
    head_dim: int
    ffn_width: int


class ModelInfo(TypedDict):
    name: str | None
    architecture: str | None
    random_weights: bool
    layers: list[LayerInfo]
    """Empty if the native engine lacks the family, or only a server has the model."""
    format: NotRequired[str]
    peer: NotRequired[str | None]
    """Another runtime that can run its files."""
    vocab_size: NotRequired[int]
    context_length: NotRequired[int | None]
    hidden_size: NotRequired[int | None]


class Repeat(TypedDict):
    """One request, as it was measured."""

    arrivals_s: list[float]
    prompt_tokens: int
    new_tokens: int
    figures: dict[str, float]
    decoded_tokens: NotRequired[int]
    """Those that came after the first arrival, if that is not all but one."""
    missing: NotRequired[dict[str, str]]
    """Metric -> why this request does not tell it."""


class Work(TypedDict):
    """What one pass or call must do. None where the runtime doesn't count it."""

    flops: int | None
    bytes: int | None
    activation_bytes: int | None
    flops_by_kind: dict[str, int]
    floor_s: NotRequired[Derived[float | None]]
    bound: NotRequired[Derived[Bound | None]]
    efficiency: NotRequired[Derived[float | None]]


class Span(Work):
    layer: int | None
    component: str
    samples: list[float]
    """Seconds in the mean pass of each instrumented repeat."""
    seconds: NotRequired[Derived[float]]


class Phase(TypedDict):
    samples: list[float]
    laps: float
    """Laps in the mean pass."""
    working_set_bytes: int | None
    spans: list[Span]
    seconds: NotRequired[Derived[float]]
    coverage: NotRequired[Derived[float]]
    floor_s: NotRequired[Derived[float | None]]
    efficiency: NotRequired[Derived[float | None]]
    kernel_efficiency: NotRequired[Derived[float | None]]
    """As `efficiency`, without the time of `other`."""
    overhead: NotRequired[Derived[Estimate | None]]
    """Instrumented time / plain time − 1."""
    lap_overhead: NotRequired[Derived[float | None]]
    """Laps × the measured cost of one / `seconds`."""


class Event(TypedDict):
    token: int
    """The new token that the pass picked: 0 is the prefill."""
    layer: int | None
    component: str
    start: float
    """Seconds since the request began."""
    duration: float
    flops: int | None
    bytes: int | None


class Answer(TypedDict):
    text: str
    repeat: Repeat


class Converted(TypedDict):
    """The weights that one layer's component would read in a step, in another weight type."""

    layer: int | None
    component: str
    bytes: int
    kind: str


class Quality(TypedDict):
    """What a run's weights lose on a text, against the most exact run's."""

    reference: str
    """That run's label."""
    tokens: int
    kl: float
    """The mean KL divergence from the reference, in nats."""
    top1: float
    """The share of tokens at which both put the same one first."""
    perplexity: float


class Run(TypedDict):
    runtime: str
    label: str
    runtime_options: NotRequired[dict[str, str] | None]
    """As they were written after the runtime's name. None for a scenario."""
    status: Literal["ok", "skipped", "failed"]
    reason: str | None
    settings: dict[str, Any]
    """`WORKLOAD_KEYS` as they were asked for, and what the runtime says that it used."""
    libraries: dict[str, str]
    fused: dict[str, str]
    point: int
    """Runs with one number had the same workload."""
    group: int | None
    """Runs of one group took turns."""
    load_s: float | None
    compile_s: float | None
    peak_memory_bytes: int | None
    lap_s: float | None
    warmups: list[Repeat]
    repeats: list[Repeat]
    instrumented: list[Repeat]
    failures: list[str]
    """The reason of each repeat that failed."""
    phases: dict[str, Phase] | None
    events: list[Event]
    events_repeat: int | None
    """The index into `instrumented` of the repeat that `events` come from."""
    answer: Answer | None
    missing: dict[str, str]
    """Field or metric -> why it is null."""
    quality: NotRequired[Quality | None]
    converted: NotRequired[dict[str, list[Converted]]]
    """By weight type, from the engine's plan. It is on record so that findings can be rechecked without the engine."""
    metrics: NotRequired[Derived[dict[str, Metric | None]]]
    prompt_tokens: NotRequired[Derived[int | None]]
    new_tokens: NotRequired[Derived[int | None]]
    cold_ttft_s: NotRequired[Derived[float | None]]


class Difference(TypedDict):
    components: list[str]
    """More than one where either runtime fuses them."""
    seconds: Estimate
    """The run's time less the baseline's."""
    share: float | None
    """Of the whole difference between the instrumented passes."""


class Comparison(TypedDict):
    run: int
    baseline: int
    ratios: dict[str, Estimate | None]
    """Metric -> the run's over the baseline's."""
    unlike: list[str]
    differences: dict[str, list[Difference]]
    """Phase -> components, the largest difference first."""


class Forecast(TypedDict):
    """The time of one pass as it was measured, and as it is predicted."""

    before_s: float
    after_s: float
    speedup: float
    is_limit: bool
    """Whether `after_s` is the best that is possible, and not what is expected."""


class Finding(TypedDict):
    code: str
    run: int
    phase: str
    message: str
    at_stake_s: float | None
    """Of one pass."""
    prediction: Forecast | None
    side_effect: Forecast | None
    """The prediction for the other phase."""
    loss: NotRequired[str | None]
    """What it may cost in output: None, `rounding`, `coarse rounding` or `context`."""
    command: str
    """A shell line that tests it."""


class ReportData(TypedDict):
    schema: int
    kind: str
    status: Literal["ok", "failed", "interrupted"]
    created: str
    software: Software
    settings: dict[str, Any]
    machine: Machine
    model: ModelInfo | None
    runs: list[Run]
    warnings: list[Notice]
    comparisons: NotRequired[Derived[list[Comparison]]]
    findings: NotRequired[Derived[list[Finding]]]
    findings_version: NotRequired[int]
