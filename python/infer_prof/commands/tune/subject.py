"""One set of settings in a worker process, so that a crash ends only its trial."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from infer_prof.measure.plan import fresh_request
from infer_prof.runtimes.process import ProcessWorker
from infer_prof.runtimes.protocol import Facts, RuntimeSpec, Sample, Setup, Workload
from infer_prof.runtimes.worker import Failure

_CLOSE_GRACE_S = 10.0


class Pool:
    """Idle processes. To start one can take longer than a trial."""

    def __init__(self) -> None:
        self._idle: list[ProcessWorker] = []

    def take(self) -> ProcessWorker:
        return self._idle.pop() if self._idle else ProcessWorker()

    def give_back(self, worker: ProcessWorker, *, is_reusable: bool) -> None:
        with ExitStack() as unless_kept, suppress(Failure):
            unless_kept.callback(worker.stop, _CLOSE_GRACE_S)
            if is_reusable:
                worker.call("close")
                self._idle.append(worker)
                unless_kept.pop_all()

    def close(self) -> None:
        while self._idle:
            self.give_back(self._idle.pop(), is_reusable=False)


@dataclass
class Subject:
    """Its methods raise `Failure`."""

    spec: RuntimeSpec
    setup: Setup
    workload: Workload
    text: str | None
    pool: Pool
    prompt_tokens: int | None = None
    """Of the last request. For a text, the workload has only an upper bound."""
    _worker: ProcessWorker | None = None

    @property
    def threads(self) -> int | None:
        """As they are asked for. None leaves them to the runtime."""
        return self.workload.threads if self.setup.threads_given else None

    def call(self, method: str, *args: object) -> Any:
        assert self._worker
        try:
            return self._worker.call(method, *args)
        except Failure:
            self.stop()
            raise

    def request(self) -> float:
        """The time of a whole one. An answer that a server ended early is taken on to its full length."""
        if self._worker is None:
            self._worker = self.pool.take()
            self.call("open", self.spec, self.setup)
            is_cold = self.call("load").is_cold
            self.call("prepare", self.workload)
            if is_cold:
                self.request()
        sample: Sample = self.call("run", fresh_request(self.workload, self.text, self.spec.is_server))
        first_s, last_s, self.prompt_tokens = sample.arrivals_s[0], sample.arrivals_s[-1], sample.prompt_tokens
        if sample.new_tokens == 1 < self.workload.new_tokens:
            raise Failure("The model stopped at its first token. Give a --prompt that it goes on with, as raw text.")
        return first_s + (last_s - first_s) * (self.workload.new_tokens - 1) / max(sample.new_tokens - 1, 1)

    def facts(self) -> tuple[Facts, int | None]:
        """With the peak memory."""
        found: tuple[Facts, int | None] = self.call("facts")
        return found

    def __enter__(self) -> "Subject":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        # torch keeps its settings for as long as its process lives.
        self.stop(is_reusable=kind is None and self.spec.name != "torch")

    def stop(self, *, is_reusable: bool = False) -> None:
        worker, self._worker = self._worker, None
        if worker:
            self.pool.give_back(worker, is_reusable=is_reusable)
