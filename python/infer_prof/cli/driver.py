"""Runs a sub-command and delivers its report."""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout

from rich.live import Live
from rich.text import Text

from infer_prof.cli import streams
from infer_prof.errors import InferProfError
from infer_prof.render import formats, json_file, terminal
from infer_prof.render.text import printable
from infer_prof.reports import Interrupted, Report


@contextmanager
def _progress() -> Iterator[Callable[[str], object]]:
    """One line that rewrites itself on a terminal, and a line a step in a log."""
    console = terminal.plain_console(stderr=True)
    if not console.is_interactive:
        yield lambda step: streams.tell(printable(step))
        return
    # No spinner: its thread would take CPU time from the run.
    with Live(console=console, auto_refresh=False, transient=True) as live:
        yield lambda step: live.update(Text(f"{printable(step)} …", style="dim"), refresh=True)


def execute(args: argparse.Namespace) -> str:
    """Returns the report's status."""
    for path in args.output:
        formats.check(path)
    try:
        # Whatever a library prints must stay out of the result.
        with redirect_stdout(sys.stderr), _progress() as progress:
            report: Report = args.run(args, progress)
    except Interrupted as interrupted:
        report = interrupted.report

    # Files come first and a failed one stops nothing, so that no single fault loses the result.
    faults = []
    for path in args.output:
        try:
            report.save(path)
        except InferProfError as error:
            faults.append(str(error))
    try:
        with streams.writing_results():
            if args.json:
                print(json_file.render(report).decode(), end="")
            else:
                terminal.show(report)
    except InferProfError as error:
        faults.append(str(error))
    except BrokenPipeError:
        if not faults:
            raise
    if faults:
        raise InferProfError("\n".join(faults))
    # A saved report's status is that of the command that made it.
    return "ok" if args.command == "report" else report.data["status"]
