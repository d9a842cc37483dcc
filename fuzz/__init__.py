"""Fuzz targets. Each is a module with `prepare(folder)`, which returns a function of one `Draw`."""

import sys
from pathlib import Path

TARGETS = ("gguf", "blocks", "config", "strings", "streams", "reports", "schemas")
ROOT = Path(__file__).parents[1]

sys.path += [str(ROOT / "tests"), str(ROOT / "benches")]
