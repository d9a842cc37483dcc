"""`infer-prof bench`."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from infer_prof.cli import flags

if TYPE_CHECKING:
    from infer_prof.experiments.record import Progress
    from infer_prof.reports import Report

HELP = "end-to-end speed of any mix of runtimes; comma lists sweep"
EXAMPLES = (
    "m.gguf -r native -r llama.cpp -p 128,512 -t 2,4",
    "./model -r native -r native:weights=q8_0",
    "-r ollama:model=gemma4:e2b",
    "openai-community/gpt2 --torch-matrix",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_comparison(parser)
    parser.add_argument(
        "--torch-matrix",
        nargs="*",
        metavar="FILTER",
        help="run torch in every mode with every attention kernel, or the part that the filters pick",
    )


def run(args: argparse.Namespace, progress: Progress) -> Report:
    from infer_prof.experiments.bench import bench

    matrix = False if args.torch_matrix is None else args.torch_matrix or True
    return bench(args.model, torch_matrix=matrix, progress=progress, **flags.measuring_of(args))
