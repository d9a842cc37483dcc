"""The argument parser. Bad usage is one `InferProfError`, like any other bad input."""

import argparse
import importlib
import itertools
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from infer_prof import options
from infer_prof.cli import flags
from infer_prof.errors import InferProfError

_SHELLS = ("bash", "zsh", "fish")
_PATHS = ("MODEL", "FILE", "PATH", "BUNDLE", "OLD", "NEW")
# These say how often to measure and not what, so nothing is lost if a later one wins.
_OVERRIDABLE = ("repeat", "warmup")
_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(=.*)?", re.DOTALL)
_EPILOG = """examples:
  infer-prof gemma
  infer-prof profile model.gguf -r native -r llama.cpp -o run.html
  infer-prof bench --help"""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False)
        self.commands: dict[str, _Parser] = {}
        self.register("action", None, _Once)
        self.given: set[str] = set()

    def error(self, message: str) -> NoReturn:
        raise InferProfError(f"{message[0].upper()}{message[1:].rstrip('.')}. See {self.prog} --help.")

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> tuple[Any, list[str]]:
        words = list(sys.argv[1:] if args is None else args)
        # First, since argparse would complain of what a misspelt flag leads to, such as a missing argument.
        self._check_flags(words[:1] if self.commands else words)
        self.given = set()
        namespace, extra = super().parse_known_args(words, namespace)
        if extra:
            self.error(f"too many arguments: {' '.join(extra)}. Quote a value that has spaces")
        return namespace, extra

    def _check_flags(self, words: Sequence[str]) -> None:
        known = self._option_string_actions
        for match in filter(None, map(_FLAG.fullmatch, itertools.takewhile("--".__ne__, words))):
            flag = match[1]
            is_joined_to_its_value = flag[:2] in known and f"-{flag}" not in known
            if flag in known or is_joined_to_its_value:
                continue
            if any(flag in command._option_string_actions for command in self.commands.values()):
                self.error(f"the flag {flag} belongs after the command")
            raise options.unknown("flag", flag, (name for name in known if name.startswith("--")))

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            what = f"{action.option_strings[-1]} value" if action.option_strings else action.dest
            raise options.unknown(what, str(value), map(str, action.choices))


class _Once(argparse.Action):
    """argparse would drop the first of two values without a word. Comma lists add up, as in llama-bench."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if self.dest in parser.given and self.dest not in _OVERRIDABLE:
            if self.type is flags.whole_numbers:
                value = getattr(namespace, self.dest) + value
            elif value != getattr(namespace, self.dest):
                parser.error(f"the flag {flag} is given twice, with different values. Give it once")
        parser.given.add(self.dest)
        setattr(namespace, self.dest, value)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from infer_prof import _core

        print(f"infer-prof {_core.VERSION}" + (f" ({_core.COMMIT})" if _core.COMMIT else ""))
        parser.exit()


class _Completion(argparse.Action):
    def __call__(self, parser: Any, _: argparse.Namespace, shell: Any, option_string: str | None = None) -> None:
        import shtab

        for command in parser.commands.values():
            for action in command._actions:
                if action.metavar in _PATHS:
                    action.complete = shtab.FILE
        print(shtab.complete(parser, shell))
        parser.exit()


def build(names: Sequence[str]) -> _Parser:
    parser = _Parser(
        prog="infer-prof",
        description="Where an LLM's time goes, and how far each part is from this machine's limits.",
        epilog=_EPILOG,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    parser.add_argument("--completion", action=_Completion, choices=_SHELLS, help="print a shell's completion script")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name in names:
        module = importlib.import_module(f"{__package__}.{name}")
        command = parser.commands[name] = commands.add_parser(
            name,
            help=module.HELP,
            description=f"{module.HELP[0].upper()}{module.HELP[1:]}.",
            epilog="examples:\n" + "\n".join(f"  infer-prof {name} {example}".rstrip() for example in module.EXAMPLES),
        )
        module.add_arguments(command)
        flags.add_output(command)
        command.set_defaults(run=module.run)
    return parser
