"""The torch runtime. It imports torch only once it is asked for."""

from __future__ import annotations

import gc
import importlib.metadata
import importlib.util
import os
import platform
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, ClassVar

from infer_prof.engine import likelihood
from infer_prof.models import TransformersSource
from infer_prof.runtimes import prompts
from infer_prof.runtimes.memory import PeakMemory
from infer_prof.runtimes.protocol import Answer, Facts, Request, Runtime, Sample, Setup, Unavailable, Workload
from infer_prof.runtimes.refusals import require_room
from infer_prof.runtimes.torch import nvml
from infer_prof.runtimes.torch.options import TorchOptions

if TYPE_CHECKING:
    from infer_prof.runtimes.torch.generation import Generator

# The libraries themselves, activations and the cache.
_OVERHEAD_BYTES = 1 << 30
# torch has one thread count for a process, which the last runtime to close gives back.
_loaded: set[TorchRuntime] = set()


def gpu_present() -> bool:
    """An NVIDIA GPU or Apple silicon, found without importing torch."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return (platform.system(), platform.machine()) == ("Darwin", "arm64") or (not hidden and nvml.gpu_count() > 0)


def installed_versions() -> dict[str, str]:
    """Of torch and transformers, as far as they are installed. Neither is imported."""
    names = filter(importlib.util.find_spec, ("torch", "transformers"))
    return {name: importlib.metadata.version(name) for name in names}


def _json_value(value: object) -> object:
    if isinstance(value, dict):
        return {str(key): _json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_value(item) for item in value]
    return value if value is None or isinstance(value, bool | int | float | str) else type(value).__name__


class TorchRuntime(Runtime[TorchOptions]):
    name = "torch"
    options_type = TorchOptions
    _callers_threads: ClassVar[int]

    def __init__(self, options: TorchOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        if options.kv:
            options.require_plain_cache()
        try:
            from infer_prof.runtimes.torch import devices

            # Before the slow import of transformers, so that a matrix skips quickly.
            self._device = devices.choose_device(options.device)
            devices.require_support(options, self._device)
            from infer_prof.runtimes.torch import generation, loading
        except ImportError as error:
            raise Unavailable(
                f"torch can't be imported ({error}). Install it: pip install 'infer-prof[torch]'."
            ) from None
        if not isinstance(source := self._source_of(options.model), TransformersSource):
            raise Unavailable("torch needs a transformers model. Name one, as in -r torch:model=OWNER/REPO.")
        dtype = options.dtype or setup.weights
        if not options.dtype and dtype not in (None, *loading.DTYPES):
            raise Unavailable(f"torch can't quantise weights to {dtype}. Give it a type, as in -r torch:dtype=bf16.")
        self.source = source
        self._loader = loading.Loader(source, dtype, setup.random_weights)
        self._weight_bytes = self._loader.weight_bytes(self._device)
        self._new_generator = generation.Generator
        self.model: Any = None
        self._generator: Generator | None = None
        self._sampler: nvml.Sampler | None = None
        gauge = devices.memory_gauge(self._device)
        self._gpu_memory = PeakMemory(gauge) if gauge else None
        # Laps inside a compiled graph would break it up, and so time something else.
        self.has_laps = options.compile is None
        self.is_cold = options.compile is None

    def memory_bytes(self) -> int:
        return _OVERHEAD_BYTES + (0 if self._device.type == "cuda" else self._weight_bytes)

    def fits_device(self) -> bool:
        import torch

        needed_bytes = 1.2 * self._weight_bytes + _OVERHEAD_BYTES
        return self._device.type != "cuda" or torch.cuda.mem_get_info(self._device)[0] > needed_bytes

    def load(self) -> None:
        import torch

        if not _loaded:
            TorchRuntime._callers_threads = torch.get_num_threads()
        _loaded.add(self)
        if self.setup.threads_given:
            torch.set_num_threads(self.setup.threads)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device.index or 0)
            self._sampler = nvml.Sampler(str(torch.cuda.get_device_properties(self._device).uuid))
        with self._watching_gpu():
            model = self._loader.load(self.options, self._device, self.setup.seed)
            if self.options.setup is not None:
                self.options.setup(model)
        self.model = model
        if policy := self.options.kv:
            from infer_prof.runtimes.torch.kv.cache import require_support

            require_support(model, observes=policy.observed > 0)

    def prepare(self, workload: Workload) -> None:
        import torch

        if workload.depth and not self.options.use_cache:
            raise Unavailable("A depth is a filled cache, and use_cache is off. Give a longer -p instead of -d.")
        if self.setup.threads_given:
            torch.set_num_threads(workload.threads)
        self._generator = self._new_generator(self.model, self.options, workload)

    def _watching_gpu(self) -> AbstractContextManager[None]:
        return self._gpu_memory.watching() if self._gpu_memory else nullcontext()

    def run(self, request: Request) -> Sample:
        with self._watching_gpu():
            sample = self._run(request)
        if self._gpu_memory:
            sample.figures["gpu_memory_bytes"] = self._gpu_memory.bytes
        return sample

    def _run(self, request: Request) -> Sample:
        assert self._generator is not None
        source = self.source
        ids = prompts.token_ids(request, source.vocab_size, source.bos_id, lambda text: source.tokenizer.encode(text))
        require_room(source.context_length, request.workload, len(ids.timed[0]))
        # Not in `prepare`, which doesn't know the length of a user's text.
        if self.options.compile and self._generator.compile_s is None:
            self._generator.compile(ids)
        if self._sampler is None:
            return self._generator.sample(ids, request.instrumented)
        with self._sampler.sampling() as figures:
            sample = self._generator.sample(ids, request.instrumented)
        if not figures:
            sample.warnings["no_nvml"] = "NVML gave no GPU figures. Install nvidia-ml-py and NVIDIA's driver."
        elif sample.arrivals_s[-1] < nvml.WINDOW_S:
            cause = "A request is shorter than the second that NVML averages over. Raise -n."
            sample.missing |= dict.fromkeys(figures, cause)
        sample.figures |= figures
        return sample

    def answer(self, text: str, new_tokens: int) -> Answer:
        import torch

        ids, stops = self.source.tokenizer.encode(text), self.source.stop_ids
        workload = Workload(len(ids), new_tokens, 0, 1, torch.get_num_threads())
        generator = self._new_generator(self.model, self.options, workload)
        stopping = {"eos_token_id": sorted(stops), "pad_token_id": min(stops)} if stops else {}
        sample, (new_ids,) = generator.generate(prompts.Prompts([[]], [ids]), False, **stopping)
        return Answer(self.source.tokenizer.decode([token for token in new_ids if token not in stops]), sample)

    def perplexity(self, text: str, most_tokens: int) -> float:
        import torch

        ids = self.source.tokenizer.encode(text)[: min(most_tokens, self.source.context_length or most_tokens)]
        with torch.inference_mode():
            logits = self.model(torch.tensor([ids], device=self._device)).logits[0]
        return likelihood.perplexity(logits.float().cpu().numpy(), ids)

    def facts(self) -> Facts:
        import torch

        from infer_prof.runtimes.torch import laps, loading
        from infer_prof.runtimes.torch.kv.layer import stored_type

        generator, options = self._generator, self.options
        seen = generator and generator.seen
        dtype = loading.DTYPE_NAMES.get(self.model.dtype)
        quantisation = None if self.setup.random_weights else self._loader.quantisation
        cache = "static" if options.compile else options.generation.get("cache_implementation", "dynamic")
        settings = {
            "attn": options.attn or self.model.config._attn_implementation,
            "sdpa_kernels": (seen and seen.sdpa_kernels) or None,
            "compile": options.compile,
            "cache": "policy" if options.kv else cache if options.use_cache else None,
            "kernelized": loading.kernelized(self.model),
            "compile_options": _json_value(dict(options.compile_options)),
            "generation": _json_value(dict(options.generation)),
            "setup": options.setup is not None,
        }
        libraries = installed_versions()
        if self._device.type == "cuda":
            settings["gpu"] = torch.cuda.get_device_name(self._device)
            libraries["cuda"] = str(torch.version.cuda)
        if self._device.type == "mps":
            settings["mps_fallback"] = os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK") == "1"
        return Facts(
            version=libraries["torch"],
            device=self._device.type,
            weights=quantisation or dtype,
            threads=torch.get_num_threads(),
            kv_type=stored_type(self.model.dtype) if options.kv else dtype if options.use_cache else None,
            skips_shared_layers=seen.skips_shared_layers if seen else None,
            compile_s=generator.compile_s if generator else None,
            libraries=libraries,
            fused=dict.fromkeys(("ffn_act", "ffn_down"), "ffn_gate_up") if laps.has_experts(self.model) else {},
            settings=settings,
            model={
                "name": self.source.name,
                "architecture": self.source.architecture.removesuffix("_text"),
                "hidden_size": getattr(self._loader.config.get_text_config(), "hidden_size", None),
                "random_weights": self.setup.random_weights,
            },
        )

    def close(self) -> None:
        import torch

        try:
            if self.model is not None and self.options.teardown is not None:
                self.options.teardown(self.model)
        finally:
            # For a scenario in the caller's process, which lives on.
            self.model = self._generator = None
            if _loaded == {self}:
                torch.set_num_threads(self._callers_threads)
            _loaded.discard(self)
            gc.collect()
            if self._device.type == "cuda":
                torch.cuda.empty_cache()


RUNTIME = TorchRuntime
