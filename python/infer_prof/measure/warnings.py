"""The warnings that a report's own figures call for. Each names a remedy."""

import statistics
from collections.abc import Iterable, Iterator

from infer_prof.analysis import floors
from infer_prof.analysis.metrics import PHASE_METRICS
from infer_prof.pages.text import counted, percent, size
from infer_prof.record import names
from infer_prof.record.schema import ReportData, Run

_NOISY_SPREAD = 0.10
_DRIFT = 0.10
_QUIET_CPU_SHARE = 0.8
_MANY_MAJOR_FAULTS = 16
_ENOUGH_REPEATS = 3
# An idle system moves a few pages now and then.
_MUCH_SWAPPING_BYTES = 4 << 20


def add(data: ReportData, code: str, message: str, run: int | None = None) -> None:
    if not any((notice["code"], notice["message"]) == (code, message) for notice in data["warnings"]):
        data["warnings"].append({"code": code, "message": message, "run": run})


def of_repeats(data: ReportData, fewest: int) -> None:
    if fewest < _ENOUGH_REPEATS:
        message = f"The figures rest on {counted(fewest, 'repeat')}, too few to show noise. Use --repeat 5 or more."
        add(data, "few_samples", message)


def of_threads(data: ReportData, counts: Iterable[int]) -> None:
    """Whether the threads of the runs and of the probes could each have a CPU."""
    machine, cpus = data["machine"], floors.cpus_of(data["machine"])
    if (most := max(counts)) > max(cpus, 1):
        message = (
            f"{most} threads share the time of {cpus:g} CPUs, so they wait for each other and can be many times "
            f"slower. Use -t {max(int(cpus), 1)}."
        )
        add(data, "oversubscribed", message)
    shares = (ceilings["probe_cpus"] / min(ceilings["threads"], cpus) for ceilings in machine["ceilings"])
    if (share := min(shares, default=1.0)) < _QUIET_CPU_SHARE:
        message = (
            f"The ceilings were probed with only {percent(share, 0)} of the threads' CPU time, so they may be too "
            "low. Close other programs and run again."
        )
        add(data, "busy_machine", message)


def of_runs(data: ReportData) -> None:
    """Needs the report summarised."""
    runs = data["runs"]
    of_threads(data, map(floors.threads_of, runs))
    of_repeats(data, min((len(run["repeats"]) for run in runs if run["repeats"]), default=_ENOUGH_REPEATS))
    for index, run in enumerate(runs):
        if run["status"] == "ok":
            for code, message in (*_of_counts(run), *_of_steadiness(run), *_of_memory(run)):
                add(data, code, f"{names.title(runs, index)}: {message}", index)
    for comparison in data["comparisons"]:
        run, baseline = runs[comparison["run"]], runs[comparison["baseline"]]
        ours, theirs = names.short(runs, comparison["run"]), names.short(runs, comparison["baseline"])
        if comparison["unlike"]:
            message = f"{ours} and {theirs} differ in {', '.join(comparison['unlike'])}."
            add(data, "unlike_settings", f"{message} Their ratio includes that.", comparison["run"])
        if run["group"] != baseline["group"]:
            message = (
                f"{ours} ran after {theirs}, not in turns with it, so their ratio includes any "
                "change in the machine's load. Run the command again to see if it holds."
            )
            add(data, "not_alternated", message, comparison["run"])


def _of_counts(run: Run) -> Iterator[tuple[str, str]]:
    settings, repeats = run["settings"], run["repeats"]
    if failures := run["failures"]:
        kept = counted(len(repeats), "repeat")
        yield (
            "failed_repeats",
            f"{counted(len(failures), 'request')} failed, and the figures rest on {kept}. {failures[-1]}",
        )
    if (fewest := min(repeat["new_tokens"] for repeat in repeats)) < settings["new_tokens"]:
        yield (
            "short_output",
            f"it stopped after as few as {fewest} of {settings['new_tokens']} new tokens. Its rates use the real "
            "counts; lower -n to make them alike.",
        )
    counts = sorted({repeat["prompt_tokens"] for repeat in repeats})
    if counts != [settings["prompt_tokens"]]:
        real = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
        yield (
            "prompt_tokens",
            f"it computed {real} prompt tokens, not {settings['prompt_tokens']}. Its rates use the real counts.",
        )
    if any(len(repeat["arrivals_s"]) < repeat["new_tokens"] for repeat in repeats):
        yield "coalesced_tokens", "some chunks held several tokens, so ITL is the time between chunks."


def _of_steadiness(run: Run) -> Iterator[tuple[str, str]]:
    noisy = []
    for phase, name in PHASE_METRICS.items():
        metric = run["metrics"][name]
        if metric is None or metric["std"] is None:
            continue
        half = len(metric["samples"]) // 2
        early, late = metric["samples"][:half], metric["samples"][-half:]
        change = statistics.median(late) / statistics.median(early) - 1
        if half >= 2 and abs(change) > _DRIFT and (max(early) < min(late) or min(early) > max(late)):
            remedy = (
                "Raise --warmup, or close other programs" if change < 0 else "Check for heat and for other programs"
            )
            yield ("drift", f"{phase} time moved by {percent(change, 0, signed=True)} over the repeats. {remedy}.")
        elif (spread := metric["std"] / metric["mean"]) > _NOISY_SPREAD:
            noisy.append(f"{percent(spread, 0)} in {phase}")
    if noisy:
        yield "noisy", f"time varies by {' and '.join(noisy)}. Close other programs or raise --repeat."


def _of_memory(run: Run) -> Iterator[tuple[str, str]]:
    swapped, faults = run["metrics"].get("swapped_bytes"), run["metrics"].get("major_faults")
    if swapped and swapped["mean"] > _MUCH_SWAPPING_BYTES:
        remedy = "Close other programs, or use a smaller weight type, batch or context."
        yield "swapping", f"this machine swapped {size(swapped['mean'])} a request, so memory is short. {remedy}"
    if faults and (count := faults["median"]) > _MANY_MAJOR_FAULTS:
        cause = f"a request waited for the disk {count:.0f} times, since part of the model is not in memory."
        yield "page_faults", f"{cause} Free some memory, or read the model's file once beforehand."
