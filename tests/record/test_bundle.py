"""Bundles, `verify`, the JSON Schema, and the saved reports that every later version must open."""

import json
import random
import shutil
import zipfile
from pathlib import Path

import infer_prof
import jsonschema
import pytest
from infer_prof import InferProfError, Report
from infer_prof.analysis import findings
from infer_prof.commands import kinds
from infer_prof.commands.registry import COMMANDS
from infer_prof.record import limits
from support.bundles import SAVED, edit, places, redo_hash, unpacked
from support.command import command
from support.reports import message, prose
from support.scripted import scripted

PUBLISHED = json.loads((Path(__file__).parents[2] / "docs/report.schema.json").read_text())
KINDS = [name for name in COMMANDS if name != "report"]


def figures(value, where="summary"):
    """(its place, its holder, its key) for every number."""
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        place = f"{where}.{key}" if isinstance(value, dict) else f"{where}[{key}]"
        if isinstance(inner, dict | list):
            yield from figures(inner, place)
        elif type(inner) in (int, float):
            yield place, value, key


@pytest.mark.slow
def test_the_published_schema_is_that_of_the_types():
    """To renew it, see "JSON Schema" in docs/report-format.md."""
    jsonschema.Draft202012Validator.check_schema(PUBLISHED)
    assert kinds.json_schema() == PUBLISHED


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_report_of_each_kind_opens_and_survives_a_bundle(kind, tmp_path):
    report = Report.load(SAVED / f"{kind}.json")
    jsonschema.validate(json.loads((SAVED / f"{kind}.json").read_text()), PUBLISHED)
    assert kind in prose(report)[:20].lower()
    report.save(tmp_path / "run.zip")
    assert Report.load(tmp_path / "run.zip").data == report.data
    assert places(tmp_path / "run.zip") == []


@pytest.mark.parametrize(
    ("name", "table"), [("bench-quality", "quality"), ("profile-server", "diagnosis"), ("kv-cluster", "policies")]
)
def test_saved_bundles_with_optional_fields_open_whole_and_verify(name, table):
    report = Report.load(SAVED / f"{name}.zip")
    jsonschema.validate(report.data, PUBLISHED)
    assert report.tables[table] and places(SAVED / f"{name}.zip") == []


def test_the_saved_bundle_opens_and_verifies():
    status, out, _ = command("verify", SAVED / "profile.zip")
    assert (status, "Verified" in out) == (0, True)
    assert Report.load(SAVED / "profile.zip").data == Report.load(SAVED / "profile.json").data


@pytest.mark.slow
def test_a_fresh_report_fits_the_schema_and_verifies(tiny_gemma4, tmp_path, probes):
    flags = ["-p", 8, "-n", 3, "--repeat", 2, "-o", tmp_path / "run.zip"]
    assert command("profile", tiny_gemma4, *flags)[0] == 0
    jsonschema.validate(Report.load(tmp_path / "run.zip").data, PUBLISHED)
    assert places(tmp_path / "run.zip") == []


def test_failed_runs_and_long_generations_verify(tmp_path, probes):
    runtimes = [scripted("a", in_process=True, laps=((0, "norm", 0.5),)), scripted("b", in_process=True, fault="error")]
    infer_prof.profile(runtimes=runtimes, new_tokens=[1, 70], repeat=2).save(tmp_path / "run.zip")
    assert places(tmp_path / "run.zip") == []


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_edited_figure_is_listed_although_the_hashes_were_redone(kind, tmp_path):
    folder, edited = unpacked(tmp_path, kind), []

    def change(summary):
        every = list(figures(summary))
        for place, holder, key in random.Random(0).sample(every, len(every) // 2):
            holder[key] += 1 if type(holder[key]) is int else abs(holder[key]) * 1e-4 + 1e-12
            edited.append(place)

    edit(folder, "summary.json", change)
    assert sorted(places(folder)) == sorted(edited) != []


def test_an_edit_is_worded_and_exits_with_1(tmp_path):
    folder = unpacked(tmp_path)
    edit(folder, "summary.json", lambda data: data["runs"][0]["metrics"]["ttft_s"].update(median=5), rehash=False)
    status, out, _ = command("verify", folder)
    assert status == 1
    assert "summary.json Its SHA-256 is not" in out
    assert "summary.runs[0].metrics.ttft_s.median It has 5, where the records give" in out
    with pytest.raises(InferProfError, match="was changed"):
        Report.load(folder)


def halve_span(data):
    data["runs"][0]["phases"]["decode"]["spans"][0]["samples"][0] /= 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "change", "place"),
    [
        ("records/requests.jsonl", lambda lines: lines.pop(1), "summary.runs[0].metrics.ttft_s.mean"),
        ("records/requests.jsonl", lambda lines: lines[0].update(run=9), "contents"),
        ("records/requests.jsonl", lambda lines: lines[1].update(arrivals_s=[]), "records"),
        ("records/events.jsonl", lambda lines: lines[0].update(duration=1.0), "records.runs[0].events"),
        ("records/measurements.json", halve_span, "records.runs[0].phases.decode.samples"),
        ("records/measurements.json", lambda data: data.pop("machine"), "contents"),
        ("summary.json", lambda data: data["runs"][0].pop("load_s"), "summary.runs[0].load_s"),
        ("summary.json", lambda data: data["runs"][0].pop("cold_ttft_s"), "summary.runs[0].cold_ttft_s"),
        ("summary.json", lambda data: data["findings"][0].update(message="Fast."), "summary.findings[0].message"),
        ("manifest.json", lambda manifest: manifest["settings"].update(repeat=99), "manifest.settings.repeat"),
    ],
)
def test_other_edits_are_caught(tmp_path, name, change, place):
    folder = unpacked(tmp_path)
    edit(folder, name, change, rehash=name != "manifest.json")
    assert place in places(folder)


