"""KV policies on a transformers model."""

from __future__ import annotations

import copy
import ctypes
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from infer_prof import _core, options
from infer_prof.commands.kv.backends.protocol import Backend, Cache, Logits
from infer_prof.context import require_context
from infer_prof.engine.kv_policy import Entries, Policy
from infer_prof.errors import InferProfError
from infer_prof.models import describe
from infer_prof.runtimes.memory import RESIDENT, status_bytes
from infer_prof.runtimes.protocol import Facts, Unavailable
from infer_prof.runtimes.torch.devices import memory_gauge
from infer_prof.runtimes.torch.generation import pinned_kernel
from infer_prof.runtimes.torch.kv import cache
from infer_prof.runtimes.torch.kv.layer import stored_type
from infer_prof.runtimes.torch.runtime import TorchRuntime


@contextmanager
def _clear_errors() -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        raise InferProfError(str(error)) from None
    except torch.OutOfMemoryError:
        raise InferProfError("The GPU is out of memory. Use a shorter context or a smaller model.") from None


class _Cache(Cache):
    def __init__(self, runtime: TorchRuntime, store: cache.PolicyCache, observed: int = 0) -> None:
        self._runtime, self._store, self._observed = runtime, store, observed
        self._device: torch.device = runtime.model.device
        super().__init__()

    @property
    def position(self) -> int:
        return self._store.position

    @property
    def kv_bytes(self) -> int:
        return self._store.kv_bytes

    @contextmanager
    def _working(self) -> Iterator[None]:
        with _clear_errors(), torch.inference_mode(), pinned_kernel(self._runtime.options):
            yield
            if self._device.type != "cpu":
                torch.accelerator.synchronize(self._device)

    def fork(self) -> _Cache:
        with self._working():
            return _Cache(self._runtime, copy.deepcopy(self._store))

    def run(self, ids: Sequence[int], *, every_row: bool) -> Logits:
        self._check(ids)
        store, rows = self._store, []
        with self._working(), ExitStack() as stack:
            if self._observed:
                stack.enter_context(store.observing(self._observed))
            waiting = torch.tensor([ids], device=self._device)
            while count := min(waiting.shape[1], store.room() or len(ids)):
                tokens, waiting = waiting[:, :count], waiting[:, count:]
                output = self._runtime.model(tokens, cache=store, use_cache=True, logits_to_keep=int(not every_row))
                rows.append(output.logits[0])
                store.maintain()
            logits = torch.cat(rows) if every_row else rows[-1][-1]
            if not logits.max().isfinite():
                raise InferProfError("The logits are not finite. If the model overflows in f16, use torch:dtype=bf16.")
            result: Logits = logits.float().cpu().numpy()
            return result

    def _check(self, ids: Sequence[int]) -> None:
        source, end = self._runtime.source, self.position + len(ids)
        if not ids:
            raise InferProfError("The prompt is empty. Give at least one token.")
        for extreme in (min(ids), max(ids)):
            options.whole("A token id", extreme, 0, source.vocab_size - 1)
        require_context(source.context_length, end, 0, "Use a shorter prompt or fewer new tokens.")

    def compress(self, policy: Policy) -> None:
        with self._working():
            self._store.compress(policy)

    def watch_memory(self) -> Callable[[], int | None]:
        held_bytes, read_rise = self.kv_bytes, watch_rise(self._device)
        return lambda: max(held_bytes + read_rise(), self.kv_bytes) if read_rise else None

    def layers(self) -> list[_core.KvLayer]:
        return [layer.describe() for layer in self._store.owners.values()]

    def entries(self, layer: int) -> Entries:
        with self._working():
            return self._store.owners[layer].entries()


class TorchBackend(Backend):
    _runtime: TorchRuntime
    notes = (cache.UNPACKING,)

    def __init__(self, runtime: TorchRuntime) -> None:
        runtime.options.require_plain_cache()
        self._runtime, self.source = runtime, runtime.source
        self._checked_for_observing = False

    def __enter__(self) -> Backend:
        with _clear_errors(), ExitStack() as on_failure:
            on_failure.callback(self._runtime.close)
            self._runtime.load()
            cache.require_support(self._runtime.model, observes=False)
            self.peak_method = _peak_method(self._runtime.model.device)
            on_failure.pop_all()
        return self

    def facts(self) -> Facts:
        facts = self._runtime.facts()
        facts.kv_type = stored_type(self._runtime.model.dtype)
        facts.settings["cache"] = "policy"
        facts.model = dict(describe(self.source, self._runtime.setup.random_weights))
        return facts

    def _empty_cache(self, observed: int) -> Cache:
        model = self._runtime.model
        if observed and not self._checked_for_observing:
            with _clear_errors():
                cache.require_support(model, observes=True)
            self._checked_for_observing = True
        return _Cache(self._runtime, cache.PolicyCache(model.config), observed)


def _peak_method(device: torch.device) -> str:
    if device.type == "cuda":
        return "torch's CUDA allocator: the cache, and all that is allocated on top of it"
    if watch_rise(device) is None:
        return "not measured: torch counts its memory only on CUDA, and only Linux lets a process's peak be reset"
    return "the cache, and how far the process's resident memory rises on top of it"


def watch_rise(device: torch.device) -> Callable[[], int] | None:
    """Returns a function that gives the highest rise of memory since now, in bytes."""
    if device.type == "cuda" and (gauge := memory_gauge(device)):
        gauge.reset_peak()
        allocated_bytes = gauge.now_bytes()
        return lambda: gauge.peak_bytes() - allocated_bytes
    if device.type != "cpu" or sys.platform != "linux":
        return None
    # Pages that malloc has kept from earlier work would be used again without a rise. musl keeps none.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    if not (RESIDENT.reset_peak() and "RssFile" in status_bytes()):
        return None
    resident_bytes = _peak_without_files()
    return lambda: max(_peak_without_files() - resident_bytes, 0)


def _peak_without_files() -> int:
    """Libraries and mapped weights are paged in when they are first used."""
    sizes = status_bytes()
    return sizes["VmHWM"] - sizes["RssFile"]
