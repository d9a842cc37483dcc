"""Predictions against paper and against the engine's own counts, and commands against a real shell."""

import getpass
import json
import shlex
import subprocess
from pathlib import Path

import infer_prof
import pytest
from infer_prof import Report, _core, defaults
from infer_prof.analysis import findings, forecasts, retest, summary
from infer_prof.measure import hardware
from infer_prof.runtimes import worker
from support.command import command
from support.reports import message, page
from support.scripted import scripted

pytestmark = pytest.mark.usefixtures("probes")

GB = 10**9
CONFIG = {
    "model_type": "llama",
    **{"hidden_size": 256, "intermediate_size": 512, "vocab_size": 512, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048, "dtype": "bfloat16"},
}


@pytest.fixture
def model(tmp_path, monkeypatch, probes):
    """A name that a shell would stumble over, on a machine of two cores with every number format."""
    describe, peaks = hardware.describe, {"f32": 100e9, "bf16": 100e9, "int8": 400e9, "int6": 800e9}
    two_cores = {"cores": 2, "usable_cpus": 2, "cpu_quota": None}
    monkeypatch.setattr(hardware, "describe", lambda threads: describe(threads) | two_cores)
    monkeypatch.setattr(
        _core, "peak_flops", lambda threads, *_: {kind: ("", [threads * peaks[kind]]) for kind in peaks}
    )
    folder = tmp_path / "it's a $model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


def profile(model, **settings):
    small = {"prompt_tokens": 8, "new_tokens": 3, "repeat": 1, "warmup": 0, "threads": 1, "random_weights": True}
    return infer_prof.profile(model, **small | settings)


def at_half_efficiency(report, attention_s):
    """The real work, with times that owe nothing to this machine."""
    for phase in report.runs[0]["phases"].values():
        for span in phase["spans"]:
            span["samples"] = [attention_s if span["component"] == "attention" else 2 * (span["floor_s"] or 0)]
        phase["samples"] = [sum(span["samples"][0] for span in phase["spans"])]
    summary.summarise(report.data)
    findings.add(report.data)
    return report


def words_of(line):
    return subprocess.check_output(f"printf '%s\\n' {line}", shell=True, text=True).splitlines()


def of_code(report, code):
    return [finding for finding in report.findings if finding["code"] == code]


