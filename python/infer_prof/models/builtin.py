"""The text configs of the four Gemma 4 models, so that they run with random weights and no download."""

from typing import Any

from infer_prof.models.families.common import FULL, SLIDING

E2B = "google/gemma-4-E2B-it"


def _gemma4(layers: int, full_every: int, hidden: int, ffn: int, heads: int, kv_heads: int) -> dict[str, Any]:
    """Keys that are left out have transformers' defaults."""
    return {
        "model_type": "gemma4_text",
        "dtype": "bfloat16",
        "vocab_size": 262_144,
        "num_hidden_layers": layers,
        "layer_types": [SLIDING if (index + 1) % full_every else FULL for index in range(layers)],
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "final_logit_softcapping": 30.0,
        "eos_token_id": [1, 106, 50],
    }


_LARGE = {
    "sliding_window": 1024,
    "max_position_embeddings": 262_144,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
}
_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}

CONFIGS = {
    E2B: _gemma4(35, 5, 1536, 6144, 8, 1) | {"num_kv_shared_layers": 20, "use_double_wide_mlp": True},
    "google/gemma-4-E4B-it": _gemma4(42, 6, 2560, 10240, 8, 2) | {"num_kv_shared_layers": 18},
    "google/gemma-4-26B-A4B-it": _gemma4(30, 6, 2816, 2112, 16, 8)
    | _LARGE
    | _EXPERTS
    | {"num_global_key_value_heads": 2},
    "google/gemma-4-31B-it": _gemma4(60, 6, 5376, 21504, 32, 16) | _LARGE | {"num_global_key_value_heads": 4},
}
