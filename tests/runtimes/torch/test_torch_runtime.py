import json
import random
import shutil
import statistics
import sys
import time

import infer_prof
import psutil
import pytest
from infer_prof import Scenario
from infer_prof.runtimes.prompts import Prompts
from infer_prof.runtimes.protocol import Unavailable, Workload
from support import runtimes, tiny
from support.peers import require
from support.runtimes import components, driven

CPU = "torch:device=cpu"


@pytest.fixture(autouse=True)
def torch():
    return require("torch")


def random_prompts(depth, length, batch):
    rng = random.Random(1)
    ids = [[rng.randrange(512) for _ in range(depth + length)] for _ in range(batch)]
    return ids, Prompts([each[:depth] for each in ids], [each[depth:] for each in ids])


@pytest.mark.slow
@pytest.mark.parametrize("instrumented", [False, True])
@pytest.mark.parametrize("name", ["llama", "gemma4"])
def test_a_batch_at_depth_gives_the_greedy_tokens(name, instrumented, tiny_folder):
    ids, prompts = random_prompts(20, 10, 2)
    with driven(CPU, tiny_folder(name), p=10, d=20, n=6, b=2) as driver:
        sample, new_ids = driver.runtime._generator.generate(prompts, instrumented)
    assert new_ids == [runtimes.greedy(tiny.reference(name), each, 6) for each in ids]
    assert (sample.prompt_tokens, sample.new_tokens, len(sample.arrivals_s)) == (10, 6, 6)
    if instrumented:
        assert (
            runtimes.matrix_flops(sample.laps[0])[0, "o_proj"]
            == 10 * runtimes.matrix_flops(sample.laps[1])[0, "o_proj"]
        )


@pytest.mark.slow
def test_the_checkpoints_sampling_and_stop_tokens_are_ignored(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    settings = {"do_sample": True, "temperature": 9.0, "repetition_penalty": 9.0, "eos_token_id": list(range(512))}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    (ids,), prompts = random_prompts(0, 8, 1)
    with driven(CPU, folder, n=12) as driver:
        assert driver.runtime._generator.generate(prompts)[1] == [runtimes.greedy(tiny.reference("llama"), ids, 12)]


@pytest.mark.slow
@pytest.mark.parametrize("attn", ["eager", "sdpa"])
@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("llama", [runtimes.LLAMA_LAYER] * 3),
        ("gemma4", [runtimes.GEMMA4_LAYER] * 3 + [runtimes.GEMMA4_SHARED_LAYER] * 3),
    ],
)
def test_components_by_layer(name, layers, attn, tiny_folder):
    with driven(f"{CPU},attn={attn}", tiny_folder(name), p=20) as driver:
        sample = driver.run(instrumented=True)
        assert driver.facts.skips_shared_layers is (True if name == "gemma4" else None)
    runtimes.assert_laps_lie_in_their_passes(sample)
    for laps in sample.laps:
        assert [components(laps, index) for index in range(len(layers))] == layers
        assert components(laps, None) >= {"embedding", "norm", "lm_head", "sample"}
    # The KV-shared layers run on the last row alone.
    expected = runtimes.expected_matrix_flops(tiny.reference(name), lambda layer: 20 if layer < 3 else 1)
    assert runtimes.matrix_flops(sample.laps[0]) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [("llama", {}), ("gemma4", {"layer_types": [tiny.S, tiny.S, tiny.F] * 6, "num_kv_shared_layers": 9})],
)
def test_named_components_cover_a_decode_step(name, changes, tmp_path):
    # `generate` costs the same whatever the model, so the model needs a real depth.
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIGS[name] | changes | {"num_hidden_layers": 18}))
    with driven(f"{CPU},dtype=f32", tmp_path, n=24, random_weights=True) as driver:
        driver.run()
        assert runtimes.decode_coverage(driver.run(instrumented=True)) >= 0.9


