"""Joins the record's envelope to the section that its command adds."""

import copy
from pathlib import Path
from typing import Any, cast

from infer_prof.analysis import summary
from infer_prof.commands import registry
from infer_prof.errors import InferProfError
from infer_prof.record import bundle, bundle_files, trace_file, validation
from infer_prof.record.schema import ReportData


def summarise(data: ReportData) -> None:
    """In place. It reads no derived field that it has not just written, so it also rechecks a saved report."""
    summary.summarise(data)
    if own := registry.find(data["kind"], "section", "summarise"):
        own(data)


def _type_of(kind: object) -> Any:
    return registry.find(kind, "section", "Data", ReportData)


def raw(data: ReportData) -> ReportData:
    return cast(ReportData, validation.without_derived(data, _type_of(data["kind"])))


def typed(data: Any, name: str) -> ReportData:
    validation.check_schema_number(data, name)
    return validation.typed(data, _type_of(data.get("kind")), name)


def layout(kind: object) -> bundle.Layout:
    found: bundle.Layout = registry.find(kind, "section", "LAYOUT", bundle.RUNS)
    return found


def csv_tables(data: ReportData) -> dict[str, Any]:
    return dict(registry.find(data["kind"], "section", "csv_tables", lambda _: {})(data))


def tracks(data: ReportData) -> list[trace_file.Track]:
    return list(registry.find(data["kind"], "section", "tracks", lambda _: ())(data))


def json_schema() -> dict[str, Any]:
    """`docs/report.schema.json`."""
    return validation.json_schema(map(_type_of, registry.COMMANDS))


def load(path: Path) -> ReportData:
    """From JSON or from a bundle, zipped or not."""
    name = str(path)
    data = typed(bundle.load(path, layout) if bundle_files.is_bundle(path) else validation.read_json(path), name)
    try:
        summarise(copy.deepcopy(data))
    except validation.FAULTS as error:
        raise InferProfError(
            f"{name} is a damaged report: its samples can't be summarised ({error!r:.200}). {validation.REMEDY}"
        ) from None
    return data
