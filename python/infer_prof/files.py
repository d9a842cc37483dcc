"""Reads the user's text files, and writes results so that none is ever half there."""

import codecs
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from infer_prof.errors import InferProfError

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


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """UTF-8, or UTF-16 with its byte-order mark. Line ends become \\n. The path may be a pipe."""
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
        raise InferProfError(f"Can't read {path}: {getattr(error, 'strerror', error)}. Check the path.") from None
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
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InferProfError(f"{where} is not UTF-8 text (line {line}). Save it as UTF-8.") from None
    if "\0" in text:
        raise InferProfError(
            f"{where} holds zero bytes, as binary files, UTF-32 and UTF-16 without a byte-order mark do. "
            "Save it as UTF-8."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def _scratch_beside(path: Path) -> Iterator[tuple[Path, Path]]:
    """A scratch file's name, and the file that `path` stands for once links are followed."""
    target = Path(os.path.realpath(expanded(path)))
    scratch = target.with_name(f".infer-prof-{secrets.token_hex(6)}.tmp")
    try:
        if target.exists() and not target.is_file():
            raise InferProfError(f"Can't write {path}: it is a folder or a device. Choose another name.")
        if target.exists() and not os.access(target, os.W_OK):
            raise InferProfError(f"Can't write {path}: it is read-only. Choose another name.")
        try:
            yield scratch, target
        finally:
            scratch.unlink(missing_ok=True)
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


def _write_through(file: BinaryIO, content: bytes) -> None:
    file.write(content)
    file.flush()
    os.fsync(file.fileno())


def _write_then_name(path: Path, content: bytes) -> None:
    """Linux can name a file once it is whole, so that not even SIGKILL leaves a part of it behind."""
    with os.fdopen(os.open(path.parent, getattr(os, "O_TMPFILE", 0) | os.O_WRONLY, 0o666), "wb") as file:
        _write_through(file, content)
        # Only with a folder's descriptor, which an absolute path then overrides, does Python follow the link.
        os.link(f"/proc/self/fd/{file.fileno()}", path, src_dir_fd=file.fileno())


def write_atomically(path: Path, content: bytes) -> None:
    with _scratch_beside(path) as (scratch, target):
        try:
            _write_then_name(scratch, content)
        except OSError:  # Not every system and file system can.
            with scratch.open("xb") as file:
                _write_through(file, content)
        with suppress(OSError):  # A private file stays private.
            shutil.copymode(target, scratch)
        scratch.replace(target)
