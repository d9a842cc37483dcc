"""What each tensor that the engine needs is called, in safetensors and in GGUF."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from infer_prof.models.spec import Spec

# Role -> (its name in transformers' text model, its name in a GGUF).
_GLOBAL = {
    "embedding": ("embed_tokens.weight", "token_embd.weight"),
    "final_norm": ("norm.weight", "output_norm.weight"),
    "head": ("lm_head.weight", "output.weight"),
    "ple_table": ("embed_tokens_per_layer.weight", "per_layer_token_embd.weight"),
    "ple_model_proj": ("per_layer_model_projection.weight", "per_layer_model_proj.weight"),
    "ple_model_norm": ("per_layer_projection_norm.weight", "per_layer_proj_norm.weight"),
}
_IN_LAYER = {
    "attn_norm": ("input_layernorm.weight", "attn_norm.weight"),
    "q": ("self_attn.q_proj.weight", "attn_q.weight"),
    "k": ("self_attn.k_proj.weight", "attn_k.weight"),
    "v": ("self_attn.v_proj.weight", "attn_v.weight"),
    "o": ("self_attn.o_proj.weight", "attn_output.weight"),
    "q_norm": ("self_attn.q_norm.weight", "attn_q_norm.weight"),
    "k_norm": ("self_attn.k_norm.weight", "attn_k_norm.weight"),
    "post_attn_norm": ("post_attention_layernorm.weight", "post_attention_norm.weight"),
    "ffn_norm": ("pre_feedforward_layernorm.weight", "ffn_norm.weight"),
    "gate": ("mlp.gate_proj.weight", "ffn_gate.weight"),
    "up": ("mlp.up_proj.weight", "ffn_up.weight"),
    "down": ("mlp.down_proj.weight", "ffn_down.weight"),
    "post_ffn_norm": ("post_feedforward_layernorm.weight", "post_ffw_norm.weight"),
    "layer_scalar": ("layer_scalar", "layer_output_scale.weight"),
    "ple_gate": ("per_layer_input_gate.weight", "inp_gate.weight"),
    "ple_proj": ("per_layer_projection.weight", "proj.weight"),
    "ple_norm": ("post_per_layer_input_norm.weight", "post_norm.weight"),
    "router": ("router.proj.weight", "ffn_gate_inp.weight"),
    "router_scale": ("router.scale", "ffn_gate_inp.scale"),
    "expert_scale": ("router.per_expert_scale", "ffn_down_exps.scale"),
    "moe_norm": ("pre_feedforward_layernorm_2.weight", "pre_ffw_norm_2.weight"),
    "post_dense_norm": ("post_feedforward_layernorm_1.weight", "post_ffw_norm_1.weight"),
    "post_moe_norm": ("post_feedforward_layernorm_2.weight", "post_ffw_norm_2.weight"),
    "experts_gate_up": ("experts.gate_up_proj", "ffn_gate_up_exps.weight"),
    "experts_down": ("experts.down_proj", "ffn_down_exps.weight"),
}
LAYER_MATRICES = ("q", "k", "v", "o", "gate", "up", "down")

# Where the text model sits -> where the head sits: text-only saves, two multimodal layouts, and a bare base model.
_PREFIXES = {"model.": "", "model.language_model.": "", "language_model.model.": "language_model.", "": ""}


def _roles(spec: Spec) -> Iterator[str]:
    yield from ("embedding", "final_norm", "attn_norm", "ffn_norm", *LAYER_MATRICES)
    if not spec.tied_head:
        yield "head"
    if spec.qk_norm:
        yield from ("q_norm", "k_norm")
    if spec.post_norms:
        yield from ("post_attn_norm", "post_ffn_norm")
    if spec.layer_scalar:
        yield "layer_scalar"
    if spec.ple:
        yield from ("ple_table", "ple_model_proj", "ple_model_norm", "ple_gate", "ple_proj", "ple_norm")
    if spec.moe:
        yield from ("router", "router_scale", "expert_scale", "experts_gate_up", "experts_down")
        yield from ("moe_norm", "post_dense_norm", "post_moe_norm")


def _bias_of(weight: str) -> str:
    return weight.removesuffix("weight") + "bias"


def _named(spec: Spec, names: dict[str, str]) -> Spec:
    return replace(spec, tensors=names | {f"{role}_bias": _bias_of(names[role]) for role in spec.biases})


def safetensors_prefixes(present: Collection[str]) -> tuple[str, str]:
    """What stands before the names of the text model's tensors, and before the head's."""
    prefix = next((p for p in _PREFIXES if any(name.startswith(f"{p}layers.") for name in present)), "model.")
    return prefix, _PREFIXES[prefix]


def with_safetensors_names(spec: Spec, present: Collection[str] = ()) -> Spec:
    prefix, head_prefix = safetensors_prefixes(present)
    names = {role: (head_prefix if role == "head" else prefix) + name for role, (name, _) in _GLOBAL.items()}
    names |= {role: f"{prefix}layers.{{}}.{name}" for role, (name, _) in _IN_LAYER.items()}
    if not spec.post_norms:
        # In Llama's layout this name means the norm before the FFN.
        names["ffn_norm"] = names["post_attn_norm"]
    return _named(spec, {role: names[role] for role in _roles(spec)})


def unfused(present: Collection[str]) -> set[str]:
    """A GGUF's names, as they would be if no layer had its Q, K and V in one tensor."""
    return {name.replace(".attn_qkv.", f".attn_{role}.") for name in present for role in "qkv"}


def with_gguf_names(spec: Spec, present: Collection[str]) -> Spec:
    names = {role: name for role, (_, name) in _GLOBAL.items()}
    names |= {role: f"blk.{{}}.{name}" for role, (_, name) in _IN_LAYER.items()}
    names = {role: names[role] for role in _roles(spec)}
    if spec.moe and "blk.0.ffn_gate_exps.weight" in present:
        del names["experts_gate_up"]
        names |= {"experts_gate": "blk.{}.ffn_gate_exps.weight", "experts_up": "blk.{}.ffn_up_exps.weight"}
    if spec.moe and "blk.0.ffn_gate_inp.per_expert_scale" in present:
        names["expert_scale"] = "blk.{}.ffn_gate_inp.per_expert_scale"
    # No key of a GGUF says which biases there are.
    separate = unfused(present)
    biases = tuple(role for role in LAYER_MATRICES if _bias_of(names[role]).format(0) in separate)
    for role, ending in (("qkv", "weight"), ("qkv_bias", "bias")):
        if any(name.endswith(f".attn_qkv.{ending}") for name in present):
            names[role] = f"blk.{{}}.attn_qkv.{ending}"
    return _named(replace(spec, biases=biases), names)


def all_names(spec: Spec) -> set[str]:
    """Every name that the spec covers, also for the layers that have no use for one."""
    return {name.format(layer) for name in spec.tensors.values() for layer in range(len(spec.layers))}
