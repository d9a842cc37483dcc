"""The `kv` experiment: its figures against transformers, its faults, and resuming."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import infer_prof
import numpy as np
import pytest
from infer_prof import InferProfError, Interrupted, Report
from infer_prof.commands.kv import config, sampler, schedule, tasks
from infer_prof.commands.kv.backends.protocol import Context
from infer_prof.models import resolve
from support import tiny
from support.command import command
from support.kv_backends import outcomes
from support.peers import require
from support.reports import codes, message, page, prose, widest

# Far shorter than the built-in text, which every run would tokenise.
DATA = str(Path(__file__).parents[3] / "LICENSE")
TEXT = "perplexity:length=96,scored=40"
NEEDLE = "needle:length=256,depth=0,50"
SMALL = {"kv": "window:keep=0.5", "tasks": TEXT, "data": DATA, "samples": 3, "new_tokens": 4, "threads": 1}


@pytest.fixture(autouse=True)
def journals(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/infer-prof/kv"


def results(report, task=None):
    return {each["policy"]: each for each in report.data["kv"]["results"] if task in (None, each["task"])}


def samples_of(folder, task, count):
    (task,) = tasks.sweep(task, DATA, count)
    prompter = tasks.Prompter.of(resolve(folder))
    return [task.sample(prompter, 42, index) for index in range(task.count)]


def log_probabilities(model, ids, visible=None):
    torch = require("torch")
    mask = None if visible is None else torch.where(torch.tensor(visible), 0.0, -1e30)[None, None]
    with torch.no_grad():
        return model(torch.tensor([ids]), attention_mask=mask).logits[0].double().log_softmax(-1).numpy()


def test_perplexity_kl_and_agreement_match_transformers(tiny_llama):
    """More tokens are scored than one piece holds. The window's oracle is an attention mask."""
    task, window = "perplexity:length=96,scored=150", "window:keep=0.25,trim=false"
    report = infer_prof.kv(tiny_llama, kv=window, tasks=task, data=DATA, samples=2, new_tokens=3, threads=1)
    model, exact, masked, wanted, context_nll = tiny.reference("llama"), [], [], [], []
    for sample in samples_of(tiny_llama, task, 2):
        ids = sample.context + sample.continuation
        visible = np.tri(len(ids), dtype=bool)
        visible[96:, 4 : 96 - 20] = False
        whole = log_probabilities(model, ids)
        context_nll += list(-whole[range(95), ids[1:96]])
        exact += list(whole[96:-1])
        masked += list(log_probabilities(model, ids, visible)[96:-1])
        wanted += ids[97:]
    exact, masked = np.array(exact), np.array(masked)
    none, cut = results(report).values()
    assert none["quality"]["value"] == pytest.approx(np.exp(-exact[range(300), wanted].mean()), rel=3e-4)
    assert cut["quality"]["value"] == pytest.approx(np.exp(-masked[range(300), wanted].mean()), rel=3e-4)
    assert cut["kl"]["value"] == pytest.approx((np.exp(exact) * (exact - masked)).sum(1).mean(), rel=1e-3)
    assert cut["top1_agreement"]["value"] == pytest.approx((exact.argmax(1) == masked.argmax(1)).mean(), abs=0.011)
    assert (none["kl"]["value"], none["top1_agreement"]["value"]) == (0, 1)
    control = report.data["kv"]["tasks"][0]["prefill_perplexity"]["value"]
    assert control == pytest.approx(np.exp(np.mean(context_nll)), rel=3e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["multi_turn", "multi_request", "needle:depth=50,question=inside"])
def test_a_reply_follows_the_right_history(tiny_llama, name):
    """The oracle generates from the whole prompt, with no cache shared."""
    task = name + ("," if ":" in name else ":") + "length=400"
    model = infer_prof.load(tiny_llama, threads=1)
    report = infer_prof.kv(model, kv="none", tasks=task, samples=1)
    (sample,), (trial,) = samples_of(tiny_llama, task, 1), report.data["kv"]["trials"]
    history = list(sample.context)
    for turn, reply, request in zip(
        sample.turns, trial["measures"]["replies"], trial["measures"]["requests"], strict=True
    ):
        ids = model.generate(history + turn.question, 20)
        assert (reply["output"], len(request["arrivals_s"])) == (model.decode(ids, skip_special=True), len(ids))
        history += turn.question + turn.gold if name == "multi_turn" else []
    assert ("question is compressed too" in prose(report)) == ("inside" in name)


@pytest.mark.slow
def test_a_real_model_finds_a_needle_unless_it_was_evicted(smollm2):
    task = "needle:length=200,depth=25"
    report = infer_prof.kv(smollm2, kv=["window:keep=0.25", "quant:bits=8"], tasks=task, samples=1, threads=1)
    assert [result["quality"]["value"] for result in results(report).values()] == [1, 0, 1]
    assert report.data["kv"]["choices"][0]["policy"] == "quant:bits=8"


