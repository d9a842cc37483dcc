"""Text to ids and back."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tokenizers

from infer_prof import host
from infer_prof.errors import InferProfError, ModelError

NO_TEXT = "Work with token ids or a token count (-p) instead of text"
_MAX_TEXT_BYTES = 16 << 20
# The library keeps offsets and strings for every token, and aborts the process if memory runs out.
_MEMORY_A_BYTE = 450
_SMALL_TEXT_BYTES = 1 << 18


class NoTokenizerError(ModelError):
    """The model has none, or one of a kind that is not implemented. A damaged one is a plain `ModelError`."""


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    """The tokenizers library raises plain `Exception`, and on some damaged files panics, which is not even that."""
    try:
        yield
    except (InferProfError, MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except (AssertionError, AttributeError, ImportError, LookupError, NameError, TypeError) as error:
        raise InferProfError(
            f"infer-prof failed with tokenizers {tokenizers.__version__} ({error!r}). That is no fault of the model. "
            "Install infer-prof again, which brings a version that it works with, or else report it."
        ) from error
    except BaseException as error:
        raise ModelError(f"{subject} (tokenizers {tokenizers.__version__}: {error}). Download it again.") from error


def _require_room(text_bytes: int) -> None:
    if text_bytes > _SMALL_TEXT_BYTES:
        most_bytes = min(_MAX_TEXT_BYTES, host.available_memory_bytes() // _MEMORY_A_BYTE)
        if text_bytes > most_bytes:
            raise InferProfError(
                f"The text has {text_bytes / 2**20:.1f} MiB, and at most {most_bytes / 2**20:.1f} can be tokenised "
                f"{'at once' if most_bytes == _MAX_TEXT_BYTES else 'in the free memory'}. Use a shorter one."
            )


class Backend:
    """A tokenizer of the library, ready to run. From tokenizers 1.0 on, that is another object than its definition."""

    def __init__(self, definition: tokenizers.Tokenizer) -> None:
        self.definition = definition
        self.compiled: tokenizers.Tokenizer = definition.compile() if hasattr(definition, "compile") else definition

    @cached_property
    def special_ids(self) -> frozenset[int]:
        compiled = self.compiled
        added = compiled.added_tokens if hasattr(compiled, "added_tokens") else compiled.get_added_tokens_decoder()
        return frozenset(index for index, token in added.items() if token.special)


def from_document(document: dict[str, Any]) -> tokenizers.Tokenizer:
    """From the contents of a `tokenizer.json`, which every version reads alike. It never cuts or pads a text."""
    blank = dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor", "decoder"))
    whole = {"version": "1.0", "added_tokens": [], **blank, **document, "truncation": None, "padding": None}
    return tokenizers.Tokenizer.from_str(json.dumps(whole))


@dataclass(frozen=True)
class Tokenizer:
    backend: Backend
    bos_id: int | None
    """The id that every prompt must start with, if the model wants one."""
    named_tokens: dict[str, str]
    """What chat templates call `bos_token`, `eos_token` and so on."""

    @property
    def size(self) -> int:
        return int(self.backend.compiled.get_vocab_size())

    def encode(self, text: str, *, bos: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise InferProfError(f"The text to encode must be a str, not {type(text).__name__}.")
        try:
            _require_room(len(text.encode()))
        except UnicodeError as error:
            raise InferProfError(f"The text is not valid Unicode ({error}). Convert it to UTF-8.") from error
        with blaming("The model's tokenizer failed"):
            ids: list[int] = self.backend.compiled.encode(text, add_special_tokens=False).ids
        if bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            return [self.bos_id, *ids]
        return ids

    def decode(self, ids: Sequence[int], *, skip_special: bool = False) -> str:
        with blaming("The model's tokenizer failed"):
            return str(self.backend.compiled.decode(list(ids), skip_special_tokens=skip_special))
