"""What a runtime must do for a workload: the engine's planned laps, summed by what sets their price."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from infer_prof import defaults
from infer_prof.analysis.breakdown import PRODUCTS
from infer_prof.models import Source
from infer_prof.models.spec import Attention
from infer_prof.prediction import compressed
from infer_prof.runtimes.protocol import RuntimeSpec, Workload

FLOATS = ("F32", "F16", "BF16")
# A rarer type is priced as the commonest, which saves a calibration.
_LEAST_SHARE = 0.04
_KV_BITS = {"f32": 32, "q8_0": 8.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5, "q4_0": 4.5, "iq4_nl": 4.5}
# A plan has a real pass's buffers. Beyond so many rows, reading the weights once more costs nothing to speak of.
_MOST_PLANNED_ROWS = 2048


class Group(NamedTuple):
    """The operations that share a price."""

    work: Literal["small", "matrices", "experts", "attention", "linear_attn", "conv"]
    dtype: str = ""
    """Of matrices and experts, as in Q4_K."""
    queries: int = 0
    """Attention's query heads for each KV head."""
    head_dim: int = 0

    def __str__(self) -> str:
        return f"{self.dtype} {self.work}".strip() + f" {self.queries}x{self.head_dim}" * bool(self.queries)


SMALL, RECURRENT = Group("small"), (Group("linear_attn"), Group("conv"))


class Op(NamedTuple):
    component: str
    group: Group
    kind: str
    calls: float
    flops: float
    more_flops: float
    """Those beyond what a pass of one token would do."""
    stored_bytes: float
    activation_bytes: float

    @property
    def is_product(self) -> bool:
        return bool(self.group.dtype)

    def times(self, factor: float) -> "Op":
        return Op(*self[:3], *(factor * amount for amount in self[3:]))


def weights_of(runtime: RuntimeSpec) -> str | None:
    """The file type that its own options ask for."""
    named: str | None = getattr(runtime.options, "weights", None) or getattr(runtime.options, "dtype", None)
    return named and named.replace("float", "f")


@dataclass
class Work:
    """Reads the config or the GGUF's header, and no weights. `weights` is a file type to convert to."""

    source: Source
    runtime: RuntimeSpec
    weights: str | None

    def __post_init__(self) -> None:
        self.name, options = self.runtime.name, self.runtime.options
        self.spec, self.plan = self.source.plan(self.weights, as_stored=self.name != "native")
        own_chunk = {"native": self.plan.pass_tokens, "torch": self.spec.context_length}
        self.chunk: int = own_chunk.get(self.name) or getattr(options, "batch_size", None) or defaults.GGML_BATCH_SIZE
        kv_type = self.weight_type if self.name == "torch" else getattr(options, "kv_type", None)
        self.kv_scale = _KV_BITS.get(kv_type or "f16", 16) / 16
        self.policy = getattr(options, "kv", None)

    @cached_property
    def weight_type(self) -> str:
        return self.weights or self.source.stored_type(self.plan.weight_types)

    @cached_property
    def _aliases(self) -> dict[Group, Group]:
        read = Counter[Group]()
        for op in self._summed(self.plan.step(0), 1, {}):
            read[op.group] += round(op.stored_bytes) * op.is_product
        commonest, total = read.most_common(1)[0][0], read.total()
        dtypes = {*self.plan.weight_types, *(group.dtype for group in +read)}
        every = [group for dtype in dtypes for group in (Group("matrices", dtype), Group("experts", dtype))]
        return {group: commonest for group in every if read[group] < _LEAST_SHARE * total}

    def prefill(self, workload: Workload, *, without_last_layer: bool = False) -> list[Op]:
        """Of all sequences."""
        laps = self.plan.prefill(workload.depth, workload.prompt_tokens, min(self.chunk, _MOST_PLANNED_ROWS))
        ops = self._summed(self._within(laps, without_last_layer), None, self._aliases)
        return [op.times(workload.batch) for op in ops]

    @cached_property
    def first_step(self) -> list[Op]:
        return self.decode(Workload(1, 1, 0, 1, 1))

    def decode(self, workload: Workload, *, without_last_layer: bool = False) -> list[Op]:
        """The middle step, which costs what the mean one does."""
        context = workload.depth + workload.prompt_tokens
        depth = min(context + max(workload.new_tokens - 2, 0) // 2, self.spec.context_length - 1)
        laps = self._within(self.plan.step(depth, workload.batch), without_last_layer)
        if self.policy:
            laps = compressed.under(self.policy, self.spec, context, depth, laps)
        return self._summed(laps, workload.batch, self._aliases)

    def _within(self, laps: list[Any], without_last_layer: bool) -> list[Any]:
        return [lap for lap in laps if not without_last_layer or lap["layer"] in range(len(self.spec.layers) - 1)]

    def _summed(self, laps: Iterable[Any], batch: int | None, aliases: dict[Group, Group]) -> list[Op]:
        """`batch` is None for a prefill."""
        sums: dict[tuple[str, Group, str], list[float]] = {}
        routed: tuple[int | None, int] | None = None
        for lap in laps:
            component, rows, stored = lap["component"], lap["rows"], lap["bytes"] - lap["activation_bytes"]
            if component == "moe_router":
                routed = lap["layer"], rows
            elif component == "qkv_proj":
                routed = None
            group = SMALL
            if component == "attention":
                mixer = self.spec.layers[lap["layer"]].mixer
                assert isinstance(mixer, Attention)
                group = Group("attention", "", mixer.heads // mixer.kv_heads, mixer.head_dim)
                stored *= self.kv_scale
            elif Group(component) in RECURRENT:
                group = Group(component)
            elif lap["dtype"] and component in (*PRODUCTS, "moe_router"):
                group = Group("matrices", lap["dtype"])
                if routed and routed[0] == lap["layer"] and component.startswith("ffn"):
                    group, rows = Group("experts", lap["dtype"]), routed[1]
            # The sequences of a batch share weights, but neither keys nor states.
            more_share = 0 if batch and (component == "attention" or group in RECURRENT) else 1 - 1 / rows
            amounts = (1, lap["flops"], more_share * lap["flops"], stored, lap["activation_bytes"])
            key = component, aliases.get(group, group), lap["kind"]
            sums[key] = [old + new for old, new in zip(sums.get(key, [0] * 5), amounts, strict=True)]
        return [Op(*key, *amounts) for key, amounts in sums.items()]

    def converted(self, weights: str) -> "Work":
        return replace(self, weights=weights)
