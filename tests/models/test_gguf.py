"""Models in GGUF files: families, split files, Ollama's store and refusals."""

import json
import pickle
from functools import cache

import infer_prof
import numpy as np
import pytest
from infer_prof import ModelError, UnsupportedModelError
from infer_prof.models import describe, resolve
from support import llama_cpp_oracle, tiny
from support.compare import F32_TOLERANCE, all_logits, error
from testbed import gguf_writer

# A GGUF has no key for the window of Mistral or Qwen2, or for Qwen3's other ways with experts.
FAMILIES = [name for name in tiny.CONFIGS if name not in ("mistral", "qwen2_sliding", "qwen3_moe_unnormalised")]


@cache
def expected(name):
    return tiny.logits(tiny.reference(name), tiny.prompt(150, name))


def error_from_transformers(name, model):
    return error(all_logits(infer_prof.load(model, threads=1), tiny.prompt(150, name), 16), expected(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_families(name, tiny_gguf):
    """With llama.cpp, so that the engine and the tests' writer share no misreading. It also rounds queries to f16."""
    assert error_from_transformers(name, tiny_gguf(name)) < F32_TOLERANCE
    assert error(llama_cpp_oracle.logits(tiny_gguf(name), tiny.prompt(150, name)), expected(name)) < 2 * F32_TOLERANCE


def test_mistral(tmp_path):
    reference = tiny.build("mistral", sliding_window=None)
    model = infer_prof.load(gguf_writer.convert(tiny.save(reference, tmp_path), tmp_path / "mistral.gguf"))
    assert error(all_logits(model, tiny.prompt(150)), tiny.logits(reference, tiny.prompt(150))) < F32_TOLERANCE


@pytest.mark.parametrize("matrix_type", ["F16", "BF16"])
def test_half_precision(matrix_type, tiny_gguf):
    assert error_from_transformers("gemma4", tiny_gguf("gemma4", matrix_type)) < F32_TOLERANCE


def test_a_gguf_is_described_as_its_original_is(tiny_gemma4, tiny_gemma4_gguf):
    source = resolve(tiny_gemma4_gguf)
    facts = describe(source, False)
    assert facts == describe(resolve(tiny_gemma4), False) | {
        "name": "tiny-gemma4.gguf",
        "format": "gguf",
        "peer": "llama.cpp",
    }
    assert describe(pickle.loads(pickle.dumps(source)), False) == facts


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_split_files_open_from_any_part(small_first_shard, tiny_gemma4, tmp_path):
    options = {"split_max_tensors": 40, "small_first_shard": small_first_shard}
    gguf_writer.write(tmp_path / "model.gguf", *gguf_writer.contents(tiny_gemma4), **options)
    first, second, *_ = sorted(tmp_path.iterdir())
    assert resolve(second).name == "model.gguf"
    assert error_from_transformers("gemma4", first) == error_from_transformers("gemma4", second) < F32_TOLERANCE
    second.unlink()
    with pytest.raises(ModelError, match=f"{second.name} is missing"):
        infer_prof.load(first)
    with pytest.raises(ModelError, match=r"part 1 of \d.*-00001-of-"):
        infer_prof.load(first.rename(tmp_path / "renamed.gguf"))


def as_ollama_writes_gemma4(keys, tensors):
    for name in [name for name in tensors if "gate_up_exps" in name]:
        tensors[name.replace("gate_up", "gate")], tensors[name.replace("gate_up", "up")] = np.split(
            tensors.pop(name), 2, 1
        )
    for name in [name for name in tensors if name.endswith("ffn_down_exps.scale")]:
        tensors[name.replace("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")] = tensors.pop(name)
    tensors |= {name: np.ones((4, 32), np.float32) for name in ("v.blk.0.attn_q.weight", "a.conv.weight", "mm.w")}
    keys["gemma4.vision.block_count"] = 1


def as_ollama_writes_gemma3(keys, _):
    keys["gemma3.rope.global.freq_base"] = keys.pop("gemma3.rope.freq_base")
    keys["gemma3.rope.local.freq_base"] = keys.pop("gemma3.rope.freq_base_swa")
    del keys["gemma3.rope.scaling.type"], keys["gemma3.rope.scaling.factor"]
    keys["gemma3.context_length"] = 131_072
    keys["tokenizer.ggml.tokens"].append("<image_soft_token>")


def renamed(names, old, new):
    names.update({name.replace(old, new): names.pop(name) for name in list(names) if old in name})


def as_ollama_writes_qwen3_5(keys, tensors):
    keys["qwen35.attention.head_count_kv"] = [2 * (not each) for each in keys.pop("qwen35.attention.recurrent_layers")]
    keys["qwen35.ssm.v_head_reordered"] = True
    renamed(tensors, "ssm_dt.bias", "ssm_dt")
    tensors["mtp.fc.weight"] = np.ones((4, 32), np.float32)


def as_newer_converters_write_qwen3_5(keys, tensors):
    for fused, parts in {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }.items():
        for layer in (0, 1, 2, 4):
            halves = [tensors.pop(f"blk.{layer}.{part}.weight") for part in parts]
            tensors[f"blk.{layer}.{fused}.weight"] = np.concatenate(halves)
    keys |= {"qwen35.block_count": 6, "qwen35.nextn_predict_layers": 1}
    keys["qwen35.attention.recurrent_layers"].append(False)
    tensors["blk.5.nextn.eh_proj.weight"] = np.ones((4, 32), np.float32)


def as_ollama_writes_gpt_oss(keys, tensors):
    renamed(keys, "gpt-oss.", "gptoss.")
    keys["general.architecture"] = "gptoss"
    del keys["gptoss.rope.scaling.type"], keys["gptoss.expert_feed_forward_length"]
    for old, new in {"attn_output": "attn_out", "post_attention_norm": "ffn_norm", "sinks.weight": "sinks"}.items():
        renamed(tensors, old, new)


def as_ollama_writes_lfm2(keys, tensors):
    keys["lfm2.feed_forward_length"] = 700
    renamed(tensors, "token_embd_norm", "output_norm")


def as_ollama_writes_mistral3(keys, _):
    renamed(keys, "yarn_beta", "beta")
    renamed(keys, "yarn_log_multiplier", "mscale_all_dim")
    renamed(keys, "attention.temperature_scale", "rope.scaling_beta")


def as_qwen3_vl(keys, _):
    renamed(keys, "qwen3.", "qwen3vl.")
    keys |= {"general.architecture": "qwen3vl", "qwen3vl.rope.dimension_sections": [24, 20, 20, 0]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gemma4_moe", as_ollama_writes_gemma4),
        ("gemma3", as_ollama_writes_gemma3),
        ("qwen3_5", as_ollama_writes_qwen3_5),
        ("qwen3_5", as_newer_converters_write_qwen3_5),
        ("gpt_oss", as_ollama_writes_gpt_oss),
        ("lfm2", as_ollama_writes_lfm2),
        ("ministral3", as_ollama_writes_mistral3),
        ("qwen3", as_qwen3_vl),
    ],
)
def test_other_layouts(name, change, tiny_folder, tmp_path):
    keys, tensors = gguf_writer.contents(tiny_folder(name))
    change(keys, tensors)
    path = gguf_writer.write(tmp_path / "blob", keys, tensors)
    assert error_from_transformers(name, path) < F32_TOLERANCE
    assert infer_prof.check(path, prompt_tokens=40).data["status"] == "ok"


@pytest.mark.parametrize(
    ("keys", "tensors", "named"),
    [
        ({"general.architecture": "mamba"}, {}, "'mamba'"),
        ({}, {"blk.1.ffn_up.weight": (np.zeros((512, 292), np.uint8), "Q8_K")}, "Q8_K"),
        ({}, {"blk.1.ffn_up.scale": np.ones(1, np.float32)}, "ffn_up.scale"),
        ({}, {"output.bias": np.ones(512, np.float32)}, "output.bias"),
        ({"llama.expert_count": 8}, {}, "expert_count"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "longrope"),
        ({"llama.rope.dimension_count": 32}, {}, "rope.dimension_count"),
        ({"llama.attention.causal": False}, {}, "attention.causal"),
        ({"llama.attention.head_count_kv": [2, 1, 2]}, {}, "head_count_kv"),
    ],
)
def test_refusals_name_the_cause_and_the_command_that_works(keys, tensors, named, tiny_llama, tmp_path):
    base_keys, base_tensors = gguf_writer.contents(tiny_llama)
    path = gguf_writer.write(tmp_path / "model.gguf", base_keys | keys, base_tensors | tensors)
    with pytest.raises(UnsupportedModelError, match=f"{named}.*infer-prof profile {path} -r llama.cpp$"):
        infer_prof.load(path)
    assert resolve(path).vocab_size == 512 and resolve(path).tokenizer.encode("a")


@pytest.mark.parametrize("key", ["gemma4.block_count", "rope_freqs.weight", "blk.2.ffn_up.weight", "token_embd.weight"])
def test_something_missing_is_named(key, tiny_gemma4, tmp_path):
    keys, tensors = ({k: v for k, v in each.items() if k != key} for each in gguf_writer.contents(tiny_gemma4))
    with pytest.raises(ModelError, match=key.removeprefix("gemma4.")):
        infer_prof.load(gguf_writer.write(tmp_path / "model.gguf", keys, tensors))


@pytest.mark.parametrize("keep_bytes", [0, 3, 20, 5000, -1000])
def test_a_cut_off_file(keep_bytes, tiny_llama_gguf, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(tiny_llama_gguf.read_bytes()[:keep_bytes])
    with pytest.raises(ModelError, match=r"cut\.gguf"):
        infer_prof.load(tmp_path / "cut.gguf")


def test_models_in_a_real_ollama_store(ollama, tiny_gemma4_gguf, tiny_llama_gguf):
    ollama.create("store-gemma", tiny_gemma4_gguf)
    ollama.create("someone/store-llama:v1", tiny_llama_gguf)
    assert error_from_transformers("gemma4", "ollama:store-gemma") < F32_TOLERANCE
    assert error_from_transformers("llama", "ollama:Someone/store-llama:v1") < F32_TOLERANCE
    assert resolve("ollama:store-gemma:latest").weights_cached()
    for absent in ("store-gemma:v1", "store-llama:v1"):
        assert not resolve(f"ollama:{absent}").weights_cached()
        with pytest.raises(ModelError, match=f"someone/store-llama:v1.*ollama pull {absent}"):
            infer_prof.load(f"ollama:{absent}")


@pytest.mark.slow
def test_a_folder_that_ollama_converted_itself(ollama, smollm2):
    model, original = infer_prof.load(f"ollama:{ollama.create('store-smollm2', smollm2)}"), infer_prof.load(smollm2)
    ids = original.encode("The capital of France is")
    assert model.encode("The capital of France is") == ids
    assert error(all_logits(model, ids), all_logits(original, ids)) < F32_TOLERANCE


@pytest.mark.parametrize(
    ("kinds", "digest", "message"),
    [
        (["model"], "sha256:" + "0" * 64, "can't be read.*ollama pull"),
        (["tensor"], "sha256:" + "0" * 64, "not stored as a GGUF.*-r ollama:model=m"),
        (["model", "adapter"], "sha256:" + "0" * 64, "adapter.*-r ollama:model=m"),
        (["model"], None, "digest is missing"),
    ],
)
def test_manifests_without_usable_weights(kinds, digest, message, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    manifest = tmp_path / "manifests/registry.example/library/m/latest"
    manifest.parent.mkdir(parents=True)
    layers = [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": digest} for kind in kinds]
    manifest.write_text(json.dumps({"layers": layers}))
    with pytest.raises(ModelError, match=message):
        infer_prof.load("ollama:m")
