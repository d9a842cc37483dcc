"""A signal, a full disk or a dying server leaves no half-written file, no child process and no lost result."""

import importlib
import signal
import subprocess
import sys
import textwrap

import infer_prof
import psutil
import pytest
from infer_prof import InferProfError, Interrupted, Report, files
from support.command import command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's signals and limits")

SMALL = ["-p", "8", "-n", "2", "-t", "1", "--repeat", "3", "--warmup", "0"]
# Module, function and the call of it in which the signal comes -> the repeats that must be saved.
MOMENTS = {
    ("measure.plan", "describe", 1): None,
    ("runtimes.prompts", "token_ids", 5): 2,
    ("measure.timing", "_add_runs", 1): 3,
    ("measure.ceilings", "measure", 1): 3,
    ("analysis.summary", "summarise", 1): 3,
    ("analysis.findings", "add", 1): 3,
    ("record.bundle", "pack", 1): 3,
    ("files", "write_atomically", 2): 3,
    ("pages.terminal", "show", 1): 3,
}


def signal_in(monkeypatch, number, module_name, name, call=1):
    module = importlib.import_module(f"infer_prof.{module_name}")
    real, calls = getattr(module, name), []

    def signalling(*args, **kwargs):
        calls.append(name)
        if len(calls) == call:
            signal.raise_signal(number)
        return real(*args, **kwargs)

    monkeypatch.setattr(module, name, signalling)
    return calls


@pytest.mark.slow
@pytest.mark.usefixtures("probes")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
@pytest.mark.parametrize("moment", MOMENTS, ids=lambda moment: moment[1])
def test_a_signal_at_any_stage_keeps_what_has_finished(moment, name, tiny_llama, tmp_path, monkeypatch):
    calls = signal_in(monkeypatch, getattr(signal, name), *moment)
    status, _, _ = command("profile", tiny_llama, *SMALL, "-o", tmp_path / "run.json", "-o", tmp_path / "run.zip")
    assert len(calls) >= moment[2] and status in ((0, 130) if MOMENTS[moment] == 3 else (130,))
    saved = [len(Report.load(path).runs[0]["repeats"]) for path in tmp_path.iterdir()]
    assert saved == ([MOMENTS[moment]] * 2 if MOMENTS[moment] else [])


@pytest.mark.usefixtures("probes")
def test_python_still_hears_of_a_ctrl_c_that_had_to_wait(tiny_llama, monkeypatch):
    signal_in(monkeypatch, signal.SIGINT, "analysis.findings", "add")
    with pytest.raises(Interrupted) as caught:
        infer_prof.bench(tiny_llama, prompt_tokens=8, new_tokens=2, threads=1, repeat=3)
    assert caught.value.report.data["status"] == "ok" and len(caught.value.report.runs[0]["repeats"]) == 3
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_sigkill_in_the_middle_of_a_write_leaves_the_old_file_whole(tmp_path):
    (tmp_path / "run.json").write_text("old")
    script = """
        import os, pathlib, sys
        from infer_prof import files
        os.fsync = lambda _: os.kill(os.getpid(), 9)
        files.write_atomically(pathlib.Path(sys.argv[1]), b"new")
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script), tmp_path / "run.json"], check=False)
    assert done.returncode == -signal.SIGKILL
    assert [path.read_text() for path in tmp_path.glob("[!.]*")] == ["old"]


def test_a_write_that_the_system_cuts_short_leaves_only_the_old_file(tmp_path):
    """A limit on the size of files fails a write part of the way through, as a full disk does."""
    (tmp_path / "run.json").write_text("old")
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (1000, before[1]))
    try:
        with pytest.raises(InferProfError, match=r"Can't write .*run\.json: File too large"):
            files.write_atomically(tmp_path / "run.json", bytes(5000))
    finally:
        process.rlimit(psutil.RLIMIT_FSIZE, before)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.usefixtures("probes")
def test_a_result_that_cannot_be_saved_where_asked_is_kept_elsewhere(tiny_llama, tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("infer_prof.analysis.findings.add", lambda _: gone.rmdir())
    status, out, err = command("bench", tiny_llama, *SMALL, "-o", gone / "run.json")
    (spare,) = tmp_path.iterdir()
    assert status == 2 and "tiny-llama" in out and f"kept in {spare}" in err
    assert len(Report.load(spare).runs[0]["repeats"]) == 3


SERVER = """
    import json, os, sys
    sys.path.append(sys.argv[1])
    from support import fake_server

    def parts(body, answers=[]):
        answers += [body] * (body["max_tokens"] > 1)
        yield b'data: {"choices": [{"text": "a"}]}\\n\\n'
        if len(answers) == 3:
            os.kill(os.getpid(), 9)
        usage = {"prompt_tokens": len(body["prompt"].split()), "completion_tokens": body["max_tokens"]}
        yield b"data: " + json.dumps({"choices": [{"text": "b", "finish_reason": "length"}], "usage": usage}).encode()

    with fake_server.serve({"/completions": lambda body: (200, parts(body))}) as server:
        print(server.url, flush=True)
        sys.stdin.read()
"""


@pytest.mark.slow
@pytest.mark.usefixtures("probes")
def test_a_server_killed_in_the_middle_of_an_answer(tmp_path, request, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    before = set(psutil.Process().children())
    script = [sys.executable, "-c", textwrap.dedent(SERVER), request.path.parents[1]]
    with subprocess.Popen(script, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        runtime = f"openai:url={server.stdout.readline().strip()},model=m"
        status, out, _ = command("bench", "-r", runtime, *SMALL, "--repeat", "9", "-o", tmp_path / "run.json")
    assert server.returncode == -signal.SIGKILL and set(psutil.Process().children()) == before
    (run,) = Report.load(tmp_path / "run.json").runs
    assert status == 0 and len(run["repeats"]) == 2 and "cut short" in out
