"""What `bench`, `profile` and `gemma` share: from a plan, through the harness, to a report."""

from contextlib import AbstractContextManager
from typing import cast

from infer_prof.experiments import cautions, ceilings, interrupts, record
from infer_prof.experiments.harness import Harness
from infer_prof.experiments.plan import Plan
from infer_prof.experiments.request_journal import RequestJournal
from infer_prof.experiments.tally import Tally
from infer_prof.render.text import counted
from infer_prof.reports import Report, names, summary
from infer_prof.reports.schema import ModelInfo, ReportData


def begin(kind: str, plan: Plan) -> ReportData:
    data = record.begin(kind, plan.describe(), plan.setup.threads)
    data["model"] = plan.model
    return data


def keeping_finished(data: ReportData) -> AbstractContextManager[None]:
    return record.keeping_finished(data, lambda: any(run["repeats"] for run in data["runs"]), finish)


def _add_runs(data: ReportData, tallies: list[Tally]) -> None:
    data["runs"] = [tally.to_run() for tally in tallies]
    for index, tally in enumerate(tallies):
        data["software"]["libraries"] |= data["runs"][index]["libraries"]
        for code, message in tally.warnings().items():
            record.warn(data, code, f"{names.title(data['runs'], index)}: {message}", index)
    known = next((tally.facts.model for tally in tallies if tally.facts and tally.facts.model), None)
    if data["model"] is None and known:
        blank: ModelInfo = {"name": None, "architecture": None, "random_weights": False, "layers": []}
        data["model"] = cast(ModelInfo, {**blank, **known})


def collect(data: ReportData, harness: Harness, journal: RequestJournal) -> None:
    """Runs the harness and adds its runs. If bad input ended every one of them, there is nothing to report."""
    tallies = harness.tallies
    if count := harness.resumed_requests:
        record.warn(data, "resumed", f"{counted(count, 'timed request')} came from a run begun at {journal.started}.")
    try:
        harness.run()
    finally:
        with interrupts.deferred():
            _add_runs(data, tallies)
            if journal.fault:
                record.warn(data, "not_saved", f"Some requests could not be saved for --resume: {journal.fault}")
    if not any(tally.repeats for tally in tallies):
        errors = [tally.ended_by.bad_input if tally.ended_by else None for tally in tallies]
        if errors[0] is not None and all(errors):
            raise errors[0]
        data["status"] = "failed"


@interrupts.unbroken
def finish(data: ReportData) -> Report:
    if data["status"] == "interrupted":
        record.warn(data, "resumable", "To go on from here, add --resume to the command.")
    summary.summarise(data)
    cautions.of_runs(data)
    return record.finish(data)


def measure(kind: str, plan: Plan, progress: record.Progress | None) -> Report:
    progress = progress or record.silent
    data = begin(kind, plan)
    journal = RequestJournal(data, plan)
    with keeping_finished(data):
        collect(data, Harness(plan, progress, lambda _: kind == "profile", journal), journal)
        if data["status"] == "ok":
            ceilings.measure(data, progress)
    journal.finish(keeps_others=False)
    return finish(data)
