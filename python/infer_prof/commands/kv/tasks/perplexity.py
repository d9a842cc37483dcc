"""Perplexity on disjoint spans of a text: Python's language reference, WikiText or a file."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from infer_prof import files
from infer_prof.commands.kv.tasks import data
from infer_prof.commands.kv.tasks.prompter import Prompter
from infer_prof.commands.kv.tasks.task import Length, Sample, Task
from infer_prof.errors import InferProfError, cause_of
from infer_prof.measure import texts

WIKITEXT_REPO = "Salesforce/wikitext"
WIKITEXT_FILE = "wikitext-2-raw-v1/test-00000-of-00001.parquet"


def _read_parquet(path: Path) -> str:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InferProfError(
            "Reading a parquet file needs pyarrow. Install it with: pip install 'infer-prof[data]'"
        ) from None
    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file)
            if "text" not in (columns := table.schema_arrow.names):
                raise InferProfError(f"{path} has no column named text, only {', '.join(columns)}. Rename the column.")
            rows = table.read(["text"]).column("text").to_pylist()
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise InferProfError(f"Can't read {path} as parquet: {cause_of(error)}. Check the path and the file.") from None
    for number, row in enumerate(rows, 1):
        if not isinstance(row, str):
            raise InferProfError(f"{path}, row {number}: text must be a string, not {row!r:.40}. Mend or drop the row.")
    return "\n\n".join(rows)


def _read(path: Path) -> str:
    return _read_parquet(path) if path.suffix.lower() == ".parquet" else files.read_text(path).strip("\n")


@functools.lru_cache(maxsize=4)
def _tokenise(prompter: Prompter, text: str) -> list[int]:
    return prompter.tokenizer.encode(text, bos=False)


@dataclass(frozen=True, kw_only=True)
class Perplexity(Task):
    name = "perplexity"
    length: Annotated[Length, Field(ge=2)] = 1024
    scored: Length = 256
    data: str | None = None

    @property
    def metric(self) -> str:
        return "perplexity"

    def data_hashes(self) -> dict[str, str]:
        return {self._text[0]: data.digest(self._text[1])}

    def check(self, prompter: Prompter, seeds: Sequence[int]) -> None:
        self._spans(prompter, seeds)
        super().check(prompter, seeds)

    @functools.cached_property
    def _text(self) -> tuple[str, str]:
        """A name, and the text."""
        if self.data is None:
            return "pydoc_data.topics", texts.language_reference("Name a text file with --data.")
        path = data.locate(self.data, ())
        return path.name, _read(path)

    def _spans(self, prompter: Prompter, seeds: Sequence[int]) -> range:
        """Where each span starts. BOS takes one place in the context."""
        self._require_room(prompter, self.length + self.scored)
        name, text = self._text
        size = self.length + self.scored + (prompter.tokenizer.bos_id is None)
        tokens = len(_tokenise(prompter, text))
        starts = range(0, tokens - size + 1, size)
        held = f"The {tokens} tokens of {name} make {len(starts)} spans of {size}"
        data.require_enough(held, len(starts), self.samples, seeds, "Lower samples or length, or give a longer text.")
        return starts

    def _make(self, prompter: Prompter, seed: int, index: int) -> Sample:
        starts, bos_id = self._spans(prompter, [seed]), prompter.tokenizer.bos_id
        span = data.deal(len(starts), self.samples, seed, index)
        ids = _tokenise(prompter, self._text[1])[starts[span] : starts[span] + starts.step]
        ids = ids if bos_id is None else [bos_id, *ids]
        return Sample(ids[: self.length], continuation=ids[self.length :], about={"span": span})


class WikiText(Perplexity):
    name = "wikitext"

    @functools.cached_property
    def _text(self) -> tuple[str, str]:
        if self.data is None:
            path = data.download(WIKITEXT_REPO, WIKITEXT_FILE)
        else:
            path = data.locate(self.data, (WIKITEXT_FILE, Path(WIKITEXT_FILE).name, "wiki.test.raw"))
        text = _read(path)
        if not re.search(r"^ ?= .+ = ?$", text, re.MULTILINE):
            raise InferProfError(
                f'{path} has no heading such as " = Title = ", so it is not WikiText. '
                "The task perplexity takes any text."
            )
        return path.name, text
