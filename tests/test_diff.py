"""`diff` on reports whose true changes and noise are known."""

import copy
import math
import random

import infer_prof
import pytest
import scipy.stats
from infer_prof import InferProfError, Report
from infer_prof.reports import stats, summary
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


def rerun(base, rng=None, drift=1.0, slowed=lambda span: 1.0):
    """As another process would measure it. `rng` adds drift, and noise by request, by component and by stall."""

    def noise(spread):
        return math.exp(rng.gauss(0, spread)) if rng else 1.0

    data = copy.deepcopy(base.data)
    run = data["runs"][0]
    for name, phase in run["phases"].items():
        level, own = drift * noise(0.1), {component: noise(0.01) for component in (*SHARES, "other")}
        paces = [level * noise(0.05) for _ in phase["samples"]]
        for span in phase["spans"]:
            scale = own[span["component"]] * (slowed(span) if name == "decode" else 1.0)
            span["samples"] = [
                seconds * scale * pace * noise(0.02) * (3 if rng and rng.random() < 0.02 else 1)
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
    return {(each["phase"], each["name"]): each["verdict"] for each in changes if each["verdict"] != "same"}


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


def test_less_noise_finds_a_smaller_change(base):
    new = rerun(base, drift=1.1)
    assert not verdicts(infer_prof.diff(base, new))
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


def test_a_run_that_now_fails_fails_the_diff():
    old, new = bench(script("a"), script("b")), bench(script("a"), script("b", fault="error"))
    report = infer_prof.diff(old, new, fail_above=10)
    assert report.data["status"] == "failed"
    assert "b ran in OLD, and failed in NEW." in prose(report)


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
    assert set(verdicts(infer_prof.diff(old, new)).values()) == {"unknown"}
    with pytest.raises(InferProfError, match="--repeat 5"):
        infer_prof.diff(old, new, fail_above=10)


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
