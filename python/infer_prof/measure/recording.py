"""Starts the record of a command, and keeps it if the command is interrupted."""

import importlib.metadata
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from typing import Any, cast

from infer_prof import _core
from infer_prof.measure import hardware, warnings
from infer_prof.record.schema import SCHEMA, ModelInfo, ReportData

_LIBRARIES = ("httpx", "huggingface-hub", "jinja2", "numpy", "psutil", "pydantic", "rich", "scipy", "tokenizers")


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def begin(kind: str, settings: dict[str, Any], threads: int) -> Any:
    """The envelope, to which a command adds its section."""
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


def served_model(**known: Any) -> ModelInfo:
    """Of a model whose files were not read."""
    return cast(ModelInfo, {"name": None, "architecture": None, "random_weights": False, "layers": [], **known})


@contextmanager
def keeping_finished(data: ReportData, has_results: Callable[[], object]) -> Iterator[None]:
    """If anything has been measured, Ctrl-C ends only the block, and marks the report."""
    try:
        yield
    except KeyboardInterrupt:
        if not has_results():
            raise
        data["status"] = "interrupted"
        warnings.add(data, "interrupted", "Interrupted: this report holds only what had finished.")
