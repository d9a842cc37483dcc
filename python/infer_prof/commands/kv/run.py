"""Checks a `kv` run's settings, runs its samples, and makes the report."""

import importlib.util
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from infer_prof import interrupts
from infer_prof.commands.kv import MAX_SAMPLES, Kv, config, schedule
from infer_prof.commands.kv.backends import open_backend, source_of
from infer_prof.commands.kv.sampler import Finished, Key, Loaded, Origin, Planned, Sampler
from infer_prof.commands.kv.schema import PERPLEXITY, KvConfig, KvTrial, KvWorker, model_hash, shape_of
from infer_prof.commands.kv.section import Data
from infer_prof.commands.kv.tasks import Prompter, Task
from infer_prof.engine.model import Model
from infer_prof.errors import InferProfError
from infer_prof.measure import loading, recording, warnings
from infer_prof.measure.flags import Progress
from infer_prof.pages.text import counted
from infer_prof.record import privacy
from infer_prof.record.names import grouped

if TYPE_CHECKING:
    from infer_prof.commands.kv.cluster.client import Cluster

_SHOWN_ERRORS = 5


def run(asked: Kv, progress: Progress) -> Data:
    model, runtime, data, samples = asked.model, asked.runtime, asked.data, asked.samples
    if model is None or not isinstance(runtime, str):
        raise InferProfError('kv takes a model, and one runtime as a str such as "native" or "torch:device=cuda".')
    policies, named = config.policies_of(asked.kv), config.named_tasks(asked.tasks, data, samples)
    setup = replace(loading.setup_of(model, asked.threads, asked.weights, asked.random_weights), threads_given=True)
    loaded = model if isinstance(model, Model) else None
    backend = open_backend(runtime, setup, loaded) if asked.cluster is None else None
    source = backend.source if backend else source_of(runtime, setup)
    prompter, seed_range = Prompter.of(source), range(asked.seed, asked.seed + asked.seeds)
    settings = {"model": setup.model, "threads": setup.threads, "data": data, "guessing_perplexity": source.vocab_size}
    report: Data = recording.begin("kv", settings, setup.threads)

    with ExitStack() as stack:
        # First, since checking and hashing can take minutes.
        cluster = None if backend else _connect(asked, stack, progress)
        progress("Checking the samples")
        offered = named or config.default_tasks(source.context_length, data, samples)
        chosen = config.labelled(_checked(offered, prompter, seed_range, None if named else report))
        progress(f"Hashing {source.name}")
        described = config.describe(asked, source, setup, policies, chosen)
        identity = _identity(described, report, cluster is not None)
        saved = schedule.Journal(identity, report["created"], asked.journal, asked.resume)
        keys = schedule.keys_of(chosen, seed_range)
        to_run = [key for key in schedule.mixed(keys) if key not in saved.samples]
        if resumed := len(keys) - len(to_run):
            message = f"{resumed} of the {len(keys)} samples are from a run begun at {saved.started}."
            warnings.add(report, "resumed", message)
        report["kv"] = {
            "config": described,
            "max_loss": asked.max_loss / 100,
            "started": saved.started,
            "ended": saved.started,
            "runtime": {},
            "notes": [],
            "layers": [],
            "trials": [],
        }
        announced = schedule.announced(to_run, len(keys), saved.samples, progress)
        waiting = (Planned.of(key, chosen[key.task], prompter) for key in announced)
        if cluster:
            job = cluster.job(runtime, setup, policies, asked.new_tokens, model_hash(described))
            first = next((each.origin for each in saved.samples.values()), None)
            finished = cluster.run(job, first, len(to_run), waiting)
        elif backend:
            progress(f"Loading {source.name}")
            sampler = Sampler(stack.enter_context(backend), policies, asked.new_tokens)
            _describe(report, sampler.loaded(setup))
            finished = (Finished(each.key, sampler.trials(each)) for each in waiting)
        with recording.keeping_finished(report, lambda: saved.samples):
            _save(finished, saved, progress)
        with recording.keeping_finished(report, lambda: True), interrupts.deferred():
            if cluster:
                _name_workers(report, cluster, list(saved.samples.values()))
            _finish(report, keys, saved)
            stack.close()
    return report


def _connect(asked: Kv, stack: ExitStack, progress: Progress) -> "Cluster":
    if not (isinstance(asked.cluster, str) and asked.cluster.strip()):
        raise InferProfError(
            'The cluster must be a scheduler\'s address, such as "tcp://HOST:8786", or "local:workers=N".'
        )
    if isinstance(asked.model, Model):
        raise InferProfError("A loaded model can't be sent to a cluster. Give its name or its path instead.")
    if not all(map(importlib.util.find_spec, ("distributed", "cryptography"))):
        raise InferProfError("--cluster needs Dask. Install it with: pip install 'infer-prof[cluster]'")
    from infer_prof.commands.kv.cluster.client import connected

    return stack.enter_context(connected(asked.cluster.strip(), asked.threads, progress))


