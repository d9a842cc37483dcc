"""Checks a `kv` run's settings, runs its samples, and makes the report."""

import math
import numbers
import os
from typing import Any, cast

from infer_prof import defaults, host, options
from infer_prof.errors import InferProfError
from infer_prof.experiments import interrupts, plan, record
from infer_prof.experiments.journal import path_of
from infer_prof.experiments.kv import choices, identity, schedule
from infer_prof.experiments.kv.journal import Journal
from infer_prof.experiments.kv.sampler import Key, Sampler
from infer_prof.model import MAX_THREADS, Model
from infer_prof.models import describe
from infer_prof.reports import Report, privacy, summary
from infer_prof.reports.kv_schema import KvConfig, KvShape, KvTrial
from infer_prof.reports.schema import ModelInfo, ReportData
from infer_prof.runtimes.kv import open_backend
from infer_prof.runtimes.kv.protocol import Backend
from infer_prof.runtimes.protocol import Setup
from infer_prof.tasks import Prompter, Task
from infer_prof.tasks.task import MAX_LENGTH, MAX_SAMPLES

_MAX_SEED = 2**32
_MAX_SEEDS = 1000
_SHOWN_ERRORS = 5


def kv(
    model: plan.ModelLike,
    *,
    kv: choices.Names = None,
    tasks: choices.Names = None,
    runtime: str = "native",
    data: choices.Data = None,
    samples: int | None = None,
    seed: int = defaults.KV_SEED,
    seeds: int = 1,
    new_tokens: int = defaults.KV_NEW_TOKENS,
    max_loss: float = defaults.KV_MAX_LOSS_PERCENT,
    threads: int | None = None,
    weights: str | None = None,
    random_weights: bool = False,
    resume: bool = False,
    journal: str | os.PathLike[str] | None = None,
    progress: record.Progress | None = None,
) -> Report:
    """Compares the policies in `kv` with `none`, on the same samples of `tasks`. Both take a str or a list of them.

    `max_loss` is in percent. The report's status is "failed" if any sample had an error.
    """
    progress = progress or record.silent
    first_seed = options.whole("The seed", seed, 0, _MAX_SEED)
    seed_range = range(first_seed, first_seed + options.whole("The number of seeds", seeds, 1, _MAX_SEEDS))
    new_tokens = options.whole("New tokens", new_tokens, 0, MAX_LENGTH)
    samples = None if samples is None else options.whole("Samples", samples, 1, MAX_SAMPLES)
    if isinstance(max_loss, bool) or not (isinstance(max_loss, numbers.Real) and 0 <= max_loss < math.inf):
        raise InferProfError(f"The largest loss must be a percentage of 0 or more, not {max_loss!r}.")
    journal_path = path_of(journal)
    policies, named = choices.policies_of(kv), choices.named_tasks(tasks, data, samples)
    backend, setup = _backend(model, runtime, threads, weights, random_weights)
    source, prompter = backend.source, Prompter.of(backend.source)

    settings = {"model": setup.model, "threads": setup.threads, "data": data and os.fspath(data)}
    settings["guessing_perplexity"] = source.vocab_size
    report = record.begin("kv", settings, setup.threads)
    progress("Checking the samples")
    offered = named or choices.default_tasks(source.context_length, data, samples)
    chosen = choices.labelled(_checked(offered, prompter, seed_range, None if named else report))
    progress(f"Hashing {source.name}")
    config = KvConfig(
        model_sha256=identity.model_hashes(source, setup),
        tokenizer_sha256=identity.tokenizer_hash(source),
        runtime=runtime,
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
        seed=first_seed,
        seeds=len(seed_range),
        new_tokens=new_tokens,
    )
    saved = Journal(_identity(config, report), report["created"], journal_path, resume)
    keys = schedule.keys_of(chosen, seed_range)
    to_run = [key for key in schedule.mixed(keys) if key not in saved.samples]
    if resumed := len(keys) - len(to_run):
        record.warn(report, "resumed", f"{resumed} of the {len(keys)} samples are from a run begun at {saved.started}.")

    progress(f"Loading {source.name}")
    with backend:
        report["kv"] = {
            "config": config,
            "max_loss": float(max_loss) / 100,
            "started": saved.started,
            "ended": saved.started,
            "runtime": _described(backend, report, setup),
            "notes": list(backend.notes),
            "layers": [],
            "trials": [],
        }
        with record.keeping_finished(report, lambda: saved.samples, lambda _: _finish(report, keys, saved)):
            _run(Sampler(backend, prompter, chosen, policies, new_tokens), to_run, len(keys), saved, progress)
    return _finish(report, keys, saved)


