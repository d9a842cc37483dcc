"""Spans, floors and differences, from laps and ceilings whose right answers can be worked out on paper."""

import time

import infer_prof
import pytest
from infer_prof import _core
from infer_prof.commands.gemma import section as gemma_section
from infer_prof.measure import ceilings
from support.probes import L3, MEMORY
from support.reports import codes, message, prose
from support.scripted import scripted

GB = 10**9


def profile(*laps, threads=1, **script):
    """An instrumented decode step takes 1 s, and a plain one 0.8 s."""
    runtime = scripted("a", in_process=True, laps=laps, tpot_s=0.8, ttft_s=(8.0,), **script)
    return infer_prof.profile(runtimes=runtime, prompt_tokens=8, new_tokens=3, repeat=2, threads=threads)


def rows(report):
    return {row["component"]: row for row in report.components("decode")}


def test_each_floor_is_the_largest_of_three(probes):
    report = profile(
        (0, "ffn_down", 0.2, 2 * GB, 1 * GB, 0, "f32"),
        (0, "attention", 0.2, 5 * GB, 1000, 0, "f32"),
        (0, "lm_head", 0.2, 5 * GB, 1000, 0, "int8"),
        (0, "norm", 0.2, 1000, 4 * GB, 4 * GB, "f32"),
    )
    floors = {name: (row["bound"], row["floor_s"], row["efficiency"]) for name, row in rows(report).items()}
    assert floors == {
        "ffn_down": ("memory", pytest.approx(0.1), pytest.approx(0.5)),
        "attention": ("compute", pytest.approx(0.05), pytest.approx(0.25)),
        "lm_head": ("compute", pytest.approx(0.0125), pytest.approx(0.0625)),
        "norm": ("cache", pytest.approx(0.02), pytest.approx(0.1)),
        "other": (None, None, None),
    }
    assert (report.machine["read_gb_s"], report.machine["cache_gb_s"], report.machine["f32_gflop_s"]) == (10, 200, 100)
    assert (probes, codes(report)) == ([1], set())


def test_small_weights_meet_a_cache_only_if_the_whole_pass_fits_in_it(probes):
    small = (0, "o_proj", 0.5, 0, 10**7, 0, "f32")
    assert rows(profile(small))["o_proj"]["floor_s"] == pytest.approx(1e7 / L3)
    assert rows(profile(small, (1, "ffn_down", 0.5, 0, GB, 0, "f32")))["o_proj"]["floor_s"] == pytest.approx(
        1e7 / MEMORY
    )


def test_a_part_in_a_cache_is_held_to_that_cache_even_if_the_probe_lost_its_room(probes, monkeypatch):
    def read_bandwidth(threads, size_bytes, repeat):
        return [L3 if size_bytes < 8 << 20 else MEMORY]

    monkeypatch.setattr(_core, "read_bandwidth", read_bandwidth)
    data = infer_prof.bench(runtimes=scripted("a", in_process=True), threads=1, repeat=1).data
    data["machine"] |= {"cache_bytes": {"L2": 1 << 20, "L3": 32 << 20}, "ceilings": []}
    work = {"flops": 0, "flops_by_kind": {}, "activation_bytes": 0, "layer": 0, "threads": 1}
    data["parts"] = [
        {"name": "kv_sharing", "samples": [1e6 / rate], "bytes": 10**6, "working_set_bytes": size, **work}
        for size, rate in ((19 << 20, 1.85 * MEMORY), (64 << 20, 0.9 * MEMORY))
    ]
    ceilings.measure(data, lambda _: None, data["parts"], lambda: gemma_section.summarise(data))
    assert [part["efficiency"] for part in data["parts"]] == pytest.approx([1.85 * MEMORY / L3, 0.9])


def test_each_thread_count_has_its_own_ceilings(probes):
    report = profile((0, "ffn_down", 0.5, 0, GB, 0, "f32"), threads=[1, 2])
    assert [run["phases"]["decode"]["floor_s"] for run in report.runs] == pytest.approx([0.1, 0.05])


