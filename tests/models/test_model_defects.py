"""Files that look sound at first, and limits that all runtimes must agree on."""

import hashlib
import json
import shutil

import infer_prof
import numpy as np
import pytest
from infer_prof import InferProfError, ModelError
from infer_prof.models import resolve
from infer_prof.models.text import folder_tokenizer
from support import llama_cpp_oracle
from support.command import command
from support.folders import change_json
from support.peers import require
from support.reports import prose
from testbed import gguf_writer


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.mark.parametrize("words", ["draft -n 2", "draft -n 2 -p 8", "gemma -p 8", "check"])
def test_a_broken_tokenizer_is_never_passed_over(words, folder):
    if words == "check":
        require("torch")
    (folder / "tokenizer.json").write_text("{")
    name, *flags = words.split()
    status, _, err = command(name, folder, *flags)
    assert (status, "tokenizer.json is not valid JSON" in err) == (2, True)


def test_our_own_error_is_not_blamed_on_the_file(folder, monkeypatch):
    monkeypatch.setattr(folder_tokenizer, "Backend", lambda: None)
    with pytest.raises(InferProfError, match="no fault of the model") as raised:
        resolve(folder).tokenizer.encode("a")
    assert not isinstance(raised.value, ModelError)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["native", "torch"])
def test_layers_beyond_the_config_s_count(runtime, folder):
    if runtime == "torch":
        require("torch")
    change_json(folder / "config.json", num_hidden_layers=1)
    with pytest.raises(ModelError, match=r"weights for \d layers, but its config counts 1"):
        infer_prof.bench(folder, runtime, prompt_tokens=4, new_tokens=1, repeat=1)


def test_layers_beyond_a_gguf_s_count(tiny_llama, tmp_path):
    keys, tensors = gguf_writer.contents(tiny_llama)
    with pytest.raises(ModelError, match="its config counts 1"):
        infer_prof.load(gguf_writer.write(tmp_path / "m.gguf", keys | {"llama.block_count": 1}, tensors))


@pytest.mark.parametrize("is_gguf", [False, True])
def test_weights_whose_second_half_is_zeros(is_gguf, folder, tiny_llama_gguf):
    path = shutil.copy(tiny_llama_gguf, folder / "m.gguf") if is_gguf else folder / "model.safetensors"
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    with pytest.raises(ModelError, match="ends in zeros, so it is half downloaded"):
        infer_prof.load(path)


@pytest.mark.slow
def test_kv_advises_nothing_where_the_model_only_guesses(tiny_llama, tmp_path):
    report = infer_prof.kv(
        tiny_llama, kv="quant", tasks="perplexity:length=128", samples=2, max_loss=1000, journal=tmp_path / "j"
    )
    assert [choice["policy"] for choice in report.data["kv"]["choices"]] == ["none"]
    assert "none does no better than guessing" in prose(report)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["native", "torch", "llama.cpp"])
