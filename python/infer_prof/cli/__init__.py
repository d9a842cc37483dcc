"""The command line: from flags to a command's function, and from its report to the terminal and to files."""

import io
import os
import sys
from collections.abc import Sequence

import click
from click.shell_completion import shell_complete

from infer_prof import interrupts
from infer_prof.cli import parser, streams
from infer_prof.errors import InferProfError
from infer_prof.pages.text import printable

_BAD_INPUT = 2
_INTERRUPTED = 130
_CLOSED_PIPE = 141


def _run(words: list[str]) -> int:
    if instruction := os.environ.get(parser.COMPLETE_VARIABLE):
        return shell_complete(parser.build(), {}, "infer-prof", parser.COMPLETE_VARIABLE, instruction)
    try:
        with streams.writing_results():
            name, values = parser.parse(words)
    except click.exceptions.Exit as done:
        return done.exit_code
    from infer_prof.cli import driver  # Late, so that --help needs no library but click.

    return {"ok": 0, "failed": 1, "interrupted": _INTERRUPTED}[driver.execute(name, values)]


def _refuse(message: str) -> int:
    streams.tell("infer-prof: error: " + "\n".join(map(printable, message.split("\n"))))
    return _BAD_INPUT


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        with interrupts.as_ctrl_c():
            return _run(list(sys.argv[1:] if argv is None else argv))
    except InferProfError as error:
        return _refuse(str(error))
    except MemoryError:
        return _refuse("Out of memory. Use a smaller model, weight type, batch or context.")
    except KeyboardInterrupt:
        streams.tell("infer-prof: interrupted")
        return _INTERRUPTED
    except BrokenPipeError:
        return _CLOSED_PIPE
