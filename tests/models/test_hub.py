"""Models by hub id, through the real client."""

import json
import os
import pickle
import subprocess
import sys

import infer_prof
import pytest
from huggingface_hub import constants
from infer_prof import ModelError, _core, host
from infer_prof.models import E2B, describe, hub_gguf, resolve
from infer_prof.models.builtin import CONFIGS
from support import hub as hub_server
from support import tiny
from support.peers import require
from testbed import gguf_writer
from testbed.ollama import free_address

SMALL_FILES = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with hub_server.serve(monkeypatch, tmp_path / "cache") as served:
        yield served


def test_only_the_files_needed_are_fetched_and_only_once(hub, tiny_llama):
    hub.add_folder("acme/tiny", tiny_llama, **{"pytorch_model.bin": b"x", "onnx/model.onnx": b"x", "README.md": b"x"})
    source = resolve("acme/tiny")
    assert not source.weights_cached() and not hub.requests

    infer_prof.load(source, random_weights=True)
    assert hub.downloads == ["config.json"] and not source.weights_cached()

    model = infer_prof.load(source)
    assert sorted(hub.downloads) == sorted({*SMALL_FILES, "model.safetensors"}) and source.weights_cached()
    assert {path.name for path in source.folder().iterdir()} == set(hub.downloads)
    assert resolve(source.folder()).name == model.name == "acme/tiny"

    hub.requests.clear()
    again, local = infer_prof.load("acme/tiny"), infer_prof.load(tiny_llama)
    assert again.generate(again.chat("Hi"), 4) == local.generate(local.chat("Hi"), 4)
    assert not hub.requests


def test_shards_are_fetched_and_a_lost_one_is_fetched_again(hub, tmp_path):
    folder = tiny.save(tiny.reference("llama"), tmp_path / "sharded", max_shard_size="3MB")
    hub.add_folder("acme/sharded", folder)
    shards = resolve("acme/sharded").weight_files()
    assert [shard.name for shard in shards] == sorted(path.name for path in folder.glob("*.safetensors"))
    shards[-1].unlink()
    assert not resolve("acme/sharded").weights_cached()
    assert infer_prof.load("acme/sharded").vocab_size == 512


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, tiny_llama):
    config = json.dumps({"model_type": "gpt2", "vocab_size": 512, "n_positions": 64}).encode()
    hub.add_folder("acme/gpt", tiny_llama, **{"config.json": config})
    with pytest.raises(infer_prof.UnsupportedModelError, match="infer-prof profile acme/gpt -r torch"):
        infer_prof.load("acme/gpt")
    assert hub.downloads == ["config.json"]
    source = pickle.loads(pickle.dumps(resolve("acme/gpt")))
    assert (source.vocab_size, source.context_length, source.tokenizer.size) == (512, 64, 512)


def test_a_model_too_large_is_refused_before_its_weights_are_fetched(hub, tiny_llama):
    sizes = {"hidden_size": 2**16, "intermediate_size": 2**18, "num_hidden_layers": 500, "head_dim": 128}
    hub.add_folder("acme/huge", tiny_llama, **{"config.json": json.dumps(tiny.CONFIGS["llama"] | sizes).encode()})
    with pytest.raises(ModelError, match="GB of memory"):
        infer_prof.load("acme/huge")
    assert hub.downloads == ["config.json"]


def test_misspelt_and_gated_models(hub, tiny_llama):
    with pytest.raises(ModelError, match=r"acme/tniy is neither a path here nor a model on the hub.*spelling"):
        infer_prof.load("acme/tniy")
    for repo, extra in (("acme/gated", ""), (E2B, ".*--random-weights")):
        hub.add_folder(repo, tiny_llama)
        hub.gated.add(repo)
        with pytest.raises(ModelError, match=f"is gated.*huggingface.co/{repo}.*HF_TOKEN{extra}"):
            resolve(repo).weight_files()


def test_offline(hub, tiny_llama, monkeypatch, tmp_path):
    hub.add_folder("acme/cached", tiny_llama)
    del hub.repos["acme/cached"]["generation_config.json"]
    infer_prof.load("acme/cached")
    hub_server.point_client_at(monkeypatch, free_address(), tmp_path / "cache")
    with pytest.raises(ModelError, match="not in the hub cache, and the hub can't be reached"):
        infer_prof.load("acme/other")
    assert resolve("acme/cached").stop_ids == {1}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE is set"):
        infer_prof.load("acme/other")
    assert infer_prof.load("acme/cached").encode("a")


