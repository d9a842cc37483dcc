"""The samples of a run: those that have finished, the order of the rest, and the time that is left."""

import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence, Sized
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter

from infer_prof.commands.kv.sampler import Finished, Key, Origin
from infer_prof.commands.kv.schema import KvTrial
from infer_prof.commands.kv.tasks import Task
from infer_prof.measure.flags import PathLike, Progress
from infer_prof.measure.journal import JournalFile


class Journal(JournalFile):
    """Each line has the trials of one sample, and on a cluster also the worker that ran it."""

    def __init__(self, identity: dict[str, Any], started: str, path: PathLike | None, resume: bool) -> None:
        super().__init__("kv", identity, started, path, resume)
        self.samples: dict[Key, Finished] = {}
        labels = [policy["label"] for policy in identity["policies"]]
        adapter = TypeAdapter(tuple[list[KvTrial], Origin | None])
        for line in self.lines:
            parts = (line.get("trials"), line.get("origin")) if isinstance(line, dict) else (line, None)
            with suppress(ValueError):  # A torn or damaged sample is measured again.
                trials, origin = adapter.validate_python(parts, strict=True)
                if [trial["policy"] for trial in trials if trial["measures"]] == labels:
                    key = Key(trials[0]["task"], trials[0]["seed"], trials[0]["index"])
                    self.samples[key] = Finished(key, trials, origin)

    def add(self, sample: Finished) -> None:
        """A sample with an error is not saved, so that resuming tries it again."""
        _, trials, origin = self.samples[sample.key] = sample
        if not any(trial["error"] for trial in trials):
            self.append({"trials": trials, "origin": origin} if origin else trials)


def keys_of(tasks: dict[str, Task], seeds: Sequence[int]) -> list[Key]:
    """In the report's order."""
    return [Key(label, seed, index) for label, task in tasks.items() for seed in seeds for index in range(task.count)]


def mixed(keys: list[Key]) -> list[Key]:
    """All tasks advance together, each in a shuffled order, so a run that is cut short is a fair part of the whole."""
    counts, places, shares = Counter(key.task for key in keys), Counter[str](), {}
    for key in random.Random(0).sample(keys, len(keys)):
        shares[key] = places[key.task] / counts[key.task]
        places[key.task] += 1
    return sorted(keys, key=shares.__getitem__)


def announced(keys: list[Key], total: int, finished: Sized, progress: Progress) -> Iterator[Key]:
    """Times how long the caller takes to come for the next key. A task that has not run yet is taken to be like the
    others."""
    left, done = Counter(key.task for key in keys), Counter[str]()
    spent_s = dict.fromkeys(left, 0.0)
    for place, key in enumerate(keys):
        line = f"Sample {total - len(keys) + place + 1} of {total}: {key.task}"
        if len(finished) > total - len(keys):
            usual_s = sum(spent_s.values()) / place
            left_s = sum(
                count * (spent_s[task] / done[task] if done[task] else usual_s) for task, count in left.items()
            )
            line += f", about {_rounded(left_s)} left"
        progress(line)
        start_s = time.perf_counter()
        yield key
        spent_s[key.task] += time.perf_counter() - start_s
        done[key.task] += 1
        left[key.task] -= 1


def _rounded(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
