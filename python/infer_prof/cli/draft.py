"""`infer-prof draft`."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from infer_prof import defaults
from infer_prof.cli import flags

if TYPE_CHECKING:
    from infer_prof.experiments.record import Progress
    from infer_prof.reports import Report

HELP = "time n-gram drafting: its searches alone, or its speed-up on a model"
EXAMPLES = (
    "",
    "--groups 1,3",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "model.gguf --prompt-file edit.txt -n 256 --draft ngram:max_draft=7",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help=f"{flags.MODEL_HELP}; without it, the searches")
    parser.add_argument(
        "--groups", type=flags.whole_numbers, metavar="N,...", help="without MODEL: groups from 1 to 5 (default: all)"
    )
    parser.add_argument(
        "-t", "--threads", type=int, metavar="N", help="MODEL's (default: the physical cores), or torch's (default: 1)"
    )
    parser.add_argument(
        "--repeat",
        type=int,
        metavar="N",
        help=f"timed runs of a prompt (default: {defaults.REPEAT}), or the most samples of a search (default: 100)",
    )
    group = parser.add_argument_group("with MODEL")
    group.add_argument("--draft", metavar="DRAFTER", help="ngram[:max_ngram=N,max_draft=N,adaptive=off]")
    group.add_argument("--kv", metavar="POLICY", help="compress the KV cache on both sides, as in snapkv:keep=0.25")
    group.add_argument("-n", "--new-tokens", type=int, metavar="N", help="the most tokens to generate (default: 128)")
    group.add_argument("-p", "--prompt-tokens", type=int, metavar="N", help="a prompt of random tokens")
    group.add_argument("--no-chat", action="store_true", help="continue the prompt as it is, with no chat template")
    group.add_argument("--warmup", type=int, metavar="N", help=f"short runs first (default: {defaults.WARMUP})")
    flags.add_prompt(parser, "a user's message, in place of the built-in prompts")
    flags.add_weights(parser)
    parser.set_defaults(seed=None)


def run(args: argparse.Namespace, progress: Progress) -> Report:
    from infer_prof.experiments.draft import draft

    names = ("groups", "prompt_tokens", "new_tokens", "draft", "kv", "threads", "repeat", "warmup")
    given = {name: getattr(args, name) for name in (*names, "weights", "random_weights", "seed", "keep_prompt")}
    return draft(args.model, prompt=flags.prompt_of(args), chat=not args.no_chat, progress=progress, **given)