@pytest.fixture
def branches(hub, tiny_llama):
    """Told apart by their context length."""
    for repo, length in (("acme/tiny", 100), ("acme/tiny@v1.0", 200), ("acme/tiny@refs/pr/3", 300)):
        config = tiny.CONFIGS["llama"] | {"max_position_embeddings": length}
        hub.add_folder(repo, tiny_llama, **{"config.json": json.dumps(config).encode()})


def test_revisions_and_urls(hub, branches):
    lengths = {
        "acme/tiny": 100,
        "acme/tiny@main": 100,
        "acme/tiny@v1.0": 200,
        f"acme/tiny@{hub_server.commit_of('acme/tiny@v1.0')}": 200,
        "acme/tiny@refs/pr/3": 300,
        "https://huggingface.co/acme/tiny/": 100,
        "hf.co/acme/tiny": 100,
        "hf://acme/tiny@v1.0": 200,
        "https://huggingface.co/acme/tiny/tree/v1.0": 200,
        "https://huggingface.co/acme/tiny/blob/refs%2Fpr%2F3/config.json": 300,
        "https://huggingface.co/acme/tiny/resolve/v1.0/model.safetensors?download=true": 200,
    }
    for _ in ("fetched", "cached"):
        hub.requests.clear()
        assert {argument: resolve(argument).context_length for argument in lengths} == lengths
    assert not hub.requests
    assert infer_prof.load("https://huggingface.co/acme/tiny/tree/v1.0").name == "acme/tiny@v1.0"
    with pytest.raises(ModelError, match="acme/tiny@v2 is no revision"):
        infer_prof.load("acme/tiny@v2")


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("https://huggingface.co/datasets/acme/tiny", "not a model's"),
        ("https://huggingface.co/acme", "not a model's"),
        ("hf://acme/tiny@..%2F..%2Fx", "not a model's"),
        ("http://127.0.0.1:9/v1", "-r openai:url="),
        ("https://huggingface.co/acme/tiny/tree/main/checkpoint-500", "checkpoint-500 in acme/tiny is neither"),
    ],
)
def test_urls_that_name_no_model(url, message):
    with pytest.raises(ModelError, match=message):
        resolve(url)


def test_every_way_into_a_cache_of_links(hub, branches, tmp_path):
    snapshot, cache = resolve("acme/tiny@v1.0").folder(), tmp_path / "cache/models--acme--tiny"
    assert (snapshot / "config.json").is_symlink()
    for path in (cache, snapshot, snapshot / "config.json", snapshot / "model.safetensors"):
        assert (infer_prof.load(path).name, resolve(path).context_length) == ("acme/tiny", 200)
    assert resolve("acme/tiny@refs/pr/3").config
    with pytest.raises(ModelError, match="2 revisions, and none is main"):
        resolve(cache)
    assert resolve("acme/tiny").config and resolve(cache).context_length == 100

    (snapshot / "model.safetensors").resolve().unlink()
    with pytest.raises(ModelError, match=r"model\.safetensors is a link to a file that is gone"):
        infer_prof.load(snapshot)
    assert infer_prof.load("acme/tiny@v1.0")


@pytest.mark.slow
def test_the_hub_s_environment_variables(hub, tiny_llama, tmp_path):
    """In new processes, since the client reads them once."""
    hub.add_folder("acme/gated", tiny_llama)
    hub.gated.add("acme/gated")
    plain = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
    plain |= {"HF_ENDPOINT": f"http://{hub.address}", "HF_HOME": str(tmp_path / "my hôme"), "NO_PROXY": "127.0.0.1"}

    def load(**variables):
        command = [sys.executable, "-c", "import infer_prof; infer_prof.load('acme/gated', threads=1).encode('a')"]
        return subprocess.run(command, env=plain | variables, capture_output=True, text=True, check=False)

    assert "HF_HUB_OFFLINE is set" in load(HF_HUB_OFFLINE="1", HF_TOKEN=hub.token).stderr and not hub.requests
    assert load(HF_TOKEN=hub.token).returncode == 0
    assert list(tmp_path.glob("my hôme/hub/models--acme--gated/snapshots/*/model.safetensors"))
    hub.requests.clear()
    assert load(HF_HUB_OFFLINE="1").returncode == 0 and not hub.requests


