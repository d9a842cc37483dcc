import random
import shutil
import sys

import infer_prof
import psutil
import pytest
from infer_prof import host
from infer_prof.runtimes.protocol import RunFailed, Unavailable
from support import runtimes, tiny
from support.peers import require
from support.runtimes import components, driven


@pytest.fixture(autouse=True)
def _installed():
    require("llama_cpp")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gemma4"])
def test_a_batch_at_depth_and_in_chunks_gives_transformers_greedy_tokens(name, tiny_gguf):
    rng = random.Random(1)
    prompts = [[rng.randrange(512) for _ in range(50)] for _ in range(3)]
    with driven("llama.cpp:batch_size=16,kv_type=f32,flash_attn=off", tiny_gguf(name), p=30, d=20, n=6, b=3) as driver:
        assert driver.run().prompt_tokens == 30
        context = driver.runtime._contexts[False]
        context.clear()
        context.feed([ids[:20] for ids in prompts], logits=False)
        made = context.generate([ids[20:] for ids in prompts], 6, lambda: None).ids
    assert [made[row :: len(prompts)] for row in range(len(prompts))] == [
        runtimes.greedy(tiny.reference(name), ids, 6) for ids in prompts
    ]


@pytest.mark.slow
@pytest.mark.parametrize("options", ["flash_attn=on", "flash_attn=off", "kv_type=q8_0", "batch_size=8"])
@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("llama", [runtimes.LLAMA_LAYER] * 3),
        ("gemma4", [runtimes.GEMMA4_LAYER] * 3 + [runtimes.GEMMA4_SHARED_LAYER] * 3),
    ],
)
def test_components_by_layer(name, layers, options, tiny_gguf):
    with driven(f"llama.cpp:{options}", tiny_gguf(name), p=20, n=24) as driver:
        sample = driver.run(instrumented=True)
    runtimes.assert_laps_lie_in_their_passes(sample)
    for laps in sample.laps:
        assert [components(laps, index) for index in range(len(layers))] == layers
        assert components(laps, None) - {"ple"} == {"embedding", "norm", "lm_head", "sample"}
    parts = [(lap.layer, lap.component) for lap in sample.laps[1]]
    assert all(map(tuple.__ne__, parts, parts[1:])), "it stops only between components"
    assert runtimes.matrix_flops(sample.laps[1]) == runtimes.expected_matrix_flops(tiny.reference(name), lambda _: 1)


@pytest.mark.slow
@pytest.mark.parametrize("options", ["flash_attn=on", "flash_attn=off", "kv_type=q8_0"])
def test_nine_tenths_of_a_step_have_a_name(options, smollm2_gguf):
    """On a real model: a tiny one's step is so short that the fixed cost of a call is a tenth of it."""
    with driven(f"llama.cpp:{options}", smollm2_gguf("f16"), p=8, n=8) as driver:
        assert runtimes.decode_coverage(driver.run(instrumented=True)) >= 0.9


@pytest.mark.parametrize(("name", "more"), [("qwen2", set()), ("qwen3", {"qk_norm"}), ("gemma3", {"qk_norm"})])
def test_components_of_other_families(name, more, tiny_gguf):
    with driven("llama.cpp", tiny_gguf(name)) as driver:
        assert components(driver.run(instrumented=True).laps[1], 1) == runtimes.LLAMA_LAYER | more


def test_experts_count_as_used(tiny_gguf):
    with driven("llama.cpp", tiny_gguf("gemma4_moe")) as driver:
        laps = driver.run(instrumented=True).laps[1]
    assert "moe_router" in components(laps, 1)
    dense, experts = 2 * 256 * 256, 3 * 2 * 96 * 256
    gate_up = [lap for lap in laps if (lap.layer, lap.component) == (1, "ffn_gate_up")]
    assert sum(lap.flops for lap in gate_up) == 2 * (dense + experts)
    assert sum(lap.bytes - lap.activation_bytes for lap in gate_up) == 4 * (dense + experts)


def test_skipped_shared_layers_are_stated_and_not_counted(tiny_gemma4_gguf, tiny_llama_gguf):
    with driven("llama.cpp", tiny_gemma4_gguf, p=20) as driver:
        prefill = driver.run(instrumented=True).laps[0]
        assert driver.facts.skips_shared_layers is True
    expected = runtimes.expected_matrix_flops(tiny.reference("gemma4"), lambda layer: 20 if layer < 3 else 1)
    assert runtimes.matrix_flops(prefill) == expected
    with driven("llama.cpp", tiny_llama_gguf) as driver:
        assert driver.facts.skips_shared_layers is None


