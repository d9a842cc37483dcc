"""`infer-prof diff`."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from infer_prof.experiments.record import Progress
    from infer_prof.reports import Report

HELP = "compare two saved reports, and tell real changes from noise"
EXAMPLES = ("old.json new.json", "main.zip branch.zip --fail-above 10 -o diff.json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help="a report of gemma, profile or bench, as .json or .zip")
    parser.add_argument("new", metavar="NEW", help="the report to set against it")
    parser.add_argument(
        "--fail-above",
        type=float,
        metavar="PERCENT",
        help="exit with 1 unless all runs are shown to be no slower than by this",
    )
    parser.add_argument(
        "--noise",
        type=float,
        metavar="PERCENT",
        help="the standard deviation of times between processes (default: from the reports)",
    )


def run(args: argparse.Namespace, progress: Progress) -> Report:
    from infer_prof.experiments.diff import diff

    return diff(args.old, args.new, fail_above=args.fail_above, noise=args.noise, progress=progress)
