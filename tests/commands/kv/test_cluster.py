"""`kv --cluster`, on real schedulers and workers, which are really killed."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import infer_prof
import psutil
import pytest
from infer_prof import InferProfError, Interrupted, Report, _core
from infer_prof.commands import kinds
from support.bundles import SAVED
from support.command import command
from support.kv_backends import outcomes
from support.peers import require
from support.reports import codes, message, page, prose, widest
from testbed.ollama import free_address

pytestmark = pytest.mark.skipif(os.name != "posix", reason="they send SIGKILL")

DATA = str(Path(__file__).parents[3] / "LICENSE")
TASKS = ["perplexity:length=96,scored=40,samples=4", "needle:length=256,depth=0,50,samples=1"]
WORK = {"kv": ["spg", "random:keep=0.5,recent=8"], "tasks": TASKS, "data": DATA, "new_tokens": 4}
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
# In the middle of the worker's sample of this number, as when memory runs out.
DYING = """
import itertools, os, platform
from infer_prof.commands.kv.sampler import Sampler
measure, calls, platform.node = Sampler._measure, itertools.count(), lambda: "another-host"
Sampler._measure = lambda *args: os.kill(os.getpid(), 9) if next(calls) == 3 * {} - 2 else measure(*args)
"""


@pytest.fixture(autouse=True)
def _journals(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


class Cluster:
    """As the manual starts one. Its scheduler can't import infer-prof."""

    def __init__(self, folder, stack):
        self.folder, self._stack, self.address = folder, stack, f"tcp://{free_address()}"
        (folder / "bare").mkdir()
        (folder / "bare/infer_prof.py").write_text("raise ModuleNotFoundError(\"No module named 'infer_prof'\")")
        self.scheduler = self._start("scheduler", "--port", self.address.rpartition(":")[2], is_bare=True)
        self.client = require("distributed").Client(self.address, timeout=120, set_as_default=False)
        stack.callback(self.client.close)

    def _start(self, *args, is_bare):
        own = {"DASK_TEMPORARY_DIRECTORY": str(self.folder)} | ({"PYTHONPATH": "bare"} if is_bare else {})
        line = [sys.executable, "-m", "dask", *args, *LOOPBACK]
        process = subprocess.Popen(line, cwd=self.folder, env=os.environ | own, stderr=subprocess.DEVNULL)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def add_worker(self, code="", is_bare=False):
        def running():
            return {
                name for name, each in self.client.scheduler_info()["workers"].items() if each["status"] == "running"
            }

        before, flags = running(), ["--no-nanny", "--nthreads", "1", "--memory-limit", "0"]
        process = self._start("worker", self.address, *flags, is_bare=is_bare)
        until(lambda: running() - before)
        self.client.run(exec, code, {}, workers=list(running() - before))
        return process


@contextmanager
def started(folder):
    require("distributed")
    with ExitStack() as stack:
        yield Cluster(folder, stack)


def until(condition):
    deadline_s = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.05)


def at(start, action):
    """A `progress` that acts once, at the first step that starts so."""
    actions = [action]
    return lambda step: step.startswith(start) and actions and actions.pop()()


@pytest.fixture(scope="module")
def alone(tiny_llama, tmp_path_factory):
    journal = tmp_path_factory.mktemp("alone") / "run.jsonl"
    return infer_prof.kv(tiny_llama, **WORK, threads=1, journal=journal).data["kv"]


def assert_as_alone(report, alone):
    for key in ("config", "layers", "trials", "tasks", "results", "choices"):
        assert outcomes(report.data["kv"][key]) == outcomes(alone[key])
    assert (report.data["status"], report.data["kv"]["runtime"]) == ("ok", alone["runtime"])


