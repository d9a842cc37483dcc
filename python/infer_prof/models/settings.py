"""Checked reading of a config's or a GGUF's keys."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infer_prof.errors import ModelError, UnsupportedModelError

# The engine's own limits, checked here as well because lists are built from these sizes.
MAX_SIZE = 1 << 21
MAX_LAYERS = 1024
_MAX_FLOAT32 = 3.4e38


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ModelError(f"Can't read {path}: {error.strerror}. Check the file and its permissions.") from error
    except UnicodeError as error:
        raise ModelError(f"{path} is not UTF-8 text. Download it again.") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}). Download it again.") from error
    if not isinstance(values, dict):
        raise ModelError(f"{path} does not hold a JSON object. Download it again.")
    return values


def _is_whole(value: object, low: int, high: int) -> bool:
    return type(value) is int and low <= value <= high


@dataclass(frozen=True)
class Settings:
    """A mapping whose getters check what they return. A null counts as unset; unset with no default is an error."""

    values: Mapping[str, Any]
    origin: str
    """Where the values are from, for messages."""

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def over(self, defaults: Mapping[str, Any]) -> Settings:
        """Fills in the keys that are absent. A null stays null."""
        return Settings({**defaults, **self.values}, self.origin)

    def replacing(self, overrides: Mapping[str, Any]) -> Settings:
        return Settings({**self.values, **overrides}, self.origin)

    def size(self, key: str, default: int | None = None, *, limit: int = MAX_SIZE) -> int:
        return int(self._get(key, default, f"a whole number from 1 to {limit}", lambda v: _is_whole(v, 1, limit)))

    def count(self, key: str, default: int = 0, *, limit: int = MAX_SIZE) -> int:
        return int(self._get(key, default, f"a whole number from 0 to {limit}", lambda v: _is_whole(v, 0, limit)))

    def number(self, key: str, default: float | None = None) -> float:
        return float(
            self._get(key, default, "a positive number", lambda v: type(v) in (int, float) and 0 < v < _MAX_FLOAT32)
        )

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._get(key, default, "true or false", lambda v: v in (True, False)))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._get(key, default, "text", lambda v: isinstance(v, str)))

    def section(self, key: str) -> Settings:
        return Settings(self._get(key, {}, "an object", lambda v: isinstance(v, dict)), self.origin)

    def array(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        def fits(value: object) -> bool:
            return isinstance(value, list) and length in (None, len(value)) and all(isinstance(v, kind) for v in value)

        expected = f"a list of {kind.__name__}" + (f", {length} long" if length is not None else "")
        return list(self._get(key, None, expected, fits))

    def ids(self, key: str) -> list[int]:
        """One token id, a list of them, or none. A negative id is how some files say none."""
        value = self.values.get(key)
        ids = [] if value is None else [value] if isinstance(value, int) else self.array(key, int)
        return [token for token in ids if token >= 0]

    def require(self, key: str, *implemented: object) -> None:
        """Refuses a setting that changes the maths, unless it is unset or has a value that the engine implements."""
        if self.has(key) and self.values[key] not in implemented:
            raise self.unsupported(key)

    def unsupported(self, key: str) -> UnsupportedModelError:
        value = reprlib.repr(self.values.get(key))
        return UnsupportedModelError(f"The native engine does not implement {key} = {value}, set in {self.origin}.")

    def damaged(self, fault: str) -> ModelError:
        return ModelError(f"In {self.origin}, {fault}. Correct it, or download the model again.")

    def _get(self, key: str, default: object, expected: str, fits: Callable[[Any], bool]) -> Any:
        value = self.values[key] if self.has(key) else default
        if value is None:
            raise self.damaged(f"{key} is missing")
        if not fits(value):
            raise self.damaged(f"{key} is {reprlib.repr(value)}, but must be {expected}")
        return value
