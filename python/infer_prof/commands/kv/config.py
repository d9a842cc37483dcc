"""What a run is made of: its policies, its tasks, and the hashes of its model and data."""

import hashlib
from pathlib import Path

from infer_prof import options
from infer_prof.commands.kv import Kv, tasks
from infer_prof.commands.kv.schema import BASELINE, KvConfig, KvModelHashes
from infer_prof.commands.kv.tasks import Task
from infer_prof.engine import kv_policy
from infer_prof.engine.kv_policy import Policy
from infer_prof.errors import InferProfError, ModelError
from infer_prof.measure.flags import Names, PathLike
from infer_prof.models import Source, TransformersSource
from infer_prof.record import privacy
from infer_prof.runtimes.protocol import Setup

_POLICIES = ("window:keep=0.25", "snapkv:keep=0.25", "random:keep=0.25", "quant:bits=4", "spg")
_LENGTH = 1024
_SCORED = 128
_READ_BYTES = 1 << 22


def policies_of(names: Names) -> list[Policy]:
    """`none` comes first, and no policy twice."""
    unique: dict[str, Policy] = {}
    for name in (BASELINE, *(options.listed(names) or _POLICIES)):
        for policy in kv_policy.sweep(name):
            unique.setdefault(policy.to_json(), policy)
    return list(unique.values())


def named_tasks(names: Names, data: PathLike | None, samples: int | None) -> list[Task]:
    chosen = list(dict.fromkeys(task for name in options.listed(names) for task in tasks.sweep(name, data, samples)))
    if chosen and data is not None and not any(map(tasks.takes_data, chosen)):
        raise InferProfError("None of these tasks reads --data. Add --task perplexity, wikitext or longbench.")
    return chosen


def default_tasks(context_length: int | None, data: PathLike | None, samples: int | None) -> list[Task]:
    """They need no download, and a few minutes of a small model's time."""
    length = min(_LENGTH, (context_length or 2 * _LENGTH) // 2)
    counts = {
        f"perplexity:length={length},scored={min(_SCORED, length // 2)}": 8,
        f"needle:length={length}": 2,
        f"multi_turn:length={length}": 4,
    }
    return [task for name, count in counts.items() for task in tasks.sweep(name, data, samples or count)]


def labelled(chosen: list[Task]) -> dict[str, Task]:
    """Two tasks would have one label if their files differ only in the folder."""
    result: dict[str, Task] = {}
    for place, task in enumerate(chosen, 1):
        result[f"{task.label} #{place}" if task.label in result else task.label] = task
    return result


def _file_hash(path: Path) -> str:
    hashed = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while block := file.read(_READ_BYTES):
                hashed.update(block)
    except OSError as error:
        raise ModelError(f"Can't read {path}: {error.strerror}. Check the file.") from None
    return hashed.hexdigest()


def _weight_hashes(source: Source, setup: Setup) -> dict[str, str]:
    if setup.random_weights:
        hashes = {"random seed": privacy.digest(setup.seed)}
    else:
        hashes = {path.name: _file_hash(path) for path in source.weight_files()}
    return hashes | ({"config": privacy.digest(source.config)} if isinstance(source, TransformersSource) else {})


def _tokenizer_hash(source: Source) -> str:
    tokenizer = source.tokenizer
    definition = tokenizer.backend.definition.to_str()
    return privacy.digest([definition, tokenizer.bos_id, source.chat_template, sorted(source.stop_ids)])


def model_hashes(source: Source, setup: Setup) -> KvModelHashes:
    return KvModelHashes(model_sha256=_weight_hashes(source, setup), tokenizer_sha256=_tokenizer_hash(source))


def describe(asked: Kv, source: Source, setup: Setup, policies: list[Policy], chosen: dict[str, Task]) -> KvConfig:
    return KvConfig(
        **model_hashes(source, setup),
        runtime=asked.runtime,
        weights=setup.weights,
        random_weights=setup.random_weights,
        policies=[{"label": each.label, "name": each.name, "options": each.options} for each in policies],
        tasks=[
            {
                "label": label,
                "name": task.name,
                "options": task.options,
                "metric": task.metric,
                "count": task.count,
                "data_sha256": task.data_hashes(),
            }
            for label, task in chosen.items()
        ],
        seed=asked.seed,
        seeds=asked.seeds,
        new_tokens=asked.new_tokens,
    )
