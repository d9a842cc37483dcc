"""The derived fields of a `draft` report."""

from collections.abc import Iterable, Iterator
from typing import Any

from infer_prof.reports.schema import ReportData


def summarise(data: ReportData) -> None:
    pass


def derived(data: ReportData) -> Iterator[tuple[Iterable[str], Iterable[Any]]]:
    yield from ()