def test_every_runtime_fills_the_context_to_its_last_position(runtime, folder, probes):
    require({"native": "numpy", "torch": "torch", "llama.cpp": "llama_cpp"}[runtime])
    change_json(folder / "config.json", max_position_embeddings=32)
    model = gguf_writer.convert(folder, folder / "m.gguf", "F32") if runtime == "llama.cpp" else folder
    fits, past = infer_prof.bench(model, runtime, prompt_tokens=[29, 30], new_tokens=4, repeat=1, warmup=0).runs
    assert (fits["status"], fits["new_tokens"], past["status"]) == ("ok", 4, "skipped")
    assert "needs 33 tokens, but the model's context holds 32" in past["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "qwen2", "gemma4"])
def test_a_gguf_with_q_k_and_v_in_one_tensor(name, tiny_folder, tiny_gguf, tmp_path):
    keys, tensors = gguf_writer.contents(tiny_folder(name))
    for v_name in [each for each in tensors if ".attn_v." in each]:
        parts = [tensors.pop(v_name.replace("_v.", f"_{role}.")) for role in "qkv"]
        tensors[v_name.replace("_v.", "_qkv.")] = np.concatenate(parts)
    path, ids = gguf_writer.write(tmp_path / "fused.gguf", keys, tensors), list(range(2, 30))
    logits = infer_prof.load(path).session().feed(ids)
    assert np.array_equal(logits, infer_prof.load(tiny_gguf(name)).session().feed(ids))
    assert infer_prof.check(path, prompt_tokens=24).data["status"] == "ok"
    if name != "gemma4":
        assert np.corrcoef(logits, llama_cpp_oracle.logits(path, ids)[-1])[0, 1] > 0.9999


def test_the_same_seed_gives_the_same_random_model_in_every_build(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 64, "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "num_attention_heads": 2, **sizes}))
    logits = infer_prof.load(tmp_path, random_weights=True, seed=7).session().feed([1, 2, 3])
    assert logits[:3].tolist() == pytest.approx([-0.1866, 1.6264, -0.3188], abs=1e-3)


@pytest.fixture
def store(tmp_path, monkeypatch):
    def blob(data):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        (tmp_path / "blobs" / f"sha256-{hashlib.sha256(data).hexdigest()}").write_bytes(data)
        return {"digest": f"sha256:{hashlib.sha256(data).hexdigest()}"}

    def manifest(gguf):
        return {"layers": [{"mediaType": "application/vnd.ollama.image.model", **blob(gguf.read_bytes())}]}

    def name(place, content):
        (tmp_path / place).parent.mkdir(parents=True)
        (tmp_path / place).symlink_to(tmp_path / "blobs" / blob(content)["digest"].replace(":", "-"))

    (tmp_path / "blobs").mkdir()
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    return blob, manifest, name


def test_ollama_s_second_layout_and_its_lists(store, tiny_llama_gguf, tiny_gemma4_gguf):
    blob, manifest, name = store
    listed = [
        {"runner": "mlx", "format": "safetensors", "digest": "sha256:" + "0" * 64},
        {"runner": "ggml", "format": "gguf", **blob(manifest(tiny_llama_gguf))},
        {"runner": "llamacpp", "format": "gguf", **blob(manifest(tiny_gemma4_gguf))},
    ]
    name("manifests/registry.ollama.ai/library/m/latest", manifest(tiny_llama_gguf))
    name("manifests-v2/ollama.com/library/m/latest", {"manifests": listed})
    name("manifests-v2/ollama.com/library/plain/v1", manifest(tiny_llama_gguf))
    name("manifests-v2/ollama.com/library/apple/latest", {"manifests": listed[:1]})
    found = [resolve(f"ollama:{each}").architecture for each in ("m", "registry.ollama.ai/library/m", "plain:v1")]
    assert found == ["gemma4", "gemma4", "llama"]
    with pytest.raises(ModelError, match="not stored as a GGUF"):
        infer_prof.load("ollama:apple")


@pytest.mark.slow
def test_llama_cpp_is_not_advised_for_a_file_that_it_cannot_load(store, tiny_llama, tmp_path, probes):
    keys, tensors = gguf_writer.contents(tiny_llama)
    path = gguf_writer.write(tmp_path / "m.gguf", keys, tensors | {"v.patch_embd.weight": np.ones((4, 32), "float32")})
    _, manifest, name = store
    name("manifests/registry.ollama.ai/library/m/latest", manifest(path))
    with pytest.raises(ValueError, match="Failed to load"):
        llama_cpp_oracle.logits(path, [1])
    small = {"prompt_tokens": 4, "new_tokens": 2, "repeat": 1}
    assert "-r ollama" in infer_prof.profile("ollama:m", **small).findings[-1]["command"]
    assert "llama.cpp" not in prose(infer_prof.profile(path, **small))
    assert "Use -r ollama" in infer_prof.bench("ollama:m", "llama.cpp", **small).runs[0]["reason"]
