"""The versioned record of an experiment, and the arithmetic that summarises it."""

from infer_prof.reports.record import Interrupted, Report

__all__ = ["Interrupted", "Report"]
