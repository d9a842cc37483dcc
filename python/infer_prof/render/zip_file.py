"""The bundle, which `verify` rechecks."""

from infer_prof.reports import Report, bundle


def render(report: Report) -> bytes:
    return bundle.pack(report.data)
