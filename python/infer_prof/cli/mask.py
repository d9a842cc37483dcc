"""`infer-prof mask`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from infer_prof.cli import flags

if TYPE_CHECKING:
    from infer_prof.experiments.record import Progress
    from infer_prof.reports import Report

HELP = "time the mask that makes output complete within a token budget"
EXAMPLES = (
    "",
    "HuggingFaceTB/SmolLM2-135M-Instruct --schema person.json --budget 40",
    "model.gguf --regex '[0-9]{3}-[0-9]{4}' --budget 8",
)
_PASSED = (
    *("schema", "regex", "budget", "temperature", "threads", "weights", "random_weights"),
    *("vocab_size", "batch", "warmup", "cell_seconds", "repeat", "seed", "keep_prompt"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help=f"{flags.MODEL_HELP}; without one, the grid runs")
    parser.add_argument(
        "--repeat", type=int, metavar="N", help="timed steps a cell (default: 1000), or outputs a rule (default: 8)"
    )
    group = parser.add_argument_group("with a model")
    either = group.add_mutually_exclusive_group()
    either.add_argument("--schema", type=Path, metavar="FILE", help="a JSON schema (default: a built-in one)")
    either.add_argument("--regex", metavar="REGEX", help="what the whole output must match")
    group.add_argument(
        "--budget", "-n", "--new-tokens", type=int, metavar="N", help="the most tokens an output (default: 50)"
    )
    group.add_argument("--temperature", type=float, metavar="X", help="of all outputs but the first (default: 0.8)")
    flags.add_threads(group)
    flags.add_prompt(parser, "the user's message (default: a request for an example)")
    flags.add_weights(parser)
    group = parser.add_argument_group("the grid")
    group.add_argument("--vocab-size", type=flags.whole_numbers, metavar="N", help="(default: 32000,151643,262144)")
    group.add_argument("-b", "--batch", type=flags.whole_numbers, metavar="N", help="(default: 1,4,16,64)")
    group.add_argument("--warmup", type=int, metavar="N", help="steps before the timed ones (default: 100)")
    group.add_argument(
        "--cell-seconds", type=float, metavar="X", help="a cell runs fewer steps to end in this time (default: 0.7)"
    )


def run(args: argparse.Namespace, progress: Progress) -> Report:
    from infer_prof.experiments.mask import mask

    settings = {name: getattr(args, name) for name in _PASSED}
    return mask(args.model, prompt=flags.prompt_of(args), progress=progress, **settings)
