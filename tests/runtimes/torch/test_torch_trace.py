"""Kernel times from the profiler's trace. The host's side is recorded here, and gets a GPU with known times."""

import pytest
from infer_prof.measure import spans
from infer_prof.runtimes.protocol import RunFailed
from infer_prof.runtimes.torch import trace
from support.peers import require
from support.runtimes import assert_laps_lie_in_their_passes, driven


def with_a_gpu(events, kernel_us):
    """Each matrix product launches a kernel, which waits for the one before it."""
    added, free_us = [], 0
    products = sorted((each for each in events if each.get("name") == "aten::linear"), key=lambda each: each["ts"])
    for number, product in enumerate(products):
        start_us, shared = max(product["ts"] + 5, free_us), {"ph": "X", "args": {"correlation": number}}
        added.append({"cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": product["ts"], "dur": 1, **shared})
        added.append({"cat": "kernel", "name": "gemv", "ts": start_us, "dur": kernel_us, **shared})
        free_us = start_us + kernel_us
    return events + added


@pytest.mark.slow
@pytest.mark.parametrize("kernel_us", [2, 100_000], ids=["the GPU waits", "the host runs ahead"])
def test_a_component_has_its_kernels_time_and_the_rest_is_idle(kernel_us, tiny_llama, monkeypatch):
    require("torch")

    def stamps_of(events):
        return trace.stamps_of(with_a_gpu(events, kernel_us))

    monkeypatch.setattr("infer_prof.runtimes.torch.clock.stamps_of", stamps_of)
    with driven("torch", tiny_llama, n=3) as driver:
        driver.runtime._generator._is_traced = True
        sample = driver.run(instrumented=True)
    assert_laps_lie_in_their_passes(sample)
    decode = spans.phases([sample])["decode"]
    found = {(span["layer"], span["component"]): span for span in decode["spans"]}
    kernels = {key: span["samples"][0] * 1e6 / kernel_us for key, span in found.items() if key[0] == 1}
    counts = {"qkv_proj": 3, "o_proj": 1, "ffn_gate_up": 2, "ffn_down": 1}
    assert kernels == pytest.approx({(1, name): count for name, count in counts.items()}, rel=0.01)
    assert found[1, "ffn_down"]["flops"] * 2 == found[1, "ffn_gate_up"]["flops"]
    idle_s = found[None, "idle"]["samples"][0] if (None, "idle") in found else 0
    assert idle_s / decode["samples"][0] == pytest.approx(float(kernel_us == 2), abs=0.1)
    assert found[None, "other"]["samples"][0] == pytest.approx(0, abs=1e-6)


def test_a_trace_without_device_work_gives_no_times():
    with pytest.raises(RunFailed, match="saw no work on the GPU"):
        trace.stamps_of([{"ph": "X", "cat": "user_annotation", "name": trace.STAMP, "ts": 0, "dur": 1}])
