"""The versioned record of an experiment, and the arithmetic that summarises it."""

import sys
from types import ModuleType

from infer_prof.report import reopen
from infer_prof.report.record import Interrupted, Report

__all__ = ["Interrupted", "Report"]


class _Package(ModuleType):
    """`infer_prof.report` names both this package and the function of the `report` command, so it can be called."""

    __call__ = staticmethod(reopen.report)


sys.modules[__name__].__class__ = _Package
