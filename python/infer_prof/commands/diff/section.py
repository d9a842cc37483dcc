"""The derived fields of a `diff` report."""

from infer_prof.commands.diff import changes
from infer_prof.commands.diff.schema import DiffSection
from infer_prof.record.schema import ReportData


class Data(ReportData):
    diff: DiffSection


def summarise(data: Data) -> None:
    changes.judge(data["diff"])
    data["status"] = "failed" if changes.has_failed(data["diff"]) else "ok"
