"""`diff`: one saved report against another."""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated

from infer_prof import options
from infer_prof.commands.declare import command
from infer_prof.measure import flags
from infer_prof.measure.flags import Flag

if TYPE_CHECKING:
    from infer_prof.commands.result import Report

_LIMIT = "fail unless all runs are shown to be no slower than by this"
_NOISE = "the standard deviation of times between processes (default: from the reports)"
_up_to_100 = partial(options.percentage, most=100)


@dataclass
class Diff(flags.Arguments):
    """Compare two saved reports, and tell real changes from noise."""

    examples = ("old.json new.json", "main.zip branch.zip --fail-above 10 -o diff.json")

    old: Annotated[
        "Report | flags.PathLike", Flag("OLD", "a report of gemma, profile, bench or capacity", takes="position")
    ]
    new: Annotated["Report | flags.PathLike", Flag("NEW", "the report to set against it", takes="position")]
    _: KW_ONLY
    fail_above: Annotated[float | None, Flag("PERCENT", _LIMIT, check=options.percentage, parse=float)] = None
    noise: Annotated[float | None, Flag("PERCENT", _NOISE, check=_up_to_100, parse=float)] = None


diff = command(Diff)
