import pytest
from infer_prof import Report
from infer_prof.analysis import findings, server_findings
from support import pages
from support.reports import page

SAVED = pages.ROOT / "tests/saved"


def with_slow_server(name):
    """A saved report, as if it had a further run on a server that is far slower than predicted."""
    data, predicted = Report.load(SAVED / name).data, Report.load(SAVED / "predict.json").data["predictions"][0]
    data["runs"].append(data["runs"][0] | {"label": "ollama", "runtime": "ollama", "phases": None})
    data["runs"][-1]["missing"] = {"phases": "It is a server."}
    for phase in predicted["phases"].values():
        phase |= {"floor_s": 1e-10, "seconds": dict.fromkeys(("value", "low", "high"), 1e-9)}
    data["diagnoses"] = [{"run": len(data["runs"]) - 1, "predicted": predicted, "smaller": None, "reason": None}]
    return data


@pytest.mark.parametrize(("skips", "command"), [(False, "profile"), (None, "tune")])
def test_slow_prefill_is_blamed_on_shared_layers_only_where_they_are_known_to_run(skips, command):
    data = with_slow_server("bench.json")
    data["runs"][-1]["settings"]["skips_shared_layers"] = skips
    prefill, decode = (each for each in server_findings.of(data) if each["code"] == "server")
    assert (prefill["command"].split()[1], decode["command"].split()[1]) == (command, "tune")
    assert ("KV-shared" in prefill["message"]) == (skips is False)


def test_beside_a_profile_changes_come_first_and_each_finding_names_its_run():
    findings.add(data := with_slow_server("profile.json"))
    are_bounds = [each["code"] == "bound" for each in data["findings"]]
    assert are_bounds == sorted(are_bounds) and sum(are_bounds) == 4
    shown = page(Report(data))
    assert "ollama: Decode takes" in shown and "native: Decode is bound by" in shown
