"""What one runtime did on one workload, as it comes in, and the run of a report that it becomes."""

from dataclasses import asdict, dataclass, field
from typing import Any

from infer_prof import _core
from infer_prof.measure import spans
from infer_prof.record.schema import Repeat, Run
from infer_prof.runtimes.protocol import DECODE_METRICS, Answer, Facts, RuntimeSpec, Sample, Workload
from infer_prof.runtimes.worker import Failure

# A server that stalls costs a whole timeout each time.
_MAX_FAILURES_IN_A_ROW = 3


def _repeat(sample: Sample) -> Repeat:
    repeat = Repeat(
        arrivals_s=sample.arrivals_s,
        prompt_tokens=sample.prompt_tokens,
        new_tokens=sample.new_tokens,
        figures=sample.figures,
    )
    missing = sample.missing
    if sample.decoded_tokens is None and len(sample.arrivals_s) < sample.new_tokens:
        missing = dict.fromkeys(DECODE_METRICS, "The runtime does not say how many tokens each arrival held.") | missing
    elif sample.decoded_tokens is not None and sample.decoded_tokens != sample.new_tokens - 1:
        repeat["decoded_tokens"] = sample.decoded_tokens
    if missing:
        repeat["missing"] = missing
    return repeat


@dataclass
class Result:
    spec: RuntimeSpec
    workload: Workload
    point: int
    has_text: bool
    group: int | None = None
    load_s: float | None = None
    is_cold: bool = False
    """Whether its first request was the first after loading."""
    facts: Facts | None = None
    peak_memory_bytes: int | None = None
    warmups: list[Sample] = field(default_factory=list)
    repeats: list[Sample] = field(default_factory=list)
    instrumented: list[Sample] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    ended_by: Failure | None = None
    answer: Answer | None = None
    missing: dict[str, str] = field(default_factory=dict)
    _failures_in_a_row: int = 0

    def timed_lists(self) -> list[list[Sample]]:
        """Each gets one request a repeat."""
        return [self.repeats] if "phases" in self.missing else [self.repeats, self.instrumented]

    def succeed(self, samples: list[Sample], sample: Sample) -> None:
        samples.append(sample)
        self._failures_in_a_row = 0

    def fail(self, failure: Failure) -> None:
        if failure.status == "failed":
            self.failures.append(failure.reason)
        self._failures_in_a_row += 1
        if failure.is_final or self._failures_in_a_row >= _MAX_FAILURES_IN_A_ROW:
            self.ended_by = failure

    def warnings(self) -> dict[str, str]:
        """The runtime's own. Those of warm-ups are left out, since no figure rests on them."""
        return {code: text for sample in self.repeats + self.instrumented for code, text in sample.warnings.items()}

    def to_run(self) -> Run:
        facts, is_timed = self.facts, bool(self.repeats and self.instrumented)
        typical = spans.typical(self.instrumented) if is_timed else None
        run: Run = {
            "runtime": self.spec.name,
            "label": self.spec.label,
            "runtime_options": self.spec.written,
            "status": "ok",
            "reason": None,
            "settings": self._settings(),
            "libraries": facts.libraries if facts else {},
            "fused": facts.fused if facts else {},
            "point": self.point,
            "group": self.group,
            "load_s": self.load_s,
            "compile_s": facts.compile_s if facts else None,
            "peak_memory_bytes": self.peak_memory_bytes,
            "lap_s": _core.lap_seconds() if is_timed and self.spec.name == "native" else None,
            "warmups": [_repeat(sample) for sample in self.warmups],
            "repeats": [_repeat(sample) for sample in self.repeats],
            "instrumented": [_repeat(sample) for sample in self.instrumented],
            "failures": self.failures,
            "phases": spans.phases(self.instrumented) if is_timed else None,
            "events": [] if typical is None else spans.events(self.instrumented[typical]),
            "events_repeat": typical,
            "answer": {"text": self.answer.text, "repeat": _repeat(self.answer.sample)} if self.answer else None,
            "missing": dict(self.missing),
        }
        if is_timed and facts and facts.converted:
            run["converted"] = facts.converted
        if not self.repeats:
            if self.ended_by:
                run["status"], run["reason"] = self.ended_by.status, self.ended_by.reason
            elif self.failures:
                run["status"], run["reason"] = "failed", self.failures[-1]
            else:
                run["status"], run["reason"] = "skipped", "Interrupted before a repeat had finished."
        if not is_timed:
            run["missing"].setdefault("phases", run["reason"] or "No instrumented request finished.")
        if not self.is_cold:
            run["missing"]["cold_ttft_s"] = run["reason"] or "The runtime had already served a request."
        if self.spec.is_server:
            run["missing"]["peak_memory_bytes"] = "A server's memory can't be seen from outside."
        return run

    def _settings(self) -> dict[str, Any]:
        asked = asdict(self.workload)
        if self.has_text:  # The workload then has only an upper bound.
            asked["prompt_tokens"] = self.repeats[0].prompt_tokens if self.repeats else None
        facts = self.facts or Facts(None, None, None, None)
        policy = getattr(self.spec.options, "kv", None)
        return {
            **facts.settings,
            **({"kv": policy.label, "kv_options": policy.options} if policy else {}),
            **asked,
            "version": facts.version,
            "device": facts.device,
            "weights": facts.weights,
            "threads_used": facts.threads,
            "kv_type": facts.kv_type,
            "skips_shared_layers": facts.skips_shared_layers,
            "model": facts.model.get("name"),
            **{key: facts.model.get(key) for key in ("architecture", "hidden_size", "random_weights")},
        }
