"""A model as transformers saves it: a config, safetensors files and a tokenizer, in a folder or on the hub."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

import numpy as np

from infer_prof._core import Checkpoint
from infer_prof.errors import ModelError, UnsupportedModelError
from infer_prof.models.builtin import CONFIGS
from infer_prof.models.damage import open_checkpoint, require_all_layers, require_filled
from infer_prof.models.families import require_family
from infer_prof.models.families.common import MAX_CONTEXT
from infer_prof.models.files import Folder
from infer_prof.models.hub import HubError, HubRepo
from infer_prof.models.settings import Settings, read_text
from infer_prof.models.source import Source
from infer_prof.models.spec import Spec
from infer_prof.models.tensors import with_safetensors_names
from infer_prof.models.text import folder_tokenizer
from infer_prof.models.text.tokenizer import NO_TEXT, NoTokenizerError, Tokenizer

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_SMALL_FILES = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja")
_FLOAT_TYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}
_QUANTISED_TENSORS = {
    ".g_idx": "GPTQ",
    ".qweight": "GPTQ or AWQ",
    ".weight_scale": "scales of its own",
    ".absmax": "bitsandbytes",
}


class TransformersSource(Source):
    format = "safetensors"
    peer = "torch"

    def __init__(self, argument: str, name: str, files: Folder | HubRepo) -> None:
        super().__init__(argument, name, files if isinstance(files, HubRepo) else None)
        self._files = files

    @cached_property
    def config(self) -> dict[str, Any]:
        return _without_kernels(self._json(self._config_file()).values)

    @property
    def architecture(self) -> str:
        return self._settings.text("model_type")

    @property
    def vocab_size(self) -> int:
        return self._text_settings.size("vocab_size")

    @property
    def context_length(self) -> int | None:
        text = self._text_settings
        key = next((key for key in ("max_position_embeddings", "n_positions") if text.has(key)), None)
        return text.size(key, limit=MAX_CONTEXT) if key else None

    @property
    def float_type(self) -> str:
        """The type that the config says the weights have, which random weights take too."""
        named = (
            each.text(key, "") for each in (self._text_settings, self._settings) for key in ("dtype", "torch_dtype")
        )
        return next((_FLOAT_TYPES[name] for name in named if name in _FLOAT_TYPES), "bf16")

    @property
    def bos_id(self) -> int | None:
        try:
            return self._family_bos_id() or self.tokenizer.bos_id
        except ModelError:  # Runs on ids need no tokenizer, and all that needs one says what is wrong with it.
            return self._family_bos_id()

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        configs = (self._optional_json("generation_config.json"), self._settings, self._text_settings)
        return frozenset(next((ids for config in configs if (ids := config.ids("eos_token_id"))), []))

    def weights_cached(self) -> bool:
        try:
            return bool(self._weight_files(self._files.cached))
        except ModelError:
            return False

    def weight_files(self) -> list[Path]:
        if self.weights_cached():
            return self._weight_files(self._files.cached)
        self._config_file()
        if paths := self._weight_files(self._files.find):
            # With these too, whatever is asked of the model later works offline.
            for name in _SMALL_FILES:
                self._files.find(name)
            self._first(folder_tokenizer.FILES)
            return paths
        hint = self._files.hint() or "Download them, or pass --random-weights to time the model without them."
        raise ModelError(f"{self.argument} has no weights (model.safetensors or model.safetensors.index.json). {hint}")

    def folder(self) -> Path:
        """A folder on this machine with the config and the weights, for `from_pretrained`."""
        if (paths := self.weight_files())[0].suffix != ".bin":
            self._mending(lambda: open_checkpoint(paths))
        return self._config_file().parent

    def open(self) -> tuple[Spec, Checkpoint]:
        spec, paths, names = self.spec, self.weight_files(), require_family(self.architecture).names
        with self.offering_another_runtime():
            if paths[0].suffix == ".bin":
                raise UnsupportedModelError(
                    f"The native engine reads safetensors, not PyTorch pickles such as {paths[0].name}."
                )
            checkpoint = self._mending(lambda: open_checkpoint(paths))
            present = checkpoint.tensors()
            # Older tools say nothing of it in the config.
            for ending, method in _QUANTISED_TENSORS.items():
                if any(name.endswith(ending) for name in present):
                    _refuse_quantised(method)
            require_all_layers(present, len(spec.layers), self.argument)
            untied = with_safetensors_names(replace(spec, tied_head=False), names, present)
            self._mending(lambda: require_filled(untied, checkpoint, str(paths[0].parent)))
        head, embedding = untied.tensors["head"], untied.tensors["embedding"]
        # Some fine-tunes save a head of their own and leave the config tied. transformers then uses that head.
        if {head, embedding} <= present.keys() and not _start_alike(checkpoint, head, embedding):
            return untied, checkpoint
        return with_safetensors_names(spec, names, present), checkpoint

    @property
    def _settings(self) -> Settings:
        return Settings(self.config, f"the config of {self.argument}")

    @cached_property
    def _text_settings(self) -> Settings:
        whole = self._settings
        text = whole.section("text_config") if whole.has("text_config") else whole
        if whole.has("tie_word_embeddings"):
            text = text.replacing({"tie_word_embeddings": whole.flag("tie_word_embeddings")})
        outer = {key: whole.values[key] for key in (self.family.outer_keys if self.family else ()) if whole.has(key)}
        return text.replacing(outer).over(self.family.defaults) if self.family else text

    def _read_spec(self) -> Spec:
        family = require_family(self.architecture)
        for config in (self._settings, self._text_settings):
            for key, unnamed in (("quantization", "MLX"), ("quantization_config", "an unnamed method")):
                method = config.section(key).text("quant_method", unnamed)
                if config.has(key) and method != family.quant_method:
                    _refuse_quantised(method)
            config.require("transformers_weights", *_WEIGHTS)
        return with_safetensors_names(family.spec(self._text_settings), family.names)

    def _family_bos_id(self) -> int | None:
        wanted = self.family is not None and self.family.always_bos
        return next(iter(self._text_settings.ids("bos_token_id")), None) if wanted else None

    def _read_tokenizer(self) -> Tokenizer:
        path = self._tokenizer_file()
        return folder_tokenizer.build(path, self._optional_json("tokenizer_config.json"), self._family_bos_id())

    def _read_chat_template(self) -> str | None:
        config = self._optional_json("tokenizer_config.json")
        # The file wins over the key, but the key saves asking the hub whether there is such a file.
        find = self._files.cached if config.has("chat_template") else self._optional
        if path := find("chat_template.jinja"):
            return read_text(path)
        if not config.has("chat_template"):
            config = self._optional_json("chat_template.json")
        if isinstance(config.values.get("chat_template"), list):
            templates = config.sections("chat_template")
            return next((each.text("template") for each in templates if each.text("name") == "default"), None)
        return config.text("chat_template", "")

    def _config_file(self) -> Path:
        if path := self._files.find("config.json"):
            return path
        hint = self._files.hint() or "Name the folder that holds the config and the weights."
        raise ModelError(f"{self.argument} has no config.json. {hint}")

    def _tokenizer_file(self) -> Path:
        if path := self._first(folder_tokenizer.FILES):
            return path
        raise NoTokenizerError(f"{self.argument} has no tokenizer.json or tokenizer.model. {NO_TEXT}, or add the file.")

    def _first(self, names: tuple[str, ...]) -> Path | None:
        """Asks the hub only if none of them is cached."""
        return next(
            (path for find in (self._files.cached, self._files.find) for name in names if (path := find(name))), None
        )

    def _optional(self, name: str) -> Path | None:
        """Offline, a file that a model need not have counts as absent unless it is cached."""
        try:
            return self._files.find(name)
        except HubError:
            return None

    def _optional_json(self, name: str) -> Settings:
        path = self._optional(name)
        return self._json(path) if path else Settings({}, name)

    def _json(self, path: Path) -> Settings:
        return self._mending(lambda: Settings.of_file(path))

    def _weight_files(self, find: Callable[[str], Path | None]) -> list[Path]:
        path = next(filter(None, map(find, _WEIGHTS)), None)
        if path is None or path.suffix != ".json":
            return [path] if path else []
        index = self._json(path).section("weight_map")
        shards = []
        for name in sorted({index.text(tensor) for tensor in index.values}):
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise index.damaged(f"the shard {name} lies outside the model's folder")
            if not (shard := find(name)):
                remedy = "Its download is half finished: download the model again."
                raise ModelError(f"{self.argument} lacks {name}, which {path.name} lists. {remedy}")
            shards.append(shard)
        if not shards:
            raise index.damaged("weight_map lists no tensors")
        return shards


class BuiltInSource(TransformersSource):
    """A hub model whose config is built in. It stays off the network until its weights are asked for."""

    def __init__(self, repo: str) -> None:
        super().__init__(repo, repo, HubRepo(repo))

    @cached_property
    def config(self) -> dict[str, Any]:
        return dict(CONFIGS[self.name])

    def weight_files(self) -> list[Path]:
        try:
            return super().weight_files()
        except HubError as error:
            raise HubError(f"{error} Or pass --random-weights, which times this model with no download.") from error

    def _tokenizer_file(self) -> Path:
        if self._files.cached("tokenizer.json") or self.weights_cached():
            return super()._tokenizer_file()
        raise NoTokenizerError(
            f"The built-in config of {self.name} comes with no tokenizer. {NO_TEXT}, or use the real weights."
        )

    def _optional(self, name: str) -> Path | None:
        return super()._optional(name) if self.weights_cached() else self._files.cached(name)


def _without_kernels(config: Mapping[str, Any], depth: int = 3) -> dict[str, Any]:
    """These keys may name a repository on the hub, whose code transformers would fetch and run."""
    return {
        key: _without_kernels(value, depth - 1) if isinstance(value, dict) and depth else value
        for key, value in config.items()
        if not key.endswith(("_implementation", "_implementation_internal"))
    }


def _refuse_quantised(method: str) -> NoReturn:
    raise UnsupportedModelError(
        f"The native engine does not read safetensors quantised with {method}, only plain ones and GGUF."
    )


def _start_alike(checkpoint: Checkpoint, first: str, second: str) -> bool:
    shapes = [checkpoint.tensors()[name][1] for name in (first, second)]
    rows = min(shapes[0][0], 256) if shapes[0] == shapes[1] and len(shapes[0]) == 2 else 0
    return rows > 0 and np.array_equal(checkpoint.read(first, 0, rows), checkpoint.read(second, 0, rows))
