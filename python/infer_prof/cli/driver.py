"""Runs a sub-command and delivers its report."""

import argparse
import secrets
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path

from rich.live import Live
from rich.text import Text

from infer_prof.cli import inputs, signals, streams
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
    live = Live(console=console, auto_refresh=False, transient=True)

    def show(step: str) -> None:
        with streams.writing_notes():
            live.update(Text(f"{printable(step)} …", style="dim"), refresh=True)

    try:
        with streams.writing_notes():
            live.start()
        yield show
    finally:
        with streams.writing_notes():
            live.stop()


def _measure(args: argparse.Namespace) -> Report:
    try:
        # Whatever a library prints must stay out of the result.
        with redirect_stdout(sys.stderr), _progress() as progress:
            report: Report = args.run(args, progress)
            return report
    except Interrupted as interrupted:
        return interrupted.report


def _save(report: Report, args: argparse.Namespace) -> list[str]:
    """Returns what went wrong. A file that fails stops nothing, so that no single fault loses the result."""
    faults, is_kept = [], args.json or args.command == "report"
    for path in args.output:
        try:
            report.save(path)
            is_kept |= path.lower().endswith((".json", ".zip")) and not path.lower().endswith(".trace.json")
        except InferProfError as error:
            faults.append(str(error))
    if faults and not is_kept:
        with suppress(InferProfError, OSError):
            spare = Path(tempfile.gettempdir(), f"infer-prof-{report.kind}-{secrets.token_hex(4)}.json")
            report.save(spare)
            faults.append(f"The result is kept in {spare}, which `infer-prof report` reads.")
    return faults


def execute(args: argparse.Namespace) -> str:
    """Returns the report's status."""
    for path in args.output:
        formats.check(path)
    inputs.keep(args)
    report = _measure(args)
    with signals.ignored():
        faults = _save(report, args)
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