def test_a_verdict_of_check_must_follow_from_its_errors(tmp_path):
    folder = unpacked(tmp_path, "check")
    for name in ("summary.json", "records/measurements.json"):
        edit(folder, name, lambda data: data["check"]["stages"][1].update(own_error=9.0))
    assert "records.status" in places(folder)


def test_missing_stray_and_empty_files_are_caught(tmp_path):
    folder = unpacked(tmp_path)
    (folder / "env.lock").write_text("")
    redo_hash(folder, "env.lock")
    assert places(folder) == ["env.lock"]
    (folder / "summary.json").rename(folder / "notes.json")
    assert places(folder) == ["summary.json", "notes.json"]


def test_findings_of_other_rules_are_left_out_openly(tmp_path, monkeypatch):
    folder = unpacked(tmp_path)
    monkeypatch.setattr(findings, "VERSION", findings.VERSION + 1)
    report = infer_prof.verify(folder)
    assert report.data["status"] == "ok"
    assert "not rechecked" in message(report, "findings_unchecked")


def test_a_folder_that_was_zipped_again_verifies(tmp_path):
    unpacked(tmp_path)
    assert places(shutil.make_archive(tmp_path / "again", "zip", tmp_path, "run")) == []


def test_no_name_in_a_zip_reaches_the_disk(tmp_path, monkeypatch):
    (tmp_path / "inner").mkdir()
    monkeypatch.chdir(tmp_path / "inner")
    shutil.copy(SAVED / "profile.zip", "run.zip")
    names = ["../outside.txt", str(tmp_path / "absolute.txt")]
    with zipfile.ZipFile("run.zip", "a") as archive:
        for name in names:
            archive.writestr(name, "text")
    assert [Path(place).name for place in places("run.zip")] == ["outside.txt", "absolute.txt"]
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["inner", "run.zip"]


def test_what_is_no_bundle_is_bad_input(tmp_path, monkeypatch):
    folder = unpacked(tmp_path)
    edit(folder, "manifest.json", lambda manifest: manifest.update(schema=99), rehash=False)
    (tmp_path / "cut.zip").write_bytes((tmp_path / "run.zip").read_bytes()[:2000])
    for path, said in [
        (folder, "Upgrade infer-prof"),
        (tmp_path / "cut.zip", "not a sound bundle"),
        (SAVED / "profile.json", "-o FILE.zip"),
        (tmp_path, "has no manifest.json"),
        (tmp_path / "absent.zip", "Can't read"),
    ]:
        status, _, err = command("verify", path)
        assert (status, said in err) == (2, True)
    monkeypatch.setattr(limits, "MAX_BYTES", 1000)
    with pytest.raises(InferProfError, match="is larger than"):
        infer_prof.verify(tmp_path / "run.zip")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda data: data["runs"][0].update(load_s="1"), "at runs.0.load_s"),
        (lambda data: data.update(kind="diff"), "it lacks diff"),
        (lambda data: data["runs"][0].pop("fused"), "at runs.0.fused"),
        (lambda data: data["runs"][0].update(load_s=float("nan")), "not a finite number"),
        (lambda data: data["runs"][0]["repeats"][0].update(arrivals_s=[]), "can't be summarised"),
    ],
)
def test_a_damaged_report_is_named(tmp_path, change, said):
    data = json.loads((SAVED / "profile.json").read_text())
    change(data)
    (tmp_path / "run.json").write_text(json.dumps(data))
    with pytest.raises(InferProfError, match=said):
        Report.load(tmp_path / "run.json")


@pytest.mark.parametrize(
    ("kind", "change", "words"),
    [
        ("check", lambda data: data["settings"].pop("weights"), ["report"]),
        ("check", lambda data: data.update(model=None), ["report", "-o", "run.html"]),
        ("bench", lambda data: data["runs"][0]["settings"].update(depth=[]), ["diff", SAVED / "bench.json"]),
    ],
)
def test_damage_that_loading_lets_through_is_named_too(tmp_path, monkeypatch, kind, change, words):
    monkeypatch.chdir(tmp_path)
    data = json.loads((SAVED / f"{kind}.json").read_text())
    change(data)
    Path("run.json").write_text(json.dumps(data))
    status, _, err = command(words[0], "run.json", *words[1:])
    assert (status, "is a damaged report: its fields don't fit" in err) == (2, True)


def test_unknown_fields_are_kept(tmp_path):
    data = json.loads((SAVED / "profile.json").read_text()) | {"later": 1}
    data["model"]["name"] = "not UTF-8: \udcff"
    (tmp_path / "run.json").write_text(json.dumps(data))
    report = Report.load(tmp_path / "run.json")
    assert report.data["later"] == 1
    assert report.data == data
