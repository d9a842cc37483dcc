"""What a command keeps: the user's files, finished samples, and nothing private."""

import getpass
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import infer_prof
import numpy as np
import pytest
from infer_prof import InferProfError
from infer_prof.record import privacy
from infer_prof.runtimes.memory import Gauge, PeakMemory
from support.command import command
from support.reports import message, prose
from support.scripted import read_log, scripted
from testbed.ollama import free_address

pytestmark = pytest.mark.usefixtures("probes")
SMALL = {"new_tokens": 2, "repeat": 1, "warmup": 0}


@pytest.fixture(autouse=True)
def _own_places(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", free_address())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "line",
    [
        *(
            f"{name} model --prompt-file notes.md -o notes.md"
            for name in ("bench", "profile", "gemma", "check", "draft")
        ),
        "bench model --prompt-file notes.md -o ./link.md",
        "bench model -o model/config.json",
        "bench -r native:model=model -o model/tokenizer.json",
        "kv model --task longbench:prompts=prompts.json,task=qasper -o prompts.json",
        "kv model --task perplexity:data=notes.md -o notes.md",
        "kv model --data data -o data/text.md",
        "bench model --journal new.json -o new.json",
        "report prompts.json -o prompts.json",
    ],
)
def test_no_output_replaces_an_input(line, tiny_llama, tmp_path):
    shutil.copytree(tiny_llama, "model")
    (tmp_path / "data").mkdir()
    for name in ("notes.md", "prompts.json", "data/text.md"):
        (tmp_path / name).write_text("mine")
    os.link("notes.md", "link.md")
    status, _, err = command(*line.split())
    assert (status, "would overwrite an input" in err) == (2, True)


def test_a_report_beside_the_model_may_be_replaced(tiny_llama):
    shutil.copytree(tiny_llama, "model")
    assert [command("bench", "model", "-p", 4, "-n", 1, "-o", "model/run.json")[0] for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(
    "flags", ["--weights q8_0 --weights f16", "--prompt-file a --prompt-file b", "--seed 0 --seed 1"]
)
def test_a_flag_that_is_given_twice_drops_nothing(flags):
    status, _, err = command("profile", "model", *flags.split())
    assert (status, "is given twice" in err) == (2, True)


def test_a_repeated_comma_list_adds_to_the_sweep(tiny_llama):
    _, out, _ = command("bench", tiny_llama, "-p", 4, "-p", "8,12", "-n", 1, "--repeat", 1, "--json")
    assert [run["prompt_tokens"] for run in json.loads(out)["runs"]] == [4, 8, 12]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bench", "gemma", "draft", "mask"])
def test_a_report_has_a_prompt_s_length_and_hash_and_its_text_on_request(name, tiny_llama):
    text, settings = "my private notes", {"budget": 4, "regex": "a+", "repeat": 1} if name == "mask" else SMALL
    report = getattr(infer_prof, name)(tiny_llama, prompt=text, **settings)
    assert "private" not in json.dumps(report.data) + prose(report)
    kept = report.data["settings"]
    assert (kept["prompt_characters"], kept["prompt_sha256"]) == (16, hashlib.sha256(text.encode()).hexdigest())
    report = getattr(infer_prof, name)(tiny_llama, prompt=text, keep_prompt=True, **settings)
    assert report.data["settings"]["prompt"] == text


def test_scrubbing_changes_no_key_word_or_generated_text(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "gemma")
    for name, value in (("A_KEY", "attention"), ("B_TOKEN", "llama.cpp"), ("C_SECRET", "ffn_gate_up_2")):
        monkeypatch.setenv(name, value)
    data = {
        "attention": {"component": "ffn_gate_up_2", "label": "llama.cpp:model=/data/gemma-4.gguf", "/gemma/x": 1},
        "prediction": {"prompt": "cd /home/bob/gemma/", "continuation": " https://a@b/?c"},
    }
    assert privacy.scrub(data) == data


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bench", "profile", "gemma"])
def test_a_killed_run_goes_on_from_its_finished_requests(name, tiny_llama, tmp_path):
    words = [name, tiny_llama, "-p", 64, "-n", 4, "-t", 1, "--repeat", 40]
    with subprocess.Popen([sys.executable, "-m", "infer_prof", *map(str, words)], stderr=subprocess.DEVNULL) as process:
        lines = []
        while len(lines) < 5 and process.poll() is None:
            lines = [
                line for path in tmp_path.glob("cache/infer-prof/*/*.jsonl") for line in path.read_text().splitlines()
            ]
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    status, out, _ = command(*words, "--resume", "--json")
    report = infer_prof.Report(json.loads(out))
    (run,) = report.runs
    assert (status, len(run["repeats"]), len(run["instrumented"])) == (0, 40, 0 if name == "bench" else 40)
    assert run["repeats"][0]["arrivals_s"] == json.loads(lines[2])["sample"]["arrivals_s"]
    assert "came from a run begun at" in message(report, "resumed")


def test_a_run_is_not_resumed_once_a_runtime_s_own_model_has_changed(tiny_llama_gguf, tmp_path, probes):
    model = shutil.copy(tiny_llama_gguf, tmp_path / "own.gguf")
    asked = {"runtimes": f"native:model={model}", "prompt_tokens": 4, "new_tokens": 2, "journal": tmp_path / "journal"}
    infer_prof.bench(**asked)
    os.utime(model, (0, 0))
    with pytest.raises(InferProfError, match="differs from this one in: model files"):
        infer_prof.bench(**asked, resume=True)


def test_resuming_makes_only_the_missing_requests_of_the_same_command(tmp_path):
    journal, log = tmp_path / "journal", tmp_path / "log"
    journal.touch()

    def bench(**settings):
        return infer_prof.bench(runtimes=scripted("a", in_process=True, log=log), journal=journal, **settings)

    bench(prompt="private", repeat=5)
    assert "private" not in journal.read_text()
    journal.write_text("\n".join(journal.read_text().splitlines()[:-1])[:-20])
    with pytest.raises(InferProfError, match="differs from this one in: prompt_sha256"):
        bench(prompt="another", repeat=5, resume=True)
    log.unlink()
    assert len(bench(prompt="private", repeat=5, resume=True).runs[0]["repeats"]) == 5
    assert sum(isinstance(entry["step"], int) for entry in read_log(log)) == 1 + 2


@pytest.mark.slow
def test_peak_memory_leaves_out_what_the_caller_holds(tiny_llama):
    ballast = np.ones(400 << 20, np.uint8)
    for model in (tiny_llama, infer_prof.load(tiny_llama)):
        for measure in (infer_prof.bench, infer_prof.gemma):
            assert 0 < measure(model, prompt_tokens=8, **SMALL).runs[0]["peak_memory_bytes"] < ballast.nbytes / 4


def test_runtimes_on_one_device_each_count_their_own_memory():
    device = {"now": 1000, "peak": 5000}
    gauge = Gauge(lambda: device["now"], lambda: device["peak"], lambda: device.update(peak=device["now"]))
    first, second = PeakMemory(gauge), PeakMemory(gauge)
    for meter, kept, passing in ((first, 100, 0), (second, 300, 10), (first, 0, 50), (second, 0, 20), (first, 0, 5)):
        with meter.watching():
            device["now"] += kept
            device["peak"] = max(device["peak"], device["now"] + passing)
    assert (first.bytes, second.bytes) == (150, 320)
