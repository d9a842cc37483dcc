"""`check`: it passes what is right, names the first layer of what is wrong, and its figures are true."""

import importlib.util
import json
from dataclasses import replace

import infer_prof
import numpy as np
import pytest
from infer_prof import InferProfError
from infer_prof.cli import main
from infer_prof.models import TransformersSource
from infer_prof.models.spec import Attention
from support import llama_cpp_oracle, tiny
from support.compare import all_logits, mean_kl
from support.folders import change_tensors, copy_with


def diverged(report):
    return [
        stage["layer"] if stage["stage"] == "layer" else stage["stage"]
        for stage in report.data["check"]["stages"]
        if stage["diverged"]
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_every_family_passes(name, tiny_folder, tiny_gguf):
    # A GGUF can't say that the experts' weights are not normalised.
    for model in [tiny_folder(name, "bfloat16"), *([] if name.endswith("unnormalised") else [tiny_gguf(name)])]:
        report = infer_prof.check(model, prompt_tokens=100)
        check = report.data["check"]
        assert (report.data["status"], check["first_divergence"], report.data["warnings"]) == ("ok", None, [])
        assert len(check["stages"]) == tiny.CONFIGS[name]["num_hidden_layers"] + 2
        assert 0 < check["logits"]["kl_mean"] < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4", "gemma4_moe", "llama"])
def test_a_quantised_gguf_passes(name, tiny_gguf, tmp_path):
    report = infer_prof.check(llama_cpp_oracle.quantise(tiny_gguf(name), tmp_path / "model.gguf", "q4_k_m"))
    assert report.data["status"] == "ok" and "Q4_K" in report.data["check"]["weight_types"]


def test_the_figures_are_those_of_a_plain_transformers_run(tiny_gemma4):
    model, text = infer_prof.load(tiny_gemma4, weights="q4_0"), "The capital of France is Paris, as everyone knows."
    ids = model.encode(text)
    ours, wanted = all_logits(model, ids), tiny.logits(tiny.reference("gemma4"), ids)
    assert infer_prof.check(model, prompt=text).data["check"]["logits"] == {
        "relative_error": pytest.approx(np.linalg.norm(ours - wanted) / np.linalg.norm(wanted), rel=0.02),
        "max_error": pytest.approx(np.abs(ours - wanted).max(), rel=0.1),
        "kl_mean": pytest.approx(mean_kl(ours, wanted), rel=0.04),
        "kl_max": pytest.approx(max(map(mean_kl, ours, wanted)), rel=0.1),
        "top1_agreement": pytest.approx(np.mean(ours.argmax(1) == wanted.argmax(1)), abs=1.5 / len(ids)),
    }


@pytest.mark.slow
def test_weights_shows_what_quantising_costs_without_calling_it_a_fault(smollm2):
    reports = [infer_prof.check(smollm2, weights=weights, prompt_tokens=64) for weights in (None, "q8_0", "q4_0")]
    assert [report.data["status"] for report in reports] == ["ok"] * 3
    plain, q8, q4 = (report.data["check"]["logits"]["kl_mean"] for report in reports)
    assert 0 < plain < q8 < q4 / 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tensor", "where"),
    [
        ("gemma4", "model.layers.4.post_per_layer_input_norm.weight", [4]),
        ("gemma4", "model.layers.0.layer_scalar", [0]),
        ("gemma4_moe", "model.layers.1.post_feedforward_layernorm_1.weight", [1]),
        ("llama", "model.layers.1.self_attn.k_proj.weight", [1]),
        ("llama", "model.embed_tokens.weight", ["embedding"]),
        ("llama", "model.norm.weight", ["head"]),
    ],
)
def test_a_planted_fault_is_found_in_its_own_stage_alone(name, tensor, where, tiny_folder, tmp_path):
    folder = change_tensors(copy_with(tiny_folder(name), tmp_path / "model"), lambda t: t | {tensor: t[tensor] * 1.1})
    faulty = replace(infer_prof.load(folder), _source=infer_prof.load(tiny_folder(name))._source)
    report = infer_prof.check(faulty, prompt_tokens=60)
    assert (report.data["status"], diverged(report)) == ("failed", where)


def test_a_value_that_is_not_finite_diverges_where_it_begins(tiny_llama, tmp_path):
    norm = "model.layers.1.post_attention_layernorm.weight"
    folder = change_tensors(copy_with(tiny_llama, tmp_path / "model"), lambda t: t[norm].fill_(float("nan")))
    report = infer_prof.check(folder, prompt_tokens=8)
    check = json.loads(json.dumps(report.data, allow_nan=False))["check"]
    assert (check["first_divergence"]["layer"], check["first_divergence"]["own_error"], check["logits"]) == (
        1,
        None,
        None,
    )


def test_the_command_names_the_layer_and_exits_with_1(tiny_gemma4, monkeypatch, capsys):
    assert main(["check", str(tiny_gemma4)]) == 0
    assert "They agree" in capsys.readouterr().out
    sound_open = TransformersSource.open

    def open_with_a_window_off_by_one(source):
        spec, checkpoint = sound_open(source)
        return spec.with_mixers(Attention, lambda i, x: {"window": x.window + 1} if i in (1, 3, 4) else {}), checkpoint

    monkeypatch.setattr(TransformersSource, "open", open_with_a_window_off_by_one)
    monkeypatch.setenv("COLUMNS", "80")
    assert main(["check", str(tiny_gemma4)]) == 1
    out = capsys.readouterr().out
    assert "The first to diverge is layer 1:" in out and "KV←L1" in out and max(map(len, out.splitlines())) <= 80

    assert main(["check", str(tiny_gemma4), "-p", str(tiny.WINDOW), "--json"]) == 0
    assert [notice["code"] for notice in json.loads(capsys.readouterr().out)["warnings"]] == ["within_window"]


def test_a_tolerance_of_one_s_own_and_a_model_without_a_tokenizer(tiny_llama, tmp_path):
    folder = copy_with(tiny_llama, tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    report = infer_prof.check(folder, prompt_tokens=20, tolerance=1e-5)
    assert diverged(report)[0] == 0 and report.data["check"]["prompt"] == "random"
    assert [notice["code"] for notice in report.data["warnings"]] == ["random_prompt"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": " "}, "prompt is empty"),
        ({"prompt": "a", "prompt_tokens": 3}, "Give one of them"),
        ({"prompt_tokens": 0}, "whole number from 1"),
        ({"prompt_tokens": 2049}, "from 1 to 2048"),
        ({"tolerance": 0}, "positive"),
        ({"weights": "q9"}, "weight type"),
    ],
)
def test_bad_input(options, message, tiny_llama):
    with pytest.raises(InferProfError, match=message):
        infer_prof.check(tiny_llama, **options)


def test_random_weights_and_too_long_a_prompt_are_refused(tiny_llama, tmp_path):
    with pytest.raises(InferProfError, match="needs real weights"):
        infer_prof.check(infer_prof.load(tiny_llama, random_weights=True))
    folder = copy_with(tiny_llama, tmp_path / "model", max_position_embeddings=10**6)
    with pytest.raises(InferProfError, match=r"GB of memory.*-p"):
        infer_prof.check(folder, prompt_tokens=10**6)


def test_without_torch_it_says_what_to_install(tiny_llama, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "torch" else find_spec(name))
    with pytest.raises(InferProfError, match=r"needs torch.*infer-prof\[torch\]"):
        infer_prof.check(tiny_llama)
