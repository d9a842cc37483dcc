"""A report as a set of files, in which the raw records stand apart from the summary that they must add up to."""

import hashlib
import io
import json
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from infer_prof.errors import InferProfError
from infer_prof.reports import bundle_files, summary, validation
from infer_prof.reports.bundle_files import (
    EVENTS,
    FINGERPRINTS,
    LOCK,
    MANIFEST,
    MEASUREMENTS,
    METRICS,
    REMEDY,
    REQUESTS,
    SUMMARY,
    Contents,
)
from infer_prof.reports.record import FAULTS
from infer_prof.reports.schema import Mismatch, ReportData

# The lists of a run that become lines, and the file of each.
_LINES = {"warmups": REQUESTS, "repeats": REQUESTS, "instrumented": REQUESTS, "events": EVENTS}
_TRIAL_KEYS = ("task", "seed", "index", "policy")
_KV_FACTS = ("config", "config_sha256", "started", "ended")


def hashed_names(kind: object) -> tuple[str, ...]:
    return (SUMMARY, LOCK, MEASUREMENTS, *((METRICS, FINGERPRINTS) if kind == "kv" else (REQUESTS, EVENTS)))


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
        **{key: value for key, value in data.get("kv", {}).items() if key in _KV_FACTS},
    }


def without_lines(data: ReportData) -> dict[str, Any]:
    if data["kind"] == "kv":
        return {**data, "kv": {key: value for key, value in data["kv"].items() if key != "trials"}}
    return {**data, "runs": [{key: value for key, value in run.items() if key not in _LINES} for run in data["runs"]]}


def _lines(data: Any) -> Iterator[tuple[str, object]]:
    """Each with the name of its file."""
    if data["kind"] != "kv":
        for index, run in enumerate(data["runs"]):
            yield from (
                (name, {"run": index, "list": key, **item}) for key, name in _LINES.items() for item in run[key]
            )
        return
    for trial in data["kv"]["trials"]:
        measures, owner = dict(trial["measures"] or {}), {key: trial[key] for key in _TRIAL_KEYS}
        yield from ((FINGERPRINTS, owner | layer) for layer in measures.pop("fingerprints", ()))
        yield METRICS, {**trial, "measures": measures or None}


def pack(data: ReportData) -> bytes:
    """The zip. One report always gives the same bytes."""
    parts: dict[str, list[bytes]] = {name: [] for name in hashed_names(data["kind"])} | {
        SUMMARY: [_json(without_lines(data))],
        LOCK: [lock_of(data)],
        MEASUREMENTS: [_json(without_lines(summary.raw(data)))],
    }
    for name, line in _lines(data):
        parts[name].append(_json(line, None))
    files = {name: b"".join(each) for name, each in parts.items()}
    manifest = {**facts_of(data), "sha256": {name: sha256(content) for name, content in files.items()}}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in {MANIFEST: _json(manifest), **files}.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def manifest_of(contents: Contents, path: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = validation.parse_json(contents.files[MANIFEST], f"The manifest of {path}")
    validation.check_schema_number(manifest, str(path))
    return manifest


def hash_mismatches(contents: Contents, manifest: dict[str, Any]) -> Iterator[Mismatch]:
    hashes = manifest.get("sha256")
    for name in hashed_names(manifest.get("kind")):
        if name not in contents.files:
            yield {"where": name, "problem": "The file is missing."}
        elif not isinstance(hashes, dict) or hashes.get(name) != sha256(contents.files[name]):
            yield {"where": name, "problem": "Its SHA-256 is not the one in the manifest."}


def with_lines(files: dict[str, bytes], name: str, kind: object) -> Any:
    """The JSON of the summary or of the measurements, with the lines back in their places."""
    data = validation.parse_json(files[name], name)
    where = name
    try:
        for records, put_back in (_trial_places(data) if kind == "kv" else _run_places(data)).items():
            for number, line in enumerate(io.BytesIO(files[records]), 1):
                where = f"Line {number} of {records}"
                put_back(validation.parse_json(line, where))
    except FAULTS as error:
        raise InferProfError(f"{where} is damaged ({error!r:.200}). {REMEDY}") from None
    return data


def _run_places(data: Any) -> dict[str, Callable[[Any], None]]:
    runs = dict(enumerate(data["runs"]))
    for run in runs.values():
        run.update({key: [] for key in _LINES})
    return dict.fromkeys((REQUESTS, EVENTS), lambda item: runs[item.pop("run")][item.pop("list")].append(item))


def _trial_places(data: Any) -> dict[str, Callable[[Any], None]]:
    data["kv"]["trials"] = []
    prints: dict[tuple[object, ...], list[object]] = {}

    def put_trial(trial: Any) -> None:
        data["kv"]["trials"].append(trial)
        if trial["measures"]:
            prints[tuple(trial[key] for key in _TRIAL_KEYS)] = trial["measures"]["fingerprints"] = []

    return {METRICS: put_trial, FINGERPRINTS: lambda item: prints[tuple(map(item.pop, _TRIAL_KEYS))].append(item)}


def load(path: Path) -> Any:
    """The report's JSON, as it was saved."""
    contents = bundle_files.read(path)
    manifest = manifest_of(contents, path)
    for mismatch in hash_mismatches(contents, manifest):
        raise InferProfError(
            f"{path} was changed after it was written. {mismatch['where']}: {mismatch['problem']} "
            "For the whole list, run infer-prof verify on it."
        )
    return with_lines(contents.files, SUMMARY, manifest.get("kind"))
