"""The engine's logits against transformers' in float32, on tiny random models of every family."""

import copy
import itertools
import json
from dataclasses import replace
from functools import cache

import infer_prof
import numpy as np
import pytest
from infer_prof import _core
from infer_prof.models import resolve
from infer_prof.models.spec import Attention, Delta
from support import tiny
from support.compare import BF16_TOLERANCE, F16_CACHE_TOLERANCE, F32_TOLERANCE, all_logits, error, row_errors
from support.folders import change_json, change_tensors, copy_with
from support.peers import require
from support.runtimes import driven


@cache
def expected(name):
    return tiny.logits(tiny.reference(name), tiny.prompt(name=name))


def error_of(name, logits):
    return error(logits, expected(name)[: len(logits)])


@pytest.fixture(params=_core.kernel_sets())
def isa(request, monkeypatch):
    monkeypatch.setenv("INFER_PROF_ISA", request.param)
    return request.param


@pytest.mark.slow
@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_every_position_of_a_long_prompt(name, isa, tiny_folder):
    model = infer_prof.load(tiny_folder(name), threads=2)
    assert model._engine.isa == isa
    logits = all_logits(model, tiny.prompt(name=name))
    assert error_of(name, logits) < F32_TOLERANCE
    assert error(logits, tiny.logits_with_f16_cache(name, tiny.prompt(name=name))) < F16_CACHE_TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_token_by_token(name, isa, tiny_folder):
    session = infer_prof.load(tiny_folder(name), threads=1).session()
    assert error_of(name, np.array([session.feed([token]) for token in tiny.prompt(150, name)])) < F32_TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("chunk", [2, 7, tiny.WINDOW, tiny.WINDOW + 1, 128, 129])
