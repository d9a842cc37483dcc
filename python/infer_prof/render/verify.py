"""The page of `verify`."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from infer_prof.render import overview, widgets
from infer_prof.render.text import counted, joined
from infer_prof.reports.schema import ReportData


def page(data: ReportData) -> Iterator[RenderableType]:
    result = data["verify"]
    mismatches = result["mismatches"]
    yield overview.title(data)
    yield widgets.facts(
        [
            ("Bundle", joined(result["bundle"], result["kind"])),
            ("Checked", joined(counted(result["files"], "file"), counted(result["figures"], "figure"))),
        ]
    )
    if not mismatches:
        yield Text("\nVerified: the hashes hold, and the summary follows from the records.", style="bold green")
        return
    yield widgets.heading("Mismatches")
    for mismatch in mismatches:
        yield Text.assemble((mismatch["where"], "bold"), f"\n  {mismatch['problem']}")
    yield Text(f"\nFailed: {len(mismatches):,} mismatch{'es' if len(mismatches) > 1 else ''}.", style="bold red")
