"""`profile`, `bench`, `gemma` and `machine` on the real engine, and beside real peers."""

import gc
import os
import shutil

import infer_prof
import pytest
from infer_prof import InferProfError, _core
from infer_prof.measure import ceilings
from infer_prof.record.schema import COMPONENTS
from support import tiny
from support.peers import require
from support.reports import codes, page, prose, widest
from testbed.ollama import free_address

SMALL = {"prompt_tokens": 24, "new_tokens": 4, "repeat": 2}


@pytest.fixture(autouse=True)
def _no_ollama(request, monkeypatch):
    if "ollama" not in request.fixturenames:
        monkeypatch.setenv("OLLAMA_HOST", free_address())


@pytest.fixture(scope="module")
def model(tiny_gemma4):
    return infer_prof.load(tiny_gemma4, threads=2)


def row(report, component, phase="decode"):
    return {each["run"]: each for each in report.components(phase) if each["component"] == component}


@pytest.mark.slow
def test_spans_add_up_to_the_wall_time_and_events_to_the_spans(model):
    report = infer_prof.profile(model, **SMALL)
    (run,) = report.runs
    for name, phase in run["phases"].items():
        assert sum(span["seconds"] for span in phase["spans"]) == pytest.approx(phase["seconds"])
        assert all(min(span["samples"]) >= 0 and len(span["samples"]) == 2 for span in phase["spans"])
        assert (
            {"embedding", "ple", "qkv_proj", "attention", "lm_head"}
            < {row["component"] for row in report.components(name)}
            <= set(COMPONENTS)
        )
        assert phase["lap_overhead"] == pytest.approx(phase["laps"] * run["lap_s"] / phase["seconds"])
    repeat = run["events_repeat"]
    named_s = sum(span["samples"][repeat] for span in run["phases"]["decode"]["spans"] if span["component"] != "other")
    assert sum(event["duration"] for event in run["events"] if event["token"]) / 3 == pytest.approx(named_s, rel=1e-3)
    arrivals_s = [0.0, *run["instrumented"][repeat]["arrivals_s"]]
    for event in run["events"]:
        assert arrivals_s[event["token"]] - 1e-8 <= event["start"] <= arrivals_s[event["token"] + 1] - event["duration"]


def test_the_report_says_what_ran_where(model):
    report = infer_prof.profile(model, **SMALL)
    settings = report.runs[0]["settings"]
    assert (settings["device"], settings["weights"], settings["threads_used"]) == ("cpu", "f32", 2)
    assert (report.data["software"]["commit"], report.machine["isa"]) == (_core.COMMIT, settings["isa"])
    assert report.machine["read_gb_s"] > 0 < report.machine["f32_gflop_s"]
    assert any(layer["kv_source"] is not None for layer in report.model["layers"])
    assert report.runs[0]["cold_ttft_s"] is None, "nobody knows what a caller's model has done before"


@pytest.mark.slow
def test_flops_are_those_of_the_shapes(tiny_llama):
    config = tiny.reference("llama").config
    report = infer_prof.profile(tiny_llama, batch=[1, 3], **SMALL)
    weights = config.num_hidden_layers * config.hidden_size * config.intermediate_size
    alone, batched = row(report, "ffn_down").values()
    assert (alone["flops"], batched["flops"]) == (2 * weights, 3 * 2 * weights)
    assert 4 * weights <= batched["bytes"] < 1.1 * 4 * weights, "a batch reads the weights once"


@pytest.mark.slow
def test_depth_fills_the_cache_but_is_not_timed(tiny_llama):
    report = infer_prof.profile(tiny_llama, depth=[0, 200], **SMALL)
    assert [run["prompt_tokens"] for run in report.runs] == [24, 24]
    matmul, attention = row(report, "ffn_down", "prefill"), row(report, "attention")
    assert matmul[0]["flops"] == matmul[1]["flops"]
    assert attention[1]["flops"] / attention[0]["flops"] == pytest.approx(226 / 26, rel=0.01)


def test_a_users_prompt_is_timed_at_its_own_length(model):
    report = infer_prof.bench(model, prompt="one two three", repeat=1)
    assert (
        report.runs[0]["prompt_tokens"]
        == report.runs[0]["settings"]["prompt_tokens"]
        == len(model.encode("one two three"))
    )


