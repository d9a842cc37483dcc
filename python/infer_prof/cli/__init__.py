"""The command line: flags -> experiment -> renderer.

A sub-command is a module here, named in `COMMANDS`, with `HELP`, `EXAMPLES`, `add_arguments(parser)` and
`run(args, progress) -> Report`. It imports its experiment inside `run`, so that `--help` needs no library.
"""

import importlib.util
import io
import sys
from collections.abc import Sequence

from infer_prof.cli import parser, streams
from infer_prof.errors import InferProfError

_NAMES = ("gemma", "profile", "bench", "check", "kv", "mask", "draft", "report", "diff", "verify", "machine")
COMMANDS = tuple(name for name in _NAMES if importlib.util.find_spec(f"{__package__}.{name}"))

_BAD_INPUT = 2
_INTERRUPTED = 130
_CLOSED_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        arguments = parser.build(COMMANDS)
        with streams.writing_results():
            args = arguments.parse_args(argv)
        from infer_prof.cli.driver import execute

        return {"ok": 0, "failed": 1, "interrupted": _INTERRUPTED}[execute(args)]
    except InferProfError as error:
        from infer_prof.render.text import printable

        streams.tell("infer-prof: error: " + "\n".join(map(printable, str(error).split("\n"))))
        return _BAD_INPUT
    except KeyboardInterrupt:
        streams.tell("infer-prof: interrupted")
        return _INTERRUPTED
    except BrokenPipeError:
        return _CLOSED_PIPE
