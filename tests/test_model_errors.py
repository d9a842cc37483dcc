"""A model that can't be run gives one message with the cause and the remedy."""

import json
import re

import infer_prof
import pytest
from infer_prof import ModelError, UnsupportedModelError
from infer_prof.cli import main
from infer_prof.models import describe, resolve
from support import tiny
from support.folders import change_json, change_tensors, copy_with

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return copy_with(tiny_llama, tmp_path / "my model")


def config_only(folder, name, changes):
    (folder / "config.json").write_text(json.dumps(tiny.CONFIGS[name]))
    change_json(folder / "config.json", **changes)
    return folder


def cut(path, keep_bytes):
    path.write_bytes(path.read_bytes()[:keep_bytes])


def rename_weights(folder, name):
    (folder / "model.safetensors").rename(folder / name)


def write_index(folder, shard):
    rename_weights(folder, "first.safetensors")
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"a": "first.safetensors", "b": shard}})
    )


DAMAGE = {
    "cut in the data": (lambda f: cut(f / "model.safetensors", -1000), r"model\.safetensors"),
    "cut in the header": (lambda f: cut(f / "model.safetensors", 100), r"model\.safetensors"),
    "empty weights": (lambda f: cut(f / "model.safetensors", 0), r"model\.safetensors"),
    "no weights": (lambda f: (f / "model.safetensors").unlink(), "no weights.*--random-weights"),
    "missing tensor": (lambda f: change_tensors(f, lambda t: t.pop(UP)), re.escape(UP)),
    "misshapen tensor": (
        lambda f: change_tensors(f, lambda t: t | {UP: t[UP].T.contiguous()}),
        re.escape(UP) + r"(?=.*256, 512)(?=.*512, 256)",
    ),
    "integer tensor": (lambda f: change_tensors(f, lambda t: t | {UP: t[UP].int()}), "I32.*-r torch"),
    "missing shard": (lambda f: write_index(f, "second.safetensors"), r"lacks second\.safetensors"),
    "shard elsewhere": (lambda f: write_index(f, "../other.safetensors"), "outside the model's folder"),
    "pickled weights": (lambda f: rename_weights(f, "pytorch_model.bin"), r"pytorch_model\.bin.*-r torch"),
    "no config": (lambda f: (f / "config.json").unlink(), r"no config\.json"),
    "cut config": (lambda f: cut(f / "config.json", 50), r"config\.json is not valid JSON"),
    "config is a list": (lambda f: (f / "config.json").write_text("[]"), "JSON object"),
    "no model type": (lambda f: change_json(f / "config.json", model_type=...), "model_type is missing"),
    "more layers than weights": (lambda f: change_json(f / "config.json", num_hidden_layers=4), r"layers\.3\."),
    "other architecture": (
        lambda f: change_json(f / "config.json", model_type="gpt2"),
        "'gpt2'.*infer-prof profile '.*my model' -r torch",
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_folders(damage, folder):
    spoil, message = DAMAGE[damage]
    spoil(folder)
    with pytest.raises(ModelError, match=message):
        infer_prof.load(folder)


@pytest.mark.parametrize("damage", ["cut in the data", "missing tensor", "other architecture"])
def test_the_command_line_exits_with_2_and_one_message(damage, folder, capsys):
    spoil, message = DAMAGE[damage]
    spoil(folder)
    assert main(["check", str(folder)]) == 2
    out, err = capsys.readouterr()
    assert not out and err.count("error:") == 1 and re.search(message, err.splitlines()[-1])


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama", "rope_scaling", {"rope_type": "yarn", "factor": 4.0}),
        ("llama", "rope_scaling", {"type": "dynamic", "factor": 4.0}),
        ("llama", "rope_parameters", {"rope_theta": 1e4, "mrope_section": [8, 12, 12]}),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "hidden_act", "gelu"),
        ("llama", "is_causal", False),
        ("llama", "quantization_config", {"quant_method": "gptq", "bits": 4}),
        ("llama", "per_layer_config", {"1": {"intermediate_size": 64}}),
        ("mistral", "layer_types", [tiny.S, tiny.F, tiny.S]),
        ("qwen2", "dual_chunk_attention_config", {"chunk_size": 128}),
        ("qwen3", "layer_types", [tiny.F, "linear_attention", tiny.F]),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "per_layer_config", {"02": {"rms_norm_eps": 0.1}}),
    ],
)
def test_settings_that_change_the_maths_are_refused(name, key, value, tmp_path):
    source = resolve(config_only(tmp_path, name, {key: value}))
    with pytest.raises(UnsupportedModelError, match=f"({key}|yarn|dynamic|mrope_section|gptq).*-r torch"):
        infer_prof.load(source, random_weights=True)
    assert describe(source, random_weights=False)["vocab_size"] == 512


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"hidden_size": ...}, "hidden_size is missing"),
        ("llama", {"hidden_size": "256"}, "hidden_size is '256', but must be a whole number"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads is 0"),
        ("llama", {"num_hidden_layers": 10**9}, "from 1 to 1024"),
        ("llama", {"num_key_value_heads": 3}, "4 query heads for 3 KV heads"),
        ("llama", {"head_dim": 33}, "heads of size 33"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps is nan"),
        ("llama", {"rope_scaling": {"rope_type": "llama3"}}, "low_freq_factor is missing"),
        ("gemma4", {"layer_types": [tiny.F]}, "layer_types.*6 long"),
        ("gemma4", {"layer_types": [tiny.F] * 5 + [tiny.S]}, "last layer"),
        ("gemma4", {"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ("gemma4_moe", {"top_k_experts": 9}, "9 of 6 experts"),
    ],
)
def test_configs_that_make_no_sense(name, changes, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        infer_prof.load(config_only(tmp_path, name, changes), random_weights=True)


def test_a_model_too_large_for_memory(tmp_path):
    sizes = {"hidden_size": 2**16, "intermediate_size": 2**18, "num_hidden_layers": 500, "head_dim": 128}
    with pytest.raises(ModelError, match=r"needs \d{5}\.\d GB of memory, but .* is free.*--weights"):
        infer_prof.load(config_only(tmp_path, "llama", sizes), random_weights=True)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("", "names no model"),
        ("ollama:", "names no model"),
        (None, "names no model"),
        ("./absent", "no file or folder"),
        ("/absent/folder", "no file or folder"),
        ("absent.gguf", "no file or folder"),
        ("models/absent.gguf", "no file or folder"),
        ("nul\0byte", "no file or folder"),
        ("gemma4:e2b", "write ollama:gemma4:e2b"),
    ],
)
def test_arguments_that_name_nothing(argument, message):
    with pytest.raises(ModelError, match=message):
        resolve(argument)


def test_a_file_in_place_of_its_folder_and_the_reverse(tiny_llama, tiny_llama_gguf):
    with pytest.raises(ModelError, match="Name its folder"):
        infer_prof.load(tiny_llama / "model.safetensors")
    with pytest.raises(ModelError, match=f"Name one of its GGUF files.*{tiny_llama_gguf.name}"):
        infer_prof.load(tiny_llama_gguf.parent)


def test_a_broken_tokenizer_stops_text_but_not_ids(folder):
    cut(folder / "tokenizer.json", 500)
    model = infer_prof.load(folder)
    assert len(model.generate([1, 2], 3, stop_ids=())) == 3
    with pytest.raises(ModelError, match=r"tokenizer\.json is no tokenizer"):
        model.encode("Hello")
