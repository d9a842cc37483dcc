"""Runs every runtime on every workload under the same conditions.

Runtimes that fit in memory together form a group and take turns, request by request, so that a machine that speeds up
or slows down treats them alike.
"""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from infer_prof import host
from infer_prof.experiments import record
from infer_prof.experiments.plan import FRESH_PREFIX_WORDS, Plan
from infer_prof.experiments.request_journal import RequestJournal
from infer_prof.experiments.tally import Tally
from infer_prof.runtimes import prompts
from infer_prof.runtimes.protocol import Request, RuntimeSpec, Sample, Setup
from infer_prof.runtimes.station import Failure, Loaded, Needs, Station
from infer_prof.runtimes.worker import Worker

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


class _Seat:
    """One runtime, in a worker or in this process, with a tally for each workload."""

    def __init__(self, spec: RuntimeSpec, setup: Setup, tallies: list[Tally], in_process: bool) -> None:
        self.spec, self.tallies, self.in_process = spec, tallies, in_process
        self._setup = setup
        self._host: Station | Worker | None = None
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
        self._host = Station() if self.in_process else Worker()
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
        for tally in self.tallies[first_point:]:
            tally.ended_by = failure
        self.stop(_CLOSE_GRACE_S)

    def stop(self, grace_s: float) -> None:
        station, self._host, self.loaded = self._host, None, None
        if station is not None:
            # What has been measured stands, however the runtime ends.
            with suppress(Failure):
                station.stop(grace_s)


