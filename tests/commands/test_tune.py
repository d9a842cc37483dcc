"""`tune`: its search and verdict on scripted times, which no real runtime gives on demand, and then real runtimes."""

import random
import shlex

import infer_prof
import pytest
from infer_prof import InferProfError, Interrupted, Report, host
from infer_prof.cli import parser
from infer_prof.commands.tune import run, space
from infer_prof.commands.tune.subject import Subject
from infer_prof.runtimes.protocol import Facts
from infer_prof.runtimes.worker import Failure
from support import runtimes, tiny
from support.bundles import places
from support.peers import require

pytestmark = pytest.mark.usefixtures("probes")

SMALL = {"prompt_tokens": 16, "new_tokens": 2}


@pytest.fixture
def scripted(monkeypatch, tiny_llama_gguf):
    """Tunes a llama.cpp on 8 cores whose request takes `seconds(threads, options)`, with 3% of noise."""
    monkeypatch.setattr(host, "usable_cpus", lambda: list(range(8)))
    monkeypatch.setattr(host, "_cores", lambda: (8, 8))
    monkeypatch.setattr(host, "cpu_quota", lambda: None)

    def tune(seconds, runtime="llama.cpp", seed=0, perplexity=None, model=tiny_llama_gguf, **settings):
        rng = random.Random(seed)

        class Scripted(Subject):
            def request(self):
                return seconds(self.workload.threads, self.spec.options) * rng.lognormvariate(0, 0.03)

            def call(self, *_):
                return perplexity(self.spec.options)

            def facts(self):
                own = self.spec.options
                used = {"batch_size": own.batch_size, "flash_attn": own.flash_attn is not False, "gpu_layers": 0}
                return Facts("1", "cpu", "f32", self.workload.threads, own.kv_type, settings=used), 1

        monkeypatch.setattr(run, "Subject", Scripted)
        return infer_prof.tune(model, runtime, **{"prompt_tokens": 1024} | settings)

    return tune


def uneven(threads, own):
    return (
        (1 + abs(threads - 6) / 4)
        * {128: 1, 32: 1.5}.get(own.batch_size, 1.3)
        * (1 if own.flash_attn is False else 1.2)
    )


@pytest.mark.slow
def test_it_finds_the_best_of_all_from_a_poor_start(scripted, tmp_path):
    report = scripted(uneven, "llama.cpp:batch_size=32", threads=1)
    tune = report.data["tune"]
    assert (tune["threads"], set(tune["runtime"].partition(":")[2].split(","))) == (
        6,
        {"batch_size=128", "flash_attn=off"},
    )
    speedups = [
        scripted(uneven, "llama.cpp:batch_size=32", seed, threads=1).data["tune"]["speedup"] for seed in range(20)
    ]
    assert sum(each["low"] < 2.25 * 1.5 * 1.2 < each["high"] for each in speedups) >= 19, "it is a 95% interval"
    assert len(tune["trials"]) < 4 * 4 * 2 / 2
    assert "-t 6 -b 2048 -ub 128 -fa off -ngl 0" in tune["command"]
    for ending in (".zip", ".html", ".md", ".csv", ".tex", ".trace.json"):
        report.save(tmp_path / f"run{ending}")
    assert places(tmp_path / "run.zip") == [] and Report.load(tmp_path / "run.zip").tables["trials"][0]["threads"] == 6


@pytest.mark.slow
def test_where_all_are_alike_it_seldom_claims_a_gain(scripted):
    tunes = [scripted(lambda *_: 1.0, seed=seed, prompt_tokens=32).data["tune"] for seed in range(40)]
    kept = [tune for tune in tunes if tune["speedup"] == {"value": 1, "low": 1, "high": 1}]
    assert len(kept) >= 39 and sum(tune["confirmation"] is not None for tune in kept) > 20
    assert {(tune["runtime"], tune["threads"]) for tune in kept} == {("llama.cpp", 8)}


def test_a_setting_that_changes_the_output_needs_a_limit_and_keeps_to_it(scripted):
    def seconds(_, own):
        return {"f16": 1, "q8_0": 0.7, "q4_0": 0.4}[own.kv_type]

    assert not any("kv_type" in trial["runtime"] for trial in scripted(seconds).data["tune"]["trials"])
    losses = {"f16": 10, "q8_0": 10.05, "q4_0": 11}
    tune = scripted(seconds, perplexity=lambda own: losses[own.kv_type], max_loss=1).data["tune"]
    assert "-ctk q8_0 -ctv q8_0" in tune["command"]
    assert tune["trials"][tune["confirmation"]["trial"]]["loss"] == pytest.approx(0.5)
    assert {trial["status"] for trial in tune["trials"] if "q4_0" in trial["runtime"]} == {"dropped"}


def test_the_cost_model_drops_threads_that_can_t_win(scripted, monkeypatch):
    monkeypatch.setattr(space, "_WORTH_A_PROBE_S", 0)
    tune = scripted(lambda *_: 1e-4).data["tune"]
    fewer = [trial for trial in tune["trials"] if trial["threads"] < 8]
    assert fewer and all(trial["status"] == "dropped" and "floor" in trial["reason"] for trial in fewer)


def test_it_survives_a_crash_and_keeps_its_trials_when_interrupted(scripted):
    def seconds(threads, own):
        if threads == 6:
            raise Failure("Its process died of SIGKILL.", crashed=True)
        if own.flash_attn is False:
            raise KeyboardInterrupt
        return 10 / threads

    with pytest.raises(Interrupted) as caught:
        scripted(seconds, threads=1)
    tune = caught.value.report.data["tune"]
    assert [trial["status"] for trial in tune["trials"][:4]] == ["ok", "ok", "failed", "ok"]
    assert (tune["threads"], tune["speedup"]["value"]) == (1, 1), "what is not confirmed is not advised"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"runtime": "openai:url=http://127.0.0.1:1"}, "use llama.cpp"),
        ({"runtime": "ollama", "max_loss": 1}, "no logits"),
        ({"random_weights": True, "max_loss": 1}, "no quality"),
        ({"seconds": 0}, "positive"),
        ({"runtime": "llama.cpp"}, "can't run as given"),
    ],
)
def test_bad_input_is_named(settings, words, tiny_llama):
    with pytest.raises(InferProfError, match=words):
        infer_prof.tune(tiny_llama, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["native", "llama.cpp", "torch:device=cpu"])
def test_a_real_runtime_s_perplexity_is_that_of_transformers(runtime, tiny_llama, tiny_llama_gguf):
    torch, text = require("torch"), "The quick brown fox jumps over the lazy dog."
    require("llama_cpp")
    ids = torch.tensor([infer_prof.load(tiny_llama).encode(text)[:12]])
    with runtimes.driven(runtime, tiny_llama_gguf if runtime == "llama.cpp" else tiny_llama) as driver, torch.no_grad():
        wanted = tiny.reference("llama")(ids, labels=ids).loss.exp().item()
        assert driver.runtime.perplexity(text, 12) == pytest.approx(wanted, rel=0.01)


@pytest.mark.slow
def test_the_native_engine_s_line_is_a_command(tiny_llama):
    tune = infer_prof.tune(tiny_llama, seconds=1, threads=1, max_loss=50, **SMALL).data["tune"]
    name, flags = parser.parse(shlex.split(tune["command"])[1:])
    assert (name, flags["runtimes"], flags["threads"]) == ("bench", [tune["runtime"]], [tune["threads"]])
    assert len(tune["trials"]) >= 2 and tune["trials"][0]["loss"] == 0
