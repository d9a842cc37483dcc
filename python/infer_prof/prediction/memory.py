"""The memory that a runtime takes for a workload."""

import bisect
from collections.abc import Callable
from dataclasses import replace

from infer_prof.defaults import GGML_CONTEXT_STEP
from infer_prof.models.spec import Delta
from infer_prof.prediction.work import Work
from infer_prof.record.predictions import Memory
from infer_prof.runtimes.protocol import Workload

_F32_BYTES, _KV_BYTES = 4, 2
# The buffers of a pass, in rows of the hidden size and of the FFN's width.
_BUFFERS = {"native": (6, 1.5), "torch": (6, 3)}
_GGML_BUFFERS = (4, 3)
# What a GGUF's vocabulary becomes in memory.
_TOKEN_BYTES = {"native": 100, "llama.cpp": 300}


def table_bytes(work: Work) -> int:
    """The embedding tables that are not the head. A file of another type has them in about the type of the rest."""
    if work.weights is None:
        return sum(stored for _, stored, _ in work.plan.tables)
    products = [op for op in work.first_step if op.is_product]
    each = 2 * sum(op.stored_bytes for op in products) / sum(op.flops for op in products)
    return round(each * sum(values for values, _, _ in work.plan.tables))


def expert_bytes(work: Work) -> float:
    moe, step = work.spec.moe, work.first_step
    return sum(op.stored_bytes for op in step if op.group.work == "experts") * moe.experts / moe.top_k if moe else 0


def _kv_bytes(work: Work, tokens: int) -> float:
    """Of one sequence. The native engine's is its own count."""
    if work.name == "native":
        return work.plan.state_bytes(tokens - 1)
    step, ahead = (1, 0) if work.name == "torch" else (GGML_CONTEXT_STEP, work.chunk)
    owners = [layer for layer in work.spec.attentions if layer.kv_source is None]
    entries = [-(-min(tokens, layer.window + ahead if layer.window else tokens) // step) * step for layer in owners]
    values = sum(count * 2 * layer.kv_heads * layer.head_dim for count, layer in zip(entries, owners, strict=True))
    return values * _KV_BYTES * work.kv_scale + work.plan.state_bytes(0)


def _scratch_bytes(work: Work, workload: Workload, on_gpu: bool) -> float:
    spec, tokens = work.spec, workload.context_tokens
    rows = max(min(work.chunk, max(workload.depth, workload.prompt_tokens)), workload.batch)
    narrow, wide = _BUFFERS.get(work.name, _GGML_BUFFERS)
    width = max(layer.ffn.width or 0 for layer in spec.layers)
    if spec.moe and work.name != "native":  # The native engine takes a few experts at a time.
        width, narrow = max(width, spec.moe.top_k * spec.moe.width), narrow + spec.moe.top_k
    deltas = [layer.mixer for layer in spec.layers if isinstance(layer.mixer, Delta)]
    # A recurrence's q, k and v before and after its convolution, its gate and its output.
    recurrent = max(
        (4 * each.key_heads * each.key_dim + 4 * each.value_heads * each.value_dim for each in deltas), default=0
    )
    values = rows * (narrow * spec.hidden_size + wide * width + recurrent * (work.name == "native"))
    if work.name not in _BUFFERS:  # The attention mask, and without flash attention the scores.
        heads = max((layer.heads for layer in spec.attentions), default=0)
        values += rows * tokens * (0.5 if getattr(work.runtime.options, "flash_attn", None) is not False else 1 + heads)
    if on_gpu:  # The logits of a whole pass are reserved, and there that takes memory whether it is used or not.
        return _F32_BYTES * max(values, work.chunk * spec.vocab_size)
    vocabulary = (
        spec.vocab_size * _TOKEN_BYTES.get(work.name, 0) * (work.name != "native" or work.source.format == "gguf")
    )
    return _F32_BYTES * (values + 2 * workload.batch * spec.vocab_size) + vocabulary


def needs(work: Work, workload: Workload, *, on_gpu: bool = False, copied: float = 0, start: float = 0) -> Memory:
    """`copied` are weights that are held twice, and `start` is what the runtime takes without any.

    The native engine reads embedding tables from their file row by row, and a GPU leaves them to the CPU.
    """
    tables = 0 if on_gpu or work.name == "native" else table_bytes(work)
    weights = round(work.plan.weight_bytes + tables + copied)
    kv = round(workload.batch * _kv_bytes(work, workload.context_tokens))
    scratch = round(_scratch_bytes(work, workload, on_gpu) + start)
    return {"weights": weights, "kv": kv, "scratch": scratch, "total": weights + kv + scratch}


def longest_context(work: Work, workload: Workload, fits: Callable[[Workload], bool]) -> int:
    """0 if not even the weights fit."""
    contexts = range(2, work.spec.context_length + 1)
    at = bisect.bisect(
        contexts, False, key=lambda n: not fits(replace(workload, depth=0, prompt_tokens=n - 1, new_tokens=1))
    )
    return contexts[at - 1] if at else 0
