"""What a family is, and the parts of the mapping that families share.

A family reads a transformers config. A GGUF's keys are first turned into such a config, so there is one mapping.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from infer_prof.models.rope import rope
from infer_prof.models.settings import MAX_HEAD_DIM, MAX_LAYERS, MAX_WIDTH, Settings
from infer_prof.models.spec import Activation, LayerSpec, RopeSpec, Spec

SLIDING, FULL = "sliding_attention", "full_attention"
ATTENTION_MATRICES = ("q", "k", "v", "o")
MAX_CONTEXT = 1 << 31
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


@dataclass(frozen=True)
class Family:
    name: str
    architectures: tuple[str, ...]
    """Its values of `model_type` and of `general.architecture`."""
    defaults: dict[str, Any]
    """transformers' values for the keys that a config may leave out."""
    spec: Callable[[Settings], Spec]
    config_from_gguf: Callable[[Settings, Collection[str]], dict[str, Any]]
    """From the keys, without their architecture prefix, and the tensors' names."""
    gguf_interleaves_rope: bool = False
    always_bos: bool = False
    """The model needs BOS whatever its tokenizer's files say."""
    chat_template: str | None = None
    """For files that carry none."""


def layer_count(config: Settings) -> int:
    return config.size("num_hidden_layers", limit=MAX_LAYERS)


def layer_types(config: Settings, slides: Callable[[int], bool]) -> list[str]:
    """The config's own list, or else the kinds that `slides` gives for each layer's number."""
    if not config.has("layer_types"):
        return [SLIDING if slides(index) else FULL for index in range(layer_count(config))]
    kinds = config.array("layer_types", str, layer_count(config))
    if set(kinds) - {SLIDING, FULL}:
        raise config.unsupported("layer_types")
    return kinds


def layer(config: Settings, kind: str) -> LayerSpec:
    heads = config.size("num_attention_heads")
    head_dim = config.size("head_dim", config.size("hidden_size") // heads, limit=MAX_HEAD_DIM)
    return LayerSpec(
        heads=heads,
        kv_heads=config.size("num_key_value_heads", heads),
        head_dim=head_dim,
        ffn_width=config.size("intermediate_size"),
        attention_scale=head_dim**-0.5,
        window=config.size("sliding_window") if kind == SLIDING else None,
    )


def decoder(config: Settings, layers: Sequence[LayerSpec], ropes: Sequence[RopeSpec], activation_key: str) -> Spec:
    config.require("is_causal", True)
    config.require("rope_interleaved", False)
    config.require("attention_chunk_size")
    config.require(activation_key, *_ACTIVATIONS)
    return Spec(
        vocab_size=config.size("vocab_size"),
        hidden_size=config.size("hidden_size", limit=MAX_WIDTH),
        context_length=config.size("max_position_embeddings", limit=MAX_CONTEXT),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        activation=_ACTIVATIONS[config.text(activation_key)],
        tied_head=config.flag("tie_word_embeddings"),
        ropes=tuple(ropes),
        layers=tuple(layers),
        biases=ATTENTION_MATRICES if config.flag("attention_bias") else (),
    )


def llama_like(config: Settings, kinds: Sequence[str]) -> Spec:
    """Layers of one shape, with one RoPE."""
    config.require("per_layer_config", {})
    config.require("kv_sharing_modes")
    layers = [layer(config, kind) for kind in kinds]
    parameters = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters").over(
        {
            "rope_theta": config.number("rope_theta", 10_000.0),
            "partial_rotary_factor": config.values.get("partial_rotary_factor"),
            "original_max_position_embeddings": config.values.get("max_position_embeddings"),
        }
    )
    if parameters.values.get("rope_type", parameters.values.get("type")) == "llama3":
        # transformers lets this key win over the section's own in some of its steps, and not in others.
        config.require("original_max_position_embeddings", parameters.values["original_max_position_embeddings"])
    return decoder(config.over({"hidden_act": "silu"}), layers, [rope(parameters, layers[0].head_dim)], "hidden_act")


def gguf_sizes(keys: Settings) -> dict[str, Any]:
    """The part of a config that every GGUF gives in the same way."""
    for key in ("attn_logit_softcapping", "attention.scale", "attention.max_alibi_bias", "attention.clamp_kqv"):
        keys.require(key, 0)
    keys.require("attention.causal", True)
    keys.require("rope.scaling.attn_factor", 1)
    hidden, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_dim = keys.count("attention.key_length") or hidden // heads
    keys.require("attention.value_length", 0, head_dim)
    keys.require("rope.dimension_count", 0, head_dim)
    return {
        "num_hidden_layers": keys.size("block_count", limit=MAX_LAYERS),
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "head_dim": head_dim,
        "max_position_embeddings": keys.size("context_length", limit=MAX_CONTEXT),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon", 1e-6),
    }


def gguf_uniform(keys: Settings) -> dict[str, Any]:
    """The sizes of a dense model whose layers all have one shape."""
    keys.require("expert_count", 0)
    for key in ("feed_forward_length", "attention.head_count", "attention.head_count_kv"):
        if isinstance(keys.values.get(key), list):
            raise keys.unsupported(key)
    return gguf_sizes(keys) | {
        "intermediate_size": keys.size("feed_forward_length"),
        "num_key_value_heads": keys.size("attention.head_count_kv", keys.size("attention.head_count")),
    }


def gguf_rope(keys: Settings, default_theta: float) -> dict[str, Any]:
    keys.require("rope.scaling.type", "none", "linear")
    parameters = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base", default_theta)}
    factor_key = "rope.scaling.factor" if keys.has("rope.scaling.factor") else "rope.scale_linear"
    if keys.values.get(factor_key) and keys.text("rope.scaling.type", "linear") == "linear":
        return parameters | {"rope_type": "linear", "factor": keys.number(factor_key)}
    return parameters


def gguf_llama_like(keys: Settings, model_type: str) -> dict[str, Any]:
    keys.require("attention.sliding_window", 0)
    keys.require("final_logit_softcapping", 0)
    return gguf_uniform(keys) | {"model_type": model_type, "rope_parameters": gguf_rope(keys, 10_000.0)}
