"""Drives transformers' `generate`, which every causal model supports, and stamps the clock at every token."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar
from unittest.mock import patch

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import CompileConfig, StaticCache

from infer_prof.errors import cause_of
from infer_prof.runtimes.prompts import Prompts
from infer_prof.runtimes.protocol import RunFailed, Sample, Unavailable, Workload
from infer_prof.runtimes.torch.clock import TracedClock, clock_for
from infer_prof.runtimes.torch.kv.cache import UNPACKING, PolicyCache
from infer_prof.runtimes.torch.laps import Recorder, decoder_layers
from infer_prof.runtimes.torch.loading import DTYPE_NAMES
from infer_prof.runtimes.torch.options import TorchOptions

_SDPA_KERNELS = {
    "math": SDPBackend.MATH,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
# The first call compiles, and the second records the CUDA graph.
_COMPILED_WARM_CALLS = 2
# The fresh prefix on a user's text varies in length.
_TEXT_SLACK = 16


@dataclass
class Seen:
    """What a request was seen to do."""

    sdpa_kernels: dict[str, list[str]] = field(default_factory=dict)
    """By phase."""
    skips_shared_layers: bool | None = None


def _compiling_s() -> float:
    return torch._dynamo.utils.calculate_time_spent()["total_wall_time"]


def _graph_count() -> int:
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


@contextmanager
def pinned_kernel(options: TorchOptions) -> Iterator[None]:
    pinned = _SDPA_KERNELS.get((options.attn or "").removeprefix("sdpa_"))
    try:
        with nullcontext() if pinned is None else sdpa_kernel(pinned):
            yield
    except RuntimeError as error:
        if pinned is not None and any(words in str(error) for words in ("No available kernel", "No viable")):
            raise Unavailable(f"{options.attn} can't take this model's heads, type or mask.") from None
        raise


class Generator:
    """Generates for one workload."""

    _compiled_for: ClassVar[Workload | None] = None
    _earlier_graphs: ClassVar[int] = 0

    def __init__(self, model: Any, options: TorchOptions, workload: Workload) -> None:
        self._model, self._options, self._workload = model, options, workload
        self._clock, self._is_traced = clock_for(model.device), model.device.type == "cuda"
        self._settings: dict[str, Any] = {"use_cache": options.use_cache, "disable_compile": True, **options.generation}
        self._static_cache: StaticCache | None = None
        self.seen: Seen | None = None
        self.compile_s: float | None = None

    def compile(self, prompts: Prompts) -> None:
        """Compiles for prompts of this shape. A request that would compile again fails, so none hides the cost."""
        if not getattr(self._model, "_can_compile_fullgraph", False):
            raise Unavailable(
                f"transformers has no static cache for {type(self._model).__name__}, so can't compile it."
            )
        if self._workload.new_tokens == 1:
            raise Unavailable("Only the decode step is compiled, and one new token has none. Raise -n.")
        # With graphs of another workload around, the compiler would switch to slower, dynamic shapes. They are shared
        # by the whole process, so those of this workload may be another scenario's and must stay.
        if Generator._compiled_for != self._workload:
            torch.compiler.reset()
            Generator._compiled_for, Generator._earlier_graphs = self._workload, _graph_count()
        # Attention covers the whole allocation, so it is no larger than needed.
        needed = self._workload.depth + len(prompts.timed[0]) + self._workload.new_tokens
        self._static_cache = StaticCache(self._model.config, min(needed + _TEXT_SLACK, self._workload.context_tokens))
        self.sample(prompts)
        if self.seen is not None:
            self.seen.sdpa_kernels.pop("decode", None)
        arguments = {"mode": self._options.compile, **self._options.compile_options}
        if "options" in arguments:
            arguments["mode"] = None
        config = CompileConfig(**arguments)
        config._compile_all_devices = True  # type: ignore[assignment]
        self._settings |= {"disable_compile": False, "compile_config": config}
        before_s = _compiling_s()
        with torch._dynamo.config.patch(recompile_limit=64, fail_on_recompile_limit_hit=True):
            for _ in range(_COMPILED_WARM_CALLS):
                self.sample(prompts)
        if not hasattr(self._model, "_compiled_call") or _graph_count() == Generator._earlier_graphs:
            raise Unavailable("Nothing was compiled: transformers declined, or torch's compiler is switched off.")
        self.compile_s = _compiling_s() - before_s

    def sample(self, prompts: Prompts, instrumented: bool = False) -> Sample:
        return self.generate(prompts, instrumented)[0]

    def generate(self, prompts: Prompts, instrumented: bool = False, **settings: Any) -> tuple[Sample, list[list[int]]]:
        """Also returns the new ids of each sequence."""
        ids = torch.tensor([old + new for old, new in zip(*prompts, strict=True)], device=self._model.device)
        depth, length = len(prompts.context[0]), ids.shape[1]
        clock = TracedClock(ids.device) if instrumented and self._is_traced else self._clock
        recorder = Recorder(clock)
        end_pass = recorder.end_pass if instrumented else clock.stamp
        policy = self._options.kv
        store = PolicyCache(self._model.config) if policy else None
        with self._modes(), ExitStack() as instruments:
            if store is not None and policy and policy.observed:
                instruments.enter_context(store.observing(policy.observed))
            if (cache := self._cache_holding(ids[:, :depth], store)) is not None:
                settings |= {"cache": cache, "cache_implementation": None}
            if store is not None and policy:
                apply = recorder.timed(store.end_pass, "kv_cache") if instrumented else store.end_pass
                instruments.callback(self._model.register_forward_hook(lambda *_: apply(policy)).remove)
            if self.seen is None:
                end_pass = instruments.enter_context(self._watching(end_pass, length - depth))
            if instrumented:
                instruments.enter_context(recorder.attached(self._model))
            settings["attention_mask"] = torch.ones_like(ids)
            settings["stopping_criteria"] = [_at_each_token(end_pass, ids.device)]
            if isinstance(clock, TracedClock):
                instruments.enter_context(clock.tracing())
            clock.start()
            output = self._model.generate(ids, **self._settings | settings, max_new_tokens=self._workload.new_tokens)
        kind = DTYPE_NAMES.get(self._model.dtype, "f32")
        arrivals_s, laps = recorder.passes(clock.stamps(), kind) if instrumented else (clock.read_s(), None)
        sample = Sample(arrivals_s, length - depth, output.shape[1] - length, laps)
        if store is not None:
            sample.figures["kv_bytes"] = store.kv_bytes
            sample.warnings["kv_unpacked"] = f"{UNPACKING} The native engine reads it as it is stored."
        return sample, output[:, length:].tolist()

    def _cache_holding(self, context: torch.Tensor, store: PolicyCache | None) -> Any:
        if self._static_cache is not None:
            self._static_cache.reset()  # type: ignore[no-untyped-call]
        cache = self._static_cache if store is None else store
        if not context.shape[1]:
            return cache
        settings = self._settings | {"max_new_tokens": 1, "return_dict_in_generate": True}
        if cache is not None:
            settings["cache"] = cache
        elif settings.get("cache_implementation"):
            settings["max_cache_len"] = self._workload.context_tokens
        # The one new token is picked but never fed.
        return self._model.generate(context, attention_mask=torch.ones_like(context), **settings).cache

    @contextmanager
    def _modes(self) -> Iterator[None]:
        with ExitStack() as modes:
            # Inference mode is faster, but CUDA graphs and the static cache's reuse don't allow it.
            modes.enter_context(torch.no_grad() if self._options.compile else torch.inference_mode())
            modes.enter_context(pinned_kernel(self._options))
            if self.compile_s is not None:
                modes.enter_context(torch.compiler.set_stance("fail_on_recompile"))
            try:
                yield
            except RuntimeError as error:
                if "fail_on_recompile" in str(error):
                    raise RunFailed(f"torch would compile again while timed: {cause_of(error)}.") from None
                raise

    @contextmanager
    def _watching(self, end_pass: Callable[[], None], prompt_tokens: int) -> Iterator[Callable[[], None]]:
        """Watches the first request, since SDPA picks its kernel call by call and says nothing."""
        seen, phase = Seen(), "prefill"
        attend = torch.nn.functional.scaled_dot_product_attention
        names = {kernel.value: name for name, kernel in _SDPA_KERNELS.items()}

        def note_kernel(*args: Any, **kwargs: Any) -> torch.Tensor:
            kernels = seen.sdpa_kernels.setdefault(phase, [])
            if (name := names.get(torch._fused_sdp_choice(*args, **kwargs), "other")) not in kernels:
                kernels.append(name)
            return attend(*args, **kwargs)

        def note_rows(module: object, args: tuple[torch.Tensor, ...]) -> None:
            if phase == "prefill" and prompt_tokens > 1:
                seen.skips_shared_layers = args[0].shape[1] < prompt_tokens

        def end_phase() -> None:
            nonlocal phase
            end_pass()
            phase = "decode"

        with ExitStack() as undo:
            if self._model.device.type != "mps":
                undo.enter_context(patch.object(torch.nn.functional, "scaled_dot_product_attention", note_kernel))
            if getattr(self._model.config.get_text_config(), "num_kv_shared_layers", 0):
                undo.callback(decoder_layers(self._model)[-1].register_forward_pre_hook(note_rows).remove)
            yield end_phase
        self.seen = seen


def _at_each_token(end_pass: Callable[[], None], device: torch.device) -> Callable[..., torch.Tensor]:
    """A stopping criterion that never stops. A streamer would make the host wait for the GPU at every token."""
    never = torch.zeros(1, dtype=torch.bool, device=device)

    def criterion(*_: object, **__: object) -> torch.Tensor:
        end_pass()
        return never

    return criterion
