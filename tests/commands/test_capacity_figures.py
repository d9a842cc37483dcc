"""What `capacity` and `diff` derive, from records whose figures can be worked out on paper."""

import copy
import html
import json
import re

import infer_prof
import numpy as np
import pytest
from infer_prof import InferProfError, Report
from infer_prof.commands import kinds
from infer_prof.commands.capacity import limit, traffic
from scipy import stats
from support import material
from support.reports import prose

SAVED = next(path for path in material.SAVED if path.stem == "capacity")


def request(due_s, first_s=0.1, gaps_s=(0.1,) * 9):
    times_s = np.cumsum([first_s, *gaps_s]).tolist()
    answer = {"arrivals_s": times_s, "prompt_tokens": 32, "new_tokens": len(times_s), "figures": {}}
    ends = {"due_s": due_s, "sent_s": due_s, "end_s": due_s + times_s[-1] - 1e-6}
    return ends | {"outcome": "ok", "error": None, "answer": answer, "cached_tokens": 0}


def refusal(due_s):
    return request(due_s) | {"outcome": "refused", "error": "It is full.", "answer": None}


def level(records, users=2, **fields):
    quiet = {"window_s": 10.0, "timer_lags_s": [0.001], "client_cpu": 0.1}
    return {"runtime": "s", "users": users, "rate": None, "records": records, **quiet, **fields}


def report(*levels, slo=None, **server):
    """Alone, a request takes 0.1 s to its first token, and 0.1 s for each of 9 more."""
    data = kinds.raw(Report.load(SAVED).data)
    plain = {"runtime": "s", "kind": "ollama", "alone": [request(0.0)], "burst": [], "burst_tokens": 10}
    data["servers"] = [data["servers"][0] | plain | {"weight_bytes": None, "bandwidth_gb_s": None} | server]
    data["settings"] |= {"slo": slo or {"ttft": 0.5, "tpot": 0.15}, "is_search": False}
    data["levels"], data["warnings"] = copy.deepcopy(list(levels)), []
    kinds.summarise(data)
    return Report(data)


def steady(users=2, **timing):
    return level([request(second + user / users, **timing) for second in range(10) for user in range(users)], users)


def test_a_level_s_figures():
    ramp, late, last = request(-0.55), request(2.0, first_s=0.7), request(9.75)
    (found,) = report(level([ramp, request(1.0), late, refusal(3.0), last])).data["levels"]
    assert (found["requests"], found["errors"], found["misses"]) == (4, 1, {"ttft": 1, "tpot": 0})
    # 5 tokens of the ramp's request fall in the window, and 2 of the last one's.
    assert (found["output_tok_s"], found["goodput_req_s"]) == pytest.approx((27 / 10, 2 / 10))
    wilson = stats.binomtest(2, 4).proportion_ci(method="wilson")
    assert found["attainment"] == pytest.approx({"value": 0.5, "low": wilson.low, "high": wilson.high})
    assert found["metrics"]["ttft_s"]["samples"] == pytest.approx([0.1, 0.7, 0.1])
    assert found["metrics"]["tpot_s"]["median"] == pytest.approx(0.1)
    assert found["metrics"]["ttft_s"]["p90"] is None and found["metrics"]["itl_s"]["p95"] == pytest.approx(0.1)


@pytest.mark.parametrize(("refused", "meets"), [(1, True), (2, False)])
def test_95_percent_must_keep_the_limits(refused, meets):
    records = [(refusal if place < refused else request)(place / 2) for place in range(20)]
    assert report(level(records)).data["levels"][0]["meets_slo"] is meets


ONE_SLOT = [request(0.0, first_s=0.1 + place) for place in range(2)]
QUEUED = level([request(second - 1.0, first_s=1.1) for second in range(11)])
STALLED = steady(gaps_s=(*(0.1,) * 4, 0.9, *(0.1,) * 4))
SLOW = steady(gaps_s=(0.2,) * 9)
CAUSES = {
    "slots": (QUEUED, {"burst": ONE_SLOT}, "behind 1 slot.*OLLAMA_NUM_PARALLEL"),
    "queue": (QUEUED, {}, "1.10 s, against 100 ms alone.*KV cache"),
    "prefill stalls": (STALLED, {}, "stalls others' decoding.*num_batch"),
    "prefill alone": (steady(1, first_s=0.6, gaps_s=(0.04,) * 9), {}, "prefill is the limit"),
    "bandwidth": (SLOW, {"weight_bytes": 4 * 10**9, "bandwidth_gb_s": 25.0}, "80% of 25.0 GB/s"),
    "decode": (SLOW, {"weight_bytes": 4 * 10**9, "bandwidth_gb_s": 100.0}, "batch grows.*20% of 100 GB/s"),
    "errors": (level([request(1.0), refusal(2.0)]), {}, "1 of 2 requests.*It is full"),
    "client": (QUEUED | {"client_cpu": 0.99}, {"burst": ONE_SLOT}, "client itself"),
}


