"""What two reports tell of the noise between their processes, and of how their machine drifted."""

import math

from infer_prof import defaults
from infer_prof.reports import floors, stats
from infer_prof.reports.schema import Ceilings, Pair, ReportData


def add(pair: Pair, before: ReportData, after: ReportData, *, is_noise_given: bool) -> None:
    old = floors.ceilings_for(before["machine"], before["runs"][pair["old_run"]])
    new = floors.ceilings_for(after["machine"], after["runs"][pair["new_run"]])
    # Between two machines or thread counts, other ceilings are the change itself.
    is_alike = old and new and old["threads"] == new["threads"] and before["machine"]["cpu"] == after["machine"]["cpu"]
    for change in (change for change in pair["changes"] if change["scope"] == "metric"):
        if not is_noise_given:
            change["noise"] = stats.process_noise(change["new_samples"], change["old_samples"], defaults.LOAD_NOISE)
        if old and new and is_alike:
            rates = zip(_rates(old, change["name"]), _rates(new, change["name"]), strict=True)
            change["drifts"] = [math.log(old_rate / new_rate) for old_rate, new_rate in rates]


def _rates(ceilings: Ceilings, metric: str) -> list[float]:
    """Prefill is mostly bound by arithmetic, and decode by memory."""
    arithmetic, memory = max(ceilings["peak"]["f32"]), max(ceilings["read"][-1]["samples"])
    return {"ttft_s": [arithmetic], "tpot_s": [memory]}.get(metric, [arithmetic, memory])