@pytest.mark.slow
def test_a_killed_client_leaves_nothing_behind_and_resumes(tiny_llama, alone, tmp_path, monkeypatch, capfd):
    """The script has no `__main__` guard, which workers from `multiprocessing` would need."""
    require("distributed")
    (temporary := tmp_path / "temporary").mkdir()
    (script := tmp_path / "script.py").write_text(
        "import infer_prof\n"
        "wait = lambda step: 'Sample 5' in step and input('waiting\\n')\n"
        f"infer_prof.kv({str(tiny_llama)!r}, **{WORK}, threads=1, cluster='local:workers=2', progress=wait)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen([sys.executable, script], env=os.environ | {"TMPDIR": str(temporary)}, **pipes) as client:
        assert client.stdout.readline() == b"waiting\n"
        workers = client.children()
        sockets = [each for process in (client, *workers) for each in process.net_connections()]
        client.kill()
    assert (len(workers), {each.laddr.ip for each in sockets}) == (2, {"127.0.0.1"})

    def has_ended(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    until(lambda: all(map(has_ended, workers)))
    assert list(temporary.iterdir()) == []

    with pytest.raises(InferProfError, match="differs from this one in: cpu, isa, threads, cluster"):
        infer_prof.kv(tiny_llama, **WORK, resume=True)
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    steps, children = [], psutil.Process().children()
    report = infer_prof.kv(tiny_llama, **WORK, threads=1, cluster="local:workers=1", resume=True, progress=steps.append)
    assert_as_alone(report, alone)
    # Of the four that were handed out, the other worker may have held one.
    ran = sum(step.startswith("Sample") for step in steps)
    assert (ran in (2, 3), f"{6 - ran} of the 6 samples" in message(report, "resumed")) == (True, True)
    assert {worker["machine"] for worker in report.data["kv"]["workers"]} == {1}
    assert (list(temporary.iterdir()), psutil.Process().children(), capfd.readouterr().err) == ([], children, "")


@pytest.mark.slow
def test_lost_workers_samples_count_once_and_each_machine_keeps_its_speeds(tiny_llama, alone, tmp_path, monkeypatch):
    with started(tmp_path) as cluster:
        doomed = cluster.add_worker(DYING.format(3))
        progress = at("Waiting for a worker", cluster.add_worker)
        report = infer_prof.kv(tiny_llama, **WORK, cluster=cluster.address, progress=progress)
        assert (doomed.wait(), codes(report)) == (-9, {"worker_lost"})
        until(lambda: not cluster.client.who_has())  # The model is freed.

        monkeypatch.setattr("infer_prof.commands.kv.cluster.client._MOST_DEATHS", 1)
        cluster.add_worker(DYING.format(1))
        given_up = infer_prof.kv(tiny_llama, **WORK, cluster=cluster.address)
    assert (given_up.data["status"], sum(task["failed"] for task in given_up.data["kv"]["tasks"])) == ("failed", 1)
    assert "were lost while they ran it" in prose(given_up)

    assert_as_alone(report, alone)
    workers, trials = report.data["kv"]["workers"], report.data["kv"]["trials"]
    assert [worker["machine"] for worker in workers] == [1, 2]
    assert sorted(trial["worker"] for trial in trials) == [0] * 12 + [1] * 6
    assert ("Speed by machine" in prose(report), widest(page(report)) <= 80) == (True, True)
    for ending in ("json", "md", "csv", "tex", "html"):
        report.save(tmp_path / f"run.{ending}")
    saved = (tmp_path / "run.json").read_text()
    assert [each for each in ("127.0.0.1", "another-host", '"host"') if each in saved] == []
    assert "kv.timings" in (tmp_path / "run.csv").read_text()
    for each in (report, given_up):
        each.save(tmp_path / "run.zip")
        assert command("verify", tmp_path / "run.zip")[0] == 0

    workers[1]["model_sha256"], workers[1]["machine"], workers[1]["hardware"]["cpu"] = "0" * 64, 1, "another"
    kinds.summarise(report.data)
    report.save(tmp_path / "run.zip")
    status, out, _ = command("verify", tmp_path / "run.zip")
    assert (status, "another model" in out, "unlike the others of machine 1" in out) == (1, True, True)


@pytest.mark.slow
def test_a_cluster_that_cannot_serve_says_why_and_loses_nothing(tiny_llama, alone, tmp_path, monkeypatch, capfd):
    """One cluster for all, since each process takes seconds to start."""
    monkeypatch.setattr("infer_prof.commands.kv.cluster.client._FIRST_WORKER_S", 0.1)
    monkeypatch.chdir(shutil.copytree(tiny_llama, tmp_path / "client/model").parent)

    def run(**more):
        return infer_prof.kv("model", **WORK, cluster=cluster.address, **more)

    def refuses(said, **more):
        with pytest.raises(InferProfError, match=said):
            run(**more)

    def interrupt():
        raise KeyboardInterrupt

    with started(tmp_path) as cluster:
        refuses(f"has no worker .* dask worker {cluster.address}")
        bare = cluster.add_worker(is_bare=True)
        refuses("lacks this version of infer-prof")
        bare.kill()
        until(lambda: not cluster.client.nthreads())

        cluster.add_worker()
        refuses("There is no file or folder ./model")
        weights = shutil.copytree(tiny_llama, tmp_path / "model") / "model.safetensors"
        right = weights.read_bytes()
        weights.write_bytes(right[:-4] + bytes([right[-4] ^ 1]) + right[-3:])
        refuses("has other weights")
        weights.write_bytes(right)
        with monkeypatch.context() as patch:
            patch.setattr(_core, "COMMIT", "another")
            refuses("another build of infer-prof")

        with pytest.raises(Interrupted) as caught:
            run(progress=at("Sample 3", interrupt))
        assert sum(task["samples"] for task in caught.value.report.data["kv"]["tasks"]) == 2
        if alone["runtime"]["isa"] != "scalar":
            cluster.client.run(exec, "import os; os.environ['INFER_PROF_ISA'] = 'scalar'")
            refuses("Its isa is scalar", resume=True)
            cluster.client.run(exec, f"import os; os.environ['INFER_PROF_ISA'] = {alone['runtime']['isa']!r}")

        cluster.client.close()
        refuses("(?s)has stopped answering.*add --resume", resume=True, progress=at("Sample 5", cluster.scheduler.kill))
    (journal,) = (tmp_path / "cache/infer-prof/kv").iterdir()
    assert (len(journal.read_text().splitlines()), capfd.readouterr().err) == (1 + 4, "")


@pytest.mark.slow
def test_a_local_cluster_serves_nobody_without_its_key():
    distributed = require("distributed")
    from infer_prof.commands.kv.cluster import local

    with local.started(1, 1) as (address, key):
        with distributed.Client(address, security=key, set_as_default=False) as client:
            assert [each[:16] for each in client.nthreads()] == ["tls://127.0.0.1:"]
        stranger = distributed.Security.temporary()
        stranger.tls_ca_file = key.tls_ca_file
        for attempt in ({"address": address.replace("tls", "tcp")}, {"address": address, "security": stranger}):
            with pytest.raises(OSError):
                distributed.Client(**attempt, timeout=0.5, set_as_default=False)


def test_times_are_from_one_machine_and_quality_from_all():
    """The saved report has two samples of each task. The second is given to a machine that takes 3 s a token."""
    data = json.loads((SAVED / "kv.json").read_text())
    pooled, kv = outcomes(data["kv"]["results"]), data["kv"]
    worker = {"hardware": data["machine"], "runtime": kv["runtime"], "model_sha256": "", "software_sha256": ""}
    kv["workers"] = [worker | {"machine": 1}, worker | {"machine": 2}]
    for trial in kv["trials"]:
        trial["worker"], step_s = trial["index"], 3.0 if trial["index"] else 1.0 + (trial["policy"] == "none")
        trial["measures"] |= {"requests": [{"prompt_tokens": 1, "arrivals_s": [1, 1 + step_s]}], "compress_s": step_s}
        trial["prefill"]["seconds"] = 1.0 + trial["index"]
    kinds.summarise(data)
    task, window = kv["tasks"][0], kv["results"][1]
    assert (task["machine"], task["prefill_s"]["mean"], task["prefill_tok_s"]) == (1, 1, 256)
    speed = window["speed"]
    assert (speed["decode_tok_s"], speed["compress_s"]["mean"], window["versus"]["speedup"]["value"]) == (1, 1, 2)
    own = [each for each in kv["timings"] if (each["task"], each["policy"]) == (window["task"], window["policy"])]
    rates = [(each["prefill_tok_s"], each["speed"]["decode_tok_s"], each["speedup"]["value"]) for each in own]
    assert rates == [(256, 1, 2), (128, 1 / 3, 1)]
    assert [each["quality"]["value"] for each in kv["results"]] == pytest.approx(
        [r["quality"]["value"] for r in pooled]
    )
    assert "decode is from machine 1 alone" in prose(Report(data))


@pytest.mark.parametrize(
    ("cluster", "said"),
    [
        ("tcp://FREE", "No Dask scheduler answers at tcp://127.0.0.1:"),
        ("MUTE", "(timed out)"),
        ("http://FREE", "No Dask scheduler answers at http://127.0.0.1:"),
        ("", "must be a scheduler's address"),
        ("local:workers=0", "from 1 to 256"),
        ("local:worker=2", "Did you mean workers?"),
    ],
)
def test_a_bad_cluster_is_refused_before_any_work(tiny_llama, cluster, said, monkeypatch):
    require("distributed")
    monkeypatch.setattr("infer_prof.commands.kv.cluster.client._CONNECT_S", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as mute:  # As the dashboard's port is to a Dask client.
        address = cluster.replace("FREE", free_address()).replace("MUTE", f"127.0.0.1:{mute.getsockname()[1]}")
        status, _, err = command("kv", tiny_llama, "--cluster", address)
    assert (status, said in err, "Checking" in err) == (2, True, False)


def test_a_cluster_needs_dask_and_a_model_s_name(tiny_llama, monkeypatch):
    with pytest.raises(InferProfError, match="Give its name or its path"):
        infer_prof.kv(infer_prof.load(tiny_llama), cluster="local")
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InferProfError, match=r"pip install 'infer-prof\[cluster\]'"):
        infer_prof.kv(tiny_llama, cluster="local")
