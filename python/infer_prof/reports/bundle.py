"""A report as a set of files, in which the raw records stand apart from the summary that they must add up to.

A bundle is only ever read into memory, and only by the fixed names below, so no name in it can reach the disk.
"""

import hashlib
import io
import json
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from infer_prof.errors import InferProfError
from infer_prof.reports import summary, validation
from infer_prof.reports.schema import Mismatch, ReportData

MANIFEST = "manifest.json"
SUMMARY = "summary.json"
LOCK = "env.lock"
MEASUREMENTS = "records/measurements.json"
REQUESTS = "records/requests.jsonl"
EVENTS = "records/events.jsonl"
HASHED = (SUMMARY, LOCK, MEASUREMENTS, REQUESTS, EVENTS)

# The lists of a run that become lines, and the file of each.
_LINES = {"warmups": REQUESTS, "repeats": REQUESTS, "instrumented": REQUESTS, "events": EVENTS}
_MAX_FILE_BYTES = 1 << 30
_REMEDY = "Give a file that was written with -o FILE.zip, or the folder that it unpacks to."


class Contents(NamedTuple):
    files: dict[str, bytes]
    strays: list[str]
    """Names that are no part of a bundle, or that are there twice."""


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _json(value: object, indent: int | None = 1) -> bytes:
    return json.dumps(value, allow_nan=False, indent=indent).encode("ascii") + b"\n"


def lock_of(data: ReportData) -> bytes:
    """In pip's format."""
    software = data["software"]
    lines = [
        f"# Python {software['python']} on {data['machine']['os']}",
        f"infer-prof=={software['version']}  # commit {software['commit'] or 'unknown'}",
        *(f"{name}=={version}" for name, version in sorted(software["libraries"].items())),
    ]
    return "".join(f"{' '.join(line.split())}\n" for line in lines).encode(errors="replace")


def facts_of(data: ReportData) -> dict[str, Any]:
    """The manifest, less the hashes of the files."""
    machine = data["machine"]
    return {
        "schema": data["schema"],
        "kind": data["kind"],
        "created": data["created"],
        "software": data["software"],
        "machine": {"cpu": machine["cpu"], "threads": machine["threads"], "isa": machine["isa"]},
        "settings": data["settings"],
        "settings_sha256": sha256(json.dumps(data["settings"], sort_keys=True).encode()),
    }


def without_lines(data: ReportData) -> dict[str, Any]:
    return {**data, "runs": [{key: value for key, value in run.items() if key not in _LINES} for run in data["runs"]]}


def pack(data: ReportData) -> bytes:
    """The zip. One report always gives the same bytes."""
    lines: dict[str, list[bytes]] = {REQUESTS: [], EVENTS: []}
    runs: list[Any] = data["runs"]
    for index, run in enumerate(runs):
        for key, name in _LINES.items():
            lines[name] += [_json({"run": index, "list": key, **item}, None) for item in run[key]]
    files = {
        SUMMARY: _json(without_lines(data)),
        LOCK: lock_of(data),
        MEASUREMENTS: _json(without_lines(summary.raw(data))),
        **{name: b"".join(each) for name, each in lines.items()},
    }
    manifest = {**facts_of(data), "sha256": {name: sha256(content) for name, content in files.items()}}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in {MANIFEST: _json(manifest), **files}.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def is_bundle(path: Path) -> bool:
    try:
        path = path.expanduser()
        return path.is_dir() or path.suffix.lower() == ".zip"
    except (OSError, RuntimeError):  # Reading it as JSON will say why.
        return False


def read(path: Path) -> Contents:
    """From a zip or a folder."""
    try:
        source = path.expanduser()
        contents = _read_folder(source) if source.is_dir() else _read_zip(source)
    except OSError as error:
        raise InferProfError(f"Can't read {path}: {error.strerror or error}. Check the path.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise InferProfError(f"{path} is not a sound bundle ({error}). {_REMEDY}") from None
    if MANIFEST not in contents.files:
        raise InferProfError(f"{path} is not a bundle: it has no {MANIFEST}. {_REMEDY}")
    return contents


def _check_size(name: str, size_bytes: int) -> None:
    if size_bytes > _MAX_FILE_BYTES:
        raise ValueError(f"{name} is larger than {_MAX_FILE_BYTES >> 20} MiB")


def _strays(names: Iterable[str]) -> list[str]:
    """A file manager's own files, such as .DS_Store, don't count."""
    counts = Counter(name for name in names if not Path(name).name.startswith("."))
    return sorted(name for name, count in counts.items() if count > 1 or name not in (MANIFEST, *HASHED))


def _read_folder(folder: Path) -> Contents:
    files = {}
    for name in (MANIFEST, *HASHED):
        if (file := folder / name).is_file() and file.resolve().is_relative_to(folder.resolve()):
            _check_size(name, file.stat().st_size)
            files[name] = file.read_bytes()
    found = folder.rglob("*") if MANIFEST in files else ()
    return Contents(files, _strays(file.relative_to(folder).as_posix() for file in found if not file.is_dir()))


def _read_zip(path: Path) -> Contents:
    with zipfile.ZipFile(path) as archive:
        entries = [entry for entry in archive.infolist() if not entry.is_dir()]
        # Zipping an unpacked bundle again puts its folder's name in front.
        manifests = (entry.filename for entry in entries if entry.filename.rpartition("/")[2] == MANIFEST)
        prefix = min(manifests, key=len, default="").removesuffix(MANIFEST)
        names = [entry.filename.removeprefix(prefix) for entry in entries]
        files = {}
        for name, entry in zip(names, entries, strict=True):
            if name in (MANIFEST, *HASHED) and name not in files:
                _check_size(name, entry.file_size)
                with archive.open(entry) as file:
                    files[name] = file.read(entry.file_size + 1)
    return Contents(files, _strays(names))


def manifest_of(contents: Contents, path: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = validation.parse_json(contents.files[MANIFEST], f"The manifest of {path}")
    validation.check_schema_number(manifest, str(path))
    return manifest


def hash_mismatches(contents: Contents, manifest: dict[str, Any]) -> Iterator[Mismatch]:
    hashes = manifest.get("sha256")
    for name in HASHED:
        if name not in contents.files:
            yield {"where": name, "problem": "The file is missing."}
        elif not isinstance(hashes, dict) or hashes.get(name) != sha256(contents.files[name]):
            yield {"where": name, "problem": "Its SHA-256 is not the one in the manifest."}


def with_lines(files: dict[str, bytes], name: str) -> Any:
    """The JSON of the summary or of the measurements, with the requests and events back in their runs."""
    data = validation.parse_json(files[name], name)
    where = name
    try:
        runs = dict(enumerate(data["runs"]))
        for run in runs.values():
            run.update({key: [] for key in _LINES})
        for records in (REQUESTS, EVENTS):
            for number, line in enumerate(files[records].splitlines(), 1):
                where = f"Line {number} of {records}"
                item = validation.parse_json(line, where)
                runs[item.pop("run")][item.pop("list")].append(item)
    except validation.FAULTS as error:
        raise InferProfError(f"{where} is damaged ({error!r}). {_REMEDY}") from None
    return data


def load(path: Path) -> Any:
    """The report's JSON, as it was saved."""
    contents = read(path)
    for mismatch in hash_mismatches(contents, manifest_of(contents, path)):
        raise InferProfError(
            f"{path} was changed after it was written. {mismatch['where']}: {mismatch['problem']} "
            "For the whole list, run infer-prof verify on it."
        )
    return with_lines(contents.files, SUMMARY)
