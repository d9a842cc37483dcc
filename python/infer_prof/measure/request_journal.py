"""The requests of `bench`, `profile` and `gemma` so far: each line of the journal has one, with its run's state."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import TypeAdapter

from infer_prof.files import expanded
from infer_prof.measure.journal import JournalFile
from infer_prof.measure.plan import Plan
from infer_prof.measure.results import Result
from infer_prof.record import privacy
from infer_prof.record.schema import ReportData
from infer_prof.runtimes.protocol import Facts, Sample

_LISTS = ("warmups", "repeats", "instrumented")
_STATE = ("group", "load_s", "is_cold", "facts", "peak_memory_bytes")


@dataclass
class _Line:
    run: int
    list: Literal["warmups", "repeats", "instrumented"]
    sample: Sample
    group: int | None
    load_s: float | None
    is_cold: bool
    facts: Facts | None
    peak_memory_bytes: int | None


def _files_of(model: str) -> list[tuple[str, int, int]]:
    with suppress(OSError, ValueError):  # A name that is no path has none.
        path = expanded(model)
        found = [*path.glob("*.safetensors"), *path.glob("config.json")] if path.is_dir() else [path]
        return [(each.name, each.stat().st_size, each.stat().st_mtime_ns) for each in sorted(found)]
    return []


def _identity(data: ReportData, plan: Plan) -> dict[str, Any]:
    """Times from another machine, build or file must not be pooled with these."""
    machine, software = data["machine"], data["software"]
    models = [plan.setup.model, *(getattr(spec.options, "model", None) for spec in plan.specs)]
    files = [file for model in models if model for file in _files_of(model)]
    own = {"cpu": machine["cpu"], "isa": machine["isa"], "build": [software["version"], software["commit"]]}
    return privacy.scrub({**data["settings"], **own, "model files": files})


class RequestJournal(JournalFile):
    def __init__(self, data: ReportData, plan: Plan) -> None:
        super().__init__(data["kind"], _identity(data, plan), data["created"], plan.asked.journal, plan.asked.resume)

    def add(self, run: int, result: Result, samples: list[Sample]) -> None:
        """Saves the last of `samples`, which is one of the result's lists."""
        name = next(name for name in _LISTS if getattr(result, name) is samples)
        state = {key: getattr(result, key) for key in _STATE} | {
            "facts": result.facts and privacy.scrub(vars(result.facts))
        }
        self.append({"run": run, "list": name, "sample": vars(samples[-1]), **state})

    def restore(self, results: list[Result]) -> int:
        """Returns the number of timed requests that it has put back."""
        adapter = TypeAdapter(_Line)
        for saved in self.lines:
            with suppress(ValueError, IndexError):  # A torn or damaged request is made again.
                line = adapter.validate_python(saved)
                getattr(results[line.run], line.list).append(line.sample)
                for key in _STATE:
                    setattr(results[line.run], key, getattr(line, key))
        return sum(len(result.repeats) + len(result.instrumented) for result in results)
