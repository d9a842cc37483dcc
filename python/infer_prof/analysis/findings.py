"""What a profile's own figures say would be faster, each with the command that tests it."""

from collections.abc import Iterator

from infer_prof import defaults
from infer_prof.analysis import breakdown, comparison, floors, forecasts, retest, server_findings, stats
from infer_prof.analysis.metrics import PHASE_METRICS
from infer_prof.pages.text import duration, percent, size
from infer_prof.record import names
from infer_prof.record.schema import Finding, Forecast, ReportData, Run

VERSION = 4
"""Raise it with any change to a finding's words or figures: `verify` rechecks only findings of its own version."""

_LEAST_SPEEDUP = 1.1
_LOSSES = (None, "rounding", "coarse rounding", "context")
"""What a change may cost in output, the least first."""
_FINE_WEIGHTS = ("f32", "f16", "bf16", "q8_0")
_NAMED_COMPONENTS = 3
_CONTEXT_DIVISOR = 4
_POLICY = f"snapkv:keep={1 / _CONTEXT_DIVISOR}"
_POLICY_WINDOW = 64
_PASSES = {"prefill": "the prompt", "decode": "a token"}


def add(data: ReportData) -> None:
    """In place, to a summarised report. What to change comes first, and then what bounds each phase."""
    if found := [*_of_components(data), *server_findings.of(data)]:
        data["findings"], data["findings_version"] = sorted(found, key=lambda each: each["code"] == "bound"), VERSION


def _of_components(data: ReportData) -> Iterator[Finding]:
    """They are about the first profiled runtime, on the last workload that it did."""
    runs = data["runs"]
    if not (profiled := [index for index, run in enumerate(runs) if run["phases"]]):
        return
    subject = _Subject(data, max(index for index in profiled if runs[index]["label"] == runs[profiled[0]]["label"]))
    changes = [*subject.weights(), *subject.threads(), *subject.cache(), *subject.runtimes()]
    worthwhile = [change for change in changes if _speedup(change) >= _LEAST_SPEEDUP]
    yield from sorted(worthwhile, key=lambda change: (_LOSSES.index(change["loss"]), -_speedup(change)))
    yield from sorted(subject.bounds(), key=_speedup, reverse=True)


def most_threads(data: ReportData) -> int:
    """The default, which leaves out cores that would slow a step. If the report lacks it, all that can be kept busy."""
    cpus = floors.cpus_of(data["machine"])
    return int(data["settings"].get("default_threads", max(1, min(data["machine"]["cores"] or cpus, cpus))))


def _speedup(finding: Finding) -> float:
    return finding["prediction"]["speedup"] if finding["prediction"] else 1.0


def _worded(name: str, forecast: Forecast) -> str:
    before, after = duration(forecast["before_s"]), duration(forecast["after_s"])
    return f"{name} {forecast['speedup']:.2f}× as fast ({before} to {after} for {_PASSES[name]})"


