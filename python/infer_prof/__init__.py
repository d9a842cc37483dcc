"""An LLM inference profiler. Names are imported on first use, so that the command line starts quickly."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from infer_prof.errors import InferProfError, ModelError, UnsupportedModelError
    from infer_prof.experiments.bench import bench
    from infer_prof.experiments.check import check
    from infer_prof.experiments.diff import diff
    from infer_prof.experiments.draft import draft
    from infer_prof.experiments.gemma import gemma
    from infer_prof.experiments.kv import kv
    from infer_prof.experiments.machine import machine
    from infer_prof.experiments.mask import mask
    from infer_prof.experiments.profile import profile
    from infer_prof.experiments.report import report
    from infer_prof.experiments.verify import verify
    from infer_prof.masking import Automaton
    from infer_prof.masking.processor import MaskLogitsProcessor as MaskLogitsProcessor
    from infer_prof.model import Model, Session, load
    from infer_prof.ngram import ngram_draft
    from infer_prof.reports import Interrupted, Report
    from infer_prof.runtimes.torch_matrix import Scenario

# MaskLogitsProcessor is public too, but needs torch, which `import *` and `help` must not.
__all__ = [
    "Automaton",
    "InferProfError",
    "Interrupted",
    "Model",
    "ModelError",
    "Report",
    "Scenario",
    "Session",
    "UnsupportedModelError",
    "bench",
    "check",
    "diff",
    "draft",
    "gemma",
    "kv",
    "load",
    "machine",
    "mask",
    "ngram_draft",
    "profile",
    "report",
    "verify",
]

_COMMANDS = ("bench", "check", "diff", "draft", "gemma", "kv", "machine", "mask", "profile", "report", "verify")
_HOMES = {
    **dict.fromkeys(("InferProfError", "ModelError", "UnsupportedModelError"), "errors"),
    **dict.fromkeys(("Model", "Session", "load"), "model"),
    **dict.fromkeys(("Interrupted", "Report"), "reports"),
    **{command: f"experiments.{command}" for command in _COMMANDS},
    "Automaton": "masking",
    "MaskLogitsProcessor": "masking.processor",
    "ngram_draft": "ngram",
    "Scenario": "runtimes.torch_matrix",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module(f"{__name__}._core").VERSION
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
