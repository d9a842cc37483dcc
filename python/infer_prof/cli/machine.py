"""`infer-prof machine`."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from infer_prof.cli import flags

if TYPE_CHECKING:
    from infer_prof.experiments.record import Progress
    from infer_prof.reports import Report

HELP = "measure this machine's read bandwidth and peak arithmetic"
EXAMPLES = ("", "-t 1,2,4")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_threads(parser, sweeps=True)


def run(args: argparse.Namespace, progress: Progress) -> Report:
    from infer_prof.experiments.machine import machine

    return machine(threads=args.threads, progress=progress)
