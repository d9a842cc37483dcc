"""What `bench`, `profile` and `gemma` share: from a plan, through the harness, to a report."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from infer_prof import interrupts
from infer_prof.measure import ceilings, recording, warnings
from infer_prof.measure.flags import Progress
from infer_prof.measure.harness import Harness
from infer_prof.measure.plan import Plan, make
from infer_prof.measure.request_journal import RequestJournal
from infer_prof.measure.results import Result
from infer_prof.measure.settings import Settings
from infer_prof.pages.text import counted
from infer_prof.record import names
from infer_prof.record.schema import ReportData, Run
from infer_prof.runtimes.protocol import RuntimeSpec


def begin(kind: str, plan: Plan) -> Any:
    return recording.begin(kind, plan.describe(), plan.setup.threads) | {"model": plan.model}


@contextmanager
def journalled(data: ReportData, plan: Plan) -> Iterator[RequestJournal]:
    """Around all of the measuring."""
    journal = RequestJournal(data, plan)
    with recording.keeping_finished(data, lambda: any(run["repeats"] for run in data["runs"])):
        yield journal
        journal.finish(keeps_others=False)
    if data["status"] == "interrupted":
        warnings.add(data, "resumable", "To go on from here, add --resume to the command.")


def _add_runs(data: ReportData, results: list[Result]) -> None:
    data["runs"] = [result.to_run() for result in results]
    for index, result in enumerate(results):
        data["software"]["libraries"] |= data["runs"][index]["libraries"]
        for code, message in result.warnings().items():
            warnings.add(data, code, f"{names.title(data['runs'], index)}: {message}", index)
    known = next((result.facts.model for result in results if result.facts and result.facts.model), None)
    if data["model"] is None and known:
        data["model"] = recording.served_model(**known)


def collect(data: ReportData, harness: Harness, journal: RequestJournal) -> None:
    """Runs the harness and adds its runs. If bad input ended every one of them, there is nothing to report."""
    results = harness.results
    if count := harness.resumed_requests:
        warnings.add(data, "resumed", f"{counted(count, 'timed request')} came from a run begun at {journal.started}.")
    try:
        harness.run()
    finally:
        with interrupts.deferred():
            _add_runs(data, results)
            if journal.fault:
                warnings.add(data, "not_saved", f"Some requests could not be saved for --resume: {journal.fault}")
    if not any(result.repeats for result in results):
        errors = [result.ended_by.bad_input if result.ended_by else None for result in results]
        if errors[0] is not None and all(errors):
            raise errors[0]
        data["status"] = "failed"


def runs_of(
    asked: Settings, specs: list[RuntimeSpec], progress: Progress = lambda _: None, *, is_profiled: bool = False
) -> list[Run]:
    """For runs that serve another figure: they get no journal, no ceilings and no summary."""
    harness = Harness(make(asked, specs), progress, lambda _: is_profiled, None)
    harness.run()
    return [result.to_run() for result in harness.results]


def measure(kind: str, plan: Plan, progress: Progress) -> ReportData:
    data: ReportData = begin(kind, plan)
    with journalled(data, plan) as journal:
        collect(data, Harness(plan, progress, lambda _: kind == "profile", journal), journal)
        if data["status"] == "ok":
            ceilings.measure(data, progress)
    return data
