"""`infer-prof verify`."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from infer_prof.experiments.record import Progress
    from infer_prof.reports import Report

HELP = "recompute a bundle's summary from its raw records"
EXAMPLES = ("run.zip", "unpacked-run/")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="a file saved with -o FILE.zip, or the folder it unpacks to")


def run(args: argparse.Namespace, progress: Progress) -> Report:
    from infer_prof.experiments.verify import verify

    return verify(args.bundle, progress=progress)