@pytest.mark.parametrize("name", ["gemma4", "llama", "mistral", "qwen3_5", "lfm3"])
def test_chunk_boundaries(name, chunk, isa, tiny_folder):
    model = infer_prof.load(tiny_folder(name), threads=1)
    assert error_of(name, all_logits(model, tiny.prompt(150, name), chunk)) < F32_TOLERANCE
    assert error(model._engine.session().feed(tiny.prompt(150, name), chunk), expected(name)[149]) < F32_TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_feeds_that_want_only_their_last_logits(name, isa, tiny_folder):
    """These skip work for the other rows, which must leave the cache as a full pass would."""
    session = infer_prof.load(tiny_folder(name), threads=2).session()
    ends = [5, 6, 63, 64, 65, 590, 591, 600]
    logits = np.array(
        [session.feed(tiny.prompt(name=name)[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
    )
    assert error(logits, expected(name)[np.array(ends) - 1]) < F32_TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["gemma4", "gemma4_moe", "llama", "llama_odd"])
def test_half_precision_files(name, dtype, isa, tiny_folder):
    model = infer_prof.load(tiny_folder(name, dtype), threads=1)
    assert set(model._engine.weight_types) == {"BF16" if dtype == "bfloat16" else "F16"}
    errors = row_errors(all_logits(model, tiny.prompt(150, name)), expected(name)[:150])
    if dtype == "bfloat16" and model._engine.kernels["BF16"]["prefill"][1] == "bf16":
        # A rounding this coarse does tip some ties between experts.
        assert (np.median(errors) if "moe" in name else errors.max()) < BF16_TOLERANCE
    else:
        assert errors.max() < F32_TOLERANCE
    for chunk in (1, 16):
        assert error_of(name, all_logits(model, tiny.prompt(70, name), chunk)) < F32_TOLERANCE


@pytest.mark.parametrize("name", ["gemma4", "llama"])
def test_sharded_files(name, tmp_path):
    folder = tiny.save(tiny.reference(name), tmp_path, max_shard_size="1MB")
    assert len(resolve(folder).weight_files()) > 3
    assert error_of(name, all_logits(infer_prof.load(folder), tiny.prompt(150, name))) < F32_TOLERANCE


@pytest.mark.parametrize("threads", [3, 5])
def test_thread_counts_that_divide_no_size(threads, tiny_gemma4):
    model = infer_prof.load(tiny_gemma4, threads=1)
    model.threads = threads
    assert error_of("gemma4", all_logits(model, tiny.prompt(40))) < F32_TOLERANCE


def test_a_batch_decodes_each_sequence_as_it_would_alone(isa, tiny_gemma4):
    prompts = [tiny.prompt()[:70], tiny.prompt()[100:103], tiny.prompt()[200:230]]
    decoder = infer_prof.load(tiny_gemma4, threads=2)._engine.decoder(len(prompts))
    picked = [decoder.prefill(prompts), *(decoder.step() for _ in range(3))]
    sequences = [prompt + [step[index] for step in picked[:-1]] for index, prompt in enumerate(prompts)]
    wanted = np.array([tiny.logits(tiny.reference("gemma4"), ids)[-1] for ids in sequences])
    assert error(decoder.logits(), wanted) < F32_TOLERANCE


def in_layers(kind=Attention, **changes):
    return lambda spec: spec.with_mixers(kind, lambda *_: changes)


def wider_window(spec):
    return spec.with_mixers(Attention, lambda _, mixer: {"window": mixer.window and mixer.window + 1})


def in_rope(**changes):
    return lambda spec: replace(spec, ropes=(replace(spec.ropes[0], **changes),))


def without(role):
    return lambda spec: replace(spec, tensors={key: name for key, name in spec.tensors.items() if key != role})


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("gemma4", lambda spec: replace(spec, v_norm=False)),
        ("gemma4", lambda spec: replace(spec, qk_norm=False)),
        ("gemma4", lambda spec: replace(spec, layer_scalar=False)),
        ("gemma4", lambda spec: replace(spec, logit_softcap=None)),
        ("gemma4", lambda spec: replace(spec, ple=None)),
        ("gemma4", lambda spec: replace(spec, activation="silu")),
        ("gemma4", wider_window),
        ("gemma4_moe", lambda spec: replace(spec, moe=replace(spec.moe, top_k=2))),
        ("gemma4_moe", wider_window),
        ("gemma3", lambda spec: replace(spec, norm_offset=0.0)),
        ("llama", in_layers(attention_scale=0.13)),
        ("llama3", in_rope(interleaved=True)),
        ("mistral", wider_window),
        ("qwen2", without("k_bias")),
        ("qwen3_5", in_layers(Delta, tiled=True)),
        ("qwen3_moe_unnormalised", lambda spec: replace(spec, moe=replace(spec.moe, normalized=True))),
        ("gpt_oss", lambda spec: replace(spec, sinks=False)),
        ("gpt_oss", lambda spec: replace(spec, activation={"clamped": {"alpha": 1.702, "limit": 100.0}})),
        ("gpt_oss", in_rope(magnitude=None)),
        ("gpt_oss", without("experts_down_bias")),
        ("lfm2_moe", without("choice_bias")),
        ("lfm3", lambda spec: replace(spec, attention_gate=None)),
        ("phi4", in_rope(magnitude=None)),
        ("ministral3", in_rope(temperature=None)),
        ("smollm3", in_layers(rope=0)),
    ],
)
def test_these_tests_would_notice_a_fault(name, fault, tiny_folder):
    spec, checkpoint = resolve(tiny_folder(name)).open()
    engine = _core.Engine(fault(spec).to_json(), checkpoint, threads=1)
    assert error_of(name, engine.session().feed_all(tiny.prompt(150, name))) > 5 * F32_TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
        ("llama", {"hidden_act": "gelu_pytorch_tanh", "num_key_value_heads": 4, "rms_norm_eps": 0.1}),
        ("mistral", {"sliding_window": None}),
        ("qwen3", {"attention_bias": True, "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2}),
        ("gemma3", {"query_pre_attn_scalar": 100, "sliding_window_pattern": 2, "final_logit_softcapping": None}),
        ("gemma4", {"attention_bias": True, "tie_word_embeddings": False, "use_double_wide_mlp": False}),
        ("gemma4", {"num_kv_shared_layers": 1, "attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    ],
)
def test_other_settings(name, changes, tmp_path):
    reference = tiny.build(name, **changes)
    model = infer_prof.load(tiny.save(reference, tmp_path))
    assert (
        error(all_logits(model, tiny.prompt(150, name)), tiny.logits(reference, tiny.prompt(150, name))) < F32_TOLERANCE
    )


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_configs_that_are_old_or_lean_on_defaults(name, tiny_folder, tmp_path):
    """The tiny configs are written as published ones are: `rope_theta`, `global_head_dim`, most keys left out."""
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIGS[name]))
    assert resolve(tmp_path).spec == resolve(tiny_folder(name)).spec


_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 256}
_MROPE = {"rope_scaling": {"rope_type": "default", "mrope_section": [24, 20, 20], "mrope_interleaved": True}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "name", "changes", "vision"),
    [
        # Gemma 3's multimodal class never caps its logits, and no published config asks it to.
        ("gemma3", "gemma3", {"final_logit_softcapping": None}, _TOWER | {"image_size": 32}),
        ("gemma4", "gemma4", {}, _TOWER | {"num_key_value_heads": 2, "head_dim": 8}),
        ("qwen3_5", "qwen3_5", {}, _QWEN_TOWER),
        (
            "qwen3_vl",
            "qwen3",
            _MROPE | {"model_type": "qwen3_vl_text"},
            _QWEN_TOWER | {"deepstack_visual_indexes": [0]},
        ),
        ("mistral3", "ministral3", {}, _TOWER | {"model_type": "pixtral"}),
        ("mistral3", "mistral", {"sliding_window": None}, _TOWER | {"model_type": "pixtral"}),
    ],
)
def test_multimodal_checkpoints(family, name, changes, vision, tmp_path):
    transformers = require("transformers")
    text = copy.deepcopy(tiny.CONFIGS[name] | changes)
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    reference = tiny.randomise(transformers.AutoModelForImageTextToText.from_config(config))
    model = infer_prof.load(tiny.save(reference, tmp_path))
    assert "language_model" in model._spec.tensors["embedding"]
    assert error(all_logits(model, tiny.prompt(150)), tiny.logits(reference, tiny.prompt(150))) < F32_TOLERANCE
    assert infer_prof.check(tmp_path, prompt_tokens=20, threads=1).data["status"] == "ok"
    with driven("torch", tmp_path) as driver:
        assert driver.run().new_tokens > 0


