"""`infer-prof draft`, alone and on a model."""

import copy
import math

import infer_prof
import numpy as np
import pytest
from infer_prof import InferProfError, Interrupted, Report
from infer_prof.commands import kinds
from infer_prof.commands.draft import groups, searches
from infer_prof.commands.draft.generation import race
from support.bundles import SAVED, places
from support.command import command
from support.drafts import draft_of, replay
from support.peers import require
from support.reports import codes, page, prose, widest

FIXED = "ngram:max_ngram=3,max_draft=10,adaptive=off"
TEXT = "the cat sat on the mat, and the cat sat on the hat"


@pytest.fixture(scope="module")
def model(tiny_gemma4):
    return infer_prof.load(tiny_gemma4, threads=1)


@pytest.fixture(scope="module")
def raced(model):
    return infer_prof.draft(
        model, prompt=TEXT, keep_prompt=True, chat=False, new_tokens=150, draft=FIXED, repeat=3, warmup=0
    )


@pytest.fixture
def without_torch(monkeypatch):
    monkeypatch.setattr(searches, "installed_versions", dict)


def assert_delivered(report, tmp_path):
    assert widest(page(report)) <= 80
    for ending in ("html", "md", "csv", "json", "zip"):
        report.save(tmp_path / f"run.{ending}")
    assert Report.load(tmp_path / "run.json").data == report.data
    assert places(tmp_path / "run.zip") == []


@pytest.mark.parametrize(
    ("hit", "part", "start"),
    [("high_input", 0, 5), ("low_input", 0, 182), ("high_pre", 1, 5), ("low_pre", 1, 43), ("none", 0, None)],
)
def test_a_hit_is_planted_where_its_name_says(hit, part, start):
    case = groups.Case(3, 200, 2, hit, 512)
    text = [rows.tolist() for rows in case.text(np.random.default_rng(0))]
    assert [row.index(2001) - 3 if 2001 in row else None for row in text[part]] == [start] * 2
    assert [draft_of(*row, 3, 10) for row in zip(*text, strict=True)] == case.drafts()


@pytest.mark.slow
def test_the_searches_alone(tmp_path):
    torch, _ = require("torch"), require("transformers")
    status, out, _ = command("draft", "--groups", 4, "--repeat", 3, "-t", 1, "-o", tmp_path / "first.json")
    report = Report.load(tmp_path / "first.json")
    cells = report.data["draft"]["cells"]
    assert (status, "gave the expected draft" in out) == (0, True)
    assert [cell["budget"] for cell in cells] == [16, 32, 64, 128, 256]
    assert (cells[0]["lengths"], cells[2]["lengths"]) == ([9] + [1] * 7, [11] * 5 + [7, 1, 1])
    for cell in cells:
        timed = {name for name, timing in cell["timings"].items() if timing["samples"]}
        on_gpu = {"torch_gpu", "round_trip"} if report.data["draft"]["gpu"] else set()
        assert timed == {"plain", "simd", "index", "index_moving", "index_build", "torch", "transformers"} | on_gpu
        assert cell["index_bytes"] > 8 * 32_768
    assert report.data["draft"]["gpu"] or not torch.cuda.is_available()
    assert [chart.title for chart in report._page(with_charts=True).charts] == ["Search time by budget"]
    assert_delivered(report, tmp_path)


def test_on_a_gpu_the_copies_are_timed():
    if not require("torch").cuda.is_available():
        pytest.skip("torch finds no cuda device")
    report = infer_prof.draft(groups=4, repeat=3)
    assert all(report.data["draft"]["cells"][0]["timings"][name]["median_s"] for name in ("torch_gpu", "round_trip"))
    assert "copy to the CPU and back" in prose(report)


def test_without_torch_the_peers_are_null_with_a_reason(without_torch):
    report = infer_prof.draft(groups=4, repeat=3)
    timing = report.data["draft"]["cells"][0]["timings"]["torch"]
    assert (timing["median_s"], report.data["status"]) == (None, "ok")
    assert "Not measured (torch, transformers, torch_gpu, round_trip): torch is not installed" in prose(report)


def test_the_target_and_the_break_even_follow_from_the_samples_of_a_saved_report(tmp_path):
    report = Report.load(SAVED / "draft-searches.json")
    assert "Group 4" in prose(report)
    report.save(tmp_path / "run.zip")
    assert places(tmp_path / "run.zip") == []

    data = report.data
    cell = data["draft"]["cells"][0]
    cell |= {"batch": 16, "prompt_tokens": 131_072}
    for index_s, met, steps in ((2**-17, True, 1033), (2**-16, False, 1041), (2**-9, False, None)):
        for name, seconds in (("index_build", 1.0), ("simd", 2**-10), ("index_moving", index_s)):
            cell["timings"][name]["samples"] = [seconds]
        kinds.summarise(data)
        assert (data["draft"]["target"]["met"], cell["overtakes_after"]) == (met, steps)
    assert "misses the target of 10 µs" in prose(Report(data))


def test_a_wrong_draft_is_not_timed_and_fails_the_command(without_torch, monkeypatch):
    monkeypatch.setattr(searches, "MAX_DRAFT", 9)
    status, out, _ = command("draft", "--groups", 4, "--repeat", 1)
    assert (status, "simd is wrong in group 4, budget 32" in out) == (1, True)