class _Subject:
    """The run that the findings are about."""

    def __init__(self, data: ReportData, index: int) -> None:
        self._data, self._index, self._run = data, index, data["runs"][index]
        self._phases = self._run["phases"] or {}
        self._runtime = retest.runtime_of(self._run)
        self._ceilings = floors.ceilings_for(data["machine"], self._run)

    def _command(self, command: str, *others: str, **swept: int) -> str:
        return retest.line(command, self._data, self._run, [self._runtime, *others], **swept)

    def _change(
        self, code: str, advice: str, after_s: dict[str, float], command: str, loss: str | None = None, cost: str = ""
    ) -> Finding:
        ranked = sorted(
            ((name, forecasts.of(self._phases[name]["seconds"], seconds)) for name, seconds in after_s.items()),
            key=lambda item: -item[1]["speedup"],
        )
        name, best = ranked[0]
        message = f"{advice} Predicted: {', and '.join(_worded(*item) for item in ranked)}. {cost}".rstrip()
        found = forecasts.finding(code, self._index, name, message, command, best, loss)
        return found | {"side_effect": ranked[1][1] if len(ranked) > 1 else None}

    def _loss_of_weights(self, file_type: str) -> tuple[str, str]:
        command = retest.of_model("check", self._data, self._run, "--weights", file_type)
        loss = "rounding" if file_type in _FINE_WEIGHTS else "coarse rounding"
        return loss, f"It changes the output, and this measures how much: {command}"

    def _loss_of_policy(self, policy: str) -> tuple[str, str]:
        command = retest.of_model("kv", self._data, self._run, "--kv", policy)
        return "context", f"The model may then miss what the prompt says, and this measures how often: {command}"

    def _loss_of_run(self, other: Run) -> tuple[str | None, str]:
        ours, theirs = self._run["settings"], other["settings"]
        if theirs.get("kv", "none") not in ("none", ours.get("kv")):
            return self._loss_of_policy(theirs["kv"])
        if theirs["weights"] not in (ours["weights"], "f32"):
            return self._loss_of_weights(theirs["weights"])
        return None, ""

    def weights(self) -> Iterator[Finding]:
        run, model = self._run, self._data["model"]
        if run["runtime"] != "native" or self._ceilings is None or model is None:
            return
        measured = {retest.runtime_of(other) for other in self._data["runs"] if other["status"] == "ok"}
        argument = (run.get("runtime_options") or {}).get("model") or self._data["settings"].get("model") or ""
        for file_type in run.get("converted", {}):
            if (runtime := retest.runtime_of(run, weights=file_type)) in measured:
                continue
            predicted = {name: forecasts.with_weights(run, name, file_type, self._ceilings) for name in self._phases}
            after_s = {name: seconds for name, seconds in predicted.items() if seconds}
            if not after_s:
                continue
            sizes = forecasts.converted_bytes(run, file_type).values()
            old_bytes, new_bytes = sum(old for old, _, _ in sizes), sum(new for _, new, _ in sizes)
            if old_bytes >= _LEAST_SPEEDUP * new_bytes:
                yield self._change(
                    "weights",
                    f"Use {file_type} weights: a token then reads {size(new_bytes)} of them, not {size(old_bytes)}. "
                    f"{retest.where_to_get(argument, model.get('format') == 'gguf', file_type)}".rstrip(),
                    after_s,
                    self._command("bench", runtime),
                    *self._loss_of_weights(file_type),
                )

    def threads(self) -> Iterator[Finding]:
        machine, count = self._data["machine"], self._run["settings"]["threads"]
        most = most_threads(self._data)
        if count < most and self._ceilings and (ceilings := floors.ceilings_at(machine, most)):
            after_s = {
                name: forecasts.with_threads(each, ceilings, most / count) for name, each in self._phases.items()
            }
            advice = f"Use {most} threads: this ran on {count}, and there are {most} cores to run on."
            yield self._change("threads", advice, after_s, self._command("bench", threads=most))

    def cache(self) -> Iterator[Finding]:
        settings, model = self._run["settings"], self._data["model"]
        if (decode := self._phases.get("decode")) is None or settings.get("kv", "none") != "none":
            return
        context = settings["depth"] + settings["prompt_tokens"]
        attention = [span for span in decode["spans"] if span["component"] == "attention"]
        share = sum(span["seconds"] for span in attention) / decode["seconds"]
        if self._run["runtime"] == "native" and model:
            dropped = max(context - max(context // _CONTEXT_DIVISOR, _POLICY_WINDOW), 0)
            # A policy leaves sliding layers as they are.
            sliding = {index for index, layer in enumerate(model["layers"]) if layer["attention"] == "sliding"}
            attention = [span for span in attention if span["layer"] not in sliding]
            runtime = retest.runtime_of(self._run, kv=None)
            command = f"{retest.line('bench', self._data, self._run, [runtime])} --kv none --kv {_POLICY}"
            _, cost = self._loss_of_policy(_POLICY)
        else:
            key = "depth" if settings["depth"] >= settings["prompt_tokens"] else "prompt_tokens"
            smaller = max(settings[key] // _CONTEXT_DIVISOR, 1)
            dropped, command = settings[key] - smaller, self._command("bench", **{key: smaller})
            cost = f"The model then sees {dropped:,} tokens fewer."
        tokens = context + settings["new_tokens"] / 2
        yield self._change(
            "cache",
            f"Keep {tokens - dropped:,.0f} tokens in the cache, not {tokens:,.0f}: attention takes "
            f"{percent(share, 0)} of decode at this depth.",
            {"decode": forecasts.with_context({**decode, "spans": attention}, model, tokens, tokens - dropped)},
            command,
            "context",
            cost,
        )

    def runtimes(self) -> Iterator[Finding]:
        """Only those of this report: nothing in it tells how fast another would be."""
        runs, load_noise = self._data["runs"], self._data["settings"].get("load_noise", 0.0)
        for index, other in enumerate(runs):
            # No flag gives a scenario.
            runtime = None if other.get("runtime_options") is None else retest.runtime_of(other)
            if other["point"] != self._run["point"] or other["status"] != "ok" or runtime in (None, self._runtime):
                continue
            ratios = {
                name: ratio
                for name in self._phases
                if (ratio := comparison.ratio(other, self._run, PHASE_METRICS[name], load_noise))
            }
            best = min(ratios.values(), key=lambda ratio: ratio["value"], default=None)
            if runtime and best and best["value"] < 1 and stats.differs(best, 1) and self._can_price(other):
                unlike, (loss, cost) = ", ".join(comparison.unlike(other, self._run)), self._loss_of_run(other)
                yield self._change(
                    "runtime",
                    f"Use {names.short(runs, index)}, which was faster in this report.",
                    {name: self._phases[name]["seconds"] * ratio["value"] for name, ratio in ratios.items()},
                    self._command("bench", runtime),
                    loss,
                    f"It differs in {unlike}. {cost}" if unlike else "",
                )

    def _can_price(self, other: Run) -> bool:
        """Whether it gives the same output, or differs in a way that one of our commands measures."""
        ours, theirs = self._run["settings"], other["settings"]
        is_same_model = all(theirs[key] in (None, ours[key]) for key in ("architecture", "hidden_size"))
        has_exact_cache = theirs["kv_type"] in (None, ours["kv_type"], *_FINE_WEIGHTS[:3])
        return is_same_model and has_exact_cache and theirs["weights"] in (ours["weights"], *defaults.WEIGHT_TYPES)

    def bounds(self) -> Iterator[Finding]:
        rival = self._rival()
        command = self._command("profile", rival) if rival else f"{self._command('profile')} --repeat 20"
        test = f"See if {rival} gets closer:" if rival else "See if that holds over more repeats:"
        for name, phase in self._phases.items():
            rows, floor_s = breakdown.by_component(phase, self._run["fused"]), phase["floor_s"]
            limit = forecasts.of(phase["seconds"], min(floor_s, phase["seconds"]), is_limit=True) if floor_s else None
            if limit:
                bound = breakdown.BOUNDS[breakdown.totals(phase["spans"], phase)["bound"]]
                excess_s = {row["component"]: row["seconds"] - (row["floor_s"] or 0) for row in rows}
                message = (
                    f"{name.capitalize()} is bound by {bound}, and reaches {percent(phase['efficiency'], 0)} of "
                    f"peak. Furthest above their floors: {_largest(excess_s)}. Predicted with perfect kernels, at "
                    f"best: {_worded(name, limit)}."
                )
            else:
                times_s = {row["component"]: row["seconds"] for row in rows}
                message = f"{name.capitalize()} has no floor here, and so no prediction. Slowest: {_largest(times_s)}."
            yield forecasts.finding("bound", self._index, name, f"{message} {test}", command, limit)

    def _rival(self) -> str | None:
        """Another runtime that can run the same weights."""
        asked, model = self._data["settings"], self._data["model"]
        if (
            not (model and asked.get("model"))
            or asked["weights"]
            or "model" in (self._run.get("runtime_options") or {})
        ):
            return None
        if self._run["runtime"] != "native":
            return "native" if model["layers"] else None
        if self._runtime != "native":
            return None
        return model.get("peer")


def _largest(times_s: dict[str, float]) -> str:
    ranked = sorted((item for item in times_s.items() if item[1] > 0), key=lambda item: -item[1])
    return ", ".join(f"{name} ({duration(seconds)})" for name, seconds in ranked[:_NAMED_COMPONENTS]) or "none"
