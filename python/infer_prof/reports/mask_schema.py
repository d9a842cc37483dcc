"""The section of a `mask` report."""

from typing_extensions import TypedDict


class Mask(TypedDict):
    pass