@pytest.mark.slow
def test_every_command_runs_and_changes_what_its_finding_says(model, tmp_path):
    report = at_half_efficiency(profile(model, depth=248), attention_s=2e-5)
    changed = []
    for finding in report.findings[:-2]:
        words = words_of(finding["command"])
        assert command(*words[1:], "--repeat", 1, "--warmup", 0, "-o", tmp_path / "test.json")[0] == 0
        before, after = (run["settings"] for run in Report.load(tmp_path / "test.json").runs)
        assert (before.pop("kv", "none"), before.pop("kv_options", {})) == ("none", {})
        assert before == report.runs[0]["settings"]
        changed += [
            (finding["code"], after[key]) for key in ("weights", "threads", "kv") if after.get(key) != before.get(key)
        ]
        assert "Predicted" in finding["message"]
        assert f"    {finding['command']}" in page(report).splitlines()
    assert changed == [("threads", 2), ("weights", "q8_0"), ("weights", "q4_k_m"), ("cache", "snapkv:keep=0.25")]
    measures = [words_of(finding["message"].rpartition(": ")[2])[1:] for finding in report.findings[1:-2]]
    assert measures == [
        ["check", str(model), "--weights", "q8_0"],
        ["check", str(model), "--weights", "q4_k_m"],
        ["kv", str(model), "--kv", "snapkv:keep=0.25"],
    ]
    rerun = f"infer-prof profile {shlex.quote(str(model))} -r native -r torch -p 8 -n 3 -d 248 -t 1 --random-weights"
    assert [words_of(finding["command"]) for finding in report.findings[-2:]] == [shlex.split(rerun)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("hidden_size", [256, 192])
@pytest.mark.parametrize("file_type", defaults.SMALLER_WEIGHT_TYPES)
def test_predicted_weight_bytes_are_those_that_the_engine_then_reads(model, file_type, hidden_size):
    (model / "config.json").write_text(json.dumps(CONFIG | {"hidden_size": hidden_size, "head_dim": 64}))
    report = profile(model, batch=2)
    predicted = forecasts.converted_bytes(report.runs[0], file_type)
    spans = profile(model, batch=2, weights=file_type).runs[0]["phases"]["decode"]["spans"]
    real = {(span["layer"], span["component"]): span for span in spans}
    assert len(predicted) == 2 * 4 + 1
    for key, (_, size_bytes, kind) in predicted.items():
        assert size_bytes == pytest.approx(real[key]["bytes"] - real[key]["activation_bytes"], rel=0.01)
        assert list(real[key]["flops_by_kind"]) == [kind]


def test_quantised_weights_promise_no_faster_prefill_on_amx(model):
    report = at_half_efficiency(profile(model, prompt_tokens=256), attention_s=0.0)
    run, ceilings = report.runs[0], report.machine["ceilings"][0]

    def speedup(isa):
        run["settings"]["isa"] = isa
        return run["phases"]["prefill"]["seconds"] / forecasts.with_weights(run, "prefill", "q8_0", ceilings)

    assert speedup("avx2") > 2
    assert speedup("amx") == pytest.approx(1, abs=0.1)


@pytest.mark.slow
def test_a_screened_head_is_predicted_to_stay_as_it_is(smollm2, probes):
    def head_bytes(report):
        (span,) = (span for span in report.runs[0]["phases"]["decode"]["spans"] if span["component"] == "lm_head")
        return span["bytes"] - span["activation_bytes"]

    settings = {"prompt": "The capital of France is", "random_weights": False, "prompt_tokens": None}
    report = profile(smollm2, **settings)
    _, predicted, _ = forecasts.converted_bytes(report.runs[0], "q8_0")[None, "lm_head"]
    assert predicted == pytest.approx(head_bytes(profile(smollm2, weights="q8_0", **settings)), rel=0.15)
    assert head_bytes(report) < 49152 * 576


def test_twice_the_ceilings_predict_half_the_time_of_the_products(model):
    report = at_half_efficiency(profile(model), attention_s=0.0)
    (finding,) = of_code(report, "threads")
    rows = report.components(finding["phase"])
    products_s = sum(row["seconds"] for row in rows if row["component"].startswith(("qkv", "o_", "ffn", "lm_")))
    assert finding["at_stake_s"] == pytest.approx(products_s / 2)


def test_nothing_is_offered_that_is_in_use(model):
    report = at_half_efficiency(profile(model, weights="q4_0", threads=2), attention_s=0.0)
    assert [finding["code"] for finding in report.findings] == ["bound", "bound"]
    assert report.findings[0]["command"].endswith("--weights q4_0 --random-weights --repeat 20")


@pytest.mark.parametrize(("window", "speedups"), [(None, [pytest.approx(403.5 / 103.5, rel=1e-3)]), (200, [])])
def test_the_cache_finding_predicts_a_policy_which_leaves_sliding_layers(model, window, speedups):
    (model / "config.json").write_text(json.dumps(CONFIG | {"model_type": "mistral", "sliding_window": window}))
    report = at_half_efficiency(profile(model, depth=392, new_tokens=7), attention_s=10.0)
    assert [finding["prediction"]["speedup"] for finding in of_code(report, "cache")] == speedups


def test_a_sliding_window_caps_what_a_smaller_cache_saves():
    spans = [{"layer": layer, "component": "attention", "seconds": 1.0} for layer in range(3)]
    layers = [{"window": None}, {"window": 100}, {"window": 500}]
    after_s = forecasts.with_context({"seconds": 5.0, "spans": spans}, {"layers": layers}, 1000, 250)
    assert after_s == pytest.approx(2 + 0.25 + 1 + 0.5)


@pytest.mark.slow
def test_the_bound_names_what_is_furthest_above_its_floor_and_a_faster_runtime_is_offered(probes):
    laps = ((0, "ffn_down", 0.6, 2 * GB, 5 * GB, 0, "f32"), (0, "o_proj", 0.4, 2 * GB, 1 * GB, 0, "f32"))
    runtimes = [
        scripted(f"scripted:n={tpot_s}", in_process=True, laps=laps, tpot_s=tpot_s, ttft_s=(8.0,))
        for tpot_s in (0.8, 0.9, 0.64)
    ]
    report = infer_prof.profile(runtimes=runtimes, prompt_tokens=8, new_tokens=3, repeat=2, warmup=0, threads=1)
    (faster,) = of_code(report, "runtime")
    assert (faster["phase"], faster["prediction"]["speedup"]) == ("decode", pytest.approx(1.25))
    assert "-r scripted:n=0.8 -r scripted:n=0.64" in faster["command"]
    decode = of_code(report, "bound")[1]
    assert "bound by reading weights and KV, and reaches 60%" in decode["message"]
    assert "floors: o_proj (300 ms), ffn_down (100 ms)" in decode["message"]
    assert (decode["at_stake_s"], decode["prediction"]["is_limit"]) == (pytest.approx(0.4), True)


def test_without_floors_nothing_is_predicted(probes):
    runtime = scripted("a", in_process=True, device="cuda", laps=((0, "ffn_down", 1.0, GB, GB, 0, "f32"),))
    report = infer_prof.profile(runtimes=runtime, new_tokens=1, repeat=1, threads=1)
    assert [(finding["phase"], finding["prediction"]) for finding in report.findings] == [("prefill", None)]


def test_a_shell_restores_what_was_scrubbed_from_a_path():
    run = {"settings": {"prompt_tokens": 1, "new_tokens": 16, "depth": 0, "batch": 1, "threads": 1}}
    data = {"settings": {"model": "/srv/USER/a b", "weights": None, "random_weights": False}}
    words = words_of(retest.line("bench", data, run, ["native:model=~/m,weights=f32"]))
    assert words[2:5] == [f"/srv/{getpass.getuser()}/a b", "-r", f"native:model={Path.home()}/m,weights=f32"]
    run = {"runtime": "native", "runtime_options": {"weights": "f32", "model": "a,b"}}
    assert retest.runtime_of(run, weights="q8_0") == "native:weights=q8_0,model=a,b"


@pytest.mark.parametrize(("repeat", "is_warned"), [(2, True), (3, False)])
def test_too_few_repeats_draw_a_warning(repeat, is_warned):
    report = infer_prof.bench(runtimes=scripted("a", in_process=True), repeat=repeat)
    assert ("Use --repeat 5" in message(report, "few_samples")) == is_warned


@pytest.mark.skipif(not Path("/proc/vmstat").exists(), reason="Only Linux counts swapping.")
@pytest.mark.parametrize(("pages", "is_warned"), [(5000, True), (5, False)])
def test_swapping_draws_a_warning(monkeypatch, pages, is_warned):
    class Counters:
        total = 10**6

        def read_text(self):
            self.total += pages
            return f"pgpgin {100 * self.total}\npswpin {self.total}\npswpout 7\n"

    assert "swapped_bytes" in worker._swapped()
    monkeypatch.setattr(worker, "_VMSTAT", Counters())
    report = infer_prof.bench(runtimes=scripted("a", in_process=True), repeat=3)
    assert ("memory is short" in message(report, "swapping")) == is_warned
