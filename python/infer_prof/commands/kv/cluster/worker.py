"""What runs on a Dask worker: it loads the model, proves that it is the client's, and measures samples."""

import functools
import pickle
import platform
import secrets
import threading
import weakref
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from distributed import get_worker

import infer_prof
from infer_prof import _core, host
from infer_prof.commands.kv import config
from infer_prof.commands.kv.backends import open_backend
from infer_prof.commands.kv.sampler import Origin, Sampler
from infer_prof.commands.kv.schema import KvTrial, model_hash
from infer_prof.engine.kv_policy import Policy
from infer_prof.errors import InferProfError
from infer_prof.measure import hardware
from infer_prof.record import privacy
from infer_prof.runtimes.protocol import Setup

# Another client's sample, or one that a killed client left running, would spoil the times and the peaks.
_ONE_AT_A_TIME = threading.Lock()


class Job(NamedTuple):
    """What all samples of a run share."""

    runtime: str
    setup: Setup
    threads: int | None
    """None leaves the count to each worker."""
    policies: list[Policy]
    new_tokens: int
    model_sha256: str


def software_hash() -> str:
    """Of the engine's version and commit, and of all Python source. The binary itself differs by platform."""
    root = Path(infer_prof.__file__).parent
    source = {path.relative_to(root).as_posix(): path.read_text(encoding="utf-8") for path in root.rglob("*.py")}
    return privacy.digest([_core.VERSION, _core.COMMIT, source])


class Worker:
    """The result of a Dask task, so Dask frees the model when the client leaves, even one that was killed."""

    def __init__(self, software_sha256: str, job: bytes) -> None:
        if software_sha256 != software_hash():
            raise InferProfError(
                f"It has another build of infer-prof ({_core.VERSION}) than this machine. Install the same one there."
            )
        self._software_sha256, self._job = software_sha256, job

    def __reduce__(self) -> tuple[object, ...]:
        """Dask copies the results of a worker that retires. The model stays behind."""
        return Worker, (self._software_sha256, self._job)

    def run(self, planned: bytes) -> tuple[list[KvTrial], Origin]:
        with _ONE_AT_A_TIME:
            sampler, origin = self._loaded
            # Only this machine knows its own user's name and secrets.
            return privacy.scrub((sampler.trials(pickle.loads(planned)), origin))

    @functools.cached_property
    def _loaded(self) -> tuple[Sampler, Origin]:
        job: Job = pickle.loads(self._job)
        threads = job.threads or min(get_worker().state.nthreads, host.default_threads())
        setup = replace(job.setup, threads=threads)
        backend = open_backend(job.runtime, setup)
        if (model_sha256 := model_hash(config.model_hashes(backend.source, setup))) != job.model_sha256:
            raise InferProfError(
                f"Its {setup.model} has other weights, or another config or tokenizer, than this machine's. "
                "Copy the same files there."
            )
        backend.__enter__()
        weakref.finalize(self, backend.__exit__)
        sampler = Sampler(backend, job.policies, job.new_tokens)
        return sampler, Origin(
            id=secrets.token_hex(8),
            host=privacy.digest(platform.node()),
            hardware=hardware.describe(threads),
            model_sha256=model_sha256,
            software_sha256=self._software_sha256,
            loaded=sampler.loaded(setup),
        )
