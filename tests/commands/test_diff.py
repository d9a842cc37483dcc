"""`diff` on reports whose true changes and noise are known."""

import copy
import math
import random

import infer_prof
import pytest
import scipy.stats
from infer_prof import InferProfError, Report
from infer_prof.analysis import stats, summary
from support.command import command
from support.reports import message, prose
from support.scripted import scripted

pytestmark = pytest.mark.usefixtures("probes")

GB = 10**9
LAYERS = 4
SHARES = {"qkv_proj": 0.15, "o_proj": 0.1, "ffn_gate_up": 0.4, "ffn_down": 0.2, "attention": 0.13, "norm": 0.01}
LAPS = tuple((layer, name, SHARES[name] / LAYERS, 1, GB, 0, "f32") for layer in range(LAYERS) for name in SHARES)


@pytest.fixture
def base(probes):
    runtime = scripted("a", in_process=True, laps=LAPS, tpot_s=10.0, ttft_s=(20.0,), slowdown=1.0)
    return infer_prof.profile(runtimes=runtime, prompt_tokens=8, new_tokens=2, threads=1)


def rerun(base, rng=None, drift=1.0, slowed=lambda span: 1.0, quiet=False):
    """As another process would measure it. `rng` adds drift, and noise by request, by component and by stall.

    The ceilings drift too, but they are probed at another moment.
    """

    def noise(spread):
        return math.exp(rng.gauss(0, spread)) if rng else 1.0

    data = copy.deepcopy(base.data)
    run = data["runs"][0]
    for name, phase in run["phases"].items():
        level, own = drift * noise(0.015 if quiet else 0.1), {each: noise(0.01) for each in (*SHARES, "other")}
        paces = [level * noise(0.01 if quiet else 0.05) for _ in phase["samples"]]
        (ceilings,), speed = data["machine"]["ceilings"], noise(0.015 if quiet else 0.05) / level
        samples = ceilings["read"][-1]["samples"] if name == "decode" else ceilings["peak"]["f32"]
        samples[:] = [rate * speed for rate in samples]
        for span in phase["spans"]:
            scale = own[span["component"]] * (slowed(span) if name == "decode" else 1.0)
            span["samples"] = [
                seconds * scale * pace * noise(0.02) * (3 if rng and not quiet and rng.random() < 0.02 else 1)
                for seconds, pace in zip(span["samples"], paces, strict=True)
            ]
        phase["samples"] = [sum(times) for times in zip(*(span["samples"] for span in phase["spans"]), strict=True)]
    for repeat, ttft_s, tpot_s in zip(
        run["repeats"], *(each["samples"] for each in run["phases"].values()), strict=True
    ):
        repeat["arrivals_s"] = [ttft_s, ttft_s + tpot_s]
    summary.summarise(data)
    return Report(data)


def slowing(field, value, factor):
    return lambda span: factor if span[field] == value else 1.0


def verdicts(report):
    changes = [change for pair in report.data["diff"]["pairs"] for change in pair["changes"]]
    return {
        (each["phase"], each["name"]): each["verdict"] for each in changes if each["verdict"] in ("slower", "faster")
    }


def slower_by(report, factor):
    """The code, and not the machine."""
    slower = rerun(report, drift=factor)
    slower.data["machine"] = report.machine
    return slower


def bench(*runtimes, **settings):
    return infer_prof.bench(runtimes=runtimes, **{"prompt_tokens": 8, "threads": 1, "repeat": 3} | settings)


def script(label="a", **script):
    return scripted(label, in_process=True, **script)


def test_the_interval_is_yuens():
    rng = random.Random(0)
    new, old = ([rng.gauss(mean, 1) for _ in range(count)] for mean, count in ((3, 11), (0, 7)))
    theirs = scipy.stats.ttest_ind(new, old, equal_var=False, trim=0.2)
    ours = stats.trimmed_difference(new, old, 0.0, 0.99)
    assert ours["value"] == pytest.approx(scipy.stats.trim_mean(new, 0.2) - scipy.stats.trim_mean(old, 0.2))
    margin = scipy.stats.t.ppf(0.995, int(theirs.df)) * ours["value"] / theirs.statistic
    assert (ours["low"], ours["high"]) == pytest.approx((ours["value"] - margin, ours["value"] + margin))
    assert stats.trimmed_difference([1, 1], [1, 1], 1.0, 0.95)["high"] == pytest.approx(1.96, rel=0.01)


@pytest.mark.slow
def test_reruns_raise_few_alarms_and_a_slower_component_is_named(base):
    rng, trials = random.Random(1), 60
    alarms = found = 0
    for _ in range(trials):
        old = rerun(base, rng)
        alarms += bool(verdicts(infer_prof.diff(old, rerun(base, rng))))
        new = rerun(base, rng, slowed=slowing("component", "ffn_down", 1.2))
        found += verdicts(infer_prof.diff(old, new)).get(("decode", "ffn_down")) == "slower"
    assert alarms < 0.05 * trials
    assert found >= 0.85 * trials


