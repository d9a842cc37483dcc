"""Converts a transformers folder to GGUF with gguf-py, in the way of llama.cpp's converter."""

import json

import gguf
import numpy as np

ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3", "gemma4_text": "gemma4"}
_GEMMA4_NAMES = {
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
}


def tokenizer_keys(tokenizer_json, model, pre=None):
    """The `tokenizer.ggml.*` keys of a tokenizer.json."""
    bpe = tokenizer_json["model"]
    tokens = sorted(bpe["vocab"], key=bpe["vocab"].get)
    control = {token["id"] for token in tokenizer_json["added_tokens"]}
    keys = {
        "model": model,
        "tokens": tokens,
        "token_type": [3 if i in control else 6 if token.startswith("<0x") else 1 for i, token in enumerate(tokens)],
    }
    if model == "llama":
        keys["scores"] = [-float(index) for index in range(len(tokens))]
    else:
        keys["merges"] = [merge if isinstance(merge, str) else " ".join(merge) for merge in bpe["merges"]]
    return {f"tokenizer.ggml.{key}": value for key, value in (keys | ({"pre": pre} if pre else {})).items()}


def _model_keys(config, architecture):
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
    }
    rope, last = config.rope_parameters, config
    if architecture.startswith("gemma"):
        keys["attention.sliding_window"] = config.sliding_window
        keys["final_logit_softcapping"] = config.final_logit_softcapping
        keys["rope.freq_base_swa"] = float(rope["sliding_attention"]["rope_theta"])
        rope = rope["full_attention"]
    if architecture == "gemma4":
        layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
        last, shared = layers[-1], config.num_kv_shared_layers
        widths = [1] * (len(layers) - shared) + [2 if config.use_double_wide_mlp else 1] * shared
        keys |= {
            "feed_forward_length": [config.intermediate_size * width for width in widths],
            "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
            "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
            "attention.shared_kv_layers": shared,
            "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
            "expert_count": config.num_experts,
            "expert_used_count": config.top_k_experts,
            "expert_feed_forward_length": config.moe_intermediate_size,
        }
        for key in ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"):
            keys[key] = layers[0].head_dim
    keys.setdefault("attention.head_count_kv", last.num_key_value_heads)
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys[key] = getattr(last, "head_dim", config.hidden_size // config.num_attention_heads)
    keys["rope.freq_base"] = float(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope["factor"]}
    return {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}


def _rope_divisors(model, theta):
    """Taken from the frequencies that transformers itself computed."""
    rotary = model.model.rotary_emb
    scaled = getattr(rotary, "full_attention_inv_freq" if model.config.model_type == "gemma4_text" else "inv_freq")
    plain = theta ** (-np.arange(len(scaled)) / len(scaled))
    with np.errstate(divide="ignore"):
        return np.minimum(plain / scaled.numpy(), 1e30).astype(np.float32)


def _tensors(model, architecture):
    config = model.config
    arch = next(arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(arch, config.num_hidden_layers)
    for name, tensor in model.state_dict().items():
        values = tensor.float().numpy()
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            halves = values.reshape(-1, 2, config.head_dim // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            values = values + 1
        *_, layer, rest = ["", *name.split(".", 3)]
        special = _GEMMA4_NAMES.get(rest)
        yield f"blk.{layer}.{special}" if special else names.get_name(name, (".weight", ".bias")), values


def contents(folder, pre="llama-bpe"):
    """The keys and float32 tensors of a folder's GGUF, for a test to change before `write`."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    config = model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    keys = {"general.architecture": architecture} | _model_keys(config, architecture)
    kind = {"gemma4": ("gemma4",), "gemma3": ("llama",)}.get(architecture, ("gpt2", pre))
    keys |= tokenizer_keys(json.loads((folder / "tokenizer.json").read_text(encoding="utf-8")), *kind)
    keys |= {
        "tokenizer.ggml.bos_token_id": config.bos_token_id,
        "tokenizer.ggml.eos_token_id": config.eos_token_id,
        "tokenizer.ggml.add_space_prefix": False,
    }
    if template := json.loads((folder / "tokenizer_config.json").read_text(encoding="utf-8")).get("chat_template"):
        keys["tokenizer.chat_template"] = template
    tensors = dict(_tensors(model, architecture))
    if architecture == "gemma4" or config.rope_parameters.get("rope_type") == "llama3":
        tensors["rope_freqs.weight"] = _rope_divisors(model, keys[f"{architecture}.rope.freq_base"])
    return keys, tensors


def write(path, keys, tensors, matrix_type="F32", **options):
    """A tensor is an array of floats, or a pair of raw bytes [..., bytes a row] and their type's name."""
    writer = gguf.GGUFWriter(path, keys["general.architecture"], **options)
    adders = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in keys.items():
        if key != "general.architecture":
            adders[type(value)](key, value)
    for name, values in tensors.items():
        if isinstance(values, tuple):
            writer.add_tensor(name, values[0], raw_dtype=gguf.GGMLQuantizationType[values[1]])
        else:
            kind = gguf.GGMLQuantizationType[matrix_type if values.ndim > 1 else "F32"]
            writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def convert(folder, path, matrix_type="F32", pre="llama-bpe"):
    keys, tensors = contents(folder, pre)
    keys["general.file_type"] = {"F32": 0, "F16": 1, "BF16": 32}[matrix_type]
    return write(path, keys, tensors, matrix_type)