@pytest.mark.slow
def test_the_command_gives_every_format_and_a_bundle_that_verifies(tiny_gemma4, tmp_path):
    outputs = [item for ending in ("zip", "md", "csv", "tex", "html") for item in ("-o", tmp_path / f"run.{ending}")]
    work = ["--kv", "snapkv:keep=0.5,0.25,window=8", "spg", "--task", TEXT, "--task", NEEDLE, "--samples", 1]
    status, _, err = command("kv", tiny_gemma4, *work, "--data", DATA, "--seeds", 2, "-t", 1, *outputs)
    assert (status, "Sample 6 of 6" in err, " left" in err) == (0, True, True)
    report = Report.load(tmp_path / "run.zip")
    assert command("verify", tmp_path / "run.zip")[0] == 0
    assert widest(page(report)) <= 80
    assert f"none scores 0 on {NEEDLE}" in prose(report)

    # Of three owners, two slide over 24 tokens with 2 heads of 32, and one is full with 2 heads of 64.
    cache = results(report, NEEDLE)["snapkv:keep=0.25,window=8"]["compressed"]
    assert cache["ratio"]["mean"] * cache["held_bytes"]["mean"] == pytest.approx(2 * 24 * 256 + 256 * 512)
    assert cache["shares"] == {"16": 0.25, "8": 0, "4": 0, "2": 0}
    table = require("pandas").read_csv(tmp_path / "run.csv")
    rows = table.query("table == 'kv.results' and task == @TEXT and item == 'spg' and measure == 'quality.value'")
    assert rows["value"].tolist() == pytest.approx([results(report, TEXT)["spg"]["quality"]["value"]])
    assert "Needle by length and depth" in (tmp_path / "run.html").read_text()


@pytest.mark.slow
def test_torch_gives_the_same_figures(tiny_llama):
    settings = SMALL | {"kv": ["snapkv:keep=0.5,window=8", "quant:bits=8"], "samples": 2}
    ours, theirs = (infer_prof.kv(tiny_llama, runtime=name, **settings) for name in ("native", "torch:dtype=f32"))
    for policy, result in results(theirs).items():
        assert result["quality"]["value"] == pytest.approx(results(ours)[policy]["quality"]["value"], rel=2e-3)
    assert "unpack" in prose(theirs)


@pytest.mark.slow
def test_the_defaults_fit_a_short_context_without_a_chat_template(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "short")
    for name, change in (("config", {"max_position_embeddings": 160}), ("tokenizer_config", {"chat_template": None})):
        (folder / f"{name}.json").write_text(json.dumps(json.loads((folder / f"{name}.json").read_text()) | change))
    report = infer_prof.kv(folder, samples=1, threads=1)
    assert report.data["status"] == "ok"
    assert len(results(report, "perplexity:length=80,scored=40")) == 6
    assert "multi_turn:length=80 was left out" in message(report, "task_left_out")


@pytest.mark.slow
def test_a_sample_depends_on_no_other_policy_task_or_seed(tiny_llama):
    alone = infer_prof.kv(tiny_llama, **SMALL | {"kv": "random:keep=0.5,recent=8", "seed": 43})
    among = SMALL | {"kv": ["spg", "random:keep=0.5,recent=8"], "tasks": [NEEDLE, TEXT], "seeds": 2}
    others = outcomes(infer_prof.kv(tiny_llama, **among).data["kv"]["trials"])
    trials = outcomes(alone.data["kv"]["trials"])
    assert all(trial in others for trial in trials)
    assert len({trial["measures"]["fingerprints"][0]["positions_sha256"] for trial in trials[1::2]}) == 3


def test_each_policy_has_the_same_mean_place_and_tasks_advance_together():
    policies = config.policies_of(None)
    orders = [sampler.in_turn(policies, number) for number in range(4)]
    assert {sum(order.index(policy) for order in orders) for policy in policies} == {2 * (len(policies) - 1)}
    keys = [sampler.Key(task, 0, index) for task, count in (("a", 8), ("b", 2)) for index in range(count)]
    assert sorted(key.task for key in schedule.mixed(keys)[:5]) == list("aaaab")


def test_an_error_is_recorded_and_resuming_runs_only_that_sample_again(tiny_llama, tmp_path, monkeypatch):
    compress, calls = Context.compress, []

    def fail_once(context, policy):
        calls.append(policy.name)
        if policy.name == "window" and calls.count("window") == 2:
            raise MemoryError("no room")
        return compress(context, policy)

    monkeypatch.setattr(Context, "compress", fail_once)
    report = infer_prof.kv(tiny_llama, **SMALL, max_loss=1000)
    assert (report.data["status"], report.data["kv"]["tasks"][0]["failed"]) == ("failed", 1)
    assert [result["samples"] for result in results(report).values()] == [3, 2]
    assert "MemoryError: no room" in message(report, "sample_failed")
    assert report.data["kv"]["choices"][0]["policy"] == "none"
    report.save(tmp_path / "run.zip")
    assert infer_prof.verify(tmp_path / "run.zip").data["status"] == "ok"
    assert (infer_prof.kv(tiny_llama, **SMALL, resume=True).data["status"], calls.count("window")) == ("ok", 4)