@pytest.mark.parametrize(
    ("slowed", "drift", "real"),
    [
        (slowing("component", "ffn_gate_up", 1.2), 1.0, {("decode", "ffn_gate_up"): "slower"}),
        (slowing("component", "ffn_gate_up", 1.2), 0.85, {("decode", "ffn_gate_up"): "slower"}),
        (slowing("component", "o_proj", 0.8), 1.15, {("decode", "o_proj"): "faster"}),
        (slowing("layer", 2, 1.2), 1.1, {("decode", "L2"): "slower"}),
        (slowing("layer", 2, 1.0), 1.3, {}),
    ],
)
def test_only_what_changed_is_named_whatever_the_drift(base, slowed, drift, real):
    assert verdicts(infer_prof.diff(base, rerun(base, drift=drift, slowed=slowed))) == real


def test_a_component_that_others_overtook_is_not_slower(base):
    new = rerun(base, slowed=lambda span: 1.0 if span["component"] == "o_proj" else 0.4)
    report = infer_prof.diff(base, new, fail_above=5)
    assert (report.data["status"], set(verdicts(report).values())) == ("ok", {"faster"})


@pytest.mark.slow
def test_by_default_a_quiet_machine_shows_15_percent_and_reruns_pass(base):
    rng, trials = random.Random(2), 60
    alarms = found = 0
    for _ in range(trials):
        old, new = rerun(base, rng, quiet=True), rerun(base, rng, quiet=True)
        report = infer_prof.diff(old, new, fail_above=10)
        alarms += bool(verdicts(report)) or report.data["status"] != "ok"
        report = infer_prof.diff(old, slower_by(new, 1.15), fail_above=10)
        assert report.data["status"] == "failed"
        found += "slower" in verdicts(report).values()
    assert alarms < 0.05 * trials
    assert found >= 0.9 * trials


@pytest.mark.slow
def test_a_noisy_machine_passes_no_regression(base):
    rng = random.Random(3)
    for _ in range(30):
        report = infer_prof.diff(rerun(base, rng), slower_by(rerun(base, rng), 1.4), fail_above=10)
        assert report.data["status"] == "failed"
        assert "No change" not in prose(report)


def test_a_slower_machine_is_neither_a_regression_nor_a_pass(base):
    report = infer_prof.diff(base, rerun(base, drift=1.3), fail_above=10)
    assert (verdicts(report), report.data["status"]) == ({}, "failed")
    for words in ("ceilings moved by up to -23%", "Can't tell", "over 10% is not ruled out"):
        assert words in prose(report)


@pytest.mark.parametrize(
    ("new", "settings", "said"),
    [
        ({"fault": "unavailable"}, {"depth": [0, 8]}, "Only OLD has results for a -d 0, a -d 8"),
        ({}, {"depth": 0}, "Only OLD has results for a -d 8"),
        ({}, {"depth": [0, 8, 16]}, "Only NEW has results for a -d 16"),
        ({}, {"depth": [0, 9]}, "did other work in NEW than in OLD: depth (9 against 8)"),
        ({"tokens_a_chunk": 3}, {"depth": [0, 8]}, "has tpot_s in only one report"),
    ],
)
def test_what_was_not_compared_has_not_passed(new, settings, said):
    report = infer_prof.diff(bench(script(), depth=[0, 8]), bench(script(**new), **settings), fail_above=10)
    assert report.data["status"] == "failed"
    assert said in prose(report)
    assert "Passed" not in prose(report)


def test_a_diff_gives_the_times_that_each_report_gives(base):
    new = rerun(base, random.Random(4))
    new.runs[0]["phases"]["decode"]["spans"][0]["samples"][0] *= 30
    summary.summarise(new.data)
    changes = infer_prof.diff(base, new).data["diff"]["pairs"][0]["changes"]
    shown = {each["name"]: each["new_s"] for each in changes if each["phase"] != "prefill"}
    own = {row["component"]: row["seconds"] for row in new.components()}
    own |= {f"L{row['layer']}": row["seconds"] for row in new.layers()}
    own |= {name: new.runs[0]["metrics"][name]["median"] for name in ("ttft_s", "tpot_s", "latency_s")}
    assert shown == pytest.approx(own)
    assert all(each["change"]["value"] == pytest.approx(each["new_s"] / each["old_s"] - 1) for each in changes)


@pytest.mark.slow
def test_a_ratio_in_bench_allows_for_the_noise_between_loads():
    (comparison,) = bench(script(), script("b", tpot_s=0.103)).data["comparisons"]
    ratio = comparison["ratios"]["decode_tok_s"]
    assert ratio["low"] < ratio["value"] < 1 < ratio["high"] < 1.04


