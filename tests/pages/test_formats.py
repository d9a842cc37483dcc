"""The `report` command, Markdown, CSV and traces."""

import copy
import csv
import itertools
import json
import re
import subprocess
import sys

import infer_prof
import pandas as pd
import pytest
from infer_prof import InferProfError, Report, cli
from infer_prof.commands.registry import COMMANDS
from markdown_it import MarkdownIt
from support import material
from support.material import SPELT_OUT
from support.reports import page
from support.scripted import scripted

ENDINGS = (".html", ".md", ".csv", ".tex", ".trace.json")


@pytest.fixture
def report():
    return material.profiled()


@pytest.fixture
def saved(tmp_path):
    def saved(report, ending):
        report.save(path := tmp_path / f"run{ending}")
        return path

    return saved


@pytest.mark.slow
def test_a_saved_report_gives_the_same_files_without_the_engine(report, saved, tmp_path):
    outputs = [word for ending in ENDINGS for word in ("-o", tmp_path / f"again{ending}")]
    code = (
        "import sys; sys.modules['infer_prof._core'] = sys.modules['infer_prof.models'] = None\n"
        "from infer_prof.cli import main; sys.exit(main())"
    )
    subprocess.run([sys.executable, "-c", code, "report", saved(report, ".json"), *outputs], check=True)
    for ending in ENDINGS:
        assert (tmp_path / f"again{ending}").read_bytes() == saved(report, ending).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("status", ["ok", "failed", "interrupted"])
