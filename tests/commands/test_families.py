"""Every command on the families that have recurrent layers, experts or sinks."""

import json
import random

import infer_prof
import jsonschema
import pytest
from infer_prof import UnsupportedModelError
from support import runtimes, tiny
from support.compare import F32_TOLERANCE, error, random_ids
from support.kv_backends import compressed, opened
from support.masks import PERSON
from support.peers import require
from support.reports import prose

RUNTIMES = ("native", "torch:device=cpu", "llama.cpp")
MATRICES = ("qkv_proj", "o_proj", "ffn_gate_up", "ffn_down", "moe_router")


def decode_laps(runtime, name, tiny_folder, tiny_gguf):
    model = tiny_gguf(name) if runtime == "llama.cpp" else tiny_folder(name)
    require("llama_cpp" if runtime == "llama.cpp" else "torch")
    with runtimes.driven(runtime, model) as driver:
        return driver.run(instrumented=True).laps[1]


def stored_bytes(laps, layer, *components):
    return sum(lap.bytes - lap.activation_bytes for lap in laps if lap.layer == layer and lap.component in components)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(
    ("name", "own"), [("qwen3_5", {"conv", "linear_attn"}), ("lfm2", {"conv"}), ("lfm3", {"conv"})]
)
def test_recurrent_layers_by_component(name, own, runtime, tiny_folder, tiny_gguf):
    laps, reference = decode_laps(runtime, name, tiny_folder, tiny_gguf), tiny.reference(name)
    for index, (layer, kind) in enumerate(zip(reference.model.layers, reference.config.layer_types, strict=True)):
        found = runtimes.components(laps, index) & {"conv", "linear_attn", "attention"}
        assert found == ({"attention"} if kind in (tiny.S, tiny.F) else own)
        matrix_bytes = sum(weight.nbytes for weight in layer.parameters() if weight.ndim == 2)
        # The engine pads a matrix to 16 rows.
        assert stored_bytes(laps, index, *MATRICES) == pytest.approx(matrix_bytes, rel=0.02)
    if name == "qwen3_5":
        flops = sum(lap.flops for lap in laps if (lap.layer, lap.component) == (0, "linear_attn"))
        state_values = 6 * 32 * 32
        assert 6 * state_values <= flops < 10 * state_values
        assert stored_bytes(laps, 0, "linear_attn") >= 2 * 4 * state_values


@pytest.mark.slow
@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "lfm2_moe"])
def test_a_token_reads_only_its_own_experts(name, runtime, tiny_folder, tiny_gguf):
    laps = decode_laps(runtime, name, tiny_folder, tiny_gguf)
    expert_values = 3 * 256 * 96 + (2 * 96 + 256) * (name == "gpt_oss")
    assert stored_bytes(laps, 1, "ffn_gate_up", "ffn_down") == 3 * 4 * expert_values


@pytest.mark.slow
def test_gemma_shows_the_parts_that_a_hybrid_has(tiny_folder, probes):
    report = infer_prof.gemma(tiny_folder("qwen3_5_moe"), prompt_tokens=8, new_tokens=2, repeat=1, warmup=0, threads=1)
    parts = {row["part"] for row in report.tables["parts"]}
    assert "attention" in parts and "ffn" in parts and "ple" not in parts
    assert "linear_attn" in {row["component"] for row in report.components()}


def test_a_profile_has_their_floors_and_a_saved_one_opens(tiny_folder, tmp_path, probes):
    report = infer_prof.profile(tiny_folder("qwen3_5_moe"), prompt_tokens=40, new_tokens=3, repeat=1, threads=1)
    assert [layer["attention"] for layer in report.model["layers"]] == ["linear"] * 3 + ["global"]
    assert {row["component"] for row in report.components() if row["floor_s"]} >= {"conv", "linear_attn", "moe_router"}
    report.save(tmp_path / "run.zip")
    assert infer_prof.verify(tmp_path / "run.zip").data["status"] == "ok"


@pytest.mark.parametrize("name", ["qwen3_5_moe", "lfm3", "gpt_oss"])
def test_masks_and_drafts(name, tiny_folder):
    model = infer_prof.load(tiny_folder(name), threads=1)
    fsm = infer_prof.Automaton.from_schema(PERSON, model)
    ids = model.generate([5, 6, 7], 60, mask=fsm)
    jsonschema.validate(json.loads(model.decode(ids, skip_special=True)), PERSON)
    two_tokens = infer_prof.Automaton.from_regex(
        "".join(map(random.Random(0).choice, [["[ab]", "[bc]", "[ac]"]] * 160)), model
    )
    decoder = model._engine.decoder(new_tokens=160, mask=two_tokens._core, draft=(2, 15, False))
    drafted = decoder.prefill([[5, 6, 7]])
    while not decoder.done:
        drafted += decoder.step()
    assert drafted == model.generate([5, 6, 7], 160, mask=two_tokens, stop_ids=())
    assert 0 < decoder.draft_counts["accepted"] < decoder.draft_counts["drafted"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5", "lfm3"])
def test_kv_policies_act_on_the_attention_layers_as_in_torch(name, tiny_folder):
    context, more = random_ids(200), random_ids(20, seed=1)
    with opened("native", tiny_folder(name)) as ours, opened("torch:device=cpu", tiny_folder(name)) as theirs:
        plain, *small = (
            compressed(backend, context, policy).feed_all(more)
            for backend, policy in [(ours, "none"), (ours, "window:keep=0.1"), (theirs, "window:keep=0.1")]
        )
    assert error(*small) < F32_TOLERANCE < error(small[0], plain) / 5
    tasks = "perplexity:length=64,scored=8"
    report = infer_prof.kv(tiny_folder(name), kv="window:keep=0.5", tasks=tasks, samples=1, threads=1)
    assert "keep a state of fixed size" in prose(report)


@pytest.mark.slow
def test_another_architecture_is_profiled_by_the_command_that_the_refusal_names(tmp_path, probes):
    sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 8, "kv_lora_rank": 8}
    transformers = require("transformers")
    config = transformers.AutoConfig.for_model("deepseek_v3", **sizes)
    tiny.save(transformers.AutoModelForCausalLM.from_config(config), tmp_path)
    with pytest.raises(UnsupportedModelError, match=f"infer-prof profile {tmp_path} -r torch$"):
        infer_prof.profile(tmp_path)
    report = infer_prof.profile(tmp_path, "torch", prompt_tokens=8, new_tokens=2, repeat=1, threads=1)
    assert {"attention", "qkv_proj", "ffn_down"} <= {row["component"] for row in report.components()}
