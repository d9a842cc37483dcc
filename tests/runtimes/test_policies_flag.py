"""`--kv` on `profile`, `bench` and `gemma`."""

import json

import infer_prof
import pytest
from infer_prof import InferProfError, Report, Scenario
from infer_prof.analysis import retest
from infer_prof.measure import plan
from infer_prof.measure.settings import Settings
from infer_prof.runtimes.prompts import Prompts
from support.command import command
from support.compare import random_ids
from support.kv_backends import TORCH, compressed, opened
from support.peers import require
from support.reports import message, prose
from support.runtimes import assert_laps_lie_in_their_passes, driven
from testbed.ollama import free_address

pytestmark = pytest.mark.usefixtures("probes")

SMALL = {"prompt_tokens": 8, "new_tokens": 3, "depth": 500, "repeat": 1, "warmup": 0, "threads": 1}


def held_bytes(run):
    return run["metrics"]["kv_bytes"]["median"]


@pytest.mark.parametrize(
    ("runtimes", "kv", "labels"),
    [
        (None, "snapkv:keep=0.5,0.25", ["native:kv=snapkv:keep=0.5", "native:kv=snapkv:keep=0.25"]),
        (["native", "torch:attn=eager"], ["quant", "QUANT"], ["native:kv=quant", "torch:attn=eager,kv=quant"]),
        (["native:kv=window", "native"], "quant", ["native:kv=window", "native:kv=quant"]),
        ("native:kv=quant:bits=2,weights=q8_0,residual=0", None, ["native:weights=q8_0,kv=quant:bits=2,residual=0"]),
        ("native:kv=quant,bits=8,4", None, ["native:kv=quant:bits=8", "native:kv=quant:bits=4"]),
        (["native", "llama.cpp"], "none", ["native:kv=none", "llama.cpp"]),
    ],
)
def test_each_runtime_runs_under_each_policy_and_its_label_says_so(tiny_llama, runtimes, kv, labels):
    specs = plan.make(Settings(tiny_llama, kv=kv), plan.specs_of(runtimes)).specs
    assert [spec.label for spec in specs] == labels
    assert plan.specs_of(labels) == specs


def test_a_finding_keeps_the_policy_when_it_changes_another_option():
    (spec,) = plan.specs_of("native:kv=random:keep=0.5,seed=1")
    run = {"runtime": "native", "runtime_options": spec.written}
    assert retest.runtime_of(run, weights="q4_0") == "native:weights=q4_0,kv=random:keep=0.5,seed=1"


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (("bench", "--kv", "snap"), "Did you mean snapkv?"),
        (("bench", "--kv", ""), "Unknown KV policy"),
        (("bench", "--kv", "quant:bits=3"), "bits"),
        (("bench", "-r", "native:kv=snapkv,pol=3"), "Did you mean pool?"),
        (("bench", "-r", "llama.cpp", "--kv", "quant"), "-r native:kv=quant -r llama.cpp"),
        (("profile", "-r", "ollama:model=m,kv=window"), "ollama can't run the KV policy window"),
        (("bench", "-r", "torch:kv=quant", "--torch-matrix"), "from --kv"),
        (("gemma", "--kv", "quant:bits=8,4"), "one KV policy"),
    ],
)
def test_what_cannot_be_done_is_refused(tiny_llama, monkeypatch, words, error):
    monkeypatch.setenv("OLLAMA_HOST", free_address())
    status, _, said = command(words[0], tiny_llama, *words[1:])
    assert (status, error in said) == (2, True), said


def test_a_policy_is_text(tiny_llama):
    with pytest.raises(InferProfError, match="is a str"):
        infer_prof.bench(tiny_llama, kv=0.25)
    with pytest.raises(InferProfError, match="Give kv= to bench"):
        Scenario("mine", kv="quant")


def test_bench_records_the_policy_and_what_its_cache_holds(tiny_llama, tmp_path):
    model = infer_prof.load(tiny_llama, threads=1)
    report = infer_prof.bench(model, kv=["none", "window:keep=0.2"], batch=2, **SMALL)
    plain, small = report.runs
    assert (plain["settings"]["kv"], small["settings"]["kv"]) == ("none", "window:keep=0.2")
    assert small["settings"]["kv_options"]["sinks"] == 4
    session = model.session(kv="window:keep=0.2")
    for count in (508, 1, 1):
        session.feed([1] * count)
    assert held_bytes(small) == 2 * session.kv_bytes < held_bytes(plain) / 3
    assert "native:kv=window:keep=0.2, KV cache" in prose(report)
    assert "KV policy (window:keep=0.2 against none)" in message(report, "unlike_settings")
    report.save(tmp_path / "run.zip")
    assert command("verify", tmp_path / "run.zip")[0] == 0


def test_profile_times_compression_as_kv_cache(tiny_llama, tmp_path):
    flags = ("-p", 8, "-n", 3, "-d", 500, "-t", 1, "--repeat", 1, "--warmup", 0)
    assert command("profile", tiny_llama, *flags, "--kv", "quant", "-o", tmp_path / "run.json")[0] == 0
    report = Report.load(tmp_path / "run.json")
    plain = infer_prof.profile(tiny_llama, **SMALL)

    def moved_bytes(each, phase, component):
        return next(row["bytes"] for row in each.components(phase) if row["component"] == component)

    assert moved_bytes(report, "prefill", "kv_cache") > moved_bytes(plain, "prefill", "kv_cache") + 500 * 3 * 2 * 256
    assert moved_bytes(report, "decode", "attention") < moved_bytes(plain, "decode", "attention") / 2
    assert "cache" not in {finding["code"] for finding in report.findings}


@pytest.mark.slow
def test_gemma_runs_the_engine_under_the_policy(tiny_gemma4, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", free_address())
    status, shown, _ = command("gemma", tiny_gemma4, "-p", 80, "-n", 2, "--repeat", 1, "--kv", "quant", "--json")
    assert (status, json.loads(shown)["runs"][0]["settings"]["kv"]) == (0, "quant")


@pytest.mark.slow
@pytest.mark.parametrize("text", ["snapkv:keep=0.4,window=16", "random:keep=0.4,recent=4"])
def test_torch_generates_a_batch_at_a_depth_as_its_backend_does_alone(tiny_gemma4, text):
    require("transformers")
    rows = [random_ids(120, seed=seed) for seed in range(2)]
    with driven(f"{TORCH},kv={text}", tiny_gemma4, p=5, d=115, n=12, b=2) as driver:
        prompts = Prompts([row[:115] for row in rows], [row[115:] for row in rows])
        sample, generated = driver.runtime._generator.generate(prompts, instrumented=True)
        assert driver.facts.kv_type == "f16"
    with opened(TORCH, tiny_gemma4) as backend:
        for row, ids in zip(rows, generated, strict=True):
            cache = compressed(backend, row, text)
            assert cache.generate(ids[:1], 11).ids == ids[1:]
    assert sample.figures["kv_bytes"] == 2 * cache.kv_bytes
    assert "unpacking" in sample.warnings["kv_unpacked"]
    assert_laps_lie_in_their_passes(sample)
    assert all((None, "kv_cache") in {lap[:2] for lap in laps} for laps in sample.laps)


def test_a_torch_setting_that_cannot_take_a_policy_is_skipped(tiny_llama):
    scenario = Scenario("static", generation={"cache_implementation": "static"}, setup=print)
    (run,) = infer_prof.bench(tiny_llama, scenario, kv="quant", **SMALL).runs
    assert (run["status"], run["label"]) == ("skipped", "torch:static,kv=quant")
    assert "can't run a KV policy with generation" in run["reason"]