def test_phi_s_long_frequencies_apply_to_the_whole_sequence_once_it_is_long(tmp_path):
    reference, ids = tiny.build("phi4", original_max_position_embeddings=40), tiny.prompt(60)
    model = infer_prof.load(tiny.save(reference, tmp_path), threads=1)
    session = model.session()
    for start, end in itertools.pairwise([0, 30, 40, 41, 60]):
        assert error(session.feed(ids[start:end]), tiny.logits(reference, ids[:end])[-1]) < F32_TOLERANCE
    assert error(all_logits(model, ids, 16), tiny.logits(reference, ids)) < F32_TOLERANCE
    compressed = model.session(kv="window:keep=0.5")
    compressed.feed(ids[:40])
    with pytest.raises(infer_prof.InferProfError, match="changes its RoPE after 40 tokens"):
        compressed.feed([1])


def test_gpt_oss_in_mxfp4(tiny_folder, tmp_path):
    """transformers' own decoder gives the reference its weights."""
    torch, reference = require("torch"), copy.deepcopy(tiny.reference("gpt_oss"))
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def pack(tensors):
        generator = torch.Generator().manual_seed(0)
        for name in [name for name in tensors if name.endswith(("up_proj", "down_proj"))]:
            experts, cols, rows = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, rows, cols // 32, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(118, 122, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            reference.state_dict()[name].copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))

    folder = change_tensors(copy_with(tiny_folder("gpt_oss"), tmp_path / "model"), pack)
    change_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    model, ids = infer_prof.load(folder), tiny.prompt(150)
    assert "MXFP4" in model._engine.weight_types
    # Activations are rounded to 8 bits, which tips some ties between experts.
    assert np.median(row_errors(all_logits(model, ids), tiny.logits(reference, ids))) < 0.02
    assert infer_prof.check(folder, prompt_tokens=40).data["status"] == "ok"
    assert infer_prof.load(folder, random_weights=True)._engine.weight_types.keys() == model._engine.weight_types.keys()


def test_unused_weights_of_shared_layers_are_passed_over(tiny_gemma4, tmp_path):
    def add_dead_weights(tensors):
        for part in ("k_proj", "v_proj", "k_norm"):
            tensors[f"model.layers.4.self_attn.{part}.weight"] = tensors[f"model.layers.0.self_attn.{part}.weight"] * 2

    folder = change_tensors(copy_with(tiny_gemma4, tmp_path / "model"), add_dead_weights)
    assert error_of("gemma4", all_logits(infer_prof.load(folder), tiny.prompt(150))) < F32_TOLERANCE


def test_a_saved_head_of_its_own_wins_over_a_tied_config(tiny_llama, tmp_path):
    folder = copy_with(tiny_llama, tmp_path / "model")
    change_json(folder / "config.json", tie_word_embeddings=True)
    reference = require("transformers").AutoModelForCausalLM.from_pretrained(folder)
    ids = tiny.prompt(20)
    assert error(all_logits(infer_prof.load(folder), ids), tiny.logits(reference, ids)) < F32_TOLERANCE
