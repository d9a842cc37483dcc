"""Fairness and isolation, with real worker processes and runtimes that follow a script."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import infer_prof
import psutil
import pytest
from infer_prof import InferProfError, Interrupted, host
from infer_prof.runtimes.prompts import WORDS
from support.reports import codes, message, page, prose
from support.scripted import read_log, scripted

WORK = {"prompt_tokens": 100, "new_tokens": 5, "threads": 1, "repeat": 3}


def bench(*runtimes, **settings):
    return infer_prof.bench(runtimes=runtimes, **WORK | settings)


def median(run, name):
    return run["metrics"][name]["median"]


def requests(log):
    return [entry for entry in read_log(log) if isinstance(entry["step"], int)]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def pids(log):
    return {pid for entry in read_log(log) for pid in (entry["pid"], entry.get("child")) if pid} - {os.getpid()}


@pytest.fixture
def log(tmp_path):
    yield tmp_path / "log"
    wait_until(lambda: all(map(is_gone, pids(tmp_path / "log"))))


@pytest.mark.slow
def test_metrics_follow_their_definitions():
    (run,) = bench(
        scripted("a", ttft_s=(9.0, 0.5, 0.5, 0.5), figures={"server_decode_tok_s": 12.5, "x": float("nan")}), batch=2
    ).runs
    medians = {name: median(run, name) for name in run["metrics"] if name.endswith(("_s", "x"))}
    assert medians == pytest.approx(
        {
            "ttft_s": 0.5,
            "prefill_tok_s": 2 * 100 / 0.5,
            "tpot_s": 0.1,
            "itl_s": 0.1,
            "decode_tok_s": 2 / 0.1,
            "latency_s": 0.9,
            "output_tok_s": 2 * 5 / 0.9,
            "server_decode_tok_s": 12.5,
        }
    )
    assert len(run["metrics"]["itl_s"]["samples"]) == 3 * 4
    assert (run["cold_ttft_s"], run["metrics"]["ttft_s"]["max"]) == (9.0, 0.5)
    assert run["load_s"] > 0
    assert run["peak_memory_bytes"] > 1e7
    assert "major_faults" in run["metrics"]


def test_one_new_token_has_no_decode_figures_and_says_why():
    report = bench(scripted("a", in_process=True), new_tokens=1)
    assert report.runs[0]["metrics"]["decode_tok_s"] is None
    assert "Only one token" in report.runs[0]["missing"]["decode_tok_s"]
    assert "has no decode rate" in page(report)


@pytest.mark.slow
def test_runtimes_take_turns_with_fresh_prompts_in_every_invocation(log):
    for _ in range(2):
        report = bench(scripted("a", log=log), scripted("b", log=log))
    assert "".join(entry["label"] for entry in requests(log)) == "abbaabba" * 2
    assert len({entry["seed"] for entry in requests(log)}) == 16
    assert len(pids(log)) == 4
    assert not any(entry["instrumented"] for entry in requests(log))
    assert [entry["step"] for entry in read_log(log)].count("close") == 4
    assert codes(report) == set()


@pytest.mark.slow
@pytest.mark.parametrize("script", [{"memory_bytes": 1 << 50}, {"address": "127.0.0.1:1"}])
def test_runtimes_that_cannot_be_loaded_together_run_one_after_the_other(log, script):
    report = bench(scripted("a", log=log, **script), scripted("b", log=log, **script))
    steps = [(entry["label"], entry["step"]) for entry in read_log(log)]
    assert steps.index(("a", "close")) < steps.index(("b", "load"))
    assert codes(report) == {"not_alternated"}


@pytest.mark.slow
def test_an_idle_runtime_and_its_children_use_no_cpu(log):
    bench(scripted("spinner", log=log, spins=True), scripted("b", log=log, watches_others=True), repeat=1)
    used_s = [entry["others_cpu_s"] for entry in requests(log) if entry["label"] == "b"]
    assert len(used_s) == 2
    assert max(used_s) < 0.025  # Two ticks of the system's clock, against 0.3 s of spinning.


def test_a_users_text_gets_a_fresh_prefix_only_beside_a_server(log):
    own = {"prompt": "Hello there", "prompt_tokens": None}
    bench(scripted("a", log=log, in_process=True), **own)
    assert {entry["text"] for entry in requests(log)} == {"Hello there"}
    log.unlink()
    bench(scripted("a", log=log), scripted("b", log=log, server=True), **own, repeat=1)
    texts = {entry["text"] for entry in requests(log)}
    assert len(texts) == 4
    for text in texts:
        prefix, rest = text.split("\n")
        assert (rest, [word in WORDS for word in prefix.split()]) == ("Hello there", [True] * 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "step", "status", "reason"),
    [
        ("unavailable", "open", "skipped", "Install it."),
        ("unavailable", "prepare", "skipped", "Install it."),
        ("error", "load", "failed", "ValueError: no such kernel"),
        ("bad input", "open", "failed", "No such file."),
        ("memory", "prepare", "failed", "Out of memory"),
        ("abort", "load", "failed", "library. Its last output: a library's chatter | assertion failed in"),
        ("abort", "open", "failed", "died of SIGABRT, which usually means that a check"),
        ("illegal", 0, "failed", "died of SIGILL, an instruction that this CPU refuses. The runtime's library was"),
        ("kill", 0, "failed", "memory ran out"),
        ("exit", "open", "failed", "exited with status 3"),
    ],
)
def test_a_runtime_that_fails_is_reported_and_the_others_go_on(log, fault, step, status, reason):
    report = bench(scripted("bad", log=log, fault=fault, fault_at=(step,)), scripted("good", in_process=True))
    bad, good = report.runs
    assert (bad["status"], good["status"], report.data["status"]) == (status, "ok", "ok")
    assert reason in bad["reason"]
    assert bad["metrics"]["ttft_s"] is None
    assert bad["missing"]["ttft_s"] == bad["reason"]
    assert reason in prose(report)


def test_a_failed_repeat_is_counted_and_the_rest_are_kept():
    report = bench(scripted("a", fault="failed", fault_at=(2,), in_process=True))
    (run,) = report.runs
    assert (run["status"], run["failures"], len(run["repeats"])) == ("ok", ["The stream was cut short."], 2)
    assert "1 request failed" in message(report, "failed_repeats")


def test_a_runtime_that_keeps_failing_is_given_up(log):
    report = bench(scripted("a", log=log, fault="failed", fault_at=range(99), in_process=True), repeat=20)
    assert (report.data["status"], report.runs[0]["status"], len(requests(log))) == ("failed", "failed", 3)


def test_a_crash_keeps_earlier_repeats_and_spares_the_next_workload(log):
    runtime = scripted("a", log=log, fault="kill", fault_at=(2,), fault_from_tokens=500)
    large, small = bench(runtime, prompt_tokens=[500, 10]).runs
    assert (len(large["repeats"]), len(large["failures"]), large["settings"]["weights"]) == (1, 1, "f32")
    assert (len(small["repeats"]), small["failures"]) == (3, [])


@pytest.mark.parametrize("fault", ["error", "abort"])
def test_a_fault_in_closing_loses_nothing(log, fault):
    assert len(bench(scripted("a", log=log, fault=fault, fault_at=("close",))).runs[0]["repeats"]) == 3


def test_bad_input_in_every_runtime_is_an_error():
    with pytest.raises(InferProfError, match="No such file"):
        bench(scripted("a", fault="bad input"))


@pytest.mark.slow
def test_ctrl_c_keeps_what_has_finished(log):
    with pytest.raises(Interrupted) as caught:
        bench(scripted("a", log=log), scripted("b", log=log, fault="ctrl-c", fault_at=(3,)), repeat=9)
    report = caught.value.report
    assert report.data["status"] == "interrupted"
    assert [len(run["repeats"]) for run in report.runs] == [2, 2]
    assert "Interrupted" in page(report)
    assert all(map(is_gone, pids(log)))


@pytest.mark.slow
def test_ctrl_c_before_any_result_is_a_plain_interrupt(log):
    with pytest.raises(KeyboardInterrupt) as caught:
        bench(scripted("a", log=log, fault="ctrl-c"))
    assert not isinstance(caught.value, Interrupted)


def start_script(tmp_path, runtimes):
    script = tmp_path / "script.py"
    script.write_text(
        f"import pathlib, sys\nsys.path.append({str(Path(__file__).parents[1])!r})\n"
        "import infer_prof\nfrom support.scripted import scripted\n"
        f"log = pathlib.Path({str(tmp_path / 'log')!r})\nprint('start')\n"
        f"print(infer_prof.bench(runtimes={runtimes}, repeat=1).data['status'])\n"
    )
    return subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.slow
def test_a_script_needs_no_main_guard(tmp_path, log):
    output, _ = start_script(tmp_path, "[scripted('a', log=log), scripted('b', log=log)]").communicate(timeout=120)
    assert output.split() == ["start", "ok"]


@pytest.mark.slow
def test_killing_the_parent_ends_busy_and_idle_workers_and_their_children(tmp_path, log):
    runtimes = "[scripted('a', log=log, spins=True), scripted('b', log=log, spins=True, fault='hang', fault_at=(0,))]"
    with start_script(tmp_path, runtimes) as process:
        wait_until(lambda: len(requests(log)) == 2)
        process.send_signal(signal.SIGKILL)
    assert len(pids(log)) == 4
    wait_until(lambda: all(map(is_gone, pids(log))))


@pytest.mark.slow
def test_comma_lists_sweep_and_ratios_stay_within_a_workload():
    report = bench(scripted("a"), scripted("b", ttft_s=(0.25,)), prompt_tokens=[8, 16], depth=[0, 4], repeat=2)
    settings = [(run["label"], run["settings"]["prompt_tokens"], run["settings"]["depth"]) for run in report.runs]
    assert settings == [(label, length, depth) for length in (8, 16) for depth in (0, 4) for label in "ab"]
    assert [(each["run"], each["baseline"]) for each in report.data["comparisons"]] == [(1, 0), (3, 2), (5, 4), (7, 6)]
    assert report.data["comparisons"][0]["ratios"]["prefill_tok_s"]["value"] == pytest.approx(2.0)
    assert [run["cold_ttft_s"] for run in report.runs[::2]] == [0.5, None, None, None]
    assert "b -p 16 -d 4" in page(report)


@pytest.mark.slow
def test_unlike_settings_are_named_next_to_the_ratio():
    ours = scripted("a", skips_shared_layers=True)
    theirs = scripted("b", weights="q4_0", device="cuda", skips_shared_layers=False, extra_prompt_tokens=1)
    report = bench(ours, theirs)
    assert report.data["comparisons"][0]["unlike"] == [
        "weights (q4_0 against f32)",
        "device (cuda against cpu)",
        "prefill skips KV-shared layers (no against yes)",
        "prompt tokens (101 against 100)",
    ]
    assert median(report.runs[1], "prefill_tok_s") == 101 / 0.5
    assert "q4_0 against f32" in prose(report).split("Speed against a")[1].split("Warnings")[0]


@pytest.mark.parametrize(
    ("script", "code"),
    [
        ({"stops_after": 3}, "short_output"),
        ({"tokens_a_chunk": 2, "counts_chunks": True}, "coalesced_tokens"),
        ({"extra_prompt_tokens": -3}, "prompt_tokens"),
        ({"ttft_s": (9.0, 0.9, 0.8, 0.5, 0.5)}, "drift"),
        ({"ttft_s": (0.5, 0.9)}, "noisy"),
        ({"figures": {"major_faults": 100}, "server": True}, "page_faults"),
    ],
)
def test_what_would_mislead_is_flagged_and_the_rate_stays_true(script, code):
    report = bench(scripted("a", in_process=True, **script), repeat=4)
    assert codes(report) == {code}
    assert median(report.runs[0], "decode_tok_s") == pytest.approx(10.0)


@pytest.mark.slow
def test_more_threads_than_the_quota_draw_a_warning(monkeypatch):
    monkeypatch.setattr(host, "cpu_quota", lambda: 1.5)
    assert "Use -t 1." in message(bench(scripted("a", in_process=True), threads=2), "oversubscribed")
    assert bench(scripted("a", in_process=True), threads=None).runs[0]["settings"]["threads"] == 1


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"prompt_tokens": 0}, "Prompt tokens must be a whole number from 1"),
        ({"new_tokens": []}, "New tokens must be"),
        ({"depth": [4, -1]}, "Depth must be"),
        ({"batch": 1.5}, "Batch must be"),
        ({"threads": "2"}, "Threads must be"),
        ({"repeat": 0}, "Repeat must be"),
        ({"prompt": " \n", "prompt_tokens": None}, "prompt is empty"),
        ({"prompt": "text"}, "Give one of them"),
        ({"weights": "q9_0"}, "Unknown weight type"),
        ({"repeats": 3}, "Did you mean repeat"),
        ({"depth": range(200), "batch": range(1, 200)}, "more than 10000 workloads"),
    ],
)
def test_bad_settings_are_refused_before_anything_starts(log, settings, said):
    with pytest.raises(InferProfError, match=said):
        bench(scripted("a", log=log), **settings)
    assert read_log(log) == []
