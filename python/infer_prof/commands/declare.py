"""Makes a command, which is both a function and a sub-command, of a package here. The package holds:

- `__init__.py`: a dataclass of `flags.Arguments`, given to `command`. It imports no library.
- `run.py`: `run(arguments, progress)`, which measures and returns the raw record.
- `page.py`: `page(data)`, which yields the blocks of its page, and perhaps `charts(data)`.
- `section.py`, if the record has fields of its own: their type `Data`. It may add `summarise(data)` for those that
  are `Derived`, `faults(data, tolerance)` for `verify`, `tracks(data)` for the trace, and `csv_tables(data)` and a
  bundle's `LAYOUT` for what is too large for one table or file.
"""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, cast

from infer_prof import options
from infer_prof.commands import registry
from infer_prof.errors import InferProfError
from infer_prof.measure.flags import Arguments

if TYPE_CHECKING:
    from infer_prof.commands.result import Report

P = ParamSpec("P")


def command(arguments: Callable[P, Arguments]) -> "Callable[P, Report]":
    declared, name = cast(type[Arguments], arguments), arguments.__module__.rpartition(".")[2]
    signature = inspect.signature(declared).replace(return_annotation="Report")

    def function(*args: P.args, **kwargs: P.kwargs) -> "Report":
        from infer_prof.commands import result

        for key in kwargs.keys() - signature.parameters.keys():
            raise options.unknown("argument", key, signature.parameters)
        given = _checked(declared, signature, signature.bind(*args, **kwargs).arguments)
        # The cache tells each line once.
        progress = functools.cache(given.progress or (lambda _: None))
        made = registry.find(name, "run", "run")(given, progress)
        return made if isinstance(made, result.Report) else result.finish(made)

    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = declared.__module__, declared.__doc__
    vars(function)["__signature__"] = signature
    registry.COMMANDS[name] = registry.Command(declared, function)
    return function


def _checked(declared: type[Arguments], signature: inspect.Signature, values: dict[str, Any]) -> Arguments:
    flags, given = declared.flags(), dict[str, Any]()
    for name, value in values.items():
        default = signature.parameters[name].default
        if default is inspect.Parameter.empty or not (value is None or (value is default and type(value) is bool)):
            given[name] = flags[name].checked(name, value) if name in flags else value
    has_model = given.get("model") is not None
    for name in given.keys() & (declared.needs_no_model if has_model else declared.needs_model):
        flag = f"--{'no-' * (given[name] is False)}{name.replace('_', '-')}"
        problem = "is for a run without MODEL. Drop the MODEL" if has_model else "needs MODEL. Name one"
        raise InferProfError(f"{flag} {problem}, or leave the flag out.")
    return declared(**given)
