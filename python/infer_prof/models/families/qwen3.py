"""Qwen3's dense models: Qwen2 with QK-norm in place of its biases."""

from dataclasses import replace

from infer_prof.models.families import qwen2
from infer_prof.models.families.common import Family, gguf_llama_like

FAMILY = Family(
    name="Qwen3",
    architectures=("qwen3",),
    defaults=qwen2.FAMILY.defaults | {"head_dim": 128},
    spec=lambda config: replace(qwen2.qwen_like(config), qk_norm=True),
    config_from_gguf=lambda keys, tensors: (
        gguf_llama_like(keys, "qwen3") | {"attention_bias": "blk.0.attn_q.bias" in tensors}
    ),
)
