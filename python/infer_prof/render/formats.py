"""Picks an output format by a file's ending. A format is a module here with `render(report) -> bytes`."""

import importlib
from os import PathLike
from pathlib import Path

from infer_prof import files
from infer_prof.errors import InferProfError
from infer_prof.reports import Report
from infer_prof.reports.record import blaming_files

_MODULES = {
    ".json": "json_file",
    ".zip": "zip_file",
    ".html": "html_file",
    ".md": "markdown_file",
    ".csv": "csv_file",
    ".tex": "latex_file",
    ".trace.json": "trace_file",
}


def _module_for(path: Path) -> str:
    endings = [ending for ending in _MODULES if path.name.lower().endswith(ending)]
    if not endings:
        raise InferProfError(f"Can't tell the format of {path} from its ending. Use {', '.join(_MODULES)}.")
    return _MODULES[max(endings, key=len)]


def check(path: str | PathLike[str]) -> None:
    """Raises now what `save` would raise after the measuring."""
    _module_for(Path(path))
    files.check_writable(Path(path))


def save(report: Report, path: str | PathLike[str]) -> None:
    module = importlib.import_module(f"{__package__}.{_module_for(Path(path))}")
    with blaming_files(report):
        content = module.render(report)
    files.write_atomically(Path(path), content)