def _checked(tasks: list[Task], prompter: Prompter, seeds: range, report: Data | None) -> list[Task]:
    """With a `report` to say so in, a generated task that doesn't fit the model is left out."""
    if (total := len(seeds) * sum(task.count for task in tasks)) > MAX_SAMPLES:
        raise InferProfError(f"That makes {total:,} samples. Run at most {MAX_SAMPLES:,} at a time.")
    fitting = []
    for task in tasks:
        try:
            task.check(prompter, seeds)
            fitting.append(task)
        except InferProfError as error:
            if report is None or task.metric == PERPLEXITY:
                raise
            warnings.add(report, "task_left_out", f"{task.label} was left out. {error}")
    return fitting


def _identity(described: KvConfig, report: Data, is_cluster: bool) -> dict[str, Any]:
    """Times from another machine or build must not be pooled with these. On a cluster, each sample names its own."""
    machine, software = report["machine"], report["software"]
    where = {"cluster": True} if is_cluster else {key: machine.get(key) for key in ("cpu", "isa", "threads")}
    return {**described, **where, "build": [software["version"], software["commit"]]}


def _describe(report: Data, loaded: Loaded) -> None:
    report["model"] = loaded["model"]
    report["kv"]["runtime"], report["kv"]["notes"] = loaded["runtime"], loaded["notes"]
    report["software"]["libraries"] |= loaded["libraries"]


def _save(finished: Iterator[Finished], saved: schedule.Journal, progress: Progress) -> None:
    try:
        for sample in finished:
            saved.add(sample)
            for error in _errors(sample.trials)[:1]:
                progress(f"Failed: {error}")
    except InferProfError as error:
        if not saved.samples or saved.fault:
            raise
        raise InferProfError(f"{error}\nWhat has finished is saved. To go on, add --resume to the command.") from None


def _name_workers(report: Data, cluster: "Cluster", samples: list[Finished]) -> None:
    """By numbers alone. Machine 1 ran the most samples, and stands for all in the envelope."""

    def place(origin: Origin) -> str:
        return privacy.digest([origin["host"], origin["hardware"], origin["loaded"]["runtime"]])

    report["kv"]["workers"], report["settings"]["threads"] = [], cluster.threads
    workers, ran = report["kv"]["workers"], [(each.origin, each.trials) for each in samples if each.origin]
    machines = sorted(grouped(ran, lambda each: place(each[0])).values(), key=len, reverse=True)
    for number, machine in enumerate(machines, 1):
        for own in grouped(machine, lambda each: each[0]["id"]).values():
            for trial in (trial for _, trials in own for trial in trials):
                trial["worker"] = len(workers)
            origin = own[0][0]
            if not workers:
                report["machine"] = origin["hardware"]
                _describe(report, origin["loaded"])
            workers.append(
                KvWorker(
                    machine=number,
                    hardware=origin["hardware"],
                    runtime=origin["loaded"]["runtime"],
                    model_sha256=origin["model_sha256"],
                    software_sha256=origin["software_sha256"],
                )
            )
    if cluster.repeated:
        message = f"Lost workers made {counted(cluster.repeated, 'sample')} run again."
        warnings.add(report, "worker_lost", f"{message} Each sample counts once.")
    if cluster.local_threads > (cpus := report["machine"]["usable_cpus"]):
        message = f"The workers' {cluster.local_threads} threads share {counted(cpus, 'CPU')}, so speeds are too low."
        warnings.add(report, "oversubscribed", f"{message} Use fewer workers, or a smaller -t.")


def _errors(trials: list[KvTrial]) -> list[str]:
    """Each once, where it first happened."""
    firsts = {trial["error"]: trial for trial in reversed(trials) if trial["error"]}
    return [f"{trial['policy']} on {trial['task']}: {error}" for error, trial in firsts.items()]


def _finish(report: Data, keys: list[Key], saved: schedule.Journal) -> None:
    trials = [trial for key in keys if key in saved.samples for trial in saved.samples[key].trials]
    errors = _errors(trials)
    for error in errors[:_SHOWN_ERRORS]:
        warnings.add(report, "sample_failed", error)
    if saved.fault:
        warnings.add(report, "not_saved", f"Some samples could not be saved for --resume: {saved.fault}")
    if report["status"] == "interrupted":
        done = sum(key in saved.samples for key in keys)
        warnings.add(report, "resumable", f"{done} of {len(keys)} samples ran. To go on, add --resume to the command.")
    elif errors:
        report["status"] = "failed"
    else:
        saved.finish()
    section = report["kv"]
    section["ended"] = recording.now()
    prints = next((measures["fingerprints"] for trial in trials if (measures := trial["measures"])), [])
    section["layers"] = list(map(shape_of, prints))
    section["trials"] = trials
