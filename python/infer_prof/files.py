"""Reads the user's text files, and writes results so that none is ever half there."""

import io
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from infer_prof.errors import InferProfError, cause_of

MAX_TEXT_BYTES = 256 << 20
MODEL_FILES = re.compile(
    r"(generation_|tokenizer_)?config\.json|tokenizer\.(json|model)|chat_template\.(json|jinja)"
    r"|(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json|-\d+-of-\d+\.safetensors)?"
)
"""The names that a model's folder is read by. Another file there may hold other weights."""
_CHUNK_BYTES = 1 << 20


def expanded(path: str | os.PathLike[str]) -> Path:
    """With `~` replaced. Unlike `Path.expanduser`, it leaves alone a name such as `~$notes.txt`, and never raises."""
    with suppress(ValueError):
        path = os.path.expanduser(path)  # noqa: PTH111
    return Path(path)


def cache_folder(name: str) -> Path:
    return expanded(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "infer-prof" / name


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """UTF-8, 16 or 32. Line ends become \\n. The path may be a pipe."""
    raw = bytearray()
    try:
        with expanded(path).open("rb") as file:
            for chunk in iter(partial(file.read, _CHUNK_BYTES), b""):
                raw += chunk
                if len(raw) > max_bytes:
                    raise InferProfError(
                        f"{path} is larger than {max_bytes >> 20} MiB. Check that it is the file meant."
                    )
    except (OSError, ValueError) as error:
        raise InferProfError(f"Can't read {path}: {cause_of(error)}. Check the path.") from None
    return decode_text(raw, path)


def read_prompt(path: Path) -> str:
    """Without blank lines at either end or the last line end, which editors add or leave out as they please."""
    text = read_text(path)
    start = text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1
    end = text.find("\n", len(text.rstrip()))
    return text[start : end if end >= 0 else None]


def decode_text(raw: bytes | bytearray, where: object) -> str:
    """As `read_text`, for bytes from elsewhere. `where` names them in messages."""
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InferProfError(f"{where} is not UTF-8 text (line {line}). Save it as UTF-8.") from None
    if "\0" in text:
        raise InferProfError(f"{where} holds zero bytes, so it is no text. Check that it is the file meant.")
    return text


@contextmanager
def _scratch_beside(path: Path) -> Iterator[tuple[Path, Path]]:
    """A scratch file's name, and the file that `path` stands for once links are followed."""
    target = Path(os.path.realpath(expanded(path)))
    try:
        if target.exists() and not target.is_file():
            raise InferProfError(f"Can't write {path}: it is a folder or a device. Choose another name.")
        if target.exists() and not os.access(target, os.W_OK):
            raise InferProfError(f"Can't write {path}: it is read-only. Choose another name.")
        with tempfile.TemporaryDirectory(".tmp", ".infer-prof-", target.parent) as folder:
            yield Path(folder, "new"), target
    except FileNotFoundError:
        raise InferProfError(f"Can't write {path}: its folder does not exist. Create it first.") from None
    except OSError as error:
        raise InferProfError(f"Can't write {path}: {error.strerror}. Choose another place.") from None


def is_there(path: Path) -> bool:
    """Unlike `Path.exists`, it never raises."""
    return os.path.exists(path)  # noqa: PTH110


def keep_input(path: Path, output: str | os.PathLike[str], *, whole_folder: bool = True) -> None:
    """Refuses an `output` that is `path`, or with `whole_folder` a file that is in it already."""
    with suppress(OSError, ValueError):
        source, target = (Path(os.path.realpath(expanded(each))) for each in (path, output))
        is_within = whole_folder and target.exists() and target.is_relative_to(source)
        if source == target or is_within or source.samefile(target):
            raise InferProfError(f"-o {output} would overwrite an input. Choose another name.")


def check_writable(path: Path) -> None:
    with _scratch_beside(path) as (scratch, _):
        scratch.write_bytes(b"\n")


def write_atomically(path: Path, content: bytes) -> None:
    with _scratch_beside(path) as (scratch, target):
        with scratch.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):  # A private file stays private.
            shutil.copymode(target, scratch)
        scratch.replace(target)
