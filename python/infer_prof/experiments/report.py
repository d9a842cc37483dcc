"""The function of the `report` command."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from infer_prof import files
from infer_prof.render import formats
from infer_prof.reports import Report


def report(file: str | PathLike[str], output: str | PathLike[str] | Iterable[str | PathLike[str]] = ()) -> Report:
    """Opens a saved report or bundle, and writes it to each `output` in the format of its ending. Needs no model."""
    paths = [output] if isinstance(output, str | PathLike) else list(output)
    for path in paths:
        formats.check(path)
        files.keep_input(Path(file), path)
    saved = Report.load(file)
    for path in paths:
        saved.save(path)
    return saved
