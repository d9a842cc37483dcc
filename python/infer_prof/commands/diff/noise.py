"""What two reports tell of the noise between their processes, and of how their machine drifted."""

import math
import statistics

from infer_prof import defaults
from infer_prof.analysis import floors, stats
from infer_prof.commands.diff.schema import Pair
from infer_prof.record.schema import Ceilings, ReportData


def add(pair: Pair, before: ReportData, after: ReportData, *, is_noise_given: bool) -> float:
    """Writes each metric's noise and drifts. Returns the machine's own share of that noise."""
    old = floors.ceilings_for(before["machine"], before["runs"][pair["old_run"]])
    new = floors.ceilings_for(after["machine"], after["runs"][pair["new_run"]])
    # Between two machines or thread counts, other ceilings are the change itself.
    is_alike = old and new and old["threads"] == new["threads"] and before["machine"]["cpu"] == after["machine"]["cpu"]
    unrest = _unrest(old, new) if old and new and is_alike else 0.0
    for change in pair["changes"]:
        if change["scope"] != "metric":
            continue
        if not is_noise_given:
            own = stats.process_noise(change["new_samples"], change["old_samples"], defaults.LOAD_NOISE)
            change["noise"] = math.hypot(own, unrest)
        if old and new and is_alike:
            rates = zip(_rates(old, change["name"]), _rates(new, change["name"]), strict=True)
            change["drifts"] = [math.log(old_rate / new_rate) for old_rate, new_rate in rates]
    return unrest


def _unrest(old: Ceilings, new: Ceilings) -> float:
    """How far the same probe differs between the two processes, but for the two that count as drift."""

    def means(ceilings: Ceilings) -> dict[object, float]:
        reads = ((read["working_set_bytes"], read["samples"]) for read in ceilings["read"][:-1])
        return {key: statistics.fmean(samples) for key, samples in (*reads, *ceilings["peak"].items()) if key != "f32"}

    ours, theirs = means(old), means(new)
    squares = [math.log(ours[key] / theirs[key]) ** 2 for key in ours if key in theirs]
    return math.sqrt(statistics.fmean(squares or [0.0]))


def _rates(ceilings: Ceilings, metric: str) -> list[float]:
    """Prefill is mostly bound by arithmetic, and decode by memory."""
    arithmetic, memory = floors.peaks(ceilings)["f32"], floors.memory_bytes_s(ceilings)
    return {"ttft_s": [arithmetic], "tpot_s": [memory]}.get(metric, [arithmetic, memory])
