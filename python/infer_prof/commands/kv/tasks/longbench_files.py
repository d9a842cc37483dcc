"""Reads LongBench's records and its file of prompts."""

import json
import re
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from infer_prof import files
from infer_prof.commands.kv.tasks import data
from infer_prof.errors import InferProfError, cause_of
from infer_prof.options import is_unicode

REPO = "zai-org/LongBench"
ARCHIVE = "data.zip"


@dataclass(frozen=True)
class Record:
    id: str
    context: str
    question: str
    expected: list[str]


def read_records(given: str | None, task: str) -> list[Record]:
    """From the hub, or from a zip, a folder or a file of JSON lines."""
    name = f"{task}.jsonl"
    path = data.download(REPO, ARCHIVE) if given is None else data.locate(given, (name, f"data/{name}", ARCHIVE))
    where, text = _unzip(path, name) if path.suffix.lower() == ".zip" else (str(path), files.read_text(path))
    records: list[Record] = []
    # Not splitlines(), which also splits at characters that a JSON string may hold.
    for number, line in enumerate(text.split("\n"), 1):
        try:
            records += [_record(json.loads(line), task, len(records))] if line.strip() else []
        except (ValueError, RecursionError) as error:
            fault = (
                f"not JSON ({error.msg}, column {error.colno})" if isinstance(error, json.JSONDecodeError) else error
            )
            raise InferProfError(
                f"{where}, line {number}: {fault}. Each line must be one record of LongBench's {name}."
            ) from None
    return records


def _unzip(path: Path, name: str) -> tuple[str, str]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.namelist() if PurePosixPath(member).name == name]
            if len(members) != 1:
                raise InferProfError(f"{path} must hold one {name}, not {len(members)}. Name LongBench's {ARCHIVE}.")
            where = f"{members[0]} in {path}"
            if archive.getinfo(members[0]).file_size > files.MAX_TEXT_BYTES:
                raise InferProfError(f"{where} is larger than {files.MAX_TEXT_BYTES >> 20} MiB. Keep fewer records.")
            return where, files.decode_text(archive.read(members[0]), where)
    except (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InferProfError(f"Can't read {path} as a zip: {cause_of(error)}. Check the path and the file.") from None


def _record(item: Any, task: str, position: int) -> Record:
    if not isinstance(item, dict):
        raise ValueError("not a JSON object")
    if item.get("dataset") not in (None, task, f"{task}_e"):
        raise ValueError(f"the record is from {item['dataset']!r:.40}, not {task}")
    if item.get("language") == "zh":
        raise ValueError("the record is in Chinese, which can't be scored without a word segmenter")
    context, question, expected = _string(item, "context"), _string(item, "input"), _strings(item, "answers")
    if not context.strip():
        raise ValueError('"context" is empty')
    pattern = {"passage_count": r"\d+", "passage_retrieval_en": r"Paragraph \d+"}.get(task)
    if pattern and not all(re.fullmatch(pattern, answer) for answer in expected):
        example = pattern.replace(r"\d+", "7")
        raise ValueError(f'"answers" must look like ["{example}"]')
    if task == "trec":
        classes = _strings(item, "all_classes")
        if len(expected) != 1 or expected[0] not in classes:
            raise ValueError('"answers" must hold one of "all_classes"')
        expected = expected + classes
    record = Record(str(item.get("_id", position)), context, question, expected)
    if not is_unicode("".join([record.id, context, question, *expected])):
        raise ValueError("a string holds half of a surrogate pair")
    return record


def _string(item: dict[str, Any], key: str) -> str:
    if not isinstance(value := item.get(key), str):
        raise ValueError(f'"{key}" must be a string' if key in item else f'"{key}" is missing')
    return value


def _strings(item: dict[str, Any], key: str) -> list[str]:
    values = item.get(key)
    if not (isinstance(values, list) and values and all(isinstance(value, str) for value in values)):
        raise ValueError(f'"{key}" must be a list of one or more strings' if key in item else f'"{key}" is missing')
    return values


def read_prompt(given: str, task: str) -> str:
    path = data.locate(given, ("dataset2prompt.json", "config/dataset2prompt.json"))
    remedy = "Name LongBench's config/dataset2prompt.json, or a file like it."
    try:
        prompts = json.loads(files.read_text(path))
    except (ValueError, RecursionError) as error:
        raise InferProfError(f"{path} is not JSON ({error}). {remedy}") from None
    if not (isinstance(prompts, dict) and isinstance(prompt := prompts.get(task), str)):
        raise InferProfError(f"{path} has no prompt for {task}. {remedy}")
    if re.findall(r"\{\w*\}", prompt) not in (["{context}"], ["{context}", "{input}"]):
        raise InferProfError(
            f"The prompt for {task} in {path} must hold {{context}} once, then at most one {{input}}, and no other "
            f"field. {remedy}"
        )
    return prompt
