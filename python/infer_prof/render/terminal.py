"""Prints a report. The page of each kind is the module of that name here, with `page(data)` yielding what to print."""

import importlib
import importlib.util
from collections.abc import Iterator

from rich.console import Console, RenderableType
from rich.segment import Segment, Segments
from rich.text import Text

from infer_prof.errors import InferProfError
from infer_prof.render import widgets
from infer_prof.render.text import printable
from infer_prof.reports import Report
from infer_prof.reports.privacy import map_strings
from infer_prof.reports.record import blaming_files
from infer_prof.reports.schema import ReportData


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # Rich would exit with status 1, which here means that no run succeeded.
        raise BrokenPipeError


def show(report: Report, console: Console | None = None) -> None:
    """Every string is plain text to a page: control characters are spelt out, and markup is off."""
    console = console or plain_console()
    with blaming_files(report):
        renderables = whole_page(map_strings(report.data, printable))
    for renderable in renderables:
        if isinstance(renderable, Text) and renderable.no_wrap:  # A shell line, which a break would spoil for pasting.
            console.print(renderable, soft_wrap=True)
        else:
            console.print(Segments(_trimmed(console, renderable)), end="")


def whole_page(data: ReportData) -> list[RenderableType]:
    """The page of the report's kind, and its warnings."""
    name = f"{__package__}.{data['kind']}"
    module = importlib.import_module(name) if data["kind"].isidentifier() and importlib.util.find_spec(name) else None
    if module is None or not hasattr(module, "page"):
        raise InferProfError(f"This version can't show a report of kind {data['kind']!r}. Upgrade infer-prof.")
    renderables = list(module.page(data))
    # Unlike settings stand beside their ratio.
    if rows := [("!", notice["message"]) for notice in data["warnings"] if notice["code"] != "unlike_settings"]:
        renderables += [widgets.heading("Warnings"), widgets.facts(rows, "bold yellow")]
    return renderables


def _trimmed(console: Console, page: RenderableType) -> Iterator[Segment]:
    """Without the spaces that fill a table's lines, which get in the way when the page is pasted."""
    for line in console.render_lines(page, pad=False):
        while line and not line[-1].text.strip():
            line.pop()
        if line:
            line[-1] = Segment(line[-1].text.rstrip(), line[-1].style)
        yield from (*line, Segment.line())


def plain_console(*, stderr: bool = False) -> Console:
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False)