def _backend(
    model: plan.ModelLike, runtime: str, threads: int | None, weights: str | None, random_weights: bool
) -> tuple[Backend, Setup]:
    if model is None or not isinstance(runtime, str):
        raise InferProfError('kv takes a model, and one runtime as a str such as "native" or "torch:device=cuda".')
    loaded = model if isinstance(model, Model) else None
    if threads is None:
        threads = loaded.threads if loaded else host.default_threads()
    threads = options.whole("Threads", threads, 1, MAX_THREADS)
    setup = plan.setup_of(model, {"weights": weights, "random_weights": random_weights}, threads)
    return open_backend(runtime, setup, loaded), setup


def _checked(tasks: list[Task], prompter: Prompter, seeds: range, report: ReportData | None) -> list[Task]:
    """With a `report` to say so in, a generated task that doesn't fit the model is left out."""
    if (total := len(seeds) * sum(task.count for task in tasks)) > MAX_SAMPLES:
        raise InferProfError(f"That makes {total:,} samples. Run at most {MAX_SAMPLES:,} at a time.")
    fitting = []
    for task in tasks:
        try:
            task.check(prompter, seeds)
            fitting.append(task)
        except InferProfError as error:
            if report is None or task.metric == "perplexity":
                raise
            record.warn(report, "task_left_out", f"{task.label} was left out. {error}")
    return fitting


def _identity(config: KvConfig, report: ReportData) -> dict[str, Any]:
    """Times from another machine or build must not be pooled with these."""
    machine, software = report["machine"], report["software"]
    build = [software["version"], software["commit"]]
    return {**config, "cpu": machine["cpu"], "isa": machine["isa"], "threads": machine["threads"], "build": build}


def _described(backend: Backend, report: ReportData, setup: Setup) -> dict[str, Any]:
    facts = backend.facts()
    report["model"] = cast(ModelInfo, describe(backend.source, setup.random_weights) | facts.model)
    report["software"]["libraries"] |= facts.libraries
    return {
        **facts.settings,
        "version": facts.version,
        "device": facts.device,
        "weights": facts.weights,
        "threads": facts.threads,
        "peak_method": backend.peak_method,
    }


def _run(sampler: Sampler, keys: list[Key], total: int, saved: Journal, progress: record.Progress) -> None:
    if keys:
        sampler.warm_up(keys[0])
    for key in schedule.announced(keys, total, progress):
        saved.add(key, trials := sampler.trials(key))
        for error in _errors(trials)[:1]:
            progress(f"Failed: {error}")


def _errors(trials: list[KvTrial]) -> list[str]:
    """Each once, where it first happened."""
    firsts = {trial["error"]: trial for trial in reversed(trials) if trial["error"]}
    return [f"{trial['policy']} on {trial['task']}: {error}" for error, trial in firsts.items()]


@interrupts.unbroken
def _finish(report: ReportData, keys: list[Key], saved: Journal) -> Report:
    trials = [trial for key in keys for trial in saved.samples.get(key, [])]
    errors = _errors(trials)
    for error in errors[:_SHOWN_ERRORS]:
        record.warn(report, "sample_failed", error)
    if saved.fault:
        record.warn(report, "not_saved", f"Some samples could not be saved for --resume: {saved.fault}")
    if report["status"] == "interrupted":
        done = sum(key in saved.samples for key in keys)
        record.warn(report, "resumable", f"{done} of {len(keys)} samples ran. To go on, add --resume to the command.")
    elif errors:
        report["status"] = "failed"
    else:
        saved.finish()
    section = report["kv"]
    section["ended"] = record.now()
    prints = next((measures["fingerprints"] for trial in trials if (measures := trial["measures"])), [])
    section["layers"] = [
        KvShape(layer=each["layer"], window=each["window"], heads=each["heads"], head_dim=each["head_dim"])
        for each in prints
    ]
    section["trials"] = trials
    scrubbed = privacy.scrub(report)
    summary.summarise(scrubbed)
    return Report(scrubbed)
