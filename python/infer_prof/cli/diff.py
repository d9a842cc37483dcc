"""`infer-prof diff`."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from infer_prof import defaults
from infer_prof.cli import flags

if TYPE_CHECKING:
    from infer_prof.experiments.record import Progress
    from infer_prof.reports import Report

HELP = "compare two saved reports, and tell real changes from noise"
EXAMPLES = ("old.json new.json", "main.zip branch.zip --fail-above 10 -o diff.json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help="a report of gemma, profile or bench, as .json or .zip")
    parser.add_argument("new", metavar="NEW", help="the report to set against it")
    parser.add_argument(
        "--fail-above", type=float, metavar="PERCENT", help="exit with 1 on a real slow-down of more than this"
    )
    parser.add_argument(
        "--noise",
        type=float,
        default=defaults.NOISE_PERCENT,
        metavar="PERCENT",
        help=f"the standard deviation of times between processes (default: {defaults.NOISE_PERCENT:g})",
    )


def run(args: argparse.Namespace, progress: Progress) -> Report:
    from infer_prof.experiments.diff import diff

    flags.keep_inputs(args, args.old, args.new)
    return diff(args.old, args.new, fail_above=args.fail_above, noise=args.noise, progress=progress)
