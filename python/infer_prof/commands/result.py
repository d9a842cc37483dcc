"""`Report`, which joins a record to its pages and files."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from infer_prof import files, interrupts, options
from infer_prof.analysis import breakdown, findings
from infer_prof.commands import kinds, registry
from infer_prof.errors import InferProfError
from infer_prof.measure import warnings
from infer_prof.measure.flags import PathLike
from infer_prof.pages import html_file, latex_file, markdown_file, notebook, terminal
from infer_prof.pages.blocks import Page, Table
from infer_prof.pages.text import printable
from infer_prof.record import bundle, csv_file, privacy, trace_file, validation
from infer_prof.record.schema import PHASES, Finding, Machine, ModelInfo, Notice, ReportData, Run
from infer_prof.views import overview

Records = list[dict[str, Any]]


class Report:
    """What a command measured. `data` is the whole of it, as in the JSON file."""

    def __init__(self, data: Any) -> None:
        self.data = data
        self._file: str | None = None

    @property
    def _record(self) -> ReportData:
        record: ReportData = self.data
        return record

    @property
    def kind(self) -> str:
        return self._record["kind"]

    @property
    def machine(self) -> Machine:
        return self._record["machine"]

    @property
    def model(self) -> ModelInfo | None:
        return self._record["model"]

    @property
    def runs(self) -> list[Run]:
        return self._record["runs"]

    @property
    def warnings(self) -> list[Notice]:
        return self._record["warnings"]

    @property
    def findings(self) -> list[Finding]:
        """What to try next, what keeps the output first. Empty if no run has components."""
        return self._record.get("findings", [])

    @property
    def tables(self) -> dict[str, Records]:
        """Every table of the page, by name, as unrounded records with their workload's columns."""
        tables: dict[str, Records] = {}
        with blaming_files(self):
            for block in self._part("page")(self.data):
                if isinstance(block, Table):
                    tables.setdefault(block.name, []).extend(block.records)
        return tables

    def components(self, phase: str = "decode") -> Records:
        """One record for each component of each run, summed over the layers, the slowest first."""
        return self._of_each_run(breakdown.component_records, phase)

    def layers(self, phase: str = "decode") -> Records:
        """One record for each layer of each run. Work outside the layers, such as the head, is left out."""
        return self._of_each_run(breakdown.layer_records, phase)

    def show(self, *, full: bool = False) -> None:
        """Prints what the command prints. `full` adds the details."""
        terminal.show(self._page(), full=full)

    def save(self, path: PathLike) -> None:
        """Writes the format that the file's ending names, whole or not at all."""
        files.write_atomically(Path(path), self._as(ending_of(path)))

    @classmethod
    def load(cls, path: PathLike) -> "Report":
        """Reads a report that was saved as JSON or as a bundle, zipped or not."""
        report = cls(kinds.load(Path(path)))
        report._file = str(path)
        return report

    def __repr__(self) -> str:
        name = self.model["name"] if self.model else None
        return f"<Report {self.kind!r} of {name!r}: {self.data['status']}, {len(self.runs)} runs>"

    def _repr_html_(self) -> str:
        return notebook.render(self._page(with_charts=True))

    def _as(self, ending: str) -> bytes:
        with blaming_files(self):
            content = _WRITERS[ending](self)
        return content.encode() if isinstance(content, str) else content

    def _part(self, name: str) -> Any:
        if registry.find(self.kind, "page", "page") is None:
            raise InferProfError(f"This version can't show a report of kind {self.kind!r}. Upgrade infer-prof.")
        return registry.find(self.kind, "page", name, lambda _: ())

    def _page(self, *, with_charts: bool = False) -> Page:
        """Control characters are spelt out first, so every string is plain text to a page."""
        with blaming_files(self):
            data = privacy.map_strings(self._record, printable)
            return overview.page(data, self._part("page")(data), self._part("charts")(data) if with_charts else ())

    def _of_each_run(self, records: Callable[[ReportData, int, str], Records], phase: str) -> Records:
        if phase not in PHASES:
            raise options.unknown("phase", phase, PHASES)
        with blaming_files(self):
            return [row for index in breakdown.timed(self.runs, phase) for row in records(self.data, index, phase)]


_WRITERS: dict[str, Callable[[Report], str | bytes]] = {
    # ASCII, so that it is safe on any terminal and in any encoding.
    ".json": lambda report: json.dumps(report.data, allow_nan=False, separators=(",", ":")) + "\n",
    ".zip": lambda report: bundle.pack(report.data, kinds.raw(report.data), kinds.layout(report.kind)),
    ".html": lambda report: html_file.render(report._page(with_charts=True)),
    ".md": lambda report: markdown_file.render(report._page()),
    ".csv": lambda report: csv_file.render(report.data, kinds.csv_tables(report.data)),
    ".tex": lambda report: latex_file.render(report._page()),
    ".trace.json": lambda report: trace_file.render(report.data, kinds.tracks(report.data)),
}


def ending_of(path: PathLike) -> str:
    if not (endings := [ending for ending in _WRITERS if Path(path).name.lower().endswith(ending)]):
        raise InferProfError(f"Can't tell the format of {path} from its ending. Use {', '.join(_WRITERS)}.")
    return max(endings, key=len)


def check_output(path: PathLike) -> None:
    """Raises now what `Report.save` would raise after the measuring."""
    ending_of(path)
    files.check_writable(Path(path))


@contextmanager
def blaming_files(*reports: Report) -> Iterator[None]:
    """Loading can't check all that a page or a diff relies on. In a report that we made, such a fault is a bug."""
    try:
        yield
    except validation.FAULTS as error:
        if names := " or ".join(dict.fromkeys(report._file for report in reports if report._file)):
            raise InferProfError(
                f"{names} is a damaged report: its fields don't fit together ({error!r:.200}). "
                "Give the file as infer-prof wrote it."
            ) from error
        raise


class Interrupted(KeyboardInterrupt):
    """Ctrl-C after some repeats had finished. `report` holds them."""

    def __init__(self, report: Report) -> None:
        super().__init__()
        self.report = report


def finish(data: ReportData) -> Report:
    """From what a command has measured. A Ctrl-C that comes meanwhile waits, as it would lose all that."""
    is_interrupted = data["status"] == "interrupted"
    with interrupts.noted() as signals:
        if data["runs"]:
            kinds.summarise(data)
            warnings.of_runs(data)
        report = Report(privacy.scrub(data))
        kinds.summarise(report.data)
        findings.add(report.data)
    if signals or is_interrupted:
        raise Interrupted(report) from None
    return report
