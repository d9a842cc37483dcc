"""Each fuzz target still runs, on seeded random bytes and without atheris."""

import importlib
import random

import pytest

INPUTS = {"schemas": 300, "gguf": 40, "blocks": 100, "config": 200, "strings": 1000, "streams": 100, "reports": 12}


@pytest.mark.slow
@pytest.mark.parametrize("name", INPUTS)
def test_a_target(name, tmp_path, monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath)
    module, draws = importlib.import_module(f"fuzz.{name}"), importlib.import_module("fuzz.draw")
    assert set(INPUTS) == set(importlib.import_module("fuzz").TARGETS)
    for seed in getattr(module, "SEEDS", ()):
        (tmp_path / f"{seed}.gguf").write_bytes(request.getfixturevalue("tiny_gguf")(seed).read_bytes())
    target, rng = module.prepare(tmp_path), random.Random(0)
    for _ in range(INPUTS[name]):
        target(draws.Draw(rng.randbytes(rng.randrange(40))))
