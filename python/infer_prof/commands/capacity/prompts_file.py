"""Reads the user's own prompts: one a line, a table, or JSON."""

import csv
import io
import json
from pathlib import Path
from typing import Any

from infer_prof import files
from infer_prof.errors import InferProfError

_MAX_FILE_BYTES = 64 << 20
_FIELDS = ("prompt", "text")


def read_prompts(path: Path) -> list[str]:
    text, ending = files.read_text(path, _MAX_FILE_BYTES), path.suffix.lower()
    read = {".csv": _table, ".tsv": _table, ".json": _json, ".jsonl": _json, ".ndjson": _json}.get(ending, _lines)
    try:
        rows = read(text)
    except (ValueError, RecursionError, csv.Error) as error:
        raise InferProfError(f"{path} is no sound {ending} file ({error}). Mend it, or name it .txt.") from None
    prompts: list[Any] = [_field(row) if isinstance(row, dict) else row for row in rows]
    for number, prompt in enumerate(prompts, 1):
        if not isinstance(prompt, str):
            raise InferProfError(f"Record {number} of {path} has no prompt. Put its text in a field named prompt.")
    if not (prompts := [prompt for prompt in prompts if prompt.strip()]):
        raise InferProfError(f"{path} holds no prompt. Write one on each line, or in a field named prompt.")
    return prompts


def _field(record: dict[str, Any]) -> object:
    values = {key.strip().lower(): value for key, value in record.items()}
    return next((values[name] for name in _FIELDS if name in values), None)


def _lines(text: str) -> list[Any]:
    return [line.strip() for line in text.split("\n")]


def _json(text: str) -> list[Any]:
    """A list, one record, or a record a line."""
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" and text.strip():
            raise
    else:
        return whole if isinstance(whole, list) else [whole]
    records = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(f"{error.msg}: line {number} column {error.colno}") from None
    return records


def _table(text: str) -> list[Any]:
    """The separator is the one under which a column is named for the prompts. Excel may name it in a first line."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_FILE_BYTES))
    for separator in ",;\t":
        rows = csv.reader(
            io.StringIO(text.removeprefix(f"sep={separator}")), delimiter=separator, skipinitialspace=True
        )
        table = [[cell.strip() for cell in row] for row in rows if "".join(row).strip(",; \t")]
        if table and _field(dict.fromkeys(names := table[0], "")) is not None:
            for number, row in enumerate(table[1:], 1):
                if any(row[len(names) :]):
                    raise ValueError(f"record {number} has more fields than the header: put its prompt in quotes")
            return [dict(zip(names, row, strict=False)) for row in table[1:]]
    raise ValueError("its first row names no column prompt or text")
