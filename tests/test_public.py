"""`public.txt` lists what users may rely on. Lines and optional words may be added, and none may go."""

import inspect
import re
import typing
from functools import cached_property
from pathlib import Path

import infer_prof
from infer_prof import cli
from infer_prof.cli import parser
from support import pages

NAMES = sorted({*infer_prof.__all__, "MaskLogitsProcessor"})
PINNED = Path(__file__).with_name("public.txt")


def arguments(function):
    """Those that may be given by position, in order, then `*` and the others."""
    by_position, by_name = [], []
    for name, parameter in inspect.signature(function).parameters.items():
        word = name if parameter.default is parameter.empty else f"[{name}]"
        if parameter.kind is parameter.VAR_KEYWORD:
            for settings in typing.get_args(typing.get_type_hints(function).get(name)):
                by_name += [f"[{key}]" for key in settings.__annotations__]
        elif name != "self":
            (by_name if parameter.kind is parameter.KEYWORD_ONLY else by_position).append(word)
    return " ".join([*by_position, *(["*", *sorted(by_name)] if by_name else [])])


def python_lines():
    for name in NAMES:
        value = getattr(infer_prof, name)
        if not inspect.isclass(value):
            yield f"{name}({arguments(value)})"
        elif issubclass(value, BaseException):
            yield f"{name}: {value.__base__.__name__}"
        else:
            is_made_by_us = name in ("Model", "Session")
            yield name if is_made_by_us else f"{name}({arguments(value.__init__)})"
            for member in sorted(member for member in vars(value) if not member.startswith("_")):
                if isinstance(vars(value)[member], property | cached_property):
                    yield f"{name}.{member}"
                elif inspect.isroutine(method := getattr(value, member)):
                    yield f"{name}.{member}({arguments(method)})"


def flags_of(command):
    return sorted(set(command._option_string_actions) - {"-h", "--help"})


def command_lines():
    root = parser.build(cli.COMMANDS)
    yield " ".join(["infer-prof", *flags_of(root)])
    for name, command in root.commands.items():
        places = [f"[{each.metavar}]" if each.nargs else each.metavar for each in command._get_positional_actions()]
        yield " ".join(["infer-prof", name, *places, *flags_of(command)])


def test_the_public_names_are_the_pinned_ones():
    assert [*python_lines(), *command_lines()] == PINNED.read_text().splitlines()


def test_the_manual_has_every_public_name_and_flag():
    words = {word for page in pages.MANUAL for word in re.findall(r"[\w-]+", page.read_text(encoding="utf-8"))}
    spellings = [[name] for name in NAMES]
    for command in parser.build(cli.COMMANDS).commands.values():
        spellings += [action.option_strings for action in command._get_optional_actions() if action.dest != "help"]
    assert [each for each in spellings if not words.intersection(each)] == []
