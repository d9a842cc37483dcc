"""`mask`: what the budgeted mask costs, alone or in a model's decode loop."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any

from infer_prof import defaults, options
from infer_prof.commands.declare import command
from infer_prof.measure import flags
from infer_prof.measure.flags import Flag, Sweep

_REPEAT = "timed steps a cell of the grid (default: 1000), or outputs a rule (default: 8)"
_SCHEMA = Flag("FILE", "a JSON schema (default: a built-in one)", parse=Path)
_BUDGET = Flag("N", "the most tokens an output", "--budget -n --new-tokens", (1, 2**31 - 1))
_VOCABULARIES = Flag("N,...", "the grid's vocabularies", within=(1000, 1 << 20), takes="commas")
_BATCHES = Flag("N,...", "the grid's batches", "-b", (1, defaults.MAX_BATCH), takes="commas")
_CELL_SECONDS = Flag("X", "a cell runs fewer steps to end in this time", check=options.positive, parse=float)


@dataclass
class Mask(flags.Arguments):
    """Time the mask that makes output complete within a token budget.

    Without a model, it times the mask over a grid. With one, it generates with and without the budget rule, and fails
    if an output under that rule is not valid.
    """

    examples = (
        "",
        "HuggingFaceTB/SmolLM2-135M-Instruct --schema person.json --budget 40",
        "model.gguf --regex '[0-9]{3}-[0-9]{4}' --budget 8",
    )
    needs_model = ("schema", "regex", "budget", "prompt", "temperature", "threads", "weights", "random_weights")
    needs_no_model = ("vocab_size", "batch", "warmup", "cell_seconds")

    model: flags.OptionalModel = None
    _: KW_ONLY
    schema: Annotated[Mapping[str, Any] | flags.PathLike | type | None, _SCHEMA] = None
    regex: Annotated[str | None, Flag("REGEX", "what the whole output must match")] = None
    budget: Annotated[int, _BUDGET] = 50
    prompt: flags.Prompt = None
    keep_prompt: flags.KeepPrompt = False
    temperature: Annotated[float, Flag("X", "of all outputs but the first", check=options.positive, parse=float)] = 0.8
    threads: flags.Threads = None
    weights: flags.Weights = None
    random_weights: flags.RandomWeights = False
    vocab_size: Annotated[Sweep, _VOCABULARIES] = (32_000, 151_643, 262_144)
    batch: Annotated[Sweep, _BATCHES] = (1, 4, 16, 64)
    warmup: flags.Warmup = 100
    cell_seconds: Annotated[float, _CELL_SECONDS] = 0.7
    repeat: Annotated[int | None, Flag("N", _REPEAT, within=flags.REPEATS, takes="last")] = None
    seed: flags.Seed = 0


mask = command(Mask)
