"""Text to ids and back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import tokenizers

from infer_prof.errors import InferProfError


@dataclass(frozen=True)
class Tokenizer:
    backend: tokenizers.Tokenizer
    bos_id: int | None
    """The id that every prompt must start with, if the model wants one."""
    named_tokens: dict[str, str]
    """What chat templates call `bos_token`, `eos_token` and so on."""
    warnings: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        return int(self.backend.get_vocab_size())

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(index for index, token in self.backend.get_added_tokens_decoder().items() if token.special)

    def encode(self, text: str, *, bos: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise InferProfError(f"The text to encode must be a str, not {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeError as error:
            raise InferProfError(f"The text is not valid Unicode ({error}). Convert it to UTF-8.") from error
        ids: list[int] = self.backend.encode(text, add_special_tokens=False).ids
        if bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            return [self.bos_id, *ids]
        return ids

    def decode(self, ids: Sequence[int], *, skip_special: bool = False) -> str:
        return str(self.backend.decode(list(ids), skip_special_tokens=skip_special))
