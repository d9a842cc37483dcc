"""The section of a `kv` report. `docs/kv.md` describes it for readers."""

from typing import Any

from typing_extensions import NotRequired, TypedDict

from infer_prof.record import privacy
from infer_prof.record.schema import Derived, Estimate, Machine

BASELINE = "none"
PERPLEXITY = "perplexity"


class KvSpread(TypedDict):
    """Over samples. `low` and `high` bound the mean, and like `std` are None for one sample."""

    mean: float
    std: float | None
    low: float | None
    high: float | None


class KvContrast(Estimate):
    """Against `none`, on the samples that both finished."""

    p: float | None


class KvShape(TypedDict):
    """A layer that owns a cache."""

    layer: int
    window: int | None
    heads: int
    head_dim: int


def shape_of(layer: KvShape) -> KvShape:
    """Without the other fields of a fingerprint, or of the engine's account of a layer."""
    return KvShape(layer=layer["layer"], window=layer["window"], heads=layer["heads"], head_dim=layer["head_dim"])


class KvFingerprint(KvShape):
    """The layer just after compression."""

    entries: dict[str, int]
    """Of one KV head, by bits a value."""
    bytes: int
    positions_sha256: str
    keys_sha256: str
    values_sha256: str


class KvHeld(TypedDict):
    """A cache at one moment."""

    tokens: int
    """Seen, whether kept or not."""
    bytes: int
    full_bytes: int
    """Of the full-attention layers."""
    auxiliary_bytes: int
    entries: dict[str, int]
    """By bits a value, for one KV head of each full-attention layer."""
    requantisations: int
    """Of the layer that had the most."""


class KvRequest(TypedDict):
    prompt_tokens: int
    arrivals_s: list[float]
    """One for each token that was generated."""


class KvReply(TypedDict):
    output: str
    expected: list[str]
    score: float


class KvText(TypedDict):
    """Sums over the scored tokens of a continuation."""

    tokens: int
    nll: float
    kl: float
    agreements: int


class KvMeasures(TypedDict):
    compress_s: float
    compress_peak_bytes: int | None
    decode_peak_bytes: int | None
    compressed: KvHeld
    end: KvHeld
    requests: list[KvRequest]
    replies: list[KvReply]
    text: KvText | None
    fingerprints: list[KvFingerprint]


class KvPrefill(TypedDict):
    """One for all policies of a sample."""

    seconds: float | None
    peak_bytes: int | None
    nll: float | None


class KvTrial(TypedDict):
    """One policy on one sample. It has either `measures` or an `error`."""

    task: str
    seed: int
    index: int
    policy: str
    about: dict[str, int | str]
    context_tokens: int | None
    """None if the sample could not be made."""
    prefill: KvPrefill | None
    measures: KvMeasures | None
    error: str | None
    worker: NotRequired[int]
    """On a cluster, its place in `workers`."""


class KvPolicy(TypedDict):
    label: str
    name: str
    options: dict[str, Any]


class KvTask(TypedDict):
    label: str
    name: str
    options: dict[str, Any]
    metric: str
    count: int
    """The samples that were planned for each seed."""
    data_sha256: dict[str, str]


class KvModelHashes(TypedDict):
    model_sha256: dict[str, str]
    tokenizer_sha256: str


def model_hash(hashes: KvModelHashes) -> str:
    """One for all of a model's files, whatever their names."""
    return privacy.digest([sorted(hashes["model_sha256"].values()), hashes["tokenizer_sha256"]])


class KvWorker(TypedDict):
    """A process of a cluster, which loaded the model once and finished a sample."""

    machine: int
    """From 1. Workers share a number if they had one host, the same share of it and the same device."""
    hardware: Machine
    runtime: dict[str, Any]
    model_sha256: str
    software_sha256: str


class KvConfig(KvModelHashes):
    """All that decides a sample's outcome, apart from the machine and the build."""

    runtime: str
    weights: str | None
    random_weights: bool
    policies: list[KvPolicy]
    tasks: list[KvTask]
    seed: int
    seeds: int
    new_tokens: int


class KvCache(TypedDict):
    held_bytes: KvSpread
    ratio: KvSpread
    """The bytes of a 16-bit cache of all tokens seen, over those held."""
    full_ratio: KvSpread | None
    """The same for the full-attention layers. None, as the two below, if there is no such layer."""
    bits: float | None
    """Held there for each value of each token seen."""
    shares: dict[str, float] | None
    """Of the tokens seen, by the bits at which they are held there. The rest were evicted."""
    auxiliary_bytes: float
    requantisations: float


class KvSpeed(TypedDict):
    compress_s: KvSpread | None
    compress_peak_bytes: KvSpread | None
    tpot_s: KvSpread | None
    tpot_p50_s: float | None
    tpot_p95_s: float | None
    decode_tok_s: float | None
    decode_peak_bytes: KvSpread | None
    latency_s: KvSpread | None
    """Prefill, compression and every request."""
    total_tok_s: float | None


class KvCell(TypedDict):
    length: int
    depth: int
    samples: int
    score: float


class KvVersus(TypedDict):
    memory_reduction: KvContrast
    speedup: KvContrast | None
    difference: KvContrast
    """In `quality`."""
    loss: Estimate | None
    """The share by which perplexity rose or the score fell. None if `none` scores 0."""


class KvResult(TypedDict):
    """One policy on the samples of one task that it finished."""

    task: str
    policy: str
    samples: int
    quality: Estimate
    """Pooled perplexity, or the mean score from 0 to 1."""
    sample_quality: KvSpread
    by_seed: dict[str, float]
    by_turn: list[float]
    cells: list[KvCell]
    exact_match: Estimate | None
    kl: Estimate | None
    top1_agreement: Estimate | None
    half_life_tokens: float | None
    compressed: KvCache
    end: KvCache
    speed: KvSpeed
    versus: KvVersus | None
    on_frontier: bool


class KvTaskSummary(TypedDict):
    task: str
    samples: int
    failed: int
    """Samples on which a policy had an error."""
    context_tokens: float | None
    prefill_s: KvSpread | None
    prefill_tok_s: float | None
    prefill_peak_bytes: KvSpread | None
    prefill_perplexity: Estimate | None
    sample_prefill_perplexity: KvSpread | None
    machine: NotRequired[int]
    """On a cluster, the one that ran most of the task. Times and peaks here and in `results` are from it alone."""


class KvTiming(TypedDict):
    """One policy on the samples of one task that one machine finished."""

    task: str
    policy: str
    machine: int
    samples: int
    prefill_tok_s: float | None
    speed: KvSpeed
    speedup: KvContrast | None


class KvChoice(TypedDict):
    """The smallest cache that loses no more than `max_loss` on a task."""

    task: str | None
    """None for all tasks that can tell."""
    tasks: int
    policy: str
    memory_reduction: float
    loss: float
    """The largest."""
    loss_high: float | None
    """The largest upper end of an interval."""


class KvSection(TypedDict):
    config: KvConfig
    max_loss: float
    started: str
    ended: str
    runtime: dict[str, Any]
    """What really ran."""
    notes: list[str]
    layers: list[KvShape]
    trials: list[KvTrial]
    workers: NotRequired[list[KvWorker]]
    """Only on a cluster, as are `timings`."""
    timings: NotRequired[Derived[list[KvTiming]]]
    config_sha256: NotRequired[Derived[str]]
    tasks: NotRequired[Derived[list[KvTaskSummary]]]
    results: NotRequired[Derived[list[KvResult]]]
    choices: NotRequired[Derived[list[KvChoice]]]
    """If several tasks can tell, the first is for them all."""