@pytest.mark.slow
def test_a_planted_delay_is_found_in_its_layer_and_component(tiny_gemma4):
    def slow_down(model):
        down = model.model.layers[4].mlp.down_proj
        forward = down.forward
        down.forward = lambda x: (time.sleep(0.05), forward(x))[1]

    with driven(Scenario("slow", device="cpu", setup=slow_down), tiny_gemma4, n=6) as driver:
        passes = driver.run(instrumented=True).laps
    slowest = [max(laps, key=lambda lap: lap.seconds) for laps in passes]
    assert statistics.mode((lap.layer, lap.component) for lap in slowest) == (4, "ffn_down")


def test_instruments_leave_nothing_behind(tiny_gemma4, torch):
    code = require("transformers.models.gemma4.modeling_gemma4")
    with driven(CPU, tiny_gemma4) as driver:
        owners = [code, code.Cache, code.ALL_ATTENTION_FUNCTIONS, torch.nn.functional, *driver.runtime.model.modules()]
        driver.run()
        before = [{name: id(value) for name, value in vars(owner).items()} for owner in owners]
        driver.run(instrumented=True)
        assert [{name: id(value) for name, value in vars(owner).items()} for owner in owners] == before


_SMALL = {"vocab_size": 512, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "gpt2", "n_embd": 64, "n_layer": 2, "n_head": 2}, runtimes.LLAMA_LAYER - {"rope"}),
        ({"model_type": "gpt_neox", "intermediate_size": 64}, runtimes.LLAMA_LAYER),
        ({"model_type": "opt", "ffn_dim": 64, "word_embed_proj_dim": 64}, runtimes.LLAMA_LAYER - {"rope"}),
        ({"model_type": "phi3", "intermediate_size": 64, "pad_token_id": 0}, runtimes.LLAMA_LAYER),
        ({"model_type": "mamba"}, {"norm", "conv", "residual"}),
        (
            {"model_type": "mixtral", "intermediate_size": 64, "num_key_value_heads": 1},
            runtimes.LLAMA_LAYER - {"ffn_down"} | {"moe_router"},
        ),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_families_that_the_engine_lacks_run_from_a_config_alone(config, expected, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(_SMALL | config))
    with driven(CPU, tmp_path, d=4, random_weights=True) as driver:
        sample = driver.run(instrumented=True)
        assert driver.facts.model["random_weights"]
    assert components(sample.laps[1], 1) == expected


@pytest.mark.slow
def test_random_weights_follow_the_seed_and_fill_large_matrices(tmp_path, torch):
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIGS["llama"] | {"vocab_size": 10_000}))
    heads = []
    for seed in (1, 1, 2):
        with driven(CPU, tmp_path, random_weights=True, seed=seed) as driver:
            heads.append(driver.runtime.model.lm_head.weight)
    assert torch.equal(heads[0], heads[1])
    assert not torch.equal(heads[0], heads[2])
    assert len(heads[0].unique(dim=0)) == 10_000
    assert ((heads[0].std(dim=1) - 0.02).abs() < 0.01).all()


