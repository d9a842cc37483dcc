"""Runs a sub-command and delivers its report."""

import secrets
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from rich.live import Live
from rich.text import Text

from infer_prof import files, interrupts
from infer_prof.cli import inputs, streams
from infer_prof.commands import result
from infer_prof.commands.registry import COMMANDS
from infer_prof.commands.result import Interrupted, Report
from infer_prof.errors import InferProfError
from infer_prof.measure.flags import Progress
from infer_prof.pages import terminal
from infer_prof.pages.text import printable


@contextmanager
def _progress() -> Iterator[Progress]:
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


def _measure(name: str, values: dict[str, Any]) -> Report:
    if path := values.pop("prompt_file", None):
        if values["prompt"] is not None:
            raise InferProfError("Both --prompt and --prompt-file are given. Give one of them.")
        values["prompt"] = files.read_prompt(path)
    try:
        # Whatever a library prints must stay out of the result.
        with redirect_stdout(sys.stderr), _progress() as progress:
            report: Report = COMMANDS[name].function(**values, progress=progress)
            return report
    except Interrupted as interrupted:
        return interrupted.report


def _save(report: Report, outputs: list[str], is_kept: bool) -> list[str]:
    """Returns what went wrong. A file that fails stops nothing, so that no single fault loses the result."""
    faults = []
    for path in outputs:
        try:
            report.save(path)
            is_kept |= result.ending_of(path) in (".json", ".zip")
        except InferProfError as error:
            faults.append(str(error))
    if faults and not is_kept:
        with suppress(InferProfError, OSError):
            spare = Path(tempfile.gettempdir(), f"infer-prof-{report.kind}-{secrets.token_hex(4)}.json")
            report.save(spare)
            faults.append(f"The result is kept in {spare}, which `infer-prof report` reads.")
    return faults


def execute(name: str, values: dict[str, Any]) -> str:
    """Returns the report's status."""
    outputs, is_json, is_full = values.pop("output") or [], values.pop("json"), values.pop("full")
    for path in outputs:
        result.check_output(path)
        inputs.keep(values, path)
    report = _measure(name, values)
    was_saved = report._file is not None
    with interrupts.noted():
        faults = _save(report, outputs, is_json or was_saved)
    try:
        with streams.writing_results():
            if is_json:
                print(report._as(".json").decode(), end="")
            else:
                report.show(full=is_full)
    except InferProfError as error:
        faults.append(str(error))
    except BrokenPipeError:
        if not faults:
            raise
    if faults:
        raise InferProfError("\n".join(faults))
    # A saved report's status is that of the command that made it.
    return "ok" if was_saved else str(report.data["status"])
