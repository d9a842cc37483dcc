"""The report itself, which `Report.load` reads back."""

import json

from infer_prof.reports import Report


def render(report: Report) -> bytes:
    # ASCII, so that it is safe on any terminal and in any encoding.
    return json.dumps(report.data, allow_nan=False, separators=(",", ":")).encode("ascii") + b"\n"
