"""A file that keeps each sample as it ends, so that a killed run can go on. It is JSON Lines: what the run is, and then
one sample a line."""

import json
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from infer_prof import files
from infer_prof.errors import InferProfError
from infer_prof.measure.flags import PathLike
from infer_prof.record import privacy, validation

_KEPT_S = 30 * 24 * 3600
_MAX_LINE_BYTES = 256 << 20
_FINISHED = ".done.jsonl"


class JournalFile:
    """`identity` is all that two runs must share for their samples to go in one report."""

    def __init__(
        self, command: str, identity: dict[str, Any], started: str, path: PathLike | None, resume: bool
    ) -> None:
        self.started = started
        self.lines: list[Any] = []
        """What was saved before. A line that a crash tore is None."""
        self.fault: str | None = None
        """Why a sample could not be saved. The run goes on without."""
        self._command, self._identity = command, json.loads(json.dumps(identity))
        self._is_named = path is not None
        self._path = files.expanded(path) if path else self._own_path(resume)
        if path:
            files.check_writable(Path(path))
        self._is_new = not (path or resume) or not self._path.exists() or _is_blank(self._path)
        if not self._is_new:
            self._read(resume)

    def append(self, value: object) -> None:
        try:
            if self._is_new:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                header = {"format": self._mark(), "started": self.started, "identity": self._identity}
                files.write_atomically(self._path, json.dumps(header).encode())
                self._is_new = False
            with self._path.open("ab") as file:
                # The line end goes first, which parts this line from one that a crash tore.
                file.write(b"\n" + json.dumps(value).encode())
                file.flush()
                os.fsync(file.fileno())
        except (OSError, InferProfError) as error:
            self.fault = str(error)

    def finish(self, *, keeps_others: bool = True) -> None:
        """The file stays, in case the report can't be written."""
        if not (self._is_named or self._path.name.endswith(_FINISHED)):
            with suppress(OSError):
                for other in () if keeps_others else self._path.parent.glob(f"*{_FINISHED}"):
                    other.unlink(missing_ok=True)
                self._path.replace(self._path.with_suffix(_FINISHED))

    def _mark(self) -> str:
        return f"infer-prof {self._command} journal"

    def _own_path(self, resume: bool) -> Path:
        """Each run has a file of its own, so that forgetting --resume loses nothing."""
        folder = files.cache_folder(self._command)
        prefix, saved = privacy.digest(self._identity)[:16], dict(_saved_in(folder))
        if not resume:
            for path in (path for path, status in saved.items() if status.st_mtime < time.time() - _KEPT_S):
                with suppress(OSError):
                    path.unlink()
            return folder / f"{prefix}-{secrets.token_hex(4)}.jsonl"
        if not saved:
            raise InferProfError(f"There is no run to resume in {folder}. Leave out --resume, or give --journal.")
        if alike := [path for path in saved if path.name.startswith(prefix)]:
            return max(alike, key=lambda path: (not path.name.endswith(_FINISHED), saved[path].st_size))
        return max(saved, key=lambda path: saved[path].st_mtime)  # Reading it will say what differs.

    def _read(self, resume: bool) -> None:
        name, lines = str(self._path), _lines(self._path)
        header = next(lines, None)
        is_ours = isinstance(header, dict) and header.get("format") == self._mark()
        if not (is_ours and isinstance(header, dict) and type(header.get("identity")) is dict):
            raise InferProfError(f"{name} is not a journal of infer-prof {self._command}. Give --journal another name.")
        if not resume:
            raise InferProfError(f"{name} holds a run already. Add --resume to go on with it, or name another file.")
        if unlike := [key for key, value in self._identity.items() if header["identity"].get(key) != value]:
            unlike += [key for key in header["identity"] if key not in self._identity]
            raise InferProfError(
                f"The run that is saved in {name} differs from this one in: {', '.join(unlike)}. "
                "Repeat its command, or start anew without --resume."
            )
        self.started, self.lines = str(header.get("started", self.started)), list(lines)


def _is_blank(path: Path) -> bool:
    """As `mktemp` or `echo >` leaves it."""
    with suppress(OSError):
        return path.stat().st_size < 16 and not path.read_bytes().strip()
    return False


def _lines(path: Path) -> Iterator[Any]:
    """None for a line that is not JSON. A crash can leave any bytes, so the file is not read as text."""
    try:
        with path.open("rb") as file:
            while line := file.readline(_MAX_LINE_BYTES):
                try:
                    yield validation.parse_json(line, "A line")
                except InferProfError:
                    yield None
    except OSError as error:
        raise InferProfError(f"Can't read {path}: {error.strerror}. Give --journal another name.") from None


def _saved_in(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    with suppress(OSError):
        for path in folder.glob("*-*.jsonl"):
            with suppress(OSError):
                yield path, path.stat()