def test_logits_that_are_not_finite_are_no_score():
    class Overflowing:
        def feed_all(self, ids):
            return np.full((len(ids), 4), np.inf, np.float32)

    with pytest.raises(InferProfError, match="not finite"):
        sampler.score_text(Overflowing(), [1, 2], io.BytesIO(), is_reference=True)


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="it sends SIGKILL")
def test_a_killed_run_resumes_to_the_same_results(tiny_llama, journals):
    settings = SMALL | {"kv": ["spg", "random:keep=0.5"], "tasks": [TEXT, NEEDLE], "samples": 2}
    script = (
        "import infer_prof, os\n"
        "kill = lambda step: 'Sample 5' in step and os.kill(os.getpid(), 9)\n"
        f"infer_prof.kv({str(tiny_llama)!r}, **{settings}, progress=kill)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -signal.SIGKILL
    (journal,) = journals.iterdir()
    journal.write_bytes(journal.read_bytes()[:-100] + bytes(50))

    with pytest.raises(InferProfError, match="differs from this one in: policies, seed\\. "):
        infer_prof.kv(tiny_llama, **settings | {"kv": "spg", "seed": 1}, resume=True)
    unbroken, steps = infer_prof.kv(tiny_llama, **settings), []
    resumed = infer_prof.kv(tiny_llama, **settings, resume=True, progress=steps.append)
    assert [step[:8] for step in steps if step.startswith("Sample")] == ["Sample 4", "Sample 5", "Sample 6"]
    assert outcomes(resumed.data["kv"]["trials"]) == outcomes(unbroken.data["kv"]["trials"])
    assert "3 of the 6 samples" in message(resumed, "resumed")


def test_ctrl_c_keeps_what_finished_and_a_named_journal_is_never_overwritten(tiny_llama, tmp_path):
    def interrupt(step):
        if step.startswith("Sample 3"):
            raise KeyboardInterrupt

    settings = SMALL | {"journal": tmp_path / "run.jsonl"}
    with pytest.raises(Interrupted) as caught:
        infer_prof.kv(tiny_llama, **settings, resume=True, progress=interrupt)
    part = caught.value.report
    assert (part.data["status"], results(part)["none"]["samples"]) == ("interrupted", 2)
    assert "--resume" in prose(part)
    with pytest.raises(InferProfError, match="holds a run already"):
        infer_prof.kv(tiny_llama, **settings)
    trials = infer_prof.kv(tiny_llama, **settings, resume=True).data["kv"]["trials"]
    assert [trial in part.data["kv"]["trials"] for trial in trials].count(True) == 4
    (tmp_path / "run.jsonl").write_text("my notes")
    with pytest.raises(InferProfError, match="is not a journal"):
        infer_prof.kv(tiny_llama, **settings, resume=True)


def test_a_cache_folder_that_cannot_be_written_stops_nothing(tiny_llama, tmp_path):
    (tmp_path / "cache").write_text("")
    report = infer_prof.kv(tiny_llama, **SMALL)
    assert (report.data["status"], codes(report)) == ("ok", {"not_saved"})


def test_random_weights_give_no_finding(tiny_llama):
    report = infer_prof.kv(tiny_llama, **SMALL, random_weights=True)
    assert (report.data["kv"]["choices"], "quality means nothing" in prose(report)) == ([], True)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--kv", "snapv"], "Did you mean snapkv?"),
        (["--task", "neddle"], "Did you mean needle?"),
        (["--task", "needle:length=4096"], "context holds 2048"),
        (["--task", "needle", "--data", "book.txt"], "None of these tasks reads --data"),
        (["--data", "absent.txt"], "Can't read"),
        (["--seeds", "0"], "Seeds must be"),
        (["--max-loss", "nan"], "Max loss must be"),
        (["-r", "ollama"], "Use -r native or -r torch"),
        (["-r", "native", "-r", "torch"], "is given twice"),
        (["--task", NEEDLE, "--resume"], "no run to resume"),
        (["--task", NEEDLE, "--journal", "absent/run.jsonl"], "folder does not exist"),
    ],
)
def test_bad_input_is_refused_before_any_sample(tiny_llama, flags, said):
    status, _, err = command("kv", tiny_llama, *flags)
    assert (status, said in err, "Sample 1" in err) == (2, True, False)