def test_time_between_laps_is_other_and_stays_out_of_the_kernels_efficiency(probes):
    half = (3, "ffn_down", 0.1, 0, GB // 2, 0, "f32")
    (run,) = profile(half, half).runs
    phase = run["phases"]["decode"]
    spans = [(span["layer"], span["component"], span["seconds"], span["bytes"]) for span in phase["spans"]]
    assert spans == [(3, "ffn_down", pytest.approx(0.2), GB), (None, "other", pytest.approx(0.8), 0)]
    figures = [phase[name] for name in ("seconds", "coverage", "efficiency", "kernel_efficiency", "laps")]
    assert figures == pytest.approx([1.0, 0.2, 0.1, 0.5, 2])
    assert [(event["token"], event["start"]) for event in run["events"]] == [
        *((0, 0.0), (0, 1.0), (1, 10.0), (1, 10.1), (2, 11.0), (2, 11.1))
    ]


def test_totals_come_from_plain_requests_and_the_rest_is_overhead(probes):
    (run,) = profile((0, "norm", 0.9)).runs
    assert run["metrics"]["tpot_s"]["samples"] == pytest.approx([0.8, 0.8])
    assert run["phases"]["decode"]["overhead"]["value"] == pytest.approx(0.25)
    assert [span["bytes"] for span in run["phases"]["decode"]["spans"]] == [None, None]


def test_a_figure_above_its_ceiling_is_probed_again_and_flagged_but_not_clamped(probes):
    report = profile((0, "ffn_down", 0.5, 0, 10 * GB, 0, "f32"))
    assert rows(report)["ffn_down"]["efficiency"] == pytest.approx(2.0)
    assert probes == [1, 1]
    assert "decode ffn_down (200%)" in message(report, "above_ceiling")


def test_a_better_second_probe_raises_the_ceiling(probes, monkeypatch):
    peaks = iter([40e9, 100e9])
    monkeypatch.setattr(_core, "peak_flops", lambda *_: {"f32": ("FMA", [next(peaks)])})
    report = profile((0, "ffn_down", 0.5, 40 * GB, 1000, 0, "f32"))
    assert (rows(report)["ffn_down"]["efficiency"], codes(report)) == (pytest.approx(0.8), set())


@pytest.mark.parametrize("gets_the_cpu", [True, False])
def test_a_probe_that_had_to_wait_for_the_cpu_is_flagged(probes, monkeypatch, gets_the_cpu):
    monkeypatch.setattr(_core, "peak_flops", lambda *_: time.sleep(0.1) or {"f32": ("FMA", [1e9])})
    if gets_the_cpu:
        monkeypatch.setattr(time, "process_time", time.perf_counter)
    assert bool(message(infer_prof.machine(threads=1), "busy_machine")) != gets_the_cpu


@pytest.mark.parametrize("device", ["cuda", "cpu+gpu", None])
def test_only_a_cpu_run_meets_the_cpus_ceilings(probes, device):
    report = profile((0, "ffn_down", 0.5, GB, 100 * GB, 0, "f32"), device=device)
    row = rows(report)["ffn_down"]
    assert (row["gb_s"], row["floor_s"], row["bound"], row["efficiency"]) == (pytest.approx(200), None, None, None)
    assert codes(report) == set()


@pytest.mark.slow
def test_the_components_that_explain_a_difference_are_named_and_fusion_is_none(probes):
    ours = scripted(
        "a",
        laps=((0, "ffn_gate_up", 0.7), (0, "attention", 0.2), (0, "norm", 0.1)),
        fused=(("ffn_act", "ffn_gate_up"),),
        tpot_s=0.8,
    )
    theirs = scripted(
        "b", laps=((0, "ffn_gate_up", 0.1), (0, "ffn_act", 0.3), (0, "attention", 0.55), (0, "norm", 0.05)), tpot_s=1.6
    )
    report = infer_prof.profile(runtimes=[ours, theirs], prompt_tokens=8, new_tokens=3, repeat=2, threads=1)
    first, second, *_ = report.data["comparisons"][0]["differences"]["decode"]
    assert (first["components"], first["share"]) == (["attention"], pytest.approx(0.9))
    assert (second["components"], second["share"]) == (["ffn_gate_up", "ffn_act"], pytest.approx(0.1))
    assert "b takes 1.00 s more than a, above all in attention (900 ms). Warnings" in prose(report)
    assert "ffn_act in ffn_gate_up 600 ms" in prose(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "said"),
    [
        ({"slowdown": 2.0}, "the instruments' own cost: without them it takes 80.0 ms less"),
        ({"ttft_s": (0.1, 0.1, 0.1, 2.0, 2.0)}, "can't tell that from noise"),
    ],
)
def test_a_difference_that_may_not_be_real_says_so(probes, script, said):
    laps = ((0, "norm", 0.9),)
    runtimes = [scripted("a", laps=laps, in_process=True), scripted("b", laps=laps, **{"ttft_s": (0.42,)} | script)]
    assert said in prose(infer_prof.profile(runtimes=runtimes, prompt_tokens=8, new_tokens=1, repeat=2, threads=1))
