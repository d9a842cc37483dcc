"""Finds a runtime by its name."""

import importlib
import pkgutil
import re
from typing import Any

from infer_prof import options, runtimes
from infer_prof.runtimes.protocol import Runtime, RuntimeSpec

_SUFFIX = "_runtime"


def _modules() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(runtimes.__path__) if module.name.endswith(_SUFFIX)]


def _runtime_in(module: str) -> type[Runtime[Any]]:
    runtime_type: type[Runtime[Any]] = importlib.import_module(f"{runtimes.__name__}.{module}").RUNTIME
    return runtime_type


def parse(text: str) -> RuntimeSpec:
    """`name[:key=value,...]`, checked. Nothing is loaded."""
    name, values = options.split(text)
    module = re.sub(r"[.-]", "_", name.lower()) + _SUFFIX
    if module not in _modules():
        raise options.unknown("runtime", name, (_runtime_in(module).name for module in _modules()))
    runtime_type = _runtime_in(module)
    typed = ",".join(f"{key}={value}" for key, value in values.items())
    label = f"{runtime_type.name}:{typed}" if typed else runtime_type.name
    return RuntimeSpec(runtime_type, options.build(runtime_type.options_type, runtime_type.name, values), label)
