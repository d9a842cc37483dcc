"""Loads a causal model into transformers, as the options say or not at all."""

import mmap
from functools import partial
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from infer_prof.errors import ModelError, cause_of
from infer_prof.models import TransformersSource
from infer_prof.models.damage import require_all_layers
from infer_prof.runtimes.protocol import Unavailable
from infer_prof.runtimes.torch.laps import decoder_layers
from infer_prof.runtimes.torch.options import TorchOptions

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_REMEDY = "Download or export the model again."
_WITH_TOWERS = ("gemma4", "gemma4_unified", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "mistral3")
_TEXT_NAMES = {r"^(model\.language_model|language_model\.model)\.": "model.", r"^language_model\.lm_head\.": "lm_head."}
_PLE_TABLE = "embed_tokens_per_layer"


def text_config(config: Any) -> Any:
    """Of the causal text model within any model."""
    text = config.get_text_config()
    text.tie_word_embeddings = getattr(config, "tie_word_embeddings", False)
    if text.model_type != "qwen3_vl_text":
        return text
    # transformers has no such model of Qwen3-VL, but on text it is Qwen3.
    rope = {key: value for key, value in text.rope_parameters.items() if not key.startswith("mrope")}
    settings = text.to_dict() | {"rope_parameters": rope}
    return AutoConfig.for_model(**settings | {"model_type": "qwen3"})


class _RepeatedDraws(TorchFunctionMode):
    """Fills a large tensor with copies of one draw, since torch draws on one thread and a model would take minutes."""

    # A prime, so that rows differ.
    _BLOCK = 100_003

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        tensor = kwargs["tensor"] if function in (torch.nn.init.normal_, torch.nn.init.kaiming_uniform_) else None
        if tensor is None or tensor.numel() <= self._BLOCK or not tensor.is_contiguous():
            return function(*args, **kwargs)
        # Whole rows, since their length sets the spread.
        function(**kwargs | {"tensor": tensor.detach()[: self._BLOCK // tensor[0].numel() + 1]})
        first, *others = tensor.detach().view(-1).split(self._BLOCK)
        for block in others:
            block.copy_(first[: len(block)])
        return tensor


class Loader:
    def __init__(self, source: TransformersSource, dtype: str | None, random_weights: bool) -> None:
        """Reads the config, and fetches the weights without loading them."""
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        settings = dict(source.config)
        model_type = settings.pop("model_type", None)
        if model_type not in transformers.CONFIG_MAPPING:
            raise Unavailable(f"transformers {transformers.__version__} has no model type {model_type}. Upgrade it.")
        self.config: Any = AutoConfig.for_model(model_type, **settings)
        stored: Any = self.config.dtype or self.config.get_text_config().dtype or torch.float32
        self._renames = None
        self.quantisation: str | None = (settings.get("quantization_config") or {}).get("quant_method")
        if model_type in _WITH_TOWERS and not self.quantisation:
            # The text model alone, as in every other runtime: the towers would only take memory.
            self.config, self._renames = text_config(self.config), _TEXT_NAMES
        if type(self.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise Unavailable(f"transformers has no causal language model of the type {model_type}.")
        self._stored: torch.dtype = stored if stored in DTYPES.values() else torch.float32
        self.dtype: torch.dtype = self._stored if dtype is None else DTYPES.get(dtype) or getattr(torch, dtype)
        self._name = source.name
        self._folder = None if random_weights else source.folder()

    def weight_bytes(self, device: torch.device) -> int:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(self.config)  # type: ignore[no-untyped-call]
        mapped = self._maps_table(device)
        counts = (p.numel() for name, p in model.named_parameters() if not (mapped and _PLE_TABLE in name))
        return sum(counts) * self.dtype.itemsize

    def _maps_table(self, device: torch.device) -> bool:
        """Gemma 4's per-layer table is half of the model and a token reads one row, so it stays in its file."""
        has_table = self.config.model_type == "gemma4_text" and self.config.hidden_size_per_layer_input
        is_plain = self._folder and not self.quantisation
        return bool(has_table and is_plain and device.type == "cpu" and self.dtype in (self._stored, torch.float32))

    def load(self, options: TorchOptions, device: torch.device, seed: int) -> Any:
        attention = "sdpa" if (options.attn or "").startswith("sdpa") else options.attn
        try:
            model = self._read(attention, device) if self._folder else self._draw(attention, device, seed)
        except SafetensorError as error:
            raise ModelError(f"The weights of {self._name} are damaged: {cause_of(error)}. {_REMEDY}") from None
        except (ImportError, ValueError) as error:
            raise Unavailable(f"transformers can't load {self._name} this way: {cause_of(error)}.") from None
        if attention not in (None, model.config._attn_implementation):
            raise Unavailable(f"transformers would run {model.config._attn_implementation} in place of {attention}.")
        # Without the checkpoint's stop tokens, penalties and sampling.
        model.generation_config = GenerationConfig()  # type: ignore[no-untyped-call]
        model.eval().requires_grad_(False)
        if options.kernelize:
            _kernelize(model, device)
        return model

    def _draw(self, attention: str | None, device: torch.device, seed: int) -> Any:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), device, _RepeatedDraws():
            torch.manual_seed(seed)
            return AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
                self.config, dtype=self.dtype, attn_implementation=attention
            )

    def _read(self, attention: str | None, device: torch.device) -> Any:
        mapped = self._maps_table(device)
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            str(self._folder),
            config=self.config,
            dtype=self._stored if mapped else self.dtype,
            attn_implementation=attention,
            key_mapping=self._renames,
            device_map=None if device.type == "cpu" else device,
            output_loading_info=True,
            # Only so that the error below can name the tensor.
            ignore_mismatched_sizes=True,
        )
        model, found = loaded
        for name in sorted(found["missing_keys"]):
            raise ModelError(f"{self._name} lacks the tensor {name}. {_REMEDY}")
        # Some checkpoints number the layers that draft further tokens after the model's own.
        layers = len(decoder_layers(model)) + (getattr(self.config, "num_nextn_predict_layers", 0) or 0)
        require_all_layers(found["unexpected_keys"], layers, self._name)
        for name, *_ in sorted(found["mismatched_keys"]):
            raise ModelError(f"The tensor {name} of {self._name} has another shape than its config says. {_REMEDY}")
        if device.type == "cpu" and not self.quantisation:
            for name, parameter in model.named_parameters():
                if not (mapped and _PLE_TABLE in name):
                    parameter.data = parameter.data.to(self.dtype if mapped else parameter.dtype)
                    # Mapped weights would otherwise be paged in during the first token.
                    parameter.data.reshape(-1)[:: mmap.PAGESIZE // parameter.element_size()].clone()
        if mapped and self.dtype != self._stored:
            table = getattr(model.model, _PLE_TABLE)
            table.forward = partial(_widened_rows, table)
        return model


def _widened_rows(table: Any, ids: torch.Tensor) -> torch.Tensor:
    rows: torch.Tensor = torch.nn.functional.embedding(ids, table.weight).float() * table.scalar_embed_scale
    return rows


def kernelized(model: Any) -> list[str]:
    """The classes of the modules whose `forward` is a hub kernel."""
    return sorted({type(module).__name__ for module in model.modules() if "_kernel_repo" in vars(module)})


def _kernelize(model: Any, device: torch.device) -> None:
    try:
        model.set_use_kernels(True)
    except Exception as error:  # Anything from the hub, the network or a kernel's own import.
        raise Unavailable(f"The hub's kernels can't be loaded: {cause_of(error)}.") from None
    if not kernelized(model):
        raise Unavailable(f"The hub has no kernel for any layer of this model on {device.type}.")
