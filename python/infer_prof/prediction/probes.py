"""The small models that a calibration times: GGUFs of random blocks, each to stress one group of operations."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from infer_prof.prediction.work import FLOATS, RECURRENT, SMALL, Group

_VOCAB = 512
_DELTA_HEADS, _DELTA_DIM, _TAPS = 16, 128, 4
# With norm weights this small a layer hardly changes its input, so tokens stay apart and reach different experts.
_NORM = 1e-3
_PATTERN_BYTES = 1 << 16


@dataclass(frozen=True)
class Probe:
    dtype: str
    layers: int = 3
    hidden: int = 1536
    width: int = 4096
    heads: int = 8
    kv_heads: int = 4
    head_dim: int = 128
    experts: int = 0
    top_k: int = 0
    is_recurrent: bool = False
    depth: int = 0
    prompt_tokens: int = 128

    @property
    def architecture(self) -> str:
        return "qwen35" if self.is_recurrent else "qwen3moe" if self.experts else "qwen3"

    def _matrices(self, layer: int) -> dict[str, tuple[int, ...]]:
        hidden, queries, keys = self.hidden, self.heads * self.head_dim, self.kv_heads * self.head_dim
        outer, end = ((self.experts,), "_exps") if self.experts else ((), "")
        ffn = {f"ffn_{role}{end}": (*outer, self.width, hidden) for role in ("gate", "up")}
        ffn[f"ffn_down{end}"] = (*outer, hidden, self.width)
        if self._recurs(layer):
            inner, gates = _DELTA_HEADS * _DELTA_DIM, dict.fromkeys(("ssm_alpha", "ssm_beta"), (_DELTA_HEADS, hidden))
            return (
                ffn
                | gates
                | {"attn_qkv": (3 * inner, hidden), "attn_gate": (inner, hidden), "ssm_out": (hidden, inner)}
            )
        mixer = {"attn_q": (queries << self.is_recurrent, hidden), "attn_output": (hidden, queries)}
        return ffn | mixer | dict.fromkeys(("attn_k", "attn_v"), (keys, hidden))

    def _vectors(self, layer: int, rng: np.random.Generator) -> dict[str, Any]:
        norms = {"attn_norm": self.hidden, "post_attention_norm" if self.is_recurrent else "ffn_norm": self.hidden}
        norms |= (
            {"ssm_norm": _DELTA_DIM}
            if self._recurs(layer)
            else dict.fromkeys(("attn_q_norm", "attn_k_norm"), self.head_dim)
        )
        vectors: dict[str, Any] = {f"{name}.weight": np.full(size, _NORM) for name, size in norms.items()}
        if self.experts:
            vectors["ffn_gate_inp.weight"] = rng.standard_normal((self.experts, self.hidden))
        if self._recurs(layer):
            vectors["ssm_conv1d.weight"] = rng.standard_normal((3 * _DELTA_HEADS * _DELTA_DIM, _TAPS))
            vectors |= {"ssm_dt.bias": np.zeros(_DELTA_HEADS), "ssm_a": np.full(_DELTA_HEADS, -0.1)}
        return vectors

    def _recurs(self, layer: int) -> bool:
        return self.is_recurrent and layer < self.layers - 1

    def of_size(self, least_bytes: int) -> "Probe":
        """With as many layers as take that much."""
        values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.dtype]]
        layer_bytes = sum(map(math.prod, self._matrices(0).values())) * size / values
        return replace(self, layers=max(math.ceil(least_bytes / layer_bytes), self.layers))

    def _keys(self) -> dict[str, Any]:
        keys: dict[str, Any] = {"block_count": self.layers, "context_length": 4096, "embedding_length": self.hidden}
        keys |= {"vocab_size": _VOCAB, "feed_forward_length": self.width, "rope.freq_base": 1e6}
        keys |= {"attention.head_count": self.heads, "attention.head_count_kv": self.kv_heads}
        keys |= dict.fromkeys(("attention.key_length", "attention.value_length"), self.head_dim)
        keys["attention.layer_norm_rms_epsilon"] = 1e-12
        if self.experts:
            keys |= {"expert_count": self.experts, "expert_used_count": self.top_k}
            keys["expert_feed_forward_length"] = self.width
        if self.is_recurrent:
            keys |= {
                "ssm.conv_kernel": _TAPS,
                "ssm.state_size": _DELTA_DIM,
                "ssm.inner_size": _DELTA_HEADS * _DELTA_DIM,
            }
            keys |= dict.fromkeys(("ssm.group_count", "ssm.time_step_rank"), _DELTA_HEADS)
            keys |= {"full_attention_interval": self.layers, "rope.dimension_count": 64}
            keys["rope.dimension_sections"] = [11, 11, 10, 0]
        return keys

    def write(self, path: Path) -> Path:
        writer, rng = gguf.GGUFWriter(path, self.architecture), np.random.default_rng(0)
        adders: dict[type, Any] = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
        for key, value in self._keys().items():
            adders[type(value)](f"{self.architecture}.{key}", value)
        writer.add_tokenizer_model("none")
        kind, pattern = gguf.GGMLQuantizationType[self.dtype], _pattern(self.dtype, rng)
        filled: dict[tuple[int, ...], NDArray[np.uint8]] = {}
        for name in ("token_embd", "output"):
            writer.add_tensor(f"{name}.weight", rng.standard_normal((_VOCAB, self.hidden)).astype(np.float16))
        writer.add_tensor("output_norm.weight", np.ones(self.hidden, np.float32))
        for layer in range(self.layers):
            for name, values in self._vectors(layer, rng).items():
                writer.add_tensor(f"blk.{layer}.{name}", values.astype(np.float32))
            for name, shape in self._matrices(layer).items():
                if shape not in filled:
                    filled[shape] = np.resize(pattern, gguf.quant_shape_to_byte_shape(shape, kind))
                writer.add_tensor(f"blk.{layer}.{name}.weight", filled[shape], raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def _pattern(dtype: str, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Bytes to repeat. Wherever a quantised type has its scales, these make them small and normal numbers."""
    if dtype in FLOATS:
        values = 0.03 * rng.standard_normal(_PATTERN_BYTES, np.float32)
        return gguf.quantize(values, gguf.GGMLQuantizationType[dtype]).view(np.uint8)
    least = 0x70 if dtype == "MXFP4" else 0x08
    return rng.integers(least, least + 8, _PATTERN_BYTES, np.uint8)


def probe_of(group: Group, threads: int, beyond_caches_bytes: int, float_type: str, *, is_narrow: bool) -> Probe:
    """`float_type` is for those whose products don't matter. Narrow matrices cost more for their size."""
    dense = Probe(float_type, hidden=512, width=1536, heads=4, kv_heads=2) if is_narrow else Probe(float_type)
    if group == SMALL:
        return dense.of_size(beyond_caches_bytes // 2)
    if group in RECURRENT:
        return Probe(float_type, hidden=1024, width=1024, is_recurrent=True).of_size(beyond_caches_bytes // 2)
    if group.work == "attention":
        kv_heads = max(threads // 2, 1024 // (group.queries * group.head_dim), 1)
        shapes = Probe(float_type, 2, 128, 128, kv_heads * group.queries, kv_heads, group.head_dim)
        return replace(shapes, depth=2304, prompt_tokens=512)
    if group.work == "experts":
        probe = Probe(group.dtype, hidden=1024, width=768, heads=2, kv_heads=1, experts=32, top_k=4, prompt_tokens=256)
        return probe.of_size(2 * beyond_caches_bytes)
    return replace(dense, dtype=group.dtype).of_size(beyond_caches_bytes)
