"""Runs every runtime on every workload under the same conditions.

Runtimes that fit in memory together form a group and take turns, request by request, so that a machine that speeds up
or slows down treats them alike.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from infer_prof import host
from infer_prof.measure.flags import Progress
from infer_prof.measure.plan import Plan, fresh_request
from infer_prof.measure.request_journal import RequestJournal
from infer_prof.measure.results import Result
from infer_prof.runtimes.process import ProcessWorker
from infer_prof.runtimes.protocol import RuntimeSpec, Sample, Setup
from infer_prof.runtimes.worker import Failure, Loaded, LocalWorker, Needs

_MAX_GROUP_SIZE = 6
# The rest is for caches, activations and the error of the runtimes' estimates.
_USABLE_MEMORY_SHARE = 0.8
_WORKER_BYTES = 400 << 20
# Threads that we can't suspend spin for a while after their work: OpenMP's for up to 0.2 s.
_SETTLE_S = 0.2
_CLOSE_GRACE_S = 30.0
_INTERRUPTED_GRACE_S = 0.5


@dataclass(frozen=True)
class Question:
    """A text that the other runtimes continue after their last repeat."""

    text: str
    new_tokens: int


class _Worker:
    """One runtime, in a worker or in this process, with a result for each workload."""

    def __init__(self, spec: RuntimeSpec, setup: Setup, results: list[Result], in_process: bool) -> None:
        self.spec, self.results, self.in_process = spec, results, in_process
        self._setup = setup
        self._host: LocalWorker | ProcessWorker | None = None
        self.loaded: Loaded | None = None
        self.is_cold = False

    def call(self, method: str, *args: object) -> Any:
        assert self._host is not None
        try:
            return self._host.call(method, *args)
        except Failure as failure:
            if failure.crashed:
                self.stop(0)
            raise

    def open(self) -> Needs:
        self._host = LocalWorker() if self.in_process else ProcessWorker()
        needs: Needs = self.call("open", self.spec, self._setup)
        return needs

    def load(self) -> Loaded:
        """Starts afresh after a crash, since the next workload may be smaller."""
        if self._host is None:
            self.open()
        if self.loaded is None:
            self.loaded = self.call("load")
            self.is_cold = self.loaded.is_cold
        return self.loaded

    def give_up(self, failure: Failure, first_point: int = 0) -> None:
        for result in self.results[first_point:]:
            result.ended_by = failure
        self.stop(_CLOSE_GRACE_S)

    def stop(self, grace_s: float) -> None:
        local, self._host, self.loaded = self._host, None, None
        if local is not None:
            local.stop(grace_s)


class Harness:
    """`results` holds all that has finished, also if `run` is interrupted."""

    def __init__(
        self,
        plan: Plan,
        progress: Progress,
        is_profiled: Callable[[RuntimeSpec], bool],
        journal: RequestJournal | None,
        question: Question | None = None,
    ) -> None:
        self._journal = journal
        self._plan, self._progress, self._is_profiled, self._question = plan, progress, is_profiled, question
        # Our own engine alone has nobody to disturb, and its hub downloads show their progress only from here.
        is_alone = [spec.name for spec in plan.specs] == ["native"]
        self._workers = [
            _Worker(
                spec,
                plan.setup,
                [
                    Result(spec, workload, point, plan.asked.prompt is not None)
                    for point, workload in enumerate(plan.workloads)
                ],
                spec.in_process or is_alone,
            )
            for spec in plan.specs
        ]
        self._last_worker: _Worker | None = None
        self.results = [worker.results[point] for point in range(len(plan.workloads)) for worker in self._workers]
        self._numbers = {id(result): number for number, result in enumerate(self.results)}
        self.resumed_requests = journal.restore(self.results) if journal else 0

    def run(self) -> None:
        grace_s = _INTERRUPTED_GRACE_S
        with ExitStack() as stack:
            for worker in self._workers:
                stack.callback(lambda worker=worker: worker.stop(grace_s))  # type: ignore[misc]
            for number, group in enumerate(self._groups()):
                for point in range(len(self._plan.workloads)):
                    self._measure(group, number, point)
                for worker in group:
                    self._ask(worker)
                    worker.stop(_CLOSE_GRACE_S)

    def _groups(self) -> Iterator[list[_Worker]]:
        """Each group is loaded when it is yielded, and must be stopped before the next is asked for."""
        group: list[_Worker] = []
        addresses: set[str | None] = set()
        free_bytes = 0.0
        for worker in self._workers:
            try:
                if not worker.in_process:
                    self._progress(f"Starting {worker.spec.label}")
                needs = worker.open()
            except Failure as failure:
                worker.give_up(failure)
                continue
            wanted_bytes = needs.memory_bytes + (0 if worker.in_process else _WORKER_BYTES)
            fits = wanted_bytes <= free_bytes and needs.fits_device and needs.address not in addresses - {None}
            if group and not (fits and len(group) < _MAX_GROUP_SIZE):
                yield group
                group, addresses = [], set()
            if not group:
                # Counted down by hand, since mapped weights still pass for available memory.
                free_bytes = host.available_memory_bytes() * _USABLE_MEMORY_SHARE
            try:
                if needs.memory_bytes:
                    self._progress(f"Loading {worker.spec.label}")
                worker.load()
            except Failure as failure:
                worker.give_up(failure)
                continue
            group.append(worker)
            addresses.add(needs.address)
            free_bytes -= wanted_bytes
        if group:
            yield group

    def _measure(self, group: list[_Worker], group_number: int, point: int) -> None:
        plan = self._plan
        workers = [
            worker for worker in group if worker.results[point].ended_by is None and not self._is_done(worker, point)
        ]
        for worker in workers:
            worker.results[point].group = group_number
            self._prepare(worker, point)
        for round_number in range(plan.asked.warmup + plan.asked.repeat):
            # The order rotates, so that no runtime always follows the same other one.
            first = round_number % max(len(workers), 1)
            for worker in workers[first:] + workers[:first]:
                self._take_turn(worker, worker.results[point], round_number)

    def _is_done(self, worker: _Worker, point: int) -> bool:
        """By an earlier run, whose journal this one goes on from."""
        result = worker.results[point]
        self._note_phases(worker, result)
        return all(len(samples) >= self._plan.asked.repeat for samples in result.timed_lists())

    def _note_phases(self, worker: _Worker, result: Result) -> None:
        if not self._is_profiled(worker.spec):
            result.missing["phases"] = "Only profile times components."
        elif worker.loaded and not worker.loaded.has_laps:
            result.missing["phases"] = f"{worker.spec.name} can't be timed by component."

    def _prepare(self, worker: _Worker, point: int) -> None:
        result = worker.results[point]
        try:
            loaded = worker.load()
        except Failure as failure:
            return worker.give_up(failure, point)
        result.load_s = loaded.load_s
        self._note_phases(worker, result)
        try:
            self._report_step(worker, result, "preparing")
            worker.call("prepare", result.workload)
        except Failure as failure:
            result.ended_by = failure

    def _take_turn(self, worker: _Worker, result: Result, round_number: int) -> None:
        plan, repeat = self._plan, round_number - self._plan.asked.warmup
        if repeat < 0:
            step, requests = f"warm-up {round_number + 1} of {plan.asked.warmup}", [result.warmups]
        else:
            # Going second is no advantage to either if they swap, so their ratio is the instruments' overhead.
            step, requests = (
                f"repeat {repeat + 1} of {plan.asked.repeat}",
                result.timed_lists()[:: -1 if repeat % 2 else 1],
            )
            requests = [samples for samples in requests if len(samples) <= repeat]
        if requests and result.ended_by is None:
            self._report_step(worker, result, step)
        for samples in requests:
            if result.ended_by is None:
                self._request(worker, result, samples)

    def _request(self, worker: _Worker, result: Result, samples: list[Sample]) -> None:
        last, self._last_worker = self._last_worker, worker
        if last is not None and last is not worker and (last.in_process or last.spec.is_server):
            time.sleep(_SETTLE_S)
        plan = self._plan
        request = fresh_request(
            result.workload, plan.asked.prompt, plan.needs_fresh_prefix, samples is result.instrumented
        )
        was_cold, worker.is_cold = worker.is_cold, False
        try:
            sample = worker.call("run", request)
        except Failure as failure:
            return result.fail(failure)
        result.succeed(samples, sample)
        result.is_cold |= was_cold
        try:  # After every request, so that a crash or Ctrl-C leaves them known.
            result.facts, result.peak_memory_bytes = worker.call("facts")
        except Failure as failure:
            result.fail(failure)
        if self._journal:
            self._journal.add(self._numbers[id(result)], result, samples)

    def _ask(self, worker: _Worker) -> None:
        result, question = worker.results[-1], self._question
        if question is None or worker is self._workers[0] or not result.repeats or worker.loaded is None:
            return
        if result.facts and result.facts.model.get("random_weights"):
            result.missing["answer"] = "The weights are random, so they predict nothing."
            return
        try:
            self._report_step(worker, result, "answering")
            result.answer = worker.call("answer", question.text, question.new_tokens)
        except Failure as failure:
            result.missing["answer"] = failure.reason

    def _report_step(self, worker: _Worker, result: Result, step: str) -> None:
        count = len(self._plan.workloads)
        self._progress(f"{worker.spec.label}: {f'workload {result.point + 1} of {count}, ' if count > 1 else ''}{step}")
