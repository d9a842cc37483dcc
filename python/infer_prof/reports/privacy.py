"""Keeps secrets, user names and home paths out of reports, which are made to be shared."""

import functools
import getpass
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

T = TypeVar("T")

_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
# A shorter value, such as the "none" that local servers take as a key, would also match ordinary words.
_MIN_SECRET_LENGTH = 8
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_URL_QUERY = re.compile(r"(://[^\s?]+)\?[^\s,'\"]+")
_ANY_HOME = re.compile(r"(?<![\w.])(/home/|/Users/|[A-Za-z]:\\Users\\)[^/\\\s,'\"]+")
_PATH = re.compile(r"(?<![\w.:/])(?:[/~]|\.\.?/)[^\s,'\"]+")


def map_strings(value: T, change: Callable[[str], str]) -> T:
    """A copy of a JSON value with every string, keys included, changed."""
    cached = functools.cache(change)

    def visit(item: Any) -> Any:
        if isinstance(item, str):
            return cached(item)
        if isinstance(item, dict):
            return {visit(key): visit(inner) for key, inner in item.items()}
        return [visit(inner) for inner in item] if isinstance(item, list | tuple) else item

    return cast(T, visit(value))


def scrub(value: T) -> T:
    secrets = [
        secret.strip()
        for name, secret in os.environ.items()
        if _SECRET_NAME.search(name) and len(secret.strip()) >= _MIN_SECRET_LENGTH
    ]
    try:
        home, user = str(Path.home()), getpass.getuser()
    except (RuntimeError, KeyError, OSError):  # A container's user may have no name.
        home = user = ""

    def without_user(path: re.Match[str]) -> str:
        return re.sub(rf"(?<![A-Za-z0-9]){re.escape(user)}(?![A-Za-z0-9])", "USER", path[0])

    def clean(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, "***")
        text = _URL_QUERY.sub(r"\1?***", _URL_LOGIN.sub("", text))
        if len(home) > 1:
            text = re.sub(rf"(?<![\w.]){re.escape(home)}(?![\w-])", "~", text)
        text = _ANY_HOME.sub("~", text)
        return _PATH.sub(without_user, text) if user else text

    return map_strings(value, clean)
