"""`capacity`: how many users a server can take."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, TypeAlias

from infer_prof import defaults, options
from infer_prof.commands.declare import command
from infer_prof.errors import InferProfError
from infer_prof.measure import flags
from infer_prof.measure.flags import Flag

MAX_USERS, MAX_RATE, MAX_SECONDS, MAX_LEVELS = 4096, 2000, 3600, 64
LIMITS = ("ttft", "tpot", "itl", "latency")
SLO = "ttft=2,tpot=0.1"
Length: TypeAlias = int | str | tuple[int, int]


def _positive(name: str, value: object, most: float) -> float:
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    if (number := options.positive(name, value)) > most:
        raise InferProfError(f"{name} must be at most {most}, not {number:g}.")
    return number


def _seconds(name: str, value: object) -> float:
    return _positive(name, value, MAX_SECONDS)


def _rates(name: str, value: object) -> list[float]:
    parts = [part for each in options.listed(value) for part in (each.split(",") if isinstance(each, str) else [each])]
    return [_positive(name, part, MAX_RATE) for part in parts or [value]]


def lengths(name: str, value: object) -> list[int]:
    """The least and the most."""
    ends: list[Any] = list(value) if isinstance(value, tuple | list) else [value]
    if isinstance(value, str) and (match := re.fullmatch(r" *([0-9]{1,20}) *(?:- *([0-9]{1,20}))? *", value)):
        ends = [int(end) for end in match.groups() if end]
    if len(ends) not in (1, 2) or isinstance(ends[0], str):
        raise InferProfError(f"{name} must be a number, or a range such as 64-512, not {value!r}.")
    low = options.whole(name, ends[0], *flags.TOKENS)
    return [low, options.whole(name, ends[-1], low, defaults.MAX_TOKENS)]


def limits(_: str, value: object) -> dict[str, float]:
    pairs = value.items() if isinstance(value, Mapping) else [item.split("=") for item in str(value).split(",")]
    if not pairs or any(len(pair) != 2 for pair in pairs):
        raise InferProfError(f"The SLO is limits in seconds, as in --slo {SLO}, not {value!r}.")
    found: dict[str, float] = {}
    for key, seconds in pairs:
        if (name := str(key).strip().lower()) not in LIMITS:
            raise options.unknown("limit", name, LIMITS)
        if name in found:
            raise InferProfError(f"The limit {name} is given twice. Give it once.")
        found[name] = _seconds(f"The limit {name}, in seconds,", seconds)
    return found


_MODEL = Flag("MODEL", "the server's name for the model, if it has several", takes="position")
_RUNTIMES = Flag("RUNTIME", "ollama or openai, as in openai:url=URL", "-r --runtime", takes="repeats")
_USERS = Flag("N,...", "users, who each ask again as their answer ends", within=(1, MAX_USERS), takes="commas")
_RATE = Flag("R,...", "requests a second, as Poisson arrivals", check=_rates, takes="repeats")
_SLO = Flag("LIMITS", f"seconds that 95% of requests must keep, for any of {', '.join(LIMITS)}", check=limits)
_PROMPT_TOKENS = f"random prompt tokens, or a range (default: {defaults.PROMPT_TOKENS})"
_PROMPTS = Flag("FILE", "your own prompts: one a line, or a .jsonl, .json, .csv or .tsv file", check=flags.path)
_PREFIX = Flag("N", "tokens before every prompt that the server may cache", within=(0, defaults.MAX_TOKENS))


@dataclass
class Capacity(flags.Arguments):
    """How many users a server can take, and what gives way first.

    With neither --users nor --rate, it searches for the most users that meet the SLO, and confirms the answer.
    """

    examples = (
        "ollama:gemma4:e2b --slo ttft=2,tpot=0.1",
        "-r openai:url=http://127.0.0.1:8080/v1 --users 1,2,4,8 -o load.html",
        "-r openai:url=http://127.0.0.1:8000/v1 --rate 2,4 -p 128-2048",
    )

    model: Annotated[str | None, _MODEL] = None
    runtimes: Annotated[flags.Names, _RUNTIMES] = None
    _: KW_ONLY
    users: Annotated[flags.Sweep, _USERS] = None
    rate: Annotated[float | Sequence[float] | None, _RATE] = None
    slo: Annotated[str | Mapping[str, float], _SLO] = SLO
    seconds: Annotated[float, Flag("N", "the time to measure each level for", check=_seconds)] = 20
    prompt_tokens: Annotated[Length | None, Flag("N[-N]", _PROMPT_TOKENS, "-p", check=lengths)] = None
    new_tokens: Annotated[Length, Flag("N[-N]", "tokens to generate, or a range", "-n", check=lengths)] = 64
    prompts: Annotated[flags.PathLike | None, _PROMPTS] = None
    shared_prefix: Annotated[int, _PREFIX] = 0
    threads: Annotated[int | None, Flag("N", "Ollama's threads", "-t", (1, defaults.MAX_THREADS))] = None
    device: Annotated[str | None, Flag("DEVICE", f"what the server runs on: {flags.DEVICE_HELP}")] = None
    seed: Annotated[int, Flag("N", "for the lengths and the arrivals", within=(0, defaults.MAX_SEED))] = 0


capacity = command(Capacity)
