"""The section of a `kv` report."""

from typing_extensions import TypedDict


class Kv(TypedDict):
    pass