def test_less_noise_finds_a_smaller_change(base):
    new = slower_by(base, 1.1)
    assert not verdicts(infer_prof.diff(base, new, noise=10))
    report = infer_prof.diff(base, new, noise=1)
    assert verdicts(report)[None, "tpot_s"] == "slower"
    assert report.data["diff"]["pairs"][0]["changes"][0]["change"]["value"] == pytest.approx(0.1)


def test_fail_above_sets_the_exit_status(base, tmp_path):
    old, new = tmp_path / "old.zip", tmp_path / "new.json"
    base.save(old)
    rerun(base, slowed=slowing("component", "ffn_down", 1.2)).save(new)
    status, out, _ = command("diff", old, new, "--fail-above", 10, "-o", tmp_path / "diff.json")
    assert status == 1
    assert "Failed, on a real slow-down of over 10%: decode ffn_down +20% against its peers." in out
    assert Report.load(tmp_path / "diff.json").data["status"] == "failed"
    assert command("diff", old, new, "--fail-above", 25)[0] == 0
    assert command("diff", new, old, "--fail-above", 0)[0] == 0
    assert command("diff", old, new)[0] == 0
    for arguments in (("diff", old, new), ("verify", old)):
        assert "would overwrite an input" in command(*arguments, "-o", old)[2]


def test_a_small_part_is_named_but_fails_nothing(base):
    report = infer_prof.diff(base, rerun(base, slowed=slowing("component", "norm", 4.0)), fail_above=10)
    assert (verdicts(report), report.data["status"]) == ({("decode", "norm"): "slower"}, "ok")


@pytest.mark.slow
def test_a_run_that_now_fails_fails_the_diff():
    old, new = bench(script("a"), script("b")), bench(script("a"), script("b", fault="error"))
    report = infer_prof.diff(old, new, fail_above=10)
    assert report.data["status"] == "failed"
    assert "b ran in OLD, and failed in NEW." in prose(report)


@pytest.mark.slow
def test_runs_are_paired_by_runtime_and_workload_not_by_place():
    old = bench(script("a"), script("b", tpot_s=1.0), depth=[0, 8])
    report = infer_prof.diff(old, bench(script("b", tpot_s=1.0), script("a"), depth=[8, 0, 4]))
    pairs = report.data["diff"]["pairs"]
    assert [(pair["old_run"], pair["new_run"]) for pair in pairs] == [(3, 0), (2, 1), (1, 2), (0, 3)]
    assert not verdicts(report)
    assert "Only NEW has results for b -d 4, a -d 4" in message(report, "unmatched_runs")


def test_unlike_machines_models_and_settings_are_named():
    old, new = bench(script()), bench(script("b", model="other", weights="q8_0"), depth=4, threads=2)
    assert not [notice for notice in infer_prof.diff(old, old).warnings if notice["code"].startswith("unlike")]
    new.machine["cpu"] = "Other CPU"
    report = infer_prof.diff(old, new)
    assert "cpu (Other CPU against" in message(report, "unlike_machine")
    assert "name (other against scripted)" in message(report, "unlike_model")
    assert "weights (q8_0 against f32), threads (2 against 1), depth (4 against 0)" in prose(report)


def test_fusing_two_components_is_no_change(probes):
    def profile(*laps, **options):
        return infer_prof.profile(runtimes=script(laps=laps, **options), prompt_tokens=8, new_tokens=2, threads=1)

    apart = profile((0, "ffn_gate_up", 0.3), (0, "ffn_act", 0.6))
    report = infer_prof.diff(apart, profile((0, "ffn_gate_up", 0.9), fused=(("ffn_act", "ffn_gate_up"),)))
    assert "ffn_gate_up+ffn_act" in [change["name"] for change in report.data["diff"]["pairs"][0]["changes"]]
    assert not verdicts(report)


def test_one_repeat_gives_no_verdict_and_passes_no_gate():
    old, new = bench(script(), repeat=1), bench(script(tpot_s=9.0))
    assert {each["verdict"] for each in infer_prof.diff(old, new).data["diff"]["pairs"][0]["changes"]} == {"unknown"}
    with pytest.raises(InferProfError, match="--repeat 5"):
        infer_prof.diff(old, new, fail_above=10)


@pytest.mark.slow
def test_bad_input_is_named(base):
    for arguments, options, said in [
        ((base, base), {"fail_above": -1}, "percentage"),
        ((base, base), {"noise": math.nan}, "percentage"),
        ((base, 3), {}, "NEW must be a Report"),
        ((infer_prof.diff(base, base), base), {}, "OLD is a report of diff, which has no runs"),
        ((bench(script("a"), script("b")), bench(script("c"), script("d"))), {}, "no run in common"),
    ]:
        with pytest.raises(InferProfError, match=said):
            infer_prof.diff(*arguments, **options)
