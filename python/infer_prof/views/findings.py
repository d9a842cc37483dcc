"""What to try next."""

from collections.abc import Iterator

from infer_prof.pages.blocks import Block, Fact, Facts, Heading, styled, text
from infer_prof.record import names
from infer_prof.record.schema import ReportData

_FIRST_CHANGES = 2


def section(data: ReportData) -> Iterator[Block]:
    """The changes come first. What perfect kernels would gain is a detail, unless there is nothing else to say."""
    if findings := data.get("findings"):
        runs, changes = data["runs"], sum(finding["code"] != "bound" for finding in findings)
        titles = {each["run"]: names.title(runs, each["run"]) for each in findings}
        owners = {run: f"{title}: " if len(titles) > 1 else "" for run, title in titles.items()}
        rows = [
            Fact(styled("bold", f"{rank}."), text(owners[each["run"]], each["message"]), each["command"])
            for rank, each in enumerate(findings, 1)
        ]
        yield Heading("Findings", titles[findings[0]["run"]] if len(titles) == 1 < len(runs) else "")
        yield Facts(rows, min(changes, _FIRST_CHANGES) or 1)