def test_a_callers_model_keeps_its_threads(model):
    report = infer_prof.bench(model, threads=[2, 1], **SMALL)
    assert ([run["settings"]["threads_used"] for run in report.runs], model.threads) == ([2, 1], 2)
    with pytest.raises(InferProfError, match="loaded already"):
        infer_prof.bench(model, weights="q8_0")


def test_too_long_a_context_is_an_error_alone_and_one_skipped_run_in_a_sweep(model):
    with pytest.raises(InferProfError, match="Lower -d, -p or -n"):
        infer_prof.bench(model, prompt_tokens=100_000)
    report = infer_prof.bench(model, prompt_tokens=[100_000, 8], repeat=1)
    assert [run["status"] for run in report.runs] == ["skipped", "ok"]


def test_the_default_prompt_shrinks_to_fit_the_context(model):
    depth = model._spec.context_length - 20
    assert infer_prof.bench(model, depth=depth, new_tokens=2, repeat=1, warmup=0).runs[0]["prompt_tokens"] == 19


@pytest.mark.slow
def test_weight_types_side_by_side(tiny_llama):
    report = infer_prof.profile(tiny_llama, ["native", "native:weights=q8_0"], **SMALL)
    assert report.data["comparisons"][0]["unlike"] == ["weights (q8_0 against f32)"]
    plain, quantised = row(report, "ffn_down").values()
    assert quantised["bytes"] / plain["bytes"] == pytest.approx(34 / 128, rel=0.05)
    assert report.runs[0]["cold_ttft_s"] == report.runs[0]["warmups"][0]["arrivals_s"][0]


@pytest.mark.slow
@pytest.mark.usefixtures("probes")
def test_three_runtimes_in_one_table(tiny_llama, tiny_llama_gguf):
    require("llama_cpp")
    report = infer_prof.profile(
        tiny_llama, ["native", "torch:device=cpu", f"llama.cpp:model={tiny_llama_gguf}"], **SMALL
    )
    assert [(run["status"], run["prompt_tokens"], run["new_tokens"]) for run in report.runs] == [("ok", 24, 4)] * 3
    assert list(row(report, "attention")) == [0, 1, 2]
    assert "component native torch:device=cpu llama.cpp" in prose(report)
    assert widest(page(report)) <= 80


@pytest.mark.slow
@pytest.mark.usefixtures("probes")
def test_gemma_shows_all_its_sections_in_80_columns(tiny_gemma4):
    report = infer_prof.gemma(tiny_gemma4, **SMALL)
    shown = page(report)
    assert widest(shown) <= 80
    assert "…" not in shown
    for words in (
        *("cold first token", "peak memory", "TPOT", "Prefill by component", "Decode by component", "sliding", "KV←L"),
        *("Embedding and scale", "RMSNorm", "Q projection", "K projection", "QK-norm", "V-norm", "Sliding RoPE on Q"),
        *("Sliding RoPE on K", "Partial global RoPE", "GQA", "FFN gate", "Whole FFN", "PLE", "Layer scalar"),
        *("KV sharing in", "The capital of France is", "queries/s", "Ollama is not reachable", "pull gemma4:e2b"),
        *("The bottleneck is", "timed spans cost"),
    ):
        assert words in prose(report)
    assert report.data["status"] == "ok"


@pytest.mark.slow
@pytest.mark.usefixtures("probes")
def test_gemma_frees_its_model_before_the_probes_take_their_memory(tiny_gemma4, monkeypatch):
    def models():
        return sum(type(each) is infer_prof.Model for each in gc.get_objects())

    gc.collect()
    before, counts, probe = models(), [], ceilings.probe
    monkeypatch.setattr(ceilings, "probe", lambda *args: (counts.append(models()), probe(*args)))
    infer_prof.gemma(tiny_gemma4, **SMALL)
    assert set(counts) == {before}


@pytest.mark.slow
@pytest.mark.usefixtures("probes")
def test_the_prediction_is_that_of_transformers(tiny_gemma4, model):
    torch = require("torch")
    with torch.no_grad():
        logits = tiny.reference("gemma4")(torch.tensor([model.encode("one two")])).logits[0, -1]
    expected = logits.softmax(-1).topk(5)
    prediction = infer_prof.gemma(model, prompt="one two", **SMALL).data["prediction"]
    assert [each["id"] for each in prediction["top"]] == expected.indices.tolist()
    assert [each["probability"] for each in prediction["top"]] == pytest.approx(expected.values.tolist(), rel=0.01)
    assert prediction["continuation"] == model.decode(model.generate(model.encode("one two"), 12), skip_special=True)


