"""A model's side of a task: its tokenizer, its chat template and the size of its context."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING

from infer_prof.errors import ModelError

if TYPE_CHECKING:
    from infer_prof.models import Source, Tokenizer

_MARKS = ("@@first question@@", "@@first reply@@", "@@second question@@")
_ANCHOR = "x"
# Some templates print today's date, and a sample must be the same tomorrow.
_DATE = datetime(2025, 1, 1)
# A model that thinks aloud first would spend its new tokens before it answers.
_NO_THINKING = "{% set enable_thinking = false %}\n"


@dataclass(frozen=True, eq=False)
class Prompter:
    tokenizer: "Tokenizer"
    chat_template: str | None = None
    context_length: int | None = None

    @classmethod
    def of(cls, source: "Source") -> "Prompter":
        return cls(source.tokenizer, source.chat_template, source.context_length)

    @cached_property
    def plain(self) -> "Prompter":
        """The same without the chat template."""
        return Prompter(self.tokenizer, None, self.context_length)

    def start(self, text: str) -> list[int]:
        """The ids of a sequence that opens with a user's message, left open after `text`."""
        return self.tokenizer.encode(self._frame[0] + text)

    def message(self, text: str) -> list[int]:
        """The ids that prompt a reply to `text`."""
        return self.start((text.strip() if self._trims else text) + self._frame[1])

    def more(self, text: str) -> list[int]:
        """The ids of `text` in mid-sequence, without the space that some tokenizers put before a text of its own."""
        ids = self.tokenizer.encode(_ANCHOR + text, bos=False)
        if ids[: len(self._anchor)] == self._anchor:
            return ids[len(self._anchor) :]
        return self.tokenizer.encode(text, bos=False)

    def ask(self, text: str, reply_start: str = "") -> list[int]:
        """Ends the open message with `text`, and begins the model's reply for it."""
        if not self.chat_template:
            return self.more(f"{text}\nAnswer: {reply_start}" if reply_start else text)
        closing = self._frame[1]
        space = " " if reply_start and closing.endswith(":") else ""
        return self.more(text + closing + space + reply_start)

    @cached_property
    def next_message(self) -> str:
        """What closes a reply and opens the user's next message."""
        return self._render(3)[2] if self.chat_template else "\n\n"

    @cached_property
    def _frame(self) -> list[str]:
        return self._render(1) if self.chat_template else ["", ""]

    @cached_property
    def _trims(self) -> bool:
        padded = f"{_MARKS[0]}   "
        return bool(self.chat_template) and padded not in self._chat([padded])

    @cached_property
    def _anchor(self) -> list[int]:
        return self.tokenizer.encode(_ANCHOR, bos=False)

    def _chat(self, texts: Sequence[str]) -> str:
        from infer_prof.models.text.chat import render_chat

        messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
        return render_chat(f"{_NO_THINKING}{self.chat_template}", messages, self.tokenizer.named_tokens, _DATE)

    def _render(self, count: int) -> list[str]:
        """The text before, between and after `count` messages."""
        marks = _MARKS[:count]
        rest, parts = self._chat(marks), []
        for mark in marks:
            part, found, rest = rest.partition(mark)
            if not found or mark in rest:
                raise ModelError(
                    "The model's chat template drops or repeats a message, so a context can't be cut from its "
                    "question. Add chat=false to the task's options."
                )
            parts.append(part)
        return [*parts, rest]