@pytest.fixture
def gguf_repo(hub, tiny_llama, tiny_llama_gguf, tmp_path):
    keys, tensors = gguf_writer.contents(tiny_llama)
    gguf_writer.write(tmp_path / "tiny-Q8_0.gguf", keys, tensors, "Q8_0", split_max_tensors=20)
    parts = {f"Q8_0/{path.name}": path.read_bytes() for path in sorted(tmp_path.glob("*.gguf"))}
    others = ["tiny-BF16.gguf", "tiny-Q4_K_M.gguf", "mmproj-F16.gguf", "a-Q2_K.gguf", "b-Q2_K.gguf"]
    hub.repos["acme/gguf"] = {"tiny.f16.gguf": tiny_llama_gguf.read_bytes(), **parts, **dict.fromkeys(others, b"x")}
    return parts


def test_a_tag_fetches_its_own_gguf_alone(hub, gguf_repo):
    assert not resolve("acme/gguf:F16").weights_cached()
    assert infer_prof.load("acme/gguf:F16").name == "acme/gguf:F16"
    assert hub.downloads == ["tiny.f16.gguf"]
    assert "Q8_0" in infer_prof.load("acme/gguf:q8_0")._engine.weight_types
    assert hub.downloads[1:] == list(gguf_repo) and len(gguf_repo) == 2
    hub.requests.clear()
    assert resolve("acme/gguf:Q8_0").weights_cached() and infer_prof.load("acme/gguf:Q8_0") and not hub.requests
    assert [path.name for path in resolve("acme/gguf:a-Q2_K.gguf").weight_files()] == ["a-Q2_K.gguf"]


@pytest.mark.parametrize(
    "argument",
    [
        "acme/gguf@old:F16",
        "acme/gguf:F16@old",
        "hf.co/acme/gguf/tree/old:F16",
        "https://huggingface.co/acme/gguf/resolve/old/old.f16.gguf?download=true",
    ],
)
def test_a_gguf_by_revision_or_url(argument, hub):
    hub.repos = {"acme/gguf": {"new.f16.gguf": b"x"}, "acme/gguf@old": {"old.f16.gguf": b"y"}}
    source = resolve(argument)
    assert [path.name for path in source.weight_files()] == ["old.f16.gguf"]
    assert resolve(source.argument).weights_cached()


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("acme/gguf", "acme/gguf:TAG, where TAG is one of BF16, Q2_K, Q4_K_M, Q8_0, f16"),
        ("acme/gguf:Q4_K", "no GGUF file for Q4_K.*Q4_K_M"),
    ],
)
def test_a_tag_that_picks_no_single_file(argument, message, hub, gguf_repo):
    with pytest.raises(ModelError, match=message):
        infer_prof.load(argument)
    assert not hub.downloads


@pytest.mark.parametrize(
    ("tag", "names"),
    [
        (
            "Q4_0",
            ["x-Q4_0.gguf", *(f"{kind}-x-Q4_0.gguf" for kind in ("mtp", "dflash", "eagle3", "dspark", "imatrix"))],
        ),
        ("Q4_K_M", ["x-Q4_K_M-imat.gguf", "x-Q4_K_S-imat.gguf"]),
        ("Q4_0", ["gemma-4-E2B_q4_0-it.gguf", "a-IQ4_0.gguf", "a-Q4_0_4_4.gguf"]),
        ("Q2_K", ["a-Q2_K.gguf", "b-Q2_K.gguf"]),
        ("F16", ["x-F16.gguf", "MMPROJ-x-F16.gguf"]),
    ],
)
def test_a_tag_picks_the_model_whatever_else_is_cached(tag, names, hub):
    hub.repos["acme/gguf"] = dict.fromkeys(names, b"x")
    if "mtp" in names[1]:
        resolve(f"acme/gguf:{names[1]}").weight_files()
    assert [path.name for path in resolve(f"acme/gguf:{tag}").weight_files()] == names[:1]


