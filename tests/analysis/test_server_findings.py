import pytest
from infer_prof import Report
from infer_prof.analysis import server_findings
from support import pages

SAVED = pages.ROOT / "tests/saved"


@pytest.mark.parametrize(("skips", "command"), [(False, "profile"), (None, "tune")])
def test_slow_prefill_is_blamed_on_shared_layers_only_where_they_are_known_to_run(skips, command):
    data, predicted = Report.load(SAVED / "bench.json").data, Report.load(SAVED / "predict.json").data["predictions"][0]
    data["runs"][0]["settings"]["skips_shared_layers"] = skips
    for phase in predicted["phases"].values():
        phase |= {"floor_s": None, "seconds": dict.fromkeys(("value", "low", "high"), 1e-9)}
    data["diagnoses"] = [{"run": 0, "predicted": predicted, "smaller": None, "reason": None}]
    prefill, decode = server_findings.of(data)
    assert (prefill["command"].split()[1], decode["command"].split()[1]) == (command, "tune")
    assert ("KV-shared" in prefill["message"]) == (skips is False)