def test_report_prints_the_page_and_succeeds_whatever_the_saved_status(status, saved, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    report = Report({**material.swept().data, "status": status})
    capsys.readouterr()
    assert cli.main(["report", str(saved(report, ".json"))]) == 0
    assert capsys.readouterr().out == page(report, full=False)


def test_the_function_opens_a_bundle_and_checks_every_output_first(report, saved, tmp_path):
    bundle = saved(report, ".zip")
    with pytest.raises(InferProfError, match="ending"):
        infer_prof.report(bundle, [tmp_path / "a.md", tmp_path / "a.pdf"])
    assert not (tmp_path / "a.md").exists()
    assert infer_prof.report(bundle, tmp_path / "a.md").data == report.data
    assert (tmp_path / "a.md").read_text() == saved(report, ".md").read_text()


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_file_of_another_format_is_no_report(ending, saved, capsys):
    assert cli.main(["report", str(saved(material.swept(), ending))]) == 2
    assert "FILE.json" in capsys.readouterr().err


def test_a_report_in_which_nothing_ran_says_why(saved):
    report = infer_prof.profile(None, scripted("absent", in_process=True, fault="unavailable"))
    for ending in (".html", ".md", ".csv"):
        assert "Install it." in saved(report, ending).read_text(encoding="utf-8")
    assert "no timed request" in slices(saved(report, ".trace.json"))[0]["name"]


def test_there_is_a_saved_report_of_every_kind():
    assert {Report.load(path).kind for path in material.SAVED} == set(COMMANDS) - {"report"}


@pytest.mark.slow
@pytest.mark.parametrize("path", material.SAVED, ids=lambda path: path.stem)
def test_every_kind_has_every_format(path, saved):
    report = Report.load(path)
    figures = set(re.findall(r"\d+\.\d+", page(report)))
    assert figures <= set(re.findall(r"\d+\.\d+", saved(report, ".md").read_text()))
    assert "\\begin{tabular}" in saved(report, ".tex").read_text(encoding="utf-8")
    table = pd.read_csv(saved(report, ".csv"), low_memory=False)
    assert table["value"].dtype == float
    assert not table.drop(columns=["value", "text"]).duplicated().any()
    assert (
        table["table"].eq("metrics" if report.runs else {"predict": "predictions"}.get(report.kind, report.kind)).any()
    )
    assert slices(saved(report, ".trace.json"))


def test_latex_has_the_page_s_cells_and_obeys_no_text(report, saved):
    tex = saved(material.awkward(report), ".tex").read_text(encoding="utf-8")
    body = "\n".join(line for line in tex.splitlines() if not line.startswith("%"))
    assert "attention & " in body
    assert not re.search(r"\\(x1b|n\b|u202e)|(?<!\\)[%#_~]|\$x\$", body)
    for columns, rows in re.findall(r"\\begin\{tabular\}\{(\w+)\}(.*?)\\bottomrule", body, re.DOTALL):
        assert {len(re.findall(r"(?<!\\)&", row)) for row in rows.split(" \\\\\n")[:-1]} == {len(columns) - 1}


def parsed(path):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(path.read_text(encoding="utf-8"))


def plain(inline):
    return "".join(token.content for token in inline.children if token.type in ("text", "code_inline"))


def rows_of(tokens):
    starts = [index for index, token in enumerate(tokens) if token.type == "tr_open"]
    cells = (itertools.takewhile(lambda token: token.type != "tr_close", tokens[start:]) for start in starts)
    return [[plain(token) for token in row if token.type == "inline"] for row in cells]


def test_markdown_has_real_tables(saved):
    tokens = parsed(saved(material.swept(), ".md"))
    rows = [[" ".join(cell.split()) for cell in row] for row in rows_of(tokens)]
    assert ["slow -p 64", "128 ±0%", "10.0 ±0%", "500 ms", "100 ms"] in rows
    assert any("Install it." in plain(token) for token in tokens if token.type == "inline")


def test_markdown_leads_with_the_conclusions(report, saved):
    titles = re.findall(r"^### (\w+)", saved(report, ".md").read_text(encoding="utf-8"), re.MULTILINE)
    assert list(dict.fromkeys(titles))[:4] == ["Setup", "Speed", "Findings", "Time"]


def test_markdown_keeps_foreign_text_as_text(report, saved):
    tokens = parsed(saved(material.awkward(report), ".md"))
    inlines = [token for token in tokens if token.type == "inline"]
    children = [child for token in inlines for child in token.children]
    assert plain(inlines[0]) == f"infer-prof gemma: {SPELT_OUT}"
    assert [f'"{SPELT_OUT}"', "1", "50.0%"] in rows_of(tokens)
    assert f"Say {SPELT_OUT}" in map(plain, inlines)
    assert {child.type for child in children} <= {"text", "code_inline", "strong_open", "strong_close", "html_inline"}
    assert {child.content for child in children if child.type == "html_inline"} <= {"<b>", "</b>", "<br>"}
    outside_code = " ".join(child.content for child in children if child.type == "text")
    assert not [word for word in ("@octocat", "#12", ":smile:", "www.") if word in outside_code]


@pytest.mark.parametrize("prompt", ["# a", "- a", "+ a", "1. a", "2) a", "> a", "---", "```", "    a", "[a]: b", "<p>"])
def test_a_prompt_starts_no_markdown_block(prompt, report, saved):
    prediction = report.data["prediction"] | {"prompt": prompt, "continuation": " ", "top": []}
    tokens = parsed(saved(Report({**report.data, "prediction": prediction}), ".md"))
    paragraphs = [after for token, after in itertools.pairwise(tokens) if token.type == "paragraph_open"]
    assert prompt.strip() in [plain(inline) for inline in paragraphs if inline.level == 1]


def test_lines_to_paste_stay_one_block_of_text(saved, capsys):
    report = Report.load(next(path for path in material.SAVED if path.stem == "tune"))
    lines = report.data["tune"]["lines"] = ["FROM <b>\\name", "```", "PARAMETER num_thread 2"]
    (fence,) = (token for token in parsed(saved(report, ".md")) if token.type == "fence")
    assert fence.content.splitlines() == lines
    assert "<pre><code>FROM &lt;b&gt;\\name\n```\nPARAMETER" in saved(report, ".html").read_text(encoding="utf-8")
    report.show()
    assert "".join(f"    {line}\n" for line in lines) in capsys.readouterr().out


def test_csv_adds_up_to_the_report(report, saved):
    table = pd.read_csv(saved(report, ".csv"), low_memory=False)
    spans = table.query("table == 'spans' and run == 0 and phase == 'decode' and measure == 'seconds'")
    expected = {row["component"]: row["seconds"] for row in report.components("decode") if row["run"] == 0}
    assert spans.groupby("item")["value"].sum().to_dict() == pytest.approx(expected)
    assert spans["layer"].nunique() == len(report.model["layers"])
    samples = table.query("table == 'metrics' and run == 0 and item == 'ttft_s' and measure == 'samples'")
    assert list(samples["value"]) == pytest.approx(report.runs[0]["metrics"]["ttft_s"]["samples"], rel=1e-12)


def test_csv_pivots_a_sweep_and_leaves_the_unmeasured_empty(saved):
    table = pd.read_csv(saved(material.swept(), ".csv"))
    medians = table.query("table == 'metrics' and item == 'prefill_tok_s' and measure == 'median'")
    wide = medians.pivot(index="prompt_tokens", columns="runtime", values="value")
    assert wide[["slow", "fast"]].to_dict() == {"slow": {8: 16, 64: 128}, "fast": {8: 32, 64: 256}}
    assert set(table.query("runtime == 'absent' and measure == 'reason'")["text"]) == {"Install it."}
    assert table.query("runtime == 'absent' and table == 'metrics'")["value"].isna().all()


@pytest.mark.parametrize("name", ["=1+1", "+1+1", "-1+1", "@SUM(1)", " =1", "\t=1", "\r=1", 'a",=1,"\n=1'])
def test_csv_cells_are_no_formulas(name, saved):
    data = copy.deepcopy(material.swept().data)
    data["runs"][0].update(label=name, load_s=-1.5)
    with saved(Report(data), ".csv").open(newline="", encoding="utf-8") as file:
        [row] = [row for row in csv.DictReader(file) if row["run"] == "0" and row["measure"] == "load_s"]
    assert row["runtime"].lstrip()[0] not in "=+-@"
    assert row["runtime"].removeprefix("'") == name.encode("unicode_escape").decode()
    assert row["value"] == "-1.5"


def slices(path, tid=1):
    """Each with the names of its `parents`, found from the times alone, as a viewer finds them."""
    events = json.loads(path.read_text())["traceEvents"]
    assert all({"ph", "ts", "pid", "tid", "name"} <= event.keys() for event in events)
    found, stack = [event for event in events if event["ph"] == "X" and event["tid"] == tid], []
    for event in sorted(found, key=lambda event: event["ts"]):
        while stack and stack[-1]["ts"] + stack[-1]["dur"] < event["ts"]:
            stack.pop()
        if stack:
            assert stack[-1]["ts"] < event["ts"] < event["ts"] + event["dur"] < stack[-1]["ts"] + stack[-1]["dur"]
        event["parents"] = [parent["name"] for parent in stack]
        stack.append(event)
    return found


def test_the_trace_nests_every_lap_at_its_real_time(report, saved):
    laps = report.runs[0]["events"]
    found = slices(saved(report, ".trace.json"))
    components = [event for event in found if event["cat"] == "component"]
    assert len(laps) > 100
    for lap, event in zip(laps, components, strict=True):
        layer = [] if lap["layer"] is None else [f"layer {lap['layer']}"]
        assert event["parents"] == ["decode" if lap["token"] else "prefill", f"token {lap['token']}", *layer]
        assert (event["name"], event["args"]) == (lap["component"], {"flops": lap["flops"], "bytes": lap["bytes"]})
        assert (event["ts"], event["dur"]) == pytest.approx((lap["start"] * 1e6, lap["duration"] * 1e6), abs=0.02)
    assert found[0]["args"]["flops"] == sum(span["flops"] for span in report.runs[0]["phases"]["prefill"]["spans"])


def test_laps_that_overrun_on_another_clock_still_nest(report, saved):
    data = copy.deepcopy(report.data)
    for lap in data["runs"][0]["events"]:
        lap["duration"] *= 1.5
    found = slices(saved(Report(data), ".trace.json"))
    assert {len(event["parents"]) for event in found if event["name"] == "attention"} == {3}


def test_runs_without_laps_have_tracks_of_tokens_or_chunks(saved):
    path = saved(material.swept(), ".trace.json")
    events = json.loads(path.read_text())["traceEvents"]
    tids = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
    assert tids.keys() == {"slow -p 64", "fast -p 64", "slow -p 8", "fast -p 8"}
    starts_ms = {event["name"]: round(event["ts"] / 1e3) for event in slices(path, tids["slow -p 8"])}
    assert starts_ms == {
        "prefill": 0,
        "token 0": 0,
        "decode": 500,
        **{f"token {n}": 400 + 100 * n for n in range(1, 5)},
    }
    assert "chunk 1" in [event["name"] for event in slices(path, tids["fast -p 8"])]
