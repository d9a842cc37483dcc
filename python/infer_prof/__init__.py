"""An LLM inference profiler. What needs a library is imported on first use, so that the command line starts quickly."""

import importlib
from typing import TYPE_CHECKING, Any

from infer_prof.commands.bench import bench as bench
from infer_prof.commands.capacity import capacity as capacity
from infer_prof.commands.check import check as check
from infer_prof.commands.diff import diff as diff
from infer_prof.commands.draft import draft as draft
from infer_prof.commands.gemma import gemma as gemma
from infer_prof.commands.kv import kv as kv
from infer_prof.commands.machine import machine as machine
from infer_prof.commands.mask import mask as mask
from infer_prof.commands.predict import predict as predict
from infer_prof.commands.profile import profile as profile
from infer_prof.commands.registry import COMMANDS as _COMMANDS
from infer_prof.commands.report import report as report
from infer_prof.commands.tune import tune as tune
from infer_prof.commands.verify import verify as verify
from infer_prof.errors import BudgetWarning, InferProfError, ModelError, UnsupportedModelError

if TYPE_CHECKING:
    from infer_prof.commands.result import Interrupted, Report
    from infer_prof.engine.masking import Automaton
    from infer_prof.engine.masking.processor import MaskLogitsProcessor as MaskLogitsProcessor
    from infer_prof.engine.model import Model, Session, load
    from infer_prof.engine.ngram import ngram_draft
    from infer_prof.runtimes.torch.matrix import Scenario

# MaskLogitsProcessor is public too, but needs torch, which `import *` and `help` must not.
__all__ = ["Automaton", "Interrupted", "Model", "Report", "Scenario", "Session", "load", "ngram_draft"]
__all__ += ["BudgetWarning", "InferProfError", "ModelError", "UnsupportedModelError", *_COMMANDS]

_HOMES = {
    **dict.fromkeys(("Model", "Session", "load"), "engine.model"),
    **dict.fromkeys(("Interrupted", "Report"), "commands.result"),
    "Automaton": "engine.masking",
    "MaskLogitsProcessor": "engine.masking.processor",
    "ngram_draft": "engine.ngram",
    "Scenario": "runtimes.torch.matrix",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module(f"{__name__}._core").VERSION
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
