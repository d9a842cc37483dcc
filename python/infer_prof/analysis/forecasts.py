"""Predicts the time of a pass after one change, from the spans and ceilings of a report."""

from infer_prof.analysis import breakdown, floors
from infer_prof.record.schema import Ceilings, Finding, Forecast, ModelInfo, Phase, Run, Span

# Integer kernels also apply scales, so they reach less of their peak than float kernels do of theirs.
_REACH = {"int8": 0.77, "int6": 0.6}


def of(before_s: float, after_s: float, *, is_limit: bool = False) -> Forecast:
    return {"before_s": before_s, "after_s": after_s, "speedup": before_s / after_s, "is_limit": is_limit}


def finding(
    code: str, run: int, phase: str, message: str, command: str, forecast: Forecast | None, loss: str | None = None
) -> Finding:
    return Finding(
        code=code,
        run=run,
        phase=phase,
        message=message,
        at_stake_s=forecast["before_s"] - forecast["after_s"] if forecast else None,
        prediction=forecast,
        side_effect=None,
        loss=loss,
        command=command,
    )


def _stored_bytes(span: Span) -> int:
    return (span["bytes"] or 0) - (span["activation_bytes"] or 0)


def converted_bytes(run: Run, file_type: str) -> dict[tuple[int | None, str], tuple[int, float, str]]:
    """(layer, component) -> the bytes that a decode step reads, those it would read, and the number format."""
    planned = {(each["layer"], each["component"]): each for each in run.get("converted", {}).get(file_type, [])}
    decode = (run["phases"] or {}).get("decode")
    return {
        key: (_stored_bytes(span), planned[key]["bytes"], planned[key]["kind"])
        for span in (decode["spans"] if decode else [])
        if (key := (span["layer"], span["component"])) in planned and _stored_bytes(span)
    }


def with_weights(run: Run, name: str, file_type: str, ceilings: Ceilings) -> float | None:
    """A product's time scales as its reading plus its arithmetic, at the share of the peak that prefill reached."""
    phases, converted = run["phases"] or {}, converted_bytes(run, file_type)
    peaks = {kind: peak * _REACH.get(kind, 1.0) for kind, peak in floors.peaks(ceilings).items()}
    if not (converted and phases[name]["floor_s"] and {kind for _, _, kind in converted.values()} <= peaks.keys()):
        return None
    read_bytes_s = floors.read_bytes_s(ceilings, phases[name]["working_set_bytes"] or 0)

    def products(phase: Phase) -> list[Span]:
        return [span for span in phase["spans"] if (span["layer"], span["component"]) in converted]

    def at_peak_s(span: Span) -> float:
        return sum(flops / peaks[kind] for kind, flops in span["flops_by_kind"].items())

    computing = [span for span in products(phases["prefill"]) if span["bound"] == "compute"]
    computing_s = sum(span["seconds"] - _stored_bytes(span) / read_bytes_s for span in computing)
    slowness = max(computing_s / sum(map(at_peak_s, computing)), 1.0) if computing else 1.0

    total_s = phases[name]["seconds"]
    for span in products(phases[name]):
        old_bytes, new_bytes, kind = converted[span["layer"], span["component"]]
        # AMX widens quantised weights for a prompt, so they are no faster there than bf16.
        if name == "prefill" and run["settings"].get("isa") == "amx" and span["component"] != "lm_head":
            kind = "bf16"
        read_s = _stored_bytes(span) / read_bytes_s
        old_s = read_s + slowness * at_peak_s(span)
        new_s = read_s * new_bytes / old_bytes + slowness * (span["flops"] or 0) / peaks[kind]
        total_s += span["seconds"] * (new_s / old_s - 1)
    return total_s


def with_threads(phase: Phase, ceilings: Ceilings, thread_ratio: float) -> float:
    """The products keep their efficiency under the other thread count's ceilings. Attention is split by heads."""
    limits, total_s = floors.Limits.of(ceilings, phase["working_set_bytes"]), 0.0
    for span in phase["spans"]:
        scale = 1.0
        if span["component"] in breakdown.PRODUCTS and span["floor_s"]:
            moved = span.copy()
            floors.set_floor(moved, span["seconds"], limits)
            scale = max((moved["floor_s"] or span["floor_s"]) / span["floor_s"], 1 / thread_ratio)
        elif span["component"] == "attention":
            scale = 1 / thread_ratio
        total_s += span["seconds"] * scale
    return total_s


def with_context(decode: Phase, model: ModelInfo | None, tokens: float, new_tokens: float) -> float:
    """Each layer's attention scales with the entries that it reads, which a sliding window caps."""
    layers, total_s = model["layers"] if model else [], decode["seconds"]
    for span in decode["spans"]:
        if span["component"] == "attention":
            index = span["layer"]
            window = (layers[index]["window"] if index is not None and index < len(layers) else None) or tokens
            total_s -= span["seconds"] * (1 - min(new_tokens, window) / min(tokens, window))
    return total_s
