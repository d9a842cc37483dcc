"""The section of a `draft` report."""

from typing_extensions import TypedDict


class Draft(TypedDict):
    pass
