"""Prints a report. The page of each kind is the module of that name here, with `page(data)` yielding what to print."""

import importlib
import importlib.util

from rich.console import Console

from infer_prof.errors import InferProfError
from infer_prof.render import widgets
from infer_prof.render.text import printable
from infer_prof.report import Report
from infer_prof.report.privacy import map_strings


def show(report: Report, console: Console | None = None) -> None:
    """Every string is plain text to a page: control characters are spelt out, and markup is off."""
    console = console or plain_console()
    data = map_strings(report.data, printable)
    name = f"{__package__}.{data['kind']}"
    module = importlib.import_module(name) if data["kind"].isidentifier() and importlib.util.find_spec(name) else None
    if module is None or not hasattr(module, "page"):
        raise InferProfError(f"This version can't show a report of kind {data['kind']!r}. Upgrade infer-prof.")
    for renderable in module.page(data):
        console.print(renderable)
    if data["warnings"]:
        console.print(widgets.heading("Warnings"))
        console.print(widgets.facts((("!", notice["message"]) for notice in data["warnings"]), "bold yellow"))


def plain_console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)
