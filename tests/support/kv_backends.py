"""Opens the KV backends as the `kv` command does."""

import numpy as np
from infer_prof.commands.kv.backends import open_backend
from infer_prof.engine import kv_policy
from infer_prof.runtimes.protocol import Setup

from support.peers import require

TORCH = "torch:device=cpu"


def opened(runtime, folder, **setup):
    if runtime.startswith("torch"):
        require("transformers")
    return open_backend(runtime, Setup(str(folder), threads=1, **setup))


def compressed(backend, ids, text):
    policy = kv_policy.parse(text)
    return backend.prefill(ids, [policy]).compress(policy).cache


def full_layers(cache):
    return [layer["layer"] for layer in cache.layers() if layer["window"] is None]


def assert_same_entries(cache, other):
    """Which positions each layer holds, and in how many bits."""
    facts = ("layer", "window", "heads", "head_dim", "entries", "requantisations")
    for ours, theirs in zip(cache.layers(), other.layers(), strict=True):
        assert [ours[fact] for fact in facts] == [theirs[fact] for fact in facts]
        actual, wanted = cache.entries(ours["layer"]), other.entries(ours["layer"])
        np.testing.assert_array_equal(actual.positions, wanted.positions)
        np.testing.assert_array_equal(actual.bits, wanted.bits)


def outcomes(value):
    """Part of a `kv` report, without the times, the peaks and who measured them."""
    if isinstance(value, dict):
        noisy = ("_s", "seconds", "peak_bytes", "speed", "speedup", "worker", "machine")
        return {key: outcomes(inner) for key, inner in value.items() if not key.endswith(noisy)}
    return list(map(outcomes, value)) if isinstance(value, list) else value