@pytest.mark.slow
def test_kv_sharing_saves_the_shared_layers_keys_and_values(model):
    report = infer_prof.gemma(model, prompt_tokens=2, new_tokens=2, repeat=1)
    widths = [
        layer["kv_heads"] * layer["head_dim"] for layer in report.model["layers"] if layer["kv_source"] is not None
    ]
    sharing = report.data["kv_sharing"]
    assert (sharing["layers"], sharing["cache_bytes"]) == (len(widths), 3 * sum(widths) * 2 * 2)
    assert sharing["weight_bytes"] == pytest.approx(2 * sum(widths) * report.model["hidden_size"] * 4, rel=0.02)


@pytest.mark.slow
@pytest.mark.usefixtures("probes")
def test_random_weights_are_labelled_and_predict_nothing(tiny_gemma4):
    report = infer_prof.gemma(tiny_gemma4, random_weights=True, **SMALL)
    prediction = report.data["prediction"]
    assert (report.model["random_weights"], prediction["top"], prediction["continuation"]) == (True, None, None)
    assert prediction["latency_s"] > prediction["layer_mean_s"] > 0
    assert "random weights" in prose(report)


@pytest.mark.slow
@pytest.mark.parametrize("has_weights", [True, False])
def test_the_default_model_is_random_unless_its_weights_are_here(tiny_gemma4, tmp_path, monkeypatch, has_weights):
    shutil.copy(tiny_gemma4 / "config.json", tmp_path)
    monkeypatch.setattr("infer_prof.commands.gemma.run.E2B", str(tiny_gemma4 if has_weights else tmp_path))
    report = infer_prof.gemma(**SMALL)
    assert (report.model["random_weights"], report.data["prediction"]["top"] is None) == (not has_weights,) * 2
    assert ("random tokens:" in prose(report)) == (not has_weights)
    if not has_weights:
        with pytest.raises(InferProfError, match="has no weights"):
            infer_prof.gemma(tmp_path)


@pytest.mark.slow
def test_another_family_shows_only_its_own_parts(tiny_llama):
    shown = page(infer_prof.gemma(tiny_llama, **SMALL))
    assert "Whole FFN" in shown
    assert not [words for words in ("PLE", "V-norm", "KV sharing", "Sliding", "Partial") if words in shown]


@pytest.mark.slow
@pytest.mark.usefixtures("probes")
def test_gemma_shows_torchs_answer_when_asked(tiny_gemma4):
    report = infer_prof.gemma(tiny_gemma4, "torch:device=cpu", **SMALL)
    assert report.runs[1]["answer"]["text"] == report.data["prediction"]["continuation"]
    assert "Speed against native" in page(report)


@pytest.mark.slow
def test_gemma_finds_ollamas_gemma(tiny_gemma4, tiny_gemma4_gguf, ollama):
    assert os.environ["OLLAMA_HOST"] == ollama.host
    ollama.create("gemma4:e2b", tiny_gemma4_gguf)
    try:
        report = infer_prof.gemma(tiny_gemma4, **SMALL)
    finally:
        ollama.run("rm", "gemma4:e2b")
    theirs = report.runs[1]
    assert (theirs["label"], theirs["status"]) == ("ollama:model=gemma4:e2b", "ok"), theirs["reason"]
    assert theirs["answer"]["text"]
    assert "has gemma4:e2b" in prose(report)
    assert "Speed against native" in page(report)


@pytest.mark.slow
def test_machine_measures_each_thread_count():
    report = infer_prof.machine(threads=[2, 1])
    assert [each["threads"] for each in report.machine["ceilings"]] == [2, 1]
    memory = report.machine["ceilings"][0]["read"][-1]
    assert memory["working_set_bytes"] > 4 * max(report.machine["cache_bytes"].values(), default=0)
    assert report.machine["read_gb_s"] == max(memory["samples"]) / 1e9
    assert "main memory" in page(report)
    assert codes(report) <= {"oversubscribed"}
