"""`infer-prof check`."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from infer_prof.cli import flags

if TYPE_CHECKING:
    from infer_prof.experiments.record import Progress
    from infer_prof.reports import Report

HELP = "compare the native engine with transformers, layer by layer"
EXAMPLES = ("HuggingFaceTB/SmolLM2-135M-Instruct", "google/gemma-4-E2B-it --weights q4_k_m", "model.gguf -p 700")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    parser.add_argument(
        "-p", "--prompt-tokens", type=int, metavar="N", help="tokens (default: enough to pass the sliding window)"
    )
    flags.add_threads(parser)
    parser.add_argument("--weights", metavar="TYPE", help="convert the engine's weights, to see what that costs")
    parser.add_argument(
        "--tolerance", type=float, metavar="X", help="the most error that a layer may add (default: by weight type)"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="for random prompt tokens (default: 0)")
    flags.add_prompt(parser, "run this text in place of the built-in one", can_keep=False)


def run(args: argparse.Namespace, progress: Progress) -> Report:
    from infer_prof.experiments.check import check

    return check(
        args.model,
        prompt=flags.prompt_of(args),
        prompt_tokens=args.prompt_tokens,
        threads=args.threads,
        weights=args.weights,
        tolerance=args.tolerance,
        seed=args.seed,
        progress=progress,
    )
