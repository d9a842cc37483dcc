"""A `LocalWorker` in a process of its own, so that a crash takes nothing else down and an idle runtime can be stopped.

It is a plain subprocess: `multiprocessing` would run the user's script again in it, or fork a process with threads.
"""

import ctypes
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil

from infer_prof.runtimes.worker import LESS_MEMORY, Failure, LocalWorker

_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as worker; worker.serve()"
_LOG_TAIL_BYTES = 2000
_PR_SET_PDEATHSIG = 1
_WINDOWS_SIGNALS = {0xC000001D: "SIGILL", 0xC0000005: "SIGSEGV"}
_LIKELY_CAUSES = {
    "SIGKILL": f", which usually means that memory ran out. {LESS_MEMORY}",
    "SIGILL": (
        ", an instruction that this CPU refuses. The runtime's library was probably built for another CPU, or is "
        "llama.cpp built by GCC 12 on a CPU with AMX. Build it again here, as docs/install.md says."
    ),
    "SIGSEGV": ", a bad memory access. That is probably a fault in the runtime's library. Update or rebuild it.",
    "SIGBUS": ", which usually means that a mapped file was cut short or its disk is gone. Check the model's file.",
    "SIGABRT": ", which usually means that a check or an allocation failed in the runtime's library.",
    "SIGFPE": ", probably a division by zero in the runtime's library. Check the sizes in the model's config.",
    "SIGXCPU": ": it used up its CPU time. Raise `ulimit -t`.",
    "SIGTERM": ", which another program sent, such as a job scheduler or a watchdog for memory.",
}


class ProcessWorker:
    """Runs only inside `call`. Between calls it is suspended, with all its threads and children."""

    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `stop`)
        command = [sys.executable, "-c", _BOOTSTRAP, *map(str, sys.path)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log)
        self._is_idle = False

    def call(self, method: str, *args: object) -> Any:
        """Calls a method of the `LocalWorker`."""
        assert self._process.stdin and self._process.stdout
        self._is_idle = False
        self._set_suspended(False)
        log_start = self._log.seek(0, os.SEEK_END)
        try:
            _send(self._process.stdin, (method, args))
            result = pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise Failure(self._cause_of_death(log_start), crashed=True) from None
        self._set_suspended(True)
        self._is_idle = True
        if isinstance(result, Failure):
            raise result
        return result

    def stop(self, grace_s: float) -> None:
        """Lets an idle runtime close for up to `grace_s`, then ends the process and all that it started."""
        killer = threading.Timer(grace_s, self._kill)
        try:
            if self._is_idle:
                killer.start()
                with suppress(Failure):  # What has been measured stands, however the runtime ends.
                    self.call("close")
        finally:
            killer.cancel()
            self._kill()
            self._process.wait()
            for file in (self._process.stdin, self._process.stdout, self._log):
                with suppress(OSError):
                    file and file.close()

    def _kill(self) -> None:
        children = []
        with suppress(psutil.Error):
            if self._process.poll() is None:
                children = psutil.Process(self._process.pid).children(recursive=True)
        if sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        for child in children:
            with suppress(psutil.Error):
                child.kill()

    def _set_suspended(self, suspended: bool) -> None:
        # Before its first reply the worker may not lead a process group yet, and after a crash it is gone.
        with suppress(ProcessLookupError, PermissionError, psutil.Error):
            if sys.platform == "win32":
                # In a virtual environment, the process that we started is a launcher and its child does the work.
                launcher = psutil.Process(self._process.pid)
                for process in (launcher, *launcher.children(recursive=True)):
                    process.suspend() if suspended else process.resume()
            else:
                os.killpg(self._process.pid, signal.SIGSTOP if suspended else signal.SIGCONT)

    def _cause_of_death(self, log_start: int) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._kill()
        status = self._process.wait()
        self._log.seek(max(log_start, self._log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        lines = [line for line in self._log.read().decode(errors="replace").splitlines() if line.strip()]
        return _explained(status) + (f" Its last output: {' | '.join(lines[-3:])[-400:]}" if lines else "")


def _explained(status: int) -> str:
    name = _WINDOWS_SIGNALS.get(status) or next((each.name for each in signal.Signals if each == -status), None)
    if name is None:
        return f"Its process died of signal {-status}." if status < 0 else f"Its process exited with status {status}."
    return f"Its process died of {name}{_LIKELY_CAUSES.get(name, '.')}"


def _send(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _detach() -> None:
    """Leaves Ctrl-C to the parent, and makes sure of dying with it."""
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return
    # If the parent is killed while we are suspended, the system hangs up on our orphaned group.
    os.setpgid(0, 0)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    if sys.platform == "linux":
        # A group that a container's init adopts may not count as orphaned. Once awake, we see the closed pipe.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGCONT))
        with suppress(OSError):  # When memory runs out, a worker should go, not the process that holds the results.
            Path("/proc/self/oom_score_adj").write_text("1000")


def serve() -> None:
    """The worker's main function."""
    _detach()
    # The pipes move to private descriptors, so that no library can read from them or print into them.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    calls: queue.SimpleQueue[tuple[str, tuple[object, ...]]] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                calls.put(pickle.load(requests))
        except EOFError:  # The parent is gone.
            if sys.platform != "win32":
                os.killpg(0, signal.SIGKILL)
        except Exception as error:
            print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    local = LocalWorker(owns_process=True)
    while True:
        method, args = calls.get()
        try:
            _send(replies, local.call(method, *args))
        except Failure as failure:
            _send(replies, failure)
