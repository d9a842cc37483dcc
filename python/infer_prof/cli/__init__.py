"""The command line: flags -> experiment -> renderer.

A sub-command is a module here with `HELP`, `EXAMPLES`, `add_arguments(parser)` and `run(args, progress) -> Report`.
It imports its experiment inside `run`, so that `--help` needs no library.
"""

import argparse
import importlib
import importlib.util
import io
import os
import sys
from collections.abc import Sequence

from infer_prof.cli import flags
from infer_prof.errors import InferProfError

_NAMES = ("gemma", "profile", "bench", "check", "kv", "mask", "draft", "report", "diff", "verify", "machine")
COMMANDS = tuple(name for name in _NAMES if importlib.util.find_spec(f"{__name__}.{name}"))

_BAD_INPUT = 2
_INTERRUPTED = 130
_CLOSED_PIPE = 141


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from infer_prof import _core

        print(f"infer-prof {_core.VERSION}" + (f" ({_core.COMMIT})" if _core.COMMIT else ""))
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="infer-prof",
        description="Where an LLM's time goes, and how far each part is from this machine's limits.",
        epilog="Start with: infer-prof gemma",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(
            name,
            help=module.HELP,
            description=f"{module.HELP[0].upper()}{module.HELP[1:]}.",
            epilog="examples:\n" + "\n".join(f"  infer-prof {name} {example}".rstrip() for example in module.EXAMPLES),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        flags.add_output(command)
        command.set_defaults(run=module.run, command=name)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        args = _parser().parse_args(argv)
        from infer_prof.cli.driver import execute

        return {"ok": 0, "failed": 1, "interrupted": _INTERRUPTED}[execute(args)]
    except InferProfError as error:
        from infer_prof.render.text import printable

        print("infer-prof: error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        print("infer-prof: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _CLOSED_PIPE
