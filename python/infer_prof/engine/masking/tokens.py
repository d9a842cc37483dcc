"""The bytes that each token adds to the decoded text."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import tokenizers

from infer_prof import _core
from infer_prof.errors import InferProfError
from infer_prof.models import Source, resolve
from infer_prof.models.text.tokenizer import Backend

# Reading a vocabulary takes far longer than compiling a schema, so the last few are kept.
_KEPT = 2
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level tokenizers write a visible byte as itself, and number the others from U+0100.
_HIDDEN_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_LEVEL = {0x100 + index: byte for index, byte in enumerate(_HIDDEN_BYTES)} | dict.fromkeys(_HIDDEN_BYTES, 0xFFFD)
# The decoder's steps that are understood, in the only order in which they act on single tokens as assumed here.
_STEPS = re.compile(r"(Replace )*(Metaspace |(ByteLevel |(ByteFallback )?Fuse )(Strip )?|ByteFallback )?")


class Vocabulary(NamedTuple):
    core: _core.Vocabulary
    stop_ids: tuple[int, ...]
    strips_space: bool
    """Whether decoding drops a space from the start of the text."""


@dataclass(frozen=True)
class Origin:
    """A tokenizer, with what is known of the model that it belongs to. Equal ones have the same vocabulary."""

    backend: Backend = field(compare=False)
    vocab_size: int | None
    stop_ids: tuple[int, ...]
    special_ids: frozenset[int]
    identity: tuple[int, int, str] = field(init=False)

    def __post_init__(self) -> None:
        # A tokenizer can be changed in place, by adding tokens or by setting its decoder.
        definition, size = self.backend.definition, self.backend.compiled.get_vocab_size()
        object.__setattr__(self, "identity", (id(definition), size, repr(definition.decoder)))


def origin_of(tokenizer: Any) -> Origin:
    # A loaded model has a source.
    if isinstance(named := getattr(tokenizer, "_source", tokenizer), Source | str | os.PathLike):
        source = resolve(named)
        backend = source.tokenizer.backend
        return Origin(backend, source.vocab_size, tuple(source.stop_ids), backend.special_ids)
    if isinstance(tokenizer, tokenizers.Tokenizer):
        return Origin(backend := Backend(tokenizer), None, (), backend.special_ids)
    if isinstance(inner := getattr(tokenizer, "backend_tokenizer", None), tokenizers.Tokenizer):
        backend, eos = Backend(inner), tokenizer.eos_token_id
        return Origin(backend, None, () if eos is None else (eos,), backend.special_ids | {*tokenizer.all_special_ids})
    raise InferProfError(
        f"Can't read a vocabulary from a {type(tokenizer).__name__}. Give a loaded Model, a model's name or path, a "
        "fast tokenizer of transformers, or a tokenizers.Tokenizer."
    )


@lru_cache(_KEPT)
def width(origin: Origin) -> int:
    return origin.vocab_size or max(origin.backend.compiled.get_vocab().values(), default=0) + 1


@lru_cache(_KEPT)
def read(origin: Origin, vocab_size: int, stop_ids: tuple[int, ...]) -> Vocabulary:
    strips_space = any(map(_strips_space, _decoder_steps(origin.backend.definition)))
    return Vocabulary(_core.Vocabulary(pieces(origin, vocab_size, stop_ids)), stop_ids, strips_space)


def pieces(origin: Origin, vocab_size: int, stop_ids: tuple[int, ...]) -> list[bytes]:
    """By id. Empty for a token that is no text: a special one, a stop id, or padding."""
    definition, compiled = origin.backend.definition, origin.backend.compiled
    steps = _decoder_steps(definition)
    unknown = compiled.token_to_id(getattr(definition.model, "unk_token", None) or "")
    no_text = {unknown, *origin.special_ids, *stop_ids}
    texts = (None if index in no_text else compiled.id_to_token(index) for index in range(vocab_size))
    return [_decoded(text, steps) if text else b"" for text in texts]


def _flattened(step: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if step["type"] == "Sequence":
        for inner in step["decoders"]:
            yield from _flattened(inner)
    else:
        yield step


def _decoder_steps(definition: tokenizers.Tokenizer) -> list[dict[str, Any]]:
    decoder: Any = definition.decoder
    steps = [] if decoder is None else list(_flattened(json.loads(decoder.__getstate__())))
    names = "".join(f"{step['type']} " for step in steps)
    if not (steps and _STEPS.fullmatch(names) and all(map(_is_plain, steps))):
        raise InferProfError(
            f"The tokenizer's decoder ({names.strip() or 'none'}) does not give each token a text of its own, which a "
            "mask needs. Use a byte-level or SentencePiece tokenizer, or build the automaton from transitions."
        )
    return steps


def _is_plain(step: dict[str, Any]) -> bool:
    if step["type"] == "Strip":
        return bool(step["content"] == " " and step["start"] <= 1 and step["stop"] == 0)
    return step["type"] != "Replace" or "String" in step["pattern"]


def _strips_space(step: dict[str, Any]) -> bool:
    return bool(step.get("start") or step.get("prepend_scheme", "never") != "never")


def _decoded(text: str, steps: list[dict[str, Any]]) -> bytes:
    for step in steps:
        match step["type"]:
            case "Replace":
                text = text.replace(step["pattern"]["String"], step["content"])
            case "Metaspace":
                # As a first token this would lose all its markers, not one, so its text depends on its place.
                if step["replacement"] in text[1:] and _strips_space(step):
                    return b""
                text = text.replace(step["replacement"], " ")
            case "ByteFallback" if found := _BYTE_TOKEN.fullmatch(text):
                return bytes.fromhex(found[1])
            case "ByteLevel":
                try:
                    return text.translate(_BYTE_LEVEL).encode("latin-1")
                except UnicodeEncodeError:  # An added token, which stands as it is written.
                    break
    return text.encode()
