"""A model in a GGUF file, which holds its config, tokenizer and weights together."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from infer_prof._core import Checkpoint
from infer_prof.errors import ModelError, UnsupportedModelError
from infer_prof.models.damage import open_checkpoint, require_all_layers, require_filled
from infer_prof.models.families import require_family
from infer_prof.models.families.common import MAX_CONTEXT
from infer_prof.models.files import gguf_parts, gguf_stem
from infer_prof.models.settings import Settings
from infer_prof.models.source import Source
from infer_prof.models.spec import Delta, LongRope, Spec
from infer_prof.models.tensors import pattern_of, unfused, with_gguf_names
from infer_prof.models.text import gguf_tokenizer
from infer_prof.models.text.tokenizer import Tokenizer, blaming

ROPE_DIVISORS, SHORT_DIVISORS, LONG_DIVISORS = (
    f"rope_{name}.weight" for name in ("freqs", "factors_short", "factors_long")
)
_EMBEDDING = "token_embd.weight"
# Ollama bundles the vision and audio towers, and a drafter, with the text model.
_TOWERS = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.", "model.audio_tower.", "model.embed_")
# A divisor this large is how a GGUF says that a pair does not turn.
_STILL = 1e20
# A GGUF's `general.file_type`, by the names that llama.cpp and Ollama give it.
_FILE_TYPES = {0: "f32", 1: "f16", 2: "q4_0", 3: "q4_1", 7: "q8_0", 8: "q5_0", 9: "q5_1", 32: "bf16"}
_FILE_TYPES |= {14: "q4_k_s", 15: "q4_k_m", 16: "q5_k_s", 17: "q5_k_m", 18: "q6_k", 10: "q2_k", 21: "q2_k_s"}
_FILE_TYPES |= {11: "q3_k_s", 12: "q3_k_m", 13: "q3_k_l", 24: "iq1_s", 31: "iq1_m", 19: "iq2_xxs", 20: "iq2_xs"}
_FILE_TYPES |= {28: "iq2_s", 29: "iq2_m", 23: "iq3_xxs", 22: "iq3_xs", 26: "iq3_s", 27: "iq3_m", 25: "iq4_nl"}
_FILE_TYPES |= {30: "iq4_xs", 36: "tq1_0", 37: "tq2_0", 38: "mxfp4_moe", 39: "nvfp4"}


class GgufSource(Source):
    """Its subclasses find the file: at a path, on the hub or in Ollama's store."""

    format = "gguf"

    def open(self) -> tuple[Spec, Checkpoint]:
        spec, checkpoint = self.spec, self._checkpoint
        with self.offering_another_runtime():
            self._mending(lambda: require_filled(spec, checkpoint, str(self.weight_files()[0])))
        ropes = list(spec.ropes)
        for index, rope in enumerate(spec.ropes):
            if rope.long:
                long = LongRope(rope.long.after, self._divided(rope.frequencies, LONG_DIVISORS))
                ropes[index] = replace(rope, frequencies=self._divided(rope.frequencies, SHORT_DIVISORS), long=long)
            elif ROPE_DIVISORS in self._tensors and any(x.rope == index and not x.window for x in spec.attentions):
                ropes[index] = replace(rope, frequencies=self._divided(rope.frequencies, ROPE_DIVISORS))
        return replace(spec, ropes=tuple(ropes)), checkpoint

    def preview(self) -> tuple[Spec, Checkpoint]:
        return self.spec, self._header

    @property
    def peer(self) -> str | None:
        return None if self.has_towers else "llama.cpp"

    @property
    def has_towers(self) -> bool:
        """llama.cpp refuses a file that has tensors beside the text model's."""
        return any(name.startswith(_TOWERS) for name in self._tensors)

    def stored_type(self, bytes_by_type: Mapping[str, int]) -> str:
        number = self._metadata.get("general.file_type")
        return (isinstance(number, int) and _FILE_TYPES.get(number)) or super().stored_type(bytes_by_type)

    @property
    def architecture(self) -> str:
        return self._keys("").text("general.architecture")

    @property
    def vocab_size(self) -> int:
        # Some files list more tokens than they have rows for.
        _, shape = self._tensors.get(_EMBEDDING, ("", []))
        if len(shape) != 2:
            raise self._keys("").damaged(f"the tensor {_EMBEDDING} is missing or is no matrix")
        return shape[0]

    @property
    def context_length(self) -> int | None:
        return self._keys(f"{self.architecture}.").count("context_length", limit=MAX_CONTEXT) or None

    @property
    def bos_id(self) -> int | None:
        return gguf_tokenizer.bos_id(self._tokenizer_keys, always=self.family is not None and self.family.always_bos)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        return gguf_tokenizer.stop_ids(self._tokenizer_keys)

    @cached_property
    def equivalent_config(self) -> dict[str, Any]:
        """The transformers config of this model. It leaves out RoPE's divisors, which are tensors."""
        family = require_family(self.architecture)
        keys = self._keys(f"{self.architecture}.").replacing({"vocab_size": self.vocab_size})
        return family.config_from_gguf(keys, unfused({name: shape for name, (_, shape) in self._tensors.items()})) | {
            "vocab_size": self.vocab_size,
            "pad_token_id": None,
            "tie_word_embeddings": "output.weight" not in self._tensors,
        }

    @property
    def converted_norm_offset(self) -> float:
        """What the converter has added to the norm weights, which the original model adds as it runs."""
        return self._original_spec.norm_offset

    @cached_property
    def _original_spec(self) -> Spec:
        family = require_family(self.architecture)
        return family.spec(Settings(self.equivalent_config, self.argument).over(family.defaults))

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        checkpoint = self._mending(lambda: open_checkpoint(self.weight_files()))
        if checkpoint.format != "gguf":
            raise ModelError(f"{self.argument} is a safetensors file. Name the folder that holds it and its config.")
        return checkpoint

    @cached_property
    def _header(self) -> Checkpoint:
        return self._checkpoint

    @cached_property
    def _metadata(self) -> dict[str, Any]:
        metadata = self._header.metadata()
        keys = Settings(metadata, self.argument)
        if (parts := keys.count("split.count")) > self._header.file_count:
            raise ModelError(
                f"{self.argument} is part {keys.count('split.no') + 1} of {parts} of a split GGUF. "
                f"Put all parts in one folder, named NAME-00001-of-{parts:05}.gguf and so on."
            )
        return metadata

    @cached_property
    def _tensors(self) -> dict[str, tuple[str, list[int]]]:
        return self._header.tensors()

    @property
    def _tokenizer_keys(self) -> Settings:
        keys, family = self._keys("tokenizer.ggml."), self.family
        if family and family.gguf_split and keys.text("pre", "") in ("", "default"):
            keys = keys.replacing({"pre": family.gguf_split})
        return keys.replacing({"stop_tokens": family.stop_tokens if family else ()})

    def _keys(self, prefix: str) -> Settings:
        values = {key.removeprefix(prefix): value for key, value in self._metadata.items() if key.startswith(prefix)}
        return Settings(values, self.argument)

    def _read_spec(self) -> Spec:
        family, spec = require_family(self.architecture), self._original_spec
        ropes = [replace(rope, interleaved=family.gguf_interleaves_rope) for rope in spec.ropes]
        # The last blocks may be a drafter's, which the text model does not run.
        blocks = self._keys(f"{self.architecture}.").size("block_count")
        drafter = tuple(f"blk.{block}." for block in range(len(spec.layers), blocks))
        require_all_layers(self._tensors, blocks, self.argument)
        has_mxfp4 = any(kind == "MXFP4" and "_exps." in name for name, (kind, _) in self._tensors.items())
        moe = spec.moe and replace(spec.moe, alternating=False, mxfp4=has_mxfp4)
        spec = replace(spec, ropes=tuple(ropes), norm_offset=0.0, moe=moe).with_mixers(
            Delta, lambda *_: {"tiled": True}
        )
        spec = with_gguf_names(spec, family.names, [name for name in self._tensors if not name.startswith(drafter)])
        divisors = (SHORT_DIVISORS, LONG_DIVISORS) if any(rope.long for rope in ropes) else (ROPE_DIVISORS,)
        known = {*spec.tensors.values(), *divisors}
        # An NVFP4 matrix may have a second scale, and one for activations of 4 bits, which a CPU does not use.
        matrices = {pattern_of(name) for name, (kind, _) in self._tensors.items() if kind == "NVFP4"} & known
        matrices -= {_EMBEDDING, spec.tensors.get("ple_table")}
        known |= {name.replace(".weight", end) for name in matrices for end in (".scale", ".input_scale")}
        for name in sorted(self._tensors):
            if pattern_of(name) not in known and not name.startswith((*_TOWERS, *drafter)):
                raise UnsupportedModelError(
                    f"The native engine does not implement the tensor {name} in {self.argument}."
                )
        return spec

    def _divided(self, frequencies: tuple[float, ...], name: str) -> tuple[float, ...]:
        fits = name in self._tensors and self._tensors[name][1] == [len(frequencies)]
        divisors: list[float] = self._checkpoint.read(name).tolist() if fits else []
        if not fits or not all(divisor > 0 for divisor in divisors):
            raise self._keys("").damaged(f"the tensor {name} does not hold {len(frequencies)} positive numbers")
        return tuple(0.0 if d > _STILL else f / d for f, d in zip(frequencies, divisors, strict=True))

    def _read_tokenizer(self) -> Tokenizer:
        with blaming(f"The tokenizer in {self.argument} is damaged"):
            return gguf_tokenizer.build(self._tokenizer_keys, self.bos_id, self.vocab_size)

    def _read_chat_template(self) -> str | None:
        return self._keys("tokenizer.").text("chat_template", "")


class LocalGguf(GgufSource):
    def __init__(self, argument: str, path: Path) -> None:
        super().__init__(argument, gguf_stem(path.name) + (".gguf" if path.suffix == ".gguf" else ""))
        self._parts = [path.with_name(name) for name in gguf_parts(path.name)]

    def weights_cached(self) -> bool:
        return all(path.exists() for path in self._parts)

    def weight_files(self) -> list[Path]:
        for path in self._parts:
            if not path.exists():
                raise ModelError(f"{path} is missing. Put all {len(self._parts)} parts of the GGUF in one folder.")
        return self._parts
