"""Reads a bundle's files from a zip or a folder: only into memory, so that no name in it reaches the disk."""

import io
import itertools
import os
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from infer_prof.errors import InferProfError, cause_of
from infer_prof.files import expanded
from infer_prof.record import limits

MANIFEST = "manifest.json"
SUMMARY = "summary.json"
LOCK = "env.lock"
MEASUREMENTS = "records/measurements.json"
REMEDY = "Give a file that was written with -o FILE.zip, or the folder that it unpacks to."

_NAME = re.compile(r"manifest\.json|summary\.json|env\.lock|records/(measurements\.json|\w+\.jsonl)")
_MOST_LISTED = 1000
_MAX_DIRECTORY_BYTES = 1 << 20


class Contents(NamedTuple):
    files: dict[str, bytes]
    strays: list[str]
    """Names that are no part of a bundle, or that are there twice."""


def is_bundle(path: Path) -> bool:
    try:
        return expanded(path).is_dir() or path.suffix.lower() == ".zip"
    except OSError:  # Reading it as JSON will say why.
        return False


def read(path: Path) -> Contents:
    try:
        source = expanded(path)
        contents = _read_folder(source) if source.is_dir() else _read_zip(source)
    except OSError as error:
        raise InferProfError(f"Can't read {path}: {cause_of(error)}. Check the path.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, OverflowError, RuntimeError, ValueError) as error:
        raise InferProfError(f"{path} is not a sound bundle ({error}). {REMEDY}") from None
    if MANIFEST not in contents.files:
        raise InferProfError(f"{path} is not a bundle: it has no {MANIFEST}. {REMEDY}")
    limits.check_texts(str(path), contents.files.values())
    return contents


def _strays(names: Iterable[str]) -> list[str]:
    """A file manager's own files, such as .DS_Store, don't count."""
    counts = Counter(name for name in names if not Path(name).name.startswith("."))
    return sorted(name for name, count in counts.items() if count > 1 or not _NAME.fullmatch(name))


def _read_folder(folder: Path) -> Contents:
    listed = itertools.islice(folder.rglob("*"), _MOST_LISTED if (folder / MANIFEST).is_file() else 0)
    own = [*(folder / name for name in (MANIFEST, SUMMARY, LOCK)), *folder.glob("records/*")]
    found = {
        file.relative_to(folder).as_posix(): file
        for file in (*own, *listed)
        if os.path.lexists(file) and not file.is_dir()
    }
    paths = {
        name: file
        for name, file in found.items()
        if _NAME.fullmatch(name) and file.is_file() and file.resolve().is_relative_to(folder.resolve())
    }
    limits.check_size(str(folder), sum(file.stat().st_size for file in paths.values()))
    return Contents({name: file.read_bytes() for name, file in paths.items()}, _strays(found))


class _Guarded(io.BufferedReader):
    """`zipfile` reads a directory in one piece, and then makes an object of each entry, however many there are."""

    is_listing = True

    def read(self, size: int | None = -1) -> bytes:
        if self.is_listing and (size or 0) > _MAX_DIRECTORY_BYTES:
            raise ValueError("it lists far too many files")
        return super().read(size)


def _read_zip(path: Path) -> Contents:
    if path.exists() and not path.is_file():
        raise ValueError("it is a pipe or a device")
    with _Guarded(io.FileIO(path)) as source, zipfile.ZipFile(source) as archive:
        source.is_listing = False
        entries = [entry for entry in archive.infolist() if not entry.filename.endswith("/")]
        # Zipping an unpacked bundle again puts its folder's name in front.
        manifests = (entry.filename for entry in entries if entry.filename.rpartition("/")[2] == MANIFEST)
        prefix = min(manifests, key=len, default="").removesuffix(MANIFEST)
        names = [entry.filename.removeprefix(prefix) for entry in entries]
        wanted = {
            name: entry for name, entry in reversed(list(zip(names, entries, strict=True))) if _NAME.fullmatch(name)
        }
        limits.check_size(str(path), sum(entry.file_size for entry in wanted.values()))
        files = {}
        for name, entry in wanted.items():
            # `zipfile` unpacks the other methods without a bound.
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"{name} is packed by another method than deflate")
            with archive.open(entry) as file:
                files[name] = file.read(entry.file_size + 1)
    return Contents(files, _strays(names))
