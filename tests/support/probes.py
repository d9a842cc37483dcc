"""Ceilings that take little time: real ones from few samples, or round values to work figures out on paper."""

import functools

import pytest
from infer_prof import _core
from infer_prof.measure import ceilings
from infer_prof.prediction import calibration

MEMORY, L3, L1 = 10e9, 50e9, 200e9


@pytest.fixture(scope="session", autouse=True)
def short_probes():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"_READ_SAMPLES": 2, "_PEAK_SAMPLES": 4, "_LEAST_MEMORY_SET_BYTES": 32 << 20}.items():
            patch.setattr(ceilings, name, value)
        patch.setattr(ceilings, "_MEMORY_BYTES_A_THREAD", 16 << 20)
        yield


@pytest.fixture
def probes(monkeypatch):
    """The thread count of each arithmetic probe. A real machine can't be made to have round ceilings."""
    calls = []

    def read_bandwidth(threads, size_bytes, repeat):
        best = L1 if size_bytes < 1 << 20 else L3 if size_bytes < 32 << 20 else MEMORY
        return [threads * best * share for share in (0.5, 1.0, 0.9)]

    def peak_flops(threads, repeat):
        calls.append(threads)
        return {"f32": ("FMA", [threads * 80e9, threads * 100e9]), "int8": ("VNNI", [threads * 400e9])}

    monkeypatch.setattr(_core, "read_bandwidth", read_bandwidth)
    monkeypatch.setattr(_core, "memory_bandwidth", read_bandwidth)
    monkeypatch.setattr(_core, "peak_flops", peak_flops)
    # With caches of their own, so that the real samples outlast the test.
    for name in ("_read_samples", "_peak_samples"):
        monkeypatch.setattr(ceilings, name, functools.cache(getattr(ceilings, name).__wrapped__))
    return calls


@pytest.fixture
def quick_calibration(monkeypatch, tmp_path_factory):
    """The smallest models, whose prices tests share."""
    monkeypatch.setattr(calibration, "_MOST_BYTES", 1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
