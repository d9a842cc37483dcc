"""The evaluations of `kv`, written `name[:key=value,...]`. They make samples and score replies, and run no model."""

import dataclasses
import itertools
import math
import os

from infer_prof import options
from infer_prof.errors import InferProfError
from infer_prof.tasks.longbench import LongBench
from infer_prof.tasks.needle import Needle
from infer_prof.tasks.perplexity import Perplexity, WikiText
from infer_prof.tasks.prompter import Prompter
from infer_prof.tasks.reasoning import CommonWords, FrequentWords, Variables
from infer_prof.tasks.retrieval import MultiKey, MultiQuery, MultiRequest, MultiTurn, MultiValue, Single
from infer_prof.tasks.sample import Sample, Turn
from infer_prof.tasks.task import FILE_OPTIONS, Task

__all__ = ["Prompter", "Sample", "Task", "Turn", "names", "sweep", "takes_data"]

_MAX_SWEEP = 256
_RULER = (Single, MultiKey, MultiValue, MultiQuery, Variables, CommonWords, FrequentWords)
_KINDS: dict[str, tuple[type[Task], ...]] = {
    **{kind.name: (kind,) for kind in (Perplexity, WikiText, Needle, *_RULER, MultiTurn, MultiRequest, LongBench)},
    "ruler": _RULER,
}


def names() -> list[str]:
    return list(_KINDS)


def takes_data(task: Task | type[Task]) -> bool:
    return hasattr(task, "data")


def sweep(text: str, data: str | os.PathLike[str] | None = None, samples: int | None = None) -> list[Task]:
    """One task for each combination of the values in comma lists. `data` and `samples` apply where `text` has none."""
    if not isinstance(text, str):
        raise InferProfError(f'A task is a str such as "needle:length=2048", not {type(text).__name__}.')
    name, given = options.split(text)
    if (kinds := _KINDS.get(name.lower().replace("-", "_"))) is None:
        raise options.unknown("task", name, _KINDS)
    defaults = {} if samples is None else {"samples": str(samples)}
    if data is not None and takes_data(kinds[0]):
        defaults["data"] = str(data)
    unswept = (*FILE_OPTIONS, *kinds[0].unswept)
    lists = [[values] if key in unswept else map(str.strip, values.split(",")) for key, values in given.items()]
    choices = [list(dict.fromkeys(values)) for values in lists]
    if (count := math.prod(map(len, choices))) > _MAX_SWEEP:
        raise InferProfError(f"The lists in {name} make {count} tasks. Sweep at most {_MAX_SWEEP} at a time.")
    return [
        dataclasses.replace(
            options.build(kind, kind.name, defaults | dict(zip(given, values, strict=True))), written=tuple(given)
        )
        for kind in kinds
        for values in itertools.product(*choices)
    ]
