"""What to try next."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from infer_prof.render import widgets
from infer_prof.reports import names
from infer_prof.reports.schema import ReportData


def section(data: ReportData) -> Iterator[RenderableType]:
    if not (findings := data.get("findings")):
        return
    runs = data["runs"]
    yield widgets.heading("Findings", names.title(runs, findings[0]["run"]) if len(runs) > 1 else "")
    for rank, finding in enumerate(findings, 1):
        yield widgets.facts([(f"{rank}.", finding["message"])])
        line = Text.assemble("    ", widgets.command(finding["command"]))
        line.no_wrap = True
        yield line
