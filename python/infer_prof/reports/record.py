"""The `Report` class."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import Any

from infer_prof import options
from infer_prof.reports import breakdown
from infer_prof.reports.schema import PHASES, Finding, Machine, ModelInfo, Notice, Phase, ReportData, Run


class Report:
    """What a command measured. `data` is the whole of it, as in the JSON file."""

    def __init__(self, data: ReportData) -> None:
        self.data = data

    @property
    def kind(self) -> str:
        return self.data["kind"]

    @property
    def machine(self) -> Machine:
        return self.data["machine"]

    @property
    def model(self) -> ModelInfo | None:
        return self.data["model"]

    @property
    def runs(self) -> list[Run]:
        return self.data["runs"]

    @property
    def warnings(self) -> list[Notice]:
        return self.data["warnings"]

    @property
    def findings(self) -> list[Finding]:
        """What to try next, the most promising first. Empty if no run has components."""
        return self.data.get("findings", [])

    def components(self, phase: str = "decode") -> list[dict[str, Any]]:
        """One record for each component of each run, summed over the layers, the slowest first."""
        return [
            {"run": index, "runtime": run["label"], **row}
            for index, run, timed in self._timed(phase)
            for row in breakdown.by_component(timed, run["fused"])
        ]

    def layers(self, phase: str = "decode") -> list[dict[str, Any]]:
        """One record for each layer of each run. Work outside the layers, such as the head, is left out."""
        return [
            {"run": index, "runtime": run["label"], **row}
            for index, run, timed in self._timed(phase)
            for row in breakdown.by_layer(timed, self.model)
        ]

    def show(self) -> None:
        """Prints the tables that the command prints."""
        from infer_prof.render import terminal

        terminal.show(self)

    def save(self, path: str | PathLike[str]) -> None:
        """Writes the format that the file's ending names, whole or not at all."""
        from infer_prof.render import formats

        formats.save(self, path)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Report:
        """Reads a report that was saved as JSON or as a bundle, zipped or not."""
        from infer_prof.reports import bundle, bundle_files, limits, validation

        file, name = Path(path), str(path)
        if bundle_files.is_bundle(file):
            return cls(validation.whole(bundle.load(file), name))
        return cls(validation.whole(validation.parse_json(limits.read_text(file), name), name))

    def __repr__(self) -> str:
        name = self.model["name"] if self.model else None
        return f"<Report {self.kind!r} of {name!r}: {self.data['status']}, {len(self.runs)} runs>"

    def _repr_html_(self) -> str:
        """What Jupyter shows."""
        from infer_prof.render import html_file

        return html_file.framed(self)

    def _timed(self, phase: str) -> list[tuple[int, Run, Phase]]:
        if phase not in PHASES:
            raise options.unknown("phase", phase, PHASES)
        return [
            (index, run, run["phases"][phase])
            for index, run in enumerate(self.runs)
            if run["phases"] and phase in run["phases"]
        ]


class Interrupted(KeyboardInterrupt):
    """Ctrl-C after some repeats had finished. `report` holds them."""

    def __init__(self, report: Report) -> None:
        super().__init__()
        self.report = report