@pytest.mark.parametrize("case", CAUSES)
def test_the_cause_of_the_limit(case):
    missed, server, words = CAUSES[case]
    (found,) = report(missed, **server).data["capacity"]
    assert found["cause"] == case.split()[0] and re.search(words, found["reason"])


@pytest.mark.parametrize(
    "burst", [[request(0.0, gaps_s=(0.1,)), request(0.0, first_s=0.5)], [ONE_SLOT[0], ONE_SLOT[1] | {"sent_s": 0.9}]]
)
def test_a_request_that_ended_early_or_went_out_late_proves_no_slots(burst):
    (found,) = report(QUEUED, burst=burst).data["capacity"]
    assert found["slots"] is None and found["missing"]["slots"]


@pytest.mark.parametrize("most", [0, 1, 5, 37, 700, 5000])
@pytest.mark.parametrize("is_lucky", [False, True])
def test_the_search_ends_within_a_tenth_of_the_truth_and_a_lucky_level_does_not_stand(most, is_lucky):
    levels = []
    while users := limit.next_users(levels):
        is_luck = is_lucky and users == most + 1 and users not in [each["users"] for each in levels]
        levels.append({"users": users, "meets_slo": users <= most or is_luck})
    best = (limit.bracket(levels)[0] or {"users": 0})["users"]
    assert len(levels) <= 20 and min(most, 1024) / 1.1 <= best <= most
    assert not most or sum(each["users"] == best for each in levels) == 2


def test_arrivals_are_poisson_at_exactly_the_rate():
    times_s = np.array(traffic.arrivals(2000, 3.0, 10.0, seed=0))
    assert ((times_s >= 3) & (times_s < 13)).sum() == 2000
    assert stats.kstest(np.diff(times_s), stats.expon(scale=1 / 200).cdf).pvalue > 0.01


def gate(old, new):
    diff = infer_prof.diff(old, new, fail_above=10)
    return diff.data["status"], prose(diff)


@pytest.mark.slow
def test_diff_gates_on_times_capacity_errors_and_what_it_could_not_compare():
    old = report(steady(1), steady(2))
    assert gate(old, report(steady(1), steady(2, first_s=0.101)))[0] == "ok"
    refusing = level([request(1.0), request(2.0), refusal(3.0)])
    other_work = report(steady(1), steady(2))
    other_work.data["settings"]["new_tokens"] = [1, 1]
    for new, words in [
        (report(steady(1), steady(2, first_s=0.2)), "real slow-down of over 10%: TTFT +100%"),
        (report(steady(1), QUEUED), "fall of over 10%. s: max users went from 2 to 1"),
        (report(steady(1), refusing), "answered went from 100.0% to 66.7%"),
        (report(steady(1), steady(2), steady(3)), "Only NEW has s at 3 users"),
        (report(error="Can't reach it."), "ran in OLD, and failed in NEW"),
        (other_work, "other work"),
    ]:
        status, said = gate(old, new)
        assert status == "failed" and words in said
    with pytest.raises(InferProfError, match="Give two of capacity"):
        infer_prof.diff(old, SAVED.with_name("bench.json"))


def test_a_diff_of_two_searches_verifies(tmp_path):
    infer_prof.diff(SAVED, SAVED, fail_above=5).save(tmp_path / "diff.zip")
    assert Report.load(tmp_path / "diff.zip").data["status"] == "ok"
    assert infer_prof.verify(tmp_path / "diff.zip").data["status"] == "ok"


def test_verify_catches_an_edited_capacity(tmp_path):
    edited = Report.load(SAVED)
    edited.data["capacity"][0]["max_users"] += 1
    edited.save(tmp_path / "load.zip")
    mismatches = infer_prof.verify(tmp_path / "load.zip").data["verify"]["mismatches"]
    assert [each["where"] for each in mismatches] == ["summary.capacity[0].max_users"]


def test_the_chart_marks_the_limit_and_a_server_s_words_stay_text(tmp_path):
    refusing = level([request(1.0), refusal(2.0) | {"error": material.AWKWARD}], users=3)
    made = report(steady(1), steady(2), refusing, model=material.AWKWARD)
    (chart,) = made._page(with_charts=True).charts
    curve, ring, slo = chart.views[0].traces
    assert (ring["name"], ring["x"], ring["y"], slo["y"]) == ("limit: 2 users", curve["x"][1:2], [0.1], [0.5, 0.5])
    made.save(tmp_path / "load.html")
    page = (tmp_path / "load.html").read_text(encoding="utf-8")
    assert "<img src=x" not in page and "<img src=x" in html.unescape(page)


def test_the_trace_has_every_request(tmp_path):
    report(QUEUED).save(tmp_path / "load.trace.json")
    spans = [each for each in json.loads((tmp_path / "load.trace.json").read_text())["traceEvents"] if "dur" in each]
    assert {each["tid"] for each in spans} == {1, 2}
    assert [each["dur"] for each in spans if each["name"] == "decode"] == pytest.approx([0.9e6] * 11, abs=2)
