"""`kv`: what compressing the KV cache saves, and what it costs."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from infer_prof import defaults, options
from infer_prof.commands.declare import command
from infer_prof.measure import flags
from infer_prof.measure.flags import Flag

MAX_SAMPLES = 100_000

_POLICIES = "window, snapkv, quant, spg or random (default: each); none always runs"
_TASKS = (
    "perplexity, wikitext, needle, ruler or one of its tasks, multi_turn, multi_request or longbench "
    "(default: short perplexity, needle and multi_turn)"
)
_DATA = Flag("PATH", "the text or data set of perplexity, wikitext or longbench", check=flags.path)
_SAMPLES = Flag("N", "samples of each task for each seed; of each cell, for needle", within=(1, MAX_SAMPLES))
_NEW_TOKENS = Flag("N", "tokens that time decoding in perplexity; 0 times nothing", "-n", (0, defaults.MAX_TOKENS))
_CLUSTER = Flag("ADDRESS", "run the samples on this Dask scheduler, or start one with local:workers=N")
_MAX_LOSS = Flag("PERCENT", "the loss of quality that the finding accepts", check=options.percentage, parse=float)


@dataclass
class Kv(flags.Arguments):
    """What compressing the KV cache saves, and what it costs in quality.

    Every policy runs on the same samples of the tasks. A comma list sweeps an option, as in snapkv:keep=0.5,0.25. It
    fails if any sample had an error.
    """

    examples = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "./model --kv snapkv:keep=0.5,0.25 --kv quant:bits=4,2 --task needle -o run.html",
        "./model --task perplexity --data book.txt --seeds 3 -o table.tex -o run.zip",
        "./model -r torch:device=cuda --task ruler:length=32768 --resume",
        "./model --task needle --seeds 10 --cluster local:workers=4",
    )

    model: flags.NamedModel
    _: KW_ONLY
    kv: Annotated[flags.Names, Flag("POLICY...", _POLICIES, takes="words")] = None
    tasks: Annotated[flags.Names, Flag("TASK...", _TASKS, "--task", takes="words")] = None
    runtime: Annotated[str, Flag("RUNTIME", "native or torch[:options]", "-r")] = "native"
    data: Annotated[flags.PathLike | None, _DATA] = None
    samples: Annotated[int | None, _SAMPLES] = None
    seed: Annotated[int, Flag("N", "the first seed", within=(0, 2**32))] = 42
    seeds: Annotated[int, Flag("N", "the number of seeds", within=(1, 1000))] = 1
    new_tokens: Annotated[int, _NEW_TOKENS] = 32
    max_loss: Annotated[float, _MAX_LOSS] = 5.0
    threads: flags.Threads = None
    weights: flags.Weights = None
    random_weights: flags.RandomWeights = False
    resume: flags.Resume = False
    journal: flags.Journal = None
    cluster: Annotated[str | None, _CLUSTER] = None


kv = command(Kv)