def test_settings_are_those_in_effect(tiny_llama_gguf):
    llama_cpp = require("llama_cpp")
    for flash_attn in (True, False):
        with driven(
            f"llama.cpp:flash_attn={flash_attn},batch_size=32,gpu_layers=0", tiny_llama_gguf, threads=3
        ) as driver:
            driver.run()
            facts, context = driver.facts, driver.runtime._contexts[False]._context
            assert (llama_cpp.llama_n_threads(context), llama_cpp.llama_n_threads_batch(context)) == (3, 3)
            assert llama_cpp.llama_n_ubatch(context) == 32
        assert (facts.settings["flash_attn"], facts.device, facts.weights) == (flash_attn, "cpu", "f32")


@pytest.mark.skipif(sys.platform == "darwin", reason="psutil lists no maps on macOS")
@pytest.mark.parametrize("mmap", [True, False])
def test_weights_are_mapped_or_read(mmap, tiny_llama_gguf, tmp_path):
    file = shutil.copy(tiny_llama_gguf, tmp_path)
    with driven(f"llama.cpp:mmap={mmap}", file):
        assert any(region.path == file for region in psutil.Process().memory_maps()) == mmap


@pytest.mark.slow
def test_smollm2_beside_native(smollm2, smollm2_gguf, probes):
    text = "The capital of France is"
    runtimes_ = ["native", f"llama.cpp:model={smollm2_gguf('q4_k_m')}"]
    report = infer_prof.profile(smollm2, runtimes_, prompt=text, new_tokens=8, threads=1, repeat=3, warmup=0)
    native, run = report.runs
    assert (run["status"], run["settings"]["weights"]) == ("ok", "q4_k_m"), run["reason"]
    assert (run["prompt_tokens"], run["new_tokens"]) == (native["prompt_tokens"], 8)
    decode = run["phases"]["decode"]
    other = next(span for span in decode["spans"] if span["component"] == "other")
    assert min(map(float.__truediv__, other["samples"], decode["samples"])) <= 0.1


def test_refusals(tiny_llama, tiny_llama_gguf, tmp_path, capfd):
    def refused(error, words, runtime, model, **settings):
        with pytest.raises(error, match=words), driven(runtime, model, **settings) as driver:
            driver.run()

    refused(Unavailable, "needs a GGUF", "llama.cpp", tiny_llama)
    refused(infer_prof.InferProfError, "context holds 2048", "llama.cpp", tiny_llama_gguf, p=2048)
    refused(Unavailable, "random weights", "llama.cpp", tiny_llama_gguf, random_weights=True)
    refused(Unavailable, "holds f32", "llama.cpp", tiny_llama_gguf, weights="q8_0")
    refused(infer_prof.InferProfError, "flash attention", "llama.cpp:kv_type=q4_0,flash_attn=off", tiny_llama_gguf)
    refused(infer_prof.InferProfError, "batch_size", "llama.cpp:batch_size=0", tiny_llama_gguf)
    cut = tmp_path / "cut.gguf"
    cut.write_bytes(tiny_llama_gguf.read_bytes()[:-4096])
    refused(RunFailed, "could not load cut.gguf: .*incomplete", "llama.cpp", cut)
    assert "llama_" not in capfd.readouterr().err


def test_gpu_layers_run_on_a_gpu_or_not_at_all(tiny_llama_gguf):
    if require("llama_cpp").llama_supports_gpu_offload():
        with driven("llama.cpp:gpu_layers=2", tiny_llama_gguf) as driver:
            assert components(driver.run(instrumented=True).laps[1], 2) == runtimes.LLAMA_LAYER
            assert driver.facts.device == "cpu+gpu"
    else:
        with pytest.raises(Unavailable, match="no GPU"), driven("llama.cpp:gpu_layers=2", tiny_llama_gguf):
            pass


def test_a_missing_library_names_the_extra(tiny_llama_gguf, monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    with pytest.raises(Unavailable, match=r"infer-prof\[llama-cpp\]"), driven("llama.cpp", tiny_llama_gguf):
        pass


def test_it_takes_the_performance_cores_unless_threads_are_given(tiny_llama_gguf, monkeypatch):
    monkeypatch.setattr(host, "performance_cores", lambda: 1)
    for is_given, used in [(False, 1), (True, 2)]:
        with driven("llama.cpp", tiny_llama_gguf, threads=2, threads_given=is_given) as driver:
            driver.run()
            assert driver.facts.threads == used
