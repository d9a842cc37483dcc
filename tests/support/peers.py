"""A test that needs a peer skips where it is missing, but fails in CI, so that CI can't pass by skipping."""

import importlib
import importlib.util
import os
import shutil
from pathlib import Path

import pytest


def missing(reason):
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(f"CI may not skip this test, but {reason}", pytrace=False)
    pytest.skip(reason)


def require(module):
    """Imports a module. One that is installed but broken is an error everywhere."""
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        missing(f"{module} is not installed")
    return importlib.import_module(module)


def require_program(name):
    path = shutil.which(name)
    if path is None:
        missing(f"{name} is not on PATH")
    return Path(path)
