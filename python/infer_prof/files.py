"""Reads the user's text files, and writes results so that none is ever half there."""

import codecs
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from infer_prof.errors import InferProfError


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with its byte-order mark. Line ends become \\n."""
    try:
        raw = path.expanduser().read_bytes()
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise InferProfError(f"Can't read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        raise InferProfError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    return text.replace("\r\n", "\n")


@contextmanager
def _scratch_beside(path: Path) -> Iterator[tuple[Path, Path]]:
    """A scratch file's name, and the file that `path` stands for once links are followed."""
    target = Path(os.path.realpath(path.expanduser()))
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


def check_writable(path: Path) -> None:
    with _scratch_beside(path) as (scratch, _):
        scratch.write_bytes(b"\n")


def write_atomically(path: Path, content: bytes) -> None:
    with _scratch_beside(path) as (scratch, target):
        with scratch.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(target)
