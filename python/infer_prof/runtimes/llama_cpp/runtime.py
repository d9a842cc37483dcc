"""llama.cpp in this process, through llama-cpp-python."""

from __future__ import annotations

import ctypes
import os
import re
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from infer_prof import host
from infer_prof.defaults import GGML_BATCH_SIZE, GGML_CONTEXT_STEP
from infer_prof.engine import likelihood
from infer_prof.errors import InferProfError, ModelError
from infer_prof.models import GgufSource
from infer_prof.runtimes import prompts
from infer_prof.runtimes.protocol import Facts, Request, Runtime, Sample, Setup, Unavailable, Workload
from infer_prof.runtimes.refusals import require_room, require_stored_weights

if TYPE_CHECKING:
    from infer_prof.runtimes.llama_cpp.components import Stretch
    from infer_prof.runtimes.llama_cpp.context import Context

_KV_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8, "iq4_nl": 20, "bf16": 30}
_FLASH_ATTN = {None: -1, False: 0, True: 1}
_PROBE_TOKENS = 2


@dataclass(frozen=True)
class LlamaCppOptions:
    model: str | None = None
    gpu_layers: Annotated[int, Field(ge=-1, le=2**31 - 1)] = -1
    batch_size: Annotated[int, Field(ge=1, le=1 << 20)] = GGML_BATCH_SIZE
    flash_attn: bool | None = None
    kv_type: Literal["f16", "bf16", "f32", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"] = "f16"
    mmap: bool = True

    def __post_init__(self) -> None:
        if self.flash_attn is False and "q" in self.kv_type:
            raise InferProfError(f"llama.cpp needs flash attention for kv_type={self.kv_type}. Leave out flash_attn.")


def _has_towers(source: GgufSource) -> bool:
    try:
        return source.has_towers
    except ModelError:  # Whether a file that we can't read is sound is for llama.cpp to say.
        return False


class LlamaCppRuntime(Runtime[LlamaCppOptions]):
    name = "llama.cpp"
    options_type = LlamaCppOptions
    has_laps = True
    is_cold = False

    def __init__(self, options: LlamaCppOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        try:
            import llama_cpp
        except (ImportError, OSError, RuntimeError) as error:
            raise Unavailable(
                f"llama-cpp-python can't be imported ({error}). Install it: pip install 'infer-prof[llama-cpp]'."
            ) from None
        from infer_prof.runtimes.llama_cpp import context, ggml, laps

        if not isinstance(source := self._source_of(options.model), GgufSource):
            raise Unavailable("llama.cpp needs a GGUF file. Name one, as in -r llama.cpp:model=FILE.gguf.")
        if options.model is None and setup.random_weights:
            require_stored_weights(self.name, setup, None)
        if _has_towers(source):
            raise Unavailable(
                f"{source.name} has vision or audio weights beside the text model's, as Ollama's own files do, and "
                "llama.cpp loads no such file. Use -r ollama, or another file: -r llama.cpp:model=OWNER/REPO:Q4_K_M."
            )
        self._source, self._files = source, source.weight_files()
        context.start_library()
        self._api: Any = llama_cpp
        self._gpus = ggml.gpus() if options.gpu_layers else []
        if options.gpu_layers > 0 and not self._gpus:
            raise Unavailable(
                "This llama.cpp finds no GPU for gpu_layers. Build llama-cpp-python for yours, as with "
                "CMAKE_ARGS=-DGGML_CUDA=on, or leave out the option."
            )
        self._instrument = laps.Instrument()
        self._model: Any = None
        self._workload: Workload | None = None
        self._contexts: dict[bool, Context] = {}
        """By whether it is instrumented: even an idle callback costs a Python call for every node."""
        self._surveys: dict[int, list[list[Stretch]]] = {}
        """By prompt length, which a user's text decides."""

    def memory_bytes(self) -> int:
        return sum(file.stat().st_size for file in self._files)

    def fits_device(self) -> bool:
        return not self._gpus or sum(gpu.free_bytes for gpu in self._gpus) > 1.2 * self.memory_bytes()

    def load(self) -> None:
        from infer_prof.runtimes.llama_cpp.context import failure

        parameters = self._api.llama_model_default_params()
        parameters.n_gpu_layers = self.options.gpu_layers
        if not self.options.mmap:
            parameters.load_mode = self._api.LLAMA_LOAD_MODE_NONE
        # With no device at all, since llama.cpp otherwise sends large batches to a GPU that holds no layer.
        no_devices = (ctypes.c_void_p * 1)()
        if not self._gpus:
            parameters.devices = ctypes.addressof(no_devices)
        self._model = self._api.llama_model_load_from_file(os.fsencode(self._files[0]), parameters)
        if not self._model:
            raise failure(f"load {self._source.name}")
        self._vocab = self._api.llama_model_get_vocab(self._model)
        self._context_limit: int = self._api.llama_model_n_ctx_train(self._model)
        if self.options.model is None:
            require_stored_weights(self.name, self.setup, self._weights())
        # Its pass also pages in the mapped weights.
        self._flash_attn, self._skips_shared_layers = self._probe()

    def prepare(self, workload: Workload) -> None:
        if workload.batch > self.options.batch_size:
            raise Unavailable(f"A batch of {workload.batch} needs llama.cpp:batch_size={workload.batch} or more.")
        self._drop_contexts()
        self._workload = workload

    def _threads(self, asked: Workload | Setup) -> int:
        """The library has no default worth the name, and llama.cpp's own tools take the performance cores."""
        return asked.threads if self.setup.threads_given else host.performance_cores()

    def _new_context(self, workload: Workload, instrumented: bool) -> Context:
        from infer_prof.runtimes.llama_cpp.context import Context

        parameters = self._api.llama_context_default_params()
        tokens = min(workload.context_tokens, self._context_limit or workload.context_tokens)
        parameters.n_ctx = -(-tokens // GGML_CONTEXT_STEP) * GGML_CONTEXT_STEP * workload.batch
        parameters.n_seq_max = workload.batch
        parameters.n_ubatch = self.options.batch_size
        parameters.n_batch = max(parameters.n_batch, self.options.batch_size)
        parameters.n_threads = parameters.n_threads_batch = self._threads(workload)
        parameters.flash_attn_type = _FLASH_ATTN[self.options.flash_attn]
        parameters.type_k = parameters.type_v = _KV_TYPES[self.options.kv_type]
        # As in llama.cpp's own tools: a sliding layer keeps its window and no more.
        parameters.swa_full = False
        if instrumented:
            parameters.cb_eval = self._instrument.callback
        return Context(self._model, parameters)

    def _encode(self, text: str) -> list[int]:
        data = text.encode()
        ids = (ctypes.c_int32 * (len(data) + 8))()
        count = self._api.llama_tokenize(self._vocab, data, len(data), ids, len(ids), False, True)
        return list(ids[:count])

    def run(self, request: Request) -> Sample:
        workload = request.workload
        bos = self._api.llama_vocab_bos(self._vocab) if self._api.llama_vocab_get_add_bos(self._vocab) else None
        ids = prompts.token_ids(request, self._api.llama_vocab_n_tokens(self._vocab), bos, self._encode)
        length = len(ids.timed[0])
        require_room(self._context_limit, workload, length)
        if request.instrumented not in self._contexts:
            self._contexts[request.instrumented] = self._new_context(workload, request.instrumented)
        context = self._contexts[request.instrumented]
        generate = partial(context.generate, ids.timed, workload.new_tokens)

        def start() -> None:
            context.clear()
            context.feed(ids.context, logits=False)

        if request.instrumented and length not in self._surveys:
            start()
            self._surveys[length], _ = self._instrument.survey(generate)
        start()
        if request.instrumented:
            arrivals_s, laps = self._instrument.time(generate, self._surveys[length])
            return Sample(arrivals_s, length, workload.new_tokens, laps)
        return Sample(generate(lambda: None).arrivals_s, length, workload.new_tokens)

    def perplexity(self, text: str, most_tokens: int) -> float:
        start = [self._api.llama_vocab_bos(self._vocab)] * self._api.llama_vocab_get_add_bos(self._vocab)
        ids = (start + self._encode(text))[: min(most_tokens, self._context_limit or most_tokens)]
        with closing(self._new_context(Workload(len(ids), 1, 0, 1, self.setup.threads), instrumented=False)) as context:
            return likelihood.perplexity(context.all_logits(ids), ids)

    def _metadata(self, key: str) -> str | None:
        value = ctypes.create_string_buffer(256)
        found = self._api.llama_model_meta_val_str(self._model, key.encode(), value, len(value)) >= 0
        return value.value.decode(errors="replace") if found else None

    def _weights(self) -> str | None:
        """llama.cpp says `Q4_K - Medium` or `(guessed) all F32`."""
        name = self._api.llama_ftype_name(self._api.llama_model_ftype(self._model)).decode().lower()
        match = re.search(r"(\w*\d\w*)(?: - ([sml]))?", name)
        return "_".join(filter(None, match.groups())) if match else None

    def _probe(self) -> tuple[bool, bool | None]:
        """Whether flash attention runs and whether the KV-shared layers are skipped, read from a tiny graph."""
        context = self._new_context(Workload(_PROBE_TOKENS, 1, 0, 1, self.setup.threads), instrumented=True)
        try:
            (prefill,), ops = self._instrument.survey(partial(context.generate, [[0] * _PROBE_TOKENS], 1))
        finally:
            context.close()
        writers = {stretch.layer for stretch in prefill if stretch.component in ("kv_cache", "conv")}
        rows = [stretch.rows for stretch in prefill if stretch.component == "qkv_proj" and stretch.layer not in writers]
        visible = rows and writers and self.options.batch_size >= _PROBE_TOKENS
        return "FLASH_ATTN_EXT" in ops, max(rows) < _PROBE_TOKENS if visible else None

    def facts(self) -> Facts:
        # The head counts as one more layer.
        layers = self._api.llama_model_n_layer(self._model) + 1
        gpu_layers = min(self.options.gpu_layers % (1 << 31), layers) if self._gpus else 0
        return Facts(
            version=self._api.__version__,
            device="cpu" if not gpu_layers else "gpu" if gpu_layers == layers else "cpu+gpu",
            weights=self._weights(),
            threads=self._threads(self._workload or self.setup),
            kv_type=self.options.kv_type,
            skips_shared_layers=self._skips_shared_layers,
            libraries={"llama-cpp-python": self._api.__version__, "llama.cpp": self._api.llama_version().decode()},
            settings={
                "flash_attn": self._flash_attn,
                "batch_size": self.options.batch_size,
                "mmap": self.options.mmap,
                "gpu_layers": gpu_layers,
                "gpus": [gpu.name for gpu in self._gpus],
                "build": self._api.llama_print_system_info().decode().strip(" |"),
            },
            model={
                "name": self._source.name,
                "architecture": self._metadata("general.architecture"),
                "hidden_size": self._api.llama_model_n_embd(self._model),
            },
        )

    def _drop_contexts(self) -> None:
        self._surveys.clear()
        while self._contexts:
            self._contexts.popitem()[1].close()

    def close(self) -> None:
        self._drop_contexts()
        if self._model:
            self._api.llama_model_free(self._model)
            self._model = None


RUNTIME = LlamaCppRuntime
