"""The `Report` class."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from infer_prof import options
from infer_prof.errors import InferProfError
from infer_prof.reports import breakdown
from infer_prof.reports.schema import PHASES, Finding, Machine, ModelInfo, Notice, Phase, ReportData, Run

FAULTS = (ArithmeticError, AssertionError, AttributeError, LookupError, StopIteration, TypeError, ValueError)
"""What working with a report raises if its fields have the right types but don't fit together."""


class Report:
    """What a command measured. `data` is the whole of it, as in the JSON file."""

    def __init__(self, data: ReportData) -> None:
        self.data = data
        self._file: str | None = None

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
        """What to try next, what keeps the output first. Empty if no run has components."""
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
        data = (
            bundle.load(file) if bundle_files.is_bundle(file) else validation.parse_json(limits.read_text(file), name)
        )
        report = cls(validation.whole(data, name))
        report._file = name
        return report

    def __repr__(self) -> str:
        name = self.model["name"] if self.model else None
        return f"<Report {self.kind!r} of {name!r}: {self.data['status']}, {len(self.runs)} runs>"

    def _repr_html_(self) -> str:
        """What Jupyter shows."""
        from infer_prof.render import html_file

        with blaming_files(self):
            return html_file.framed(self)

    def _timed(self, phase: str) -> list[tuple[int, Run, Phase]]:
        if phase not in PHASES:
            raise options.unknown("phase", phase, PHASES)
        return [
            (index, run, run["phases"][phase])
            for index, run in enumerate(self.runs)
            if run["phases"] and phase in run["phases"]
        ]


@contextmanager
def blaming_files(*reports: Report) -> Iterator[None]:
    """Loading can't check all that a page or a diff relies on. In a report that we made, such a fault is a bug."""
    try:
        yield
    except (*FAULTS, RuntimeError) as error:  # A generator turns StopIteration into the last.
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
