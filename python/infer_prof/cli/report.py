"""`infer-prof report`."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from infer_prof.experiments.record import Progress
    from infer_prof.reports import Report

HELP = "show a saved report again, or write it in another format"
EXAMPLES = ("run.json", "run.json -o run.html", "run.zip -o run.md -o run.csv -o run.trace.json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a report (.json) or a bundle (.zip) of any command")


def run(args: argparse.Namespace, progress: Progress) -> Report:
    from infer_prof.experiments.report import report

    return report(args.file)
