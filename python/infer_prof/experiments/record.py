"""The start and the end of every experiment's report."""

import importlib.metadata
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from typing import Any, TypeAlias

from infer_prof import _core
from infer_prof.experiments import findings, hardware, interrupts
from infer_prof.reports import Interrupted, Report, privacy, summary
from infer_prof.reports.schema import SCHEMA, ReportData

_LIBRARIES = ("httpx", "huggingface-hub", "jinja2", "numpy", "psutil", "pydantic", "rich", "tokenizers")

Progress: TypeAlias = Callable[[str], object]
"""Called with a short line of text whenever a new step starts, and never while the clock runs."""


def silent(_: str) -> None:
    """The `Progress` that shows nothing."""


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def begin(kind: str, settings: dict[str, Any], threads: int) -> ReportData:
    return {
        "schema": SCHEMA,
        "kind": kind,
        "status": "ok",
        "created": now(),
        "software": {
            "version": _core.VERSION,
            "commit": _core.COMMIT,
            "python": platform.python_version(),
            "libraries": {name: importlib.metadata.version(name) for name in _LIBRARIES},
        },
        "settings": settings,
        "machine": hardware.describe(threads),
        "model": None,
        "runs": [],
        "warnings": [],
    }


def warn(data: ReportData, code: str, message: str, run: int | None = None) -> None:
    if not any((notice["code"], notice["message"]) == (code, message) for notice in data["warnings"]):
        data["warnings"].append({"code": code, "message": message, "run": run})


@interrupts.unbroken
def finish(data: ReportData) -> Report:
    scrubbed = privacy.scrub(data)
    summary.summarise(scrubbed)
    findings.add(scrubbed)
    return Report(scrubbed)


@contextmanager
def keeping_finished(
    data: ReportData, has_results: Callable[[], object], finish: Callable[[ReportData], Report] = finish
) -> Iterator[None]:
    """Turns Ctrl-C into `Interrupted`, if anything has been measured."""
    try:
        yield
    except KeyboardInterrupt:
        if not has_results():
            raise
        data["status"] = "interrupted"
        warn(data, "interrupted", "Interrupted: this report holds only what had finished.")
        raise Interrupted(finish(data)) from None