@pytest.mark.parametrize("fault", ["architecture", "type", "memory"])
def test_a_gguf_is_refused_from_its_header(fault, hub, tiny_gemma4, tmp_path, monkeypatch):
    keys, tensors = gguf_writer.contents(tiny_gemma4)
    data = gguf_writer.write(tmp_path / "m.gguf", keys, tensors).read_bytes()
    if fault == "architecture":
        data = data.replace(b"gemma4", b"mamba9")
    elif fault == "type":
        at = data.index(b"blk.0.ffn_up.weight") + len("blk.0.ffn_up.weight") + 4 + 2 * 8
        data = data[:at] + bytes([15]) + data[at + 1 :]
    else:
        monkeypatch.setattr(host, "available_memory_bytes", lambda: 1000)
    hub.repos["acme/gguf"] = {"m-F32.gguf": data}
    monkeypatch.setattr(hub_gguf, "_HEADER_BYTES", (100, 1000, 1 << 20))
    said = {"architecture": "mamba9", "type": "acme/gguf:m-F32.gguf has type Q8_K", "memory": "GB of memory"}[fault]
    with pytest.raises(ModelError, match=said):
        infer_prof.load("acme/gguf:F32")
    with pytest.raises(ModelError, match=said):
        infer_prof.bench("acme/gguf:F32")
    assert hub.starts and not hub.downloads


@pytest.mark.slow
def test_random_weights_need_only_a_gguf_s_header(hub, tiny_llama, tmp_path):
    path = gguf_writer.write(tmp_path / "m.gguf", *gguf_writer.contents(tiny_llama), "TQ2_0")
    hub.repos["acme/gguf"] = {"m-TQ2_0.gguf": path.read_bytes()}
    report = infer_prof.bench("acme/gguf:TQ2_0", "native", random_weights=True, prompt_tokens=4, new_tokens=2, repeat=1)
    assert list(report.runs[0]["settings"]["weight_types"]) == ["TQ2_0"] and not hub.downloads


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_cut_file_in_the_cache_is_fetched_again(name, hub, tiny_llama, monkeypatch):
    hub.add_folder("acme/tiny", tiny_llama)
    path = resolve("acme/tiny").folder() / name
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(ModelError, match="hf download acme/tiny --force-download"):
            infer_prof.load("acme/tiny").encode("a")
    assert infer_prof.load("acme/tiny").encode("a")
    assert path.read_bytes() == whole


def test_an_edited_file_in_the_cache_is_left_alone(hub, tiny_llama):
    hub.add_folder("acme/tiny", tiny_llama)
    (path := resolve("acme/tiny").folder() / "config.json").write_text("{my edit")
    with pytest.raises(ModelError, match="not valid JSON"):
        infer_prof.load("acme/tiny")
    assert path.read_text() == "{my edit"


@pytest.mark.parametrize(
    ("repo", "billions", "global_layers", "sources"),
    [
        (E2B, 4.63, 7, {13, 14}),
        ("google/gemma-4-E4B-it", 7.46, 7, {22, 23}),
        ("google/gemma-4-26B-A4B-it", 25.23, 5, set()),
        ("google/gemma-4-31B-it", 30.70, 10, set()),
    ],
)
def test_built_in_configs(repo, billions, global_layers, sources, hub, tmp_path):
    source = resolve(repo.lower())
    facts = describe(source, random_weights=True)
    assert (facts["name"], facts["architecture"]) == (repo, "gemma4")
    assert [layer["attention"] for layer in facts["layers"]].count("global") == global_layers
    assert {layer["kv_source"] for layer in facts["layers"]} == {None, *sources}
    assert (source.bos_id, source.stop_ids) == (2, {1, 50, 106})
    assert not source.has_tokenizer and not source.weights_cached() and not hub.requests

    torch, transformers = require("torch"), require("transformers")
    config = transformers.AutoConfig.for_model(**CONFIGS[repo])
    with torch.device("meta"):
        shapes = {
            name: p.numel() for name, p in transformers.AutoModelForCausalLM.from_config(config).named_parameters()
        }
    assert sum(shapes.values()) / 1e9 == pytest.approx(billions, abs=0.005)
    matrices = sum(count for name, count in shapes.items() if "embed_tokens_per_layer" not in name)
    assert _core.Engine.planned_bytes(source.spec.to_json(), None) >= 2 * matrices
    config.save_pretrained(tmp_path)
    assert resolve(tmp_path).spec == source.spec