def test_the_counts_are_those_of_the_rule(raced, model, tmp_path):
    ids = model.encode(TEXT)
    output = model.generate(ids, 150)
    passes = replay(ids, output, 3, 10)
    drafted, accepted = map(sum, zip(*passes, strict=True))
    (prompt,) = raced.data["draft"]["prompts"]
    assert (len(output), prompt["output"], prompt["lossless"]) == (150, model.decode(output), True)
    assert 0 < accepted < drafted
    assert prompt["acceptance"] == pytest.approx(accepted / drafted)
    assert prompt["tokens_per_step"] == pytest.approx(149 / len(passes))
    assert prompt["draft_share"] == pytest.approx(np.mean([count > 0 for count, _ in passes]))
    for repeat in prompt["repeats"]:
        assert repeat["plain"]["pass_tokens"] == [1] * 149
        assert repeat["drafted"]["pass_tokens"] == [count + 1 for count, _ in passes]
    assert min(prompt["step_s"].values()) > 0
    assert [chart.title for chart in raced._page(with_charts=True).charts] == ["Speed-up by prompt", "Cost of a step"]
    assert_delivered(raced, tmp_path)


def test_the_speed_up_is_paired(raced):
    data = copy.deepcopy(raced.data)
    (prompt,) = data["draft"]["prompts"]
    for repeat, load, ratio in zip(prompt["repeats"], (1, 5, 25), (2, 4, 8), strict=True):
        repeat["plain"] |= {"decode_s": load * ratio, "prefill_s": load * ratio}
        repeat["drafted"] |= {"decode_s": load, "prefill_s": load * (2 * ratio - 1)}
    kinds.summarise(data)
    margin = 2 ** (4.30265 / math.sqrt(3))  # Student's t for 2 degrees of freedom.
    assert prompt["decode_speedup"] == pytest.approx({"value": 4, "low": 4 / margin, "high": 4 * margin}, rel=1e-4)
    assert prompt["total_speedup"] == pytest.approx({"value": 1, "low": 1, "high": 1})
    assert prompt["drafted_tok_s"] / prompt["plain_tok_s"] == pytest.approx(4)


def test_a_changed_output_fails_the_report(raced, model):
    repeat, _ = race(lambda drafts: model._engine.decoder(new_tokens=20 + drafts), [5, 6], drafted_first=True)
    data = copy.deepcopy(raced.data)
    data["draft"]["prompts"][0]["repeats"].append(repeat)
    kinds.summarise(data)
    assert data["status"] == "failed"
    assert "drafting changed the output, from new token 21" in prose(Report(data))


@pytest.mark.slow
def test_the_built_in_prompts_with_a_policy_and_converted_weights(tiny_llama, tmp_path):
    flags = ["--kv", "quant:bits=4", "--weights", "q8_0", "-n", 8, "--repeat", 1, "-t", 1, "-o", tmp_path / "a.json"]
    status, out, _ = command("draft", tiny_llama, *flags)
    prompts = Report.load(tmp_path / "a.json").data["draft"]["prompts"]
    assert (status, "Q8_0 weights" in out, "KV quant:bits=4" in out) == (0, True, True)
    assert [prompt["repetition"] for prompt in prompts] == ["much", "much", "little", "little"]


def test_a_prompt_file_is_a_users_message(model, tiny_gemma4, tmp_path):
    (tmp_path / "prompt.txt").write_text(TEXT)
    flags = ["--prompt-file", tmp_path / "prompt.txt", "-n", 4, "--repeat", 1, "-t", 1, "-o", tmp_path / "a.json"]
    assert command("draft", tiny_gemma4, *flags)[0] == 0
    assert Report.load(tmp_path / "a.json").data["draft"]["prompts"][0]["prompt_tokens"] == len(model.chat(TEXT))


def test_what_flatters_drafting_is_warned_of(tiny_folder):
    quick = {"prompt_tokens": 20, "repeat": 1, "warmup": 0, "threads": 1}
    assert codes(infer_prof.draft(tiny_folder("gemma4_moe"), new_tokens=40, **quick)) == {"looping", "random_prompt"}
    assert "random_weights" in codes(infer_prof.draft(tiny_folder("llama"), new_tokens=4, random_weights=True, **quick))


def test_an_output_of_one_token_has_no_speed_up(tiny_llama, tmp_path):
    model = infer_prof.load(tiny_llama, threads=1)
    model._source.stop_ids = frozenset(model.generate(model.encode(TEXT), 1))
    report = infer_prof.draft(model, prompt=TEXT, chat=False, repeat=2)
    assert (report.data["draft"]["prompts"][0]["decode_speedup"], codes(report)) == (None, {"short_output"})
    assert_delivered(report, tmp_path)


def test_ctrl_c_keeps_what_had_finished(model):
    def progress(step):
        if "repeat 2" in step:
            raise KeyboardInterrupt

    with pytest.raises(Interrupted) as caught:
        infer_prof.draft(model, prompt=TEXT, new_tokens=4, threads=2, progress=progress)
    data = caught.value.report.data
    assert (data["status"], len(data["draft"]["prompts"][0]["repeats"]), model.threads) == ("interrupted", 1, 1)


@pytest.mark.parametrize(
    ("has_model", "arguments", "message"),
    [
        (False, {"kv": "window"}, "--kv needs MODEL"),
        (False, {"groups": [1, 6]}, "from 1 to 5, not 6"),
        (False, {"repeat": 0}, "Repeat must be"),
        (True, {"groups": 1}, "without MODEL"),
        (True, {"new_tokens": 1}, "New tokens must be a whole number from 2"),
        (True, {"new_tokens": 2048}, "context holds 2048"),
        (True, {"prompt": " "}, "prompt is empty"),
        (True, {"prompt": "a", "prompt_tokens": 4}, "Give one of them"),
        (True, {"draft": "medusa"}, "Unknown drafter"),
        (True, {"weights": "q8_0"}, "loaded already"),
    ],
)
def test_bad_input_is_named(has_model, arguments, message, model):
    with pytest.raises(InferProfError, match=message):
        infer_prof.draft(model if has_model else None, **arguments)