@pytest.mark.slow
def test_the_sdpa_kernel_in_use_is_recorded(tiny_gemma4, torch):
    for attn, kernel, op in [
        ("sdpa", "flash", "aten::_scaled_dot_product_flash_attention_for_cpu"),
        ("sdpa_math", "math", "aten::_scaled_dot_product_attention_math"),
    ]:
        with driven(f"{CPU},attn={attn}", tiny_gemma4) as driver:
            driver.run()
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
                driver.run()
            assert driver.facts.settings["sdpa_kernels"] == {"prefill": [kernel], "decode": [kernel]}
        assert {event.name for event in trace.events() if event.name.startswith("aten::_scaled_dot")} == {op}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "weights", "expected"),
    [("", None, "bfloat16"), ("", "f16", "float16"), (",dtype=f32", "q8_0", "float32")],
)
def test_the_type_and_gemma4s_mapped_table(options, weights, expected, tiny_folder, torch):
    ids = torch.arange(30)[None]
    with driven(CPU + options, tiny_folder("gemma4", "bfloat16"), weights=weights) as driver, torch.no_grad():
        logits = driver.runtime.model(ids).logits
        assert driver.facts.weights == expected.replace("loat", "")
        assert logits.dtype == getattr(torch, expected)
        if expected == "float32":
            torch.testing.assert_close(logits, tiny.reference("gemma4")(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_refusals(tiny_llama, tiny_llama_gguf, tmp_path):
    def refused(error, words, runtime, model, **settings):
        with pytest.raises(error, match=words), driven(runtime, model, **settings) as driver:
            driver.run()

    refused(Unavailable, "needs a transformers model", CPU, tiny_llama_gguf)
    refused(infer_prof.InferProfError, "context holds 2048", CPU, tiny_llama, p=2048)
    refused(Unavailable, "quantise", CPU, tiny_llama, weights="q8_0")
    refused(Unavailable, "no CUDA device 99", "torch:device=cuda:99", tiny_llama)
    refused(Unavailable, "use_cache is off", f"{CPU},use_cache=off", tiny_llama, d=4)
    refused(Unavailable, "Raise -n", f"{CPU},compile=default", tiny_llama, n=1)
    refused(infer_prof.InferProfError, "Unknown torch device", "torch:device=gpu", tiny_llama)
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    for changes, error, words in [
        ({"num_hidden_layers": 4}, infer_prof.InferProfError, "lacks the tensor model.layers.3"),
        ({"intermediate_size": 64}, infer_prof.InferProfError, "model.layers.0.mlp.down_proj.weight"),
        ({"model_type": "nothing"}, Unavailable, "no model type nothing"),
    ]:
        (folder / "config.json").write_text(json.dumps(config | changes))
        refused(error, words, CPU, folder)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-4096])
    refused(infer_prof.InferProfError, "again", CPU, folder)


def test_a_missing_library_names_the_extra(tiny_llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "infer_prof.runtimes.torch.devices", raising=False)
    monkeypatch.delattr("infer_prof.runtimes.torch.devices", raising=False)
    with pytest.raises(Unavailable, match=r"infer-prof\[torch\]"), driven(CPU, tiny_llama):
        pass


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's resident sizes")
def test_loading_makes_the_weights_resident(smollm2):
    weights = (smollm2 / "model.safetensors").resolve()
    with driven(CPU, smollm2):
        regions = [region for region in psutil.Process().memory_maps() if region.path == str(weights)]
    assert sum(region.rss for region in regions) >= 0.99 * weights.stat().st_size


@pytest.mark.slow
def test_smollm2_answers(smollm2):
    with driven(f"{CPU},dtype=f32", smollm2) as driver:
        assert driver.runtime.answer("The capital of France is", 3).text.startswith(" Paris")
        chat = "<|im_start|>user\nSay hi<|im_end|>\n<|im_start|>assistant\nHi! How can I help"
        answer = driver.runtime.answer(chat, 30)
    assert answer.sample.new_tokens < 30
    assert "<|im_end|>" not in answer.text


@pytest.mark.slow
def test_compiled_gemma4_gives_the_greedy_tokens_in_a_sweep(tiny_gemma4):
    """Through the compiler's front end alone, which is what may recompile as the sliding window fills."""
    scenario = Scenario("traced", device="cpu", compile="default", compile_options={"backend": "eager"})
    with driven(scenario, tiny_gemma4) as driver:
        for depth, length in [(0, 20), (20, 10)]:
            driver.workload = Workload(length, 8, depth, 1, 1)
            driver.runtime.prepare(driver.workload)
            driver.run()
            (ids,), prompts = random_prompts(depth, length, 1)
            assert driver.runtime._generator.generate(prompts)[1] == [runtimes.greedy(tiny.reference("gemma4"), ids, 8)]
            assert driver.facts.compile_s > 0
        assert not driver.runtime.has_laps


@pytest.mark.slow
def test_it_keeps_its_own_threads_unless_some_are_given(tiny_llama, torch):
    own = torch.get_num_threads()
    for is_given, used in [(False, own), (True, own + 1)]:
        with driven(CPU, tiny_llama, threads=own + 1, threads_given=is_given) as driver:
            assert driver.facts.threads == used
