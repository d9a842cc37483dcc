"""`infer-prof gemma`."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from infer_prof import defaults
from infer_prof.cli import flags

if TYPE_CHECKING:
    from infer_prof.experiments.record import Progress
    from infer_prof.reports import Report

HELP = "the whole picture for Gemma 4: profile, parts, prediction, Ollama"
EXAMPLES = ("", "google/gemma-4-E2B-it -p 512 -o run.json", "google/gemma-4-E4B-it --random-weights")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help=f"{flags.MODEL_HELP} (default: Gemma 4 E2B, with random weights unless it is in the hub cache)",
    )
    flags.add_measuring(
        parser,
        sweeps=False,
        runtimes_help="a runtime to show beside ours, such as torch (repeatable)",
        prompt_help=f"the text to continue (default: {defaults.QUESTION!r})",
    )


def run(args: argparse.Namespace, progress: Progress) -> Report:
    from infer_prof.experiments.gemma import gemma

    return gemma(args.model, progress=progress, **flags.measuring_of(args))
