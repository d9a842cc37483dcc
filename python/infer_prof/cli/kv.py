"""`infer-prof kv`."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from infer_prof import defaults
from infer_prof.cli import flags

if TYPE_CHECKING:
    from infer_prof.experiments.record import Progress
    from infer_prof.reports import Report

HELP = "what compressing the KV cache saves, and what it costs in quality"
EXAMPLES = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "./model --kv snapkv:keep=0.5,0.25 --kv quant:bits=4,2 --task needle -o run.html",
    "./model --task perplexity --data book.txt --seeds 3 -o table.tex -o run.zip",
    "./model -r torch:device=cuda --task ruler:length=32768 --resume",
)
_ARGUMENTS = (
    *("kv", "tasks", "data", "samples", "seed", "seeds", "new_tokens", "max_loss"),
    *("threads", "weights", "random_weights", "resume", "journal"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    parser.add_argument(
        "-r", "--runtime", action="append", default=[], metavar="RUNTIME", help="native (default) or torch[:options]"
    )
    flags.add_threads(parser)

    group = parser.add_argument_group("work", "A comma list sweeps an option, as in snapkv:keep=0.5,0.25,pool=7.")
    group.add_argument(
        "--kv",
        action="extend",
        nargs="+",
        metavar="POLICY",
        help="window, snapkv, quant, spg or random (default: each); none always runs",
    )
    group.add_argument(
        "--task",
        action="extend",
        nargs="+",
        dest="tasks",
        metavar="TASK",
        help="perplexity, wikitext, needle, ruler or one of its tasks, multi_turn, multi_request or longbench "
        "(default: short perplexity, needle and multi_turn)",
    )
    group.add_argument("--data", metavar="PATH", help="the text or data set of perplexity, wikitext or longbench")
    for names, text in (
        (["--samples"], "samples of each task for each seed; of each cell, for needle"),
        (["--seed"], f"the first seed (default: {defaults.KV_SEED})"),
        (["--seeds"], "the number of seeds (default: 1)"),
        (
            ["-n", "--new-tokens"],
            f"tokens generated to time decoding in perplexity; 0 times nothing (default: {defaults.KV_NEW_TOKENS})",
        ),
    ):
        group.add_argument(*names, type=int, metavar="N", help=text)
    group.add_argument(
        "--max-loss",
        type=float,
        metavar="PERCENT",
        help=f"the loss of quality that the finding accepts (default: {defaults.KV_MAX_LOSS_PERCENT:g})",
    )

    flags.add_journal(parser)

    group = parser.add_argument_group("weights")
    group.add_argument("--weights", metavar="TYPE", help="convert at load: f32, f16, bf16, q8_0, q4_0 or q4_k_m")
    group.add_argument("--random-weights", action="store_true", help="for memory and speed alone")


def run(args: argparse.Namespace, progress: Progress) -> Report:
    from infer_prof.errors import InferProfError
    from infer_prof.experiments.kv import kv

    runtime, *others = args.runtime or ["native"]
    if others:
        raise InferProfError("kv compares policies on one runtime. Give -r once.")
    given = {name: value for name in _ARGUMENTS if (value := getattr(args, name)) is not None}
    return kv(args.model, runtime=runtime, progress=progress, **given)