class Harness:
    """`tallies` holds all that has finished, also if `run` is interrupted."""

    def __init__(
        self,
        plan: Plan,
        progress: record.Progress,
        is_profiled: Callable[[RuntimeSpec], bool],
        journal: RequestJournal,
        question: Question | None = None,
    ) -> None:
        self._journal = journal
        self._plan, self._progress, self._is_profiled, self._question = plan, progress, is_profiled, question
        # Our own engine alone has nobody to disturb, and its hub downloads show their progress only from here.
        is_alone = [spec.runtime_type.name for spec in plan.specs] == ["native"]
        self._seats = [
            _Seat(
                spec,
                plan.setup,
                [Tally(spec, workload, point, plan.text is not None) for point, workload in enumerate(plan.workloads)],
                spec.in_process or is_alone,
            )
            for spec in plan.specs
        ]
        self._last_seat: _Seat | None = None
        self.tallies = [seat.tallies[point] for point in range(len(plan.workloads)) for seat in self._seats]
        self._numbers = {id(tally): number for number, tally in enumerate(self.tallies)}
        self.resumed_requests = journal.restore(self.tallies)

    def run(self) -> None:
        grace_s = _INTERRUPTED_GRACE_S
        with ExitStack() as stack:
            for seat in self._seats:
                stack.callback(lambda seat=seat: seat.stop(grace_s))  # type: ignore[misc]
            for number, group in enumerate(self._groups()):
                for point in range(len(self._plan.workloads)):
                    self._measure(group, number, point)
                for seat in group:
                    self._ask(seat)
                    seat.stop(_CLOSE_GRACE_S)

    def _groups(self) -> Iterator[list[_Seat]]:
        """Each group is loaded when it is yielded, and must be stopped before the next is asked for."""
        group: list[_Seat] = []
        addresses: set[str | None] = set()
        free_bytes = 0.0
        for seat in self._seats:
            try:
                if not seat.in_process:
                    self._progress(f"Starting {seat.spec.label}")
                needs = seat.open()
            except Failure as failure:
                seat.give_up(failure)
                continue
            wanted_bytes = needs.memory_bytes + (0 if seat.in_process else _WORKER_BYTES)
            fits = wanted_bytes <= free_bytes and needs.fits_device and needs.address not in addresses - {None}
            if group and not (fits and len(group) < _MAX_GROUP_SIZE):
                yield group
                group, addresses = [], set()
            if not group:
                # Counted down by hand, since mapped weights still pass for available memory.
                free_bytes = host.available_memory_bytes() * _USABLE_MEMORY_SHARE
            try:
                if needs.memory_bytes:
                    self._progress(f"Loading {seat.spec.label}")
                seat.load()
            except Failure as failure:
                seat.give_up(failure)
                continue
            group.append(seat)
            addresses.add(needs.address)
            free_bytes -= wanted_bytes
        if group:
            yield group

    def _measure(self, group: list[_Seat], group_number: int, point: int) -> None:
        plan = self._plan
        seats = [seat for seat in group if seat.tallies[point].ended_by is None and not self._is_done(seat, point)]
        for seat in seats:
            seat.tallies[point].group = group_number
            self._prepare(seat, point)
        for round_number in range(plan.warmup + plan.repeat):
            # The order rotates, so that no runtime always follows the same other one.
            first = round_number % max(len(seats), 1)
            for seat in seats[first:] + seats[:first]:
                self._take_turn(seat, seat.tallies[point], round_number)

    def _is_done(self, seat: _Seat, point: int) -> bool:
        """By an earlier run, whose journal this one goes on from."""
        tally = seat.tallies[point]
        self._note_phases(seat, tally)
        return all(len(samples) >= self._plan.repeat for samples in tally.timed_lists())

    def _note_phases(self, seat: _Seat, tally: Tally) -> None:
        if not self._is_profiled(seat.spec):
            tally.missing["phases"] = "Only profile times components."
        elif seat.loaded and not seat.loaded.has_laps:
            tally.missing["phases"] = f"{seat.spec.runtime_type.name} can't be timed by component."

    def _prepare(self, seat: _Seat, point: int) -> None:
        tally = seat.tallies[point]
        try:
            loaded = seat.load()
        except Failure as failure:
            return seat.give_up(failure, point)
        tally.load_s = loaded.load_s
        self._note_phases(seat, tally)
        try:
            self._report_step(seat, tally, "preparing")
            seat.call("prepare", tally.workload)
        except Failure as failure:
            tally.ended_by = failure

    def _take_turn(self, seat: _Seat, tally: Tally, round_number: int) -> None:
        plan, repeat = self._plan, round_number - self._plan.warmup
        if repeat < 0:
            step, requests = f"warm-up {round_number + 1} of {plan.warmup}", [tally.warmups]
        else:
            # Going second is no advantage to either if they swap, so their ratio is the instruments' overhead.
            step, requests = f"repeat {repeat + 1} of {plan.repeat}", tally.timed_lists()[:: -1 if repeat % 2 else 1]
            requests = [samples for samples in requests if len(samples) <= repeat]
        if requests and tally.ended_by is None:
            self._report_step(seat, tally, step)
        for samples in requests:
            if tally.ended_by is None:
                self._request(seat, tally, samples)

    def _request(self, seat: _Seat, tally: Tally, samples: list[Sample]) -> None:
        last, self._last_seat = self._last_seat, seat
        if last is not None and last is not seat and (last.in_process or last.spec.runtime_type.is_server):
            time.sleep(_SETTLE_S)
        # From the system, not from --seed: a server remembers prompts from one invocation to the next.
        seed, text = secrets.randbits(63), self._plan.text
        if self._plan.needs_fresh_prefix:
            text = f"{prompts.random_words(seed, FRESH_PREFIX_WORDS)}\n{text}"
        was_cold, seat.is_cold = seat.is_cold, False
        try:
            sample = seat.call("run", Request(tally.workload, seed, text, samples is tally.instrumented))
        except Failure as failure:
            return tally.fail(failure)
        tally.succeed(samples, sample)
        tally.is_cold |= was_cold
        try:  # After every request, so that a crash or Ctrl-C leaves them known.
            tally.facts, tally.peak_memory_bytes = seat.call("facts")
        except Failure as failure:
            tally.fail(failure)
        self._journal.add(self._numbers[id(tally)], tally, samples)

    def _ask(self, seat: _Seat) -> None:
        tally, question = seat.tallies[-1], self._question
        if question is None or seat is self._seats[0] or not tally.repeats or seat.loaded is None:
            return
        if tally.facts and tally.facts.model.get("random_weights"):
            tally.missing["answer"] = "The weights are random, so they predict nothing."
            return
        try:
            self._report_step(seat, tally, "answering")
            tally.answer = seat.call("answer", question.text, question.new_tokens)
        except Failure as failure:
            tally.missing["answer"] = failure.reason

    def _report_step(self, seat: _Seat, tally: Tally, step: str) -> None:
        count = len(self._plan.workloads)
        self._progress(f"{seat.spec.label}: {f'workload {tally.point + 1} of {count}, ' if count > 1 else ''}{step}")
