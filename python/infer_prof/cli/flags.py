"""Flags that several sub-commands share. Ranges are checked by the experiments, for Python callers too."""

import argparse
from pathlib import Path
from typing import Any

from infer_prof import defaults, files

MODEL_HELP = "a hub id or URL (id@revision), a folder, a .gguf file or ollama:NAME"


def whole_numbers(text: str) -> list[int]:
    try:
        return [int(item) for item in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number or a comma list of them") from None


def add_output(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("output")
    group.add_argument("--json", action="store_true", help="print the report as JSON, and nothing else")
    group.add_argument(
        "-o",
        "--output",
        action="append",
        default=[],
        metavar="FILE",
        help="also save the report; the ending picks the format (repeatable)",
    )


def add_threads(parser: argparse._ActionsContainer, *, sweeps: bool = False) -> None:
    text = "threads (default: the physical cores that this process may use; a peer keeps its own default)"
    parser.add_argument("-t", "--threads", type=whole_numbers if sweeps else int, metavar="N", help=text)


def add_weights(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("weights")
    group.add_argument("--weights", metavar="TYPE", help="convert at load: f32, f16, bf16, q8_0, q4_0 or q4_k_m")
    group.add_argument("--random-weights", action="store_true", help="need only the model's config")
    group.add_argument("--seed", type=int, default=0, metavar="N", help="for random weights (default: 0)")


def add_prompt(parser: argparse.ArgumentParser, purpose: str, *, can_keep: bool = True) -> None:
    group = parser.add_argument_group("prompt")
    either = group.add_mutually_exclusive_group()
    either.add_argument("--prompt", metavar="TEXT", help=purpose)
    either.add_argument("--prompt-file", metavar="FILE", type=Path, help="the same, from a file")
    if can_keep:
        group.add_argument("--keep-prompt", action="store_true", help="put its text in the report, not only its hash")


def add_journal(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("long runs", "Each sample is saved as it ends.")
    group.add_argument("--resume", action="store_true", help="go on from the saved samples of the same command")
    group.add_argument("--journal", metavar="FILE", help="save them here (default: under ~/.cache/infer-prof)")


def prompt_of(args: argparse.Namespace) -> str | None:
    prompt: str | None = args.prompt
    return prompt if args.prompt_file is None else files.read_prompt(args.prompt_file)


def add_measuring(parser: argparse.ArgumentParser, *, sweeps: bool, runtimes_help: str, prompt_help: str) -> None:
    """The flags of `gemma`, `profile` and `bench`."""
    parser.add_argument("-r", "--runtime", action="append", default=[], metavar="RUNTIME", help=runtimes_help)
    group = parser.add_argument_group("work", "A comma list sweeps -p, -n, -d, -b or -t." if sweeps else None)
    for short, long, text in (
        ("-p", "--prompt-tokens", f"random prompt tokens (default: {defaults.PROMPT_TOKENS})"),
        ("-n", "--new-tokens", f"tokens to generate (default: {defaults.NEW_TOKENS})"),
        ("-d", "--depth", "tokens put in the cache first, untimed (default: 0)"),
        ("-b", "--batch", "sequences decoded together (default: 1)"),
    ):
        group.add_argument(short, long, type=whole_numbers if sweeps else int, metavar="N", help=text)
    add_threads(group, sweeps=sweeps)
    kv_help = "compress the KV cache, as in snapkv:keep=0.25" + (" (repeatable; comma lists sweep)" if sweeps else "")
    group.add_argument("--kv", action="append", metavar="POLICY", help=kv_help)
    group.add_argument("--repeat", type=int, metavar="N", help=f"timed requests (default: {defaults.REPEAT})")
    group.add_argument("--warmup", type=int, metavar="N", help=f"requests before those (default: {defaults.WARMUP})")
    add_prompt(parser, prompt_help)
    add_weights(parser)
    add_journal(parser)


def measuring_of(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments for what `add_measuring` added."""
    names = ("prompt_tokens", "new_tokens", "depth", "batch", "threads", "kv", "repeat", "warmup")
    given = {name: getattr(args, name) for name in (*names, "weights", "random_weights", "seed")}
    given |= {name: getattr(args, name) for name in ("keep_prompt", "resume", "journal")}
    given |= {"runtimes": args.runtime or None, "prompt": prompt_of(args)}
    return {name: value for name, value in given.items() if value is not None}


def add_comparison(parser: argparse.ArgumentParser) -> None:
    """The arguments of `profile` and `bench`."""
    parser.add_argument("model", nargs="?", metavar="MODEL", help=f"{MODEL_HELP}; a server needs none")
    add_measuring(
        parser,
        sweeps=True,
        runtimes_help="native (default), torch, llama.cpp, ollama or openai, with options as in NAME:key=value,... "
        "(repeatable; the first is the baseline)",
        prompt_help="time this text in place of random tokens",
    )
