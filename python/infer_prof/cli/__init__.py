"""The command line: flags -> experiment -> renderer.

A sub-command is a module here, named in `COMMANDS`, with `HELP`, `EXAMPLES`, `add_arguments(parser)` and
`run(args, progress) -> Report`. It imports its experiment inside `run`, so that `--help` needs no library.
"""

import io
import sys
from collections.abc import Sequence

from infer_prof.cli import signals, streams
from infer_prof.errors import InferProfError

COMMANDS = ("gemma", "profile", "bench", "check", "kv", "mask", "draft", "report", "diff", "verify", "machine")

_BAD_INPUT = 2
_INTERRUPTED = 130
_CLOSED_PIPE = 141


def _run(argv: Sequence[str] | None) -> int:
    from infer_prof.cli.parser import build

    parser = build(COMMANDS)
    with streams.writing_results():
        args = parser.parse_args(argv)
    from infer_prof.cli.driver import execute

    return {"ok": 0, "failed": 1, "interrupted": _INTERRUPTED}[execute(args)]


def _refuse(message: str) -> int:
    from infer_prof.render.text import printable

    streams.tell("infer-prof: error: " + "\n".join(map(printable, message.split("\n"))))
    return _BAD_INPUT


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        with signals.as_ctrl_c():
            return _run(argv)
    except InferProfError as error:
        return _refuse(str(error))
    except MemoryError:
        return _refuse("Out of memory. Use a smaller model, weight type, batch or context.")
    except KeyboardInterrupt:
        streams.tell("infer-prof: interrupted")
        return _INTERRUPTED
    except BrokenPipeError:
        return _CLOSED_PIPE
