"""What only the torch backend has: its bytes, its types and devices, and the models that it must refuse."""

import gc
import json

import numpy as np
import pytest
from infer_prof import InferProfError
from infer_prof.engine import kv_policy
from support import tiny
from support.compare import BF16_TOLERANCE, F32_TOLERANCE, error, random_ids
from support.kv_backends import TORCH, assert_same_entries, compressed, opened
from support.peers import require

CONTEXT, MORE = random_ids(256), random_ids(40, seed=1)
SMALL = {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2} | {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


@pytest.fixture(scope="module")
def llama(tiny_llama):
    with opened(TORCH, tiny_llama) as backend:
        yield backend


@pytest.fixture
def cuda():
    if not require("torch").cuda.is_available():
        pytest.skip("torch finds no cuda device")
    return require("torch").cuda


def storage_bytes(root):
    """Of every tensor that the object keeps alive."""
    torch, seen, storages, waiting = require("torch"), set(), {}, [root]
    while waiting:
        item = waiting.pop()
        if isinstance(item, torch.Tensor):
            storages[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        elif id(item) not in seen and not isinstance(item, type):
            seen.add(id(item))
            waiting += gc.get_referents(item)
    return sum(storages.values())


# For one head of 64 channels: an entry is 256 bytes in 16 bits and 16 × (bits + 1) in a block. A position is 4.
@pytest.mark.parametrize(
    ("text", "head_bytes"),
    [
        ("none", 256 * 256),
        ("window:keep=0.25", 64 * 256),
        ("snapkv:keep=0.5", 128 * 256 + 64 * 4),
        ("quant:bits=2", 32 * 256 + 224 * 48),
        ("spg:keep=0.75,sinks=0,recent=64,high=0.25,mid=0.5", 64 * 256 + 32 * 144 + 64 * 80 + 32 * 48 + 128 * 4),
    ],
)
def test_it_holds_packed_quants_and_frees_the_rest(llama, text, head_bytes):
    cache = compressed(llama, CONTEXT, text)
    assert cache.kv_bytes == storage_bytes(cache._store) == 3 * 2 * head_bytes
    cache.feed(MORE)
    assert cache.kv_bytes == storage_bytes(cache._store)


@pytest.mark.slow
def test_gemma_counts_each_owner_once_and_a_window_for_sliding_layers(tiny_gemma4):
    with opened(TORCH, tiny_gemma4) as backend:
        cache = compressed(backend, CONTEXT, "window:keep=0.25")
    sliding = tiny.WINDOW - 1
    assert [layer["entries"] for layer in cache.layers()] == [{16: sliding}, {16: sliding}, {16: 64}]
    assert cache.kv_bytes == storage_bytes(cache._store) == 2 * 4 * (2 * sliding * 32 + 64 * 64)


def test_a_peak_on_the_cpu_sees_memory_that_is_given_back(llama):
    from infer_prof.commands.kv.backends.torch import watch_rise

    torch = require("torch")
    if (read_rise := watch_rise(torch.device("cpu"))) is None:
        assert llama.peak_method.startswith("not measured")
        pytest.skip("this system can't reset a process's peak memory")
    torch.ones(64 << 20, dtype=torch.uint8)
    assert read_rise() == pytest.approx(64 << 20, rel=0.1)
    assert watch_rise(torch.device("cpu"))() < 4 << 20


@pytest.mark.slow
@pytest.mark.parametrize(("option", "tolerance"), [("attn=eager", F32_TOLERANCE), ("dtype=bf16", BF16_TOLERANCE)])
def test_other_kernels_and_types(llama, tiny_llama, option, tolerance):
    with opened(f"{TORCH},{option}", tiny_llama) as backend:
        assert backend.facts().kv_type == ("bf16" if "bf16" in option else "f16")
        for text in ("random:keep=0.5,recent=8", "quant:bits=8"):
            actual, wanted = compressed(backend, CONTEXT[:64], text), compressed(llama, CONTEXT[:64], text)
            assert error(actual.feed_all(MORE[:4]), wanted.feed_all(MORE[:4])) < tolerance
            assert actual.kv_bytes == wanted.kv_bytes


def test_a_family_that_the_engine_lacks_keeps_true_positions(tmp_path):
    """GPT-2 adds its positions to the input, so the first layer's keys show them."""
    config = {"model_type": "gpt2", "vocab_size": 512, "n_embd": 32, "n_head": 2, "n_layer": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with opened(TORCH, tmp_path, random_weights=True) as backend:
        plain, small = (compressed(backend, CONTEXT, text) for text in ("none", "snapkv:keep=0.5"))
        for cache in (plain, small):
            cache.feed(MORE[:5])
        assert backend.facts().model["architecture"] == "gpt2"
    assert small.layers()[0]["entries"] == {16: 128 + 5}
    np.testing.assert_array_equal(small.entries(0).keys[:, -5:], plain.entries(0).keys[:, -5:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "bloom", "n_layer": 1, "n_head": 2}, "an attention of its own"),
        (
            SMALL | {"model_type": "falcon_h1", "mamba_d_ssm": 32, "mamba_n_heads": 4},
            "in place of plain keys and values",
        ),
        (SMALL | {"model_type": "deepseek_v3", "q_lora_rank": 8, "kv_lora_rank": 8}, "can't serve deepseek_v3"),
        (SMALL | {"model_type": "gemma2", "head_dim": 16}, "caps its attention scores. Only snapkv"),
    ],
)
def test_models_whose_attention_would_go_wrong_are_refused(tmp_path, config, words):
    (tmp_path / "config.json").write_text(json.dumps({"vocab_size": 512} | config))
    runtime = f"{TORCH},attn=eager"
    with pytest.raises(InferProfError, match=words), opened(runtime, tmp_path, random_weights=True) as backend:
        compressed(backend, CONTEXT, "snapkv")


@pytest.mark.parametrize(
    ("runtime", "words"),
    [
        ("llama.cpp", "has no KV policies"),
        (f"{TORCH},compile=default,attn=eager", "with compile"),
        (f"{TORCH},use_cache=false", "with use_cache=false"),
        ("torch:device=cuda:99", "no CUDA device 99"),
    ],
)
def test_runtimes_that_cannot_are_refused(tiny_llama, runtime, words):
    with pytest.raises(InferProfError, match=words):
        opened(runtime, tiny_llama)


def test_a_policy_that_only_the_engine_has_is_refused(llama):
    with pytest.raises(InferProfError, match="torch has no KV policy stride"):
        llama.prefill(MORE, []).compress(kv_policy.Policy("stride", {}, "stride", 0))


@pytest.mark.parametrize("text", kv_policy.names())
def test_cuda_agrees_with_the_cpu_and_its_allocator_with_kv_bytes(cuda, llama, tiny_llama, text):
    policy, wanted = kv_policy.parse(text), compressed(llama, CONTEXT, text)
    with opened("torch:device=cuda", tiny_llama) as backend:
        context = backend.prefill(CONTEXT, [policy])
        cache = context.compress(policy).cache
        assert_same_entries(cache, wanted)
        assert error(cache.feed_all(MORE), wanted.feed_all(MORE)) < BF16_TOLERANCE
        assert cache.kv_bytes < cache.peak_bytes
        claimed, before = cache.kv_bytes, cuda.memory_stats()["requested_bytes.all.current"]
        del cache
        gc.collect()
        assert before - cuda.memory_stats()["requested_bytes.all.current"] == claimed
