"""`infer-prof mask`, and generating under a mask with real weights."""

import json
import re
import statistics

import infer_prof
import jsonschema
import numpy as np
import pytest
from infer_prof import Automaton, InferProfError, Interrupted, Report
from infer_prof.commands import kinds
from infer_prof.commands.mask import automata, cell
from rich.cells import cell_len
from support import reports
from support.command import command
from support.masks import PERSON, allowed
from support.peers import require


@pytest.fixture(scope="module")
def grid():
    require("transformers")
    return infer_prof.mask(vocab_size=[1000, 2050], batch=[1, 3], repeat=6, warmup=2, cell_seconds=100)


@pytest.fixture(scope="module")
def generated(tiny_llama):
    return infer_prof.mask(tiny_llama, schema=PERSON, budget=40, repeat=3, threads=1)


@pytest.mark.slow
def test_every_output_of_smollm2_is_valid_at_the_smallest_budget_and_above(smollm2):
    model = infer_prof.load(smollm2, threads=1)
    fsm, prompt = Automaton.from_schema(PERSON, model), model.chat("Describe a person in JSON.")
    for extra, temperature in ((0, 0.0), (0, 1.5), (1, 1.0), (4, 1.5), (25, 0.0)):
        budget = fsm.min_budget + extra
        ids = model.generate(prompt, budget, mask=fsm, temperature=temperature, seed=extra)
        assert len(ids) <= budget
        jsonschema.validate(json.loads(model.decode(ids, skip_special=True)), PERSON)
    with pytest.raises(InferProfError, match=rf"\b{fsm.min_budget}\b"):
        model.generate(prompt, fsm.min_budget - 1, mask=fsm)


@pytest.mark.slow
def test_the_grid_has_every_cell_with_its_floor_and_verdict(grid):
    section = grid.data["mask"]["grid"]
    assert [(each["vocab_size"], each["name"], each["batch"]) for each in section["cells"]] == [
        (size, name, batch)
        for size in (1000, 2050)
        for name in ("chain", "sparse", "dense", "schema")
        for batch in (1, 3)
    ]
    for each in section["cells"]:
        assert {"apply", "cold", "lookup", "argmax", "processor_cpu"} <= each["timings"].keys()
        assert {len(timing["samples"]) for timing in each["timings"].values()} == {6} == {len(each["floor_bytes"])}
        assert each["step_s"] == pytest.approx(statistics.median(each["timings"]["apply"]["samples"]))
        assert each["meets_target"] == (each["step_s"] < 1e-4)
        assert each["floor_s"] * max(each["write_samples"]) == pytest.approx(statistics.median(each["floor_bytes"]))
        if each["name"] == "chain":  # Every whole line of 16 logits, and a bit for each.
            assert set(each["floor_bytes"]) == {
                each["batch"] * {1000: 62 * 64 + 125, 2050: 128 * 64 + 257}[each["vocab_size"]]
            }
    assert [build["states"] for build in section["scaling"]] == [10, 100, 1000, 10_000]
    assert all(0 < build["bytes"] <= build["peak_bytes"] for build in section["scaling"])
    assert "99" in section["unsatisfiable"]
    assert ("processor_cuda" in section["missing"]) != require("torch").cuda.is_available()


def test_the_floor_leaves_out_lines_with_nothing_forbidden():
    fsm = Automaton([(0, token, 1) for token in range(64) if token not in (3, 4, 50)], [1], 64)
    assert cell.floor_bytes(fsm, np.array([0]), np.array([1])) == 2 * 64 + 8


def test_the_dense_automaton_is_dense_and_its_rows_advance():
    fsm = Automaton._of_regex(automata.DENSE_REGEX, automata.vocabulary(8000, 0))
    walk = cell.Walk.through(fsm, 50, 0)
    assert (fsm.distances >= 0).sum() == 100 and len(set(walk.states)) > 90
    assert statistics.median(len(allowed(fsm, *place)) for place in zip(*walk[:2], strict=True)) > 0.8 * 8000


def test_a_slow_cell_records_the_fewer_steps_that_it_ran():
    ran = []
    steps, timing = cell.Clock(1000, 100, 1e-9).time(lambda number: lambda: ran.append(number), 1.0)
    assert ran == [0, *steps] and len(timing["samples"]) == len(steps) == 5


def test_outputs_are_valid_with_the_budget_rule_and_cut_off_without(generated, tiny_llama):
    section, model = generated.data["mask"]["generation"], infer_prof.load(tiny_llama, threads=1)
    fsm, prompt = Automaton.from_schema(PERSON, model), model.chat(generated.data["settings"]["prompt"])
    for output in section["outputs"]:
        assert len(output["step_samples"]) >= len(output["ids"]) - 1
        assert all(0 < mask < step for mask, step in zip(output["mask_samples"], output["step_samples"], strict=True))
        if output["rule"] == "budget":
            jsonschema.validate(json.loads(output["text"]), PERSON)
            options = {} if output["seed"] is None else {"temperature": 0.8, "seed": output["seed"]}
            assert output["text"] == model.decode(model.generate(prompt, 40, mask=fsm, **options), skip_special=True)
    shares = [(rule["name"], rule["outputs"], rule["complete"], rule["valid"]) for rule in section["rules"]]
    assert shares == [("budget", 3, 1, 1), ("prefix", 3, 0, 0)]


def test_an_invalid_output_under_the_budget_rule_fails_the_report(generated):
    data = kinds.raw(generated.data)
    data["mask"]["generation"]["outputs"][0]["valid"] = False
    kinds.summarise(data)
    assert (generated.data["status"], data["status"]) == ("ok", "failed")
    assert "a fault in the mask" in reports.prose(Report(data))


@pytest.mark.parametrize(("name", "phrase", "count"), [("grid", "of 16 cells", 4), ("generated", "cut off", 2)])
def test_a_report_is_shown_and_its_bundle_rechecked(request, tmp_path, name, phrase, count):
    report = request.getfixturevalue(name)
    assert phrase in reports.prose(report) and max(map(cell_len, reports.page(report).splitlines())) <= 80
    assert len(report._page(with_charts=True).charts) == count
    report.save(tmp_path / "run.zip")
    assert infer_prof.verify(tmp_path / "run.zip").data["verify"]["mismatches"] == []

    forged = Report.load(tmp_path / "run.zip")
    section = forged.data["mask"]
    holder, key = (
        (section["grid"]["cells"][0], "floor_s") if section["grid"] else (section["generation"]["rules"][1], "valid")
    )
    holder[key] = 0.5
    forged.save(tmp_path / "forged.zip")
    (mismatch,) = infer_prof.verify(tmp_path / "forged.zip").data["verify"]["mismatches"]
    assert mismatch["where"].endswith(key)


def test_the_command_takes_a_regex_and_a_budget_of_one_token(tiny_gemma4_gguf, tmp_path):
    flags = ("--regex", "[0-9]", "--budget", 1, "--repeat", 2, "-t", 1, "-o", tmp_path / "run.json")
    status, out, _ = command("mask", tiny_gemma4_gguf, *flags)
    outputs = Report.load(tmp_path / "run.json").data["mask"]["generation"]["outputs"]
    assert status == 0 and "no step to time" in out
    assert [bool(re.fullmatch("[0-9]", each["text"])) and each["valid"] for each in outputs] == [True] * 4


def test_ctrl_c_keeps_the_finished_outputs(tiny_llama):
    def progress(step):
        if "output 2" in step:
            raise KeyboardInterrupt

    with pytest.raises(Interrupted) as caught:
        infer_prof.mask(tiny_llama, regex="[a-z]+", budget=3, threads=1, progress=progress)
    data = caught.value.report.data
    assert (data["status"], len(data["mask"]["generation"]["outputs"])) == ("interrupted", 2)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["MODEL", "--regex", "[\\x01]{7}", "--budget", 6], r"\b7\b"),
        (["MODEL", "--schema", "UNSUPPORTED"], r"can't enforce not at \$"),
        (["MODEL", "--schema", "absent.json"], "Can't read absent.json"),
        (["MODEL", "--regex", "("], "unclosed group"),
        (["MODEL", "--budget", 10**6], "context"),
        (["MODEL", "--temperature", 0], "positive"),
        (["MODEL", "-b", 4], "--batch is for a run without MODEL"),
        (["--budget", 4], "--budget needs MODEL"),
        (["--vocab-size", 5], "from 1000"),
    ],
)
def test_bad_input_is_refused_before_any_weights_load(tiny_llama, tmp_path, args, message):
    (tmp_path / "schema.json").write_text('{"not": {}}')
    stand_ins = {"MODEL": tiny_llama, "UNSUPPORTED": tmp_path / "schema.json"}
    status, out, err = command("mask", *(stand_ins.get(arg, arg) for arg in args))
    assert (status, out) == (2, "") and re.search(message, err) and "Loading" not in err
