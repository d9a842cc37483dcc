"""A phase's spans, summed by component or by layer."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from infer_prof.reports.schema import ModelInfo, Phase, Span

PRODUCTS = frozenset(("qkv_proj", "o_proj", "ffn_gate_up", "ffn_down", "ple", "lm_head"))
"""The components that multiply by weights."""


def _known_sum(values: Iterable[float | None]) -> float | None:
    """None unless every value is known."""
    listed = list(values)
    return None if None in listed else sum(value for value in listed if value is not None)


def floor_of(spans: Sequence[Span]) -> float | None:
    """None if any span does work that has no floor."""
    return _known_sum(span["floor_s"] for span in spans if span["flops"] != 0 or span["bytes"] != 0) or None


def samples_of(spans: Sequence[Span], phase: Phase) -> list[float]:
    """Their time together, in each repeat."""
    return [sum(span["samples"][repeat] for span in spans) for repeat in range(len(phase["samples"]))]


def totals(spans: Sequence[Span], phase: Phase) -> dict[str, Any]:
    seconds = sum(span["seconds"] for span in spans)
    flops, moved_bytes = _known_sum(span["flops"] for span in spans), _known_sum(span["bytes"] for span in spans)
    floor_s = floor_of(spans)
    floors_s: dict[str, float] = defaultdict(float)
    for span in spans:
        if span["bound"] and span["floor_s"]:
            floors_s[span["bound"]] += span["floor_s"]
    return {
        "seconds": seconds,
        "share": seconds / phase["seconds"],
        "flops": flops,
        "bytes": moved_bytes,
        "gflop_s": flops / seconds / 1e9 if flops and seconds else None,
        "gb_s": moved_bytes / seconds / 1e9 if moved_bytes and seconds else None,
        "floor_s": floor_s,
        "bound": Counter(floors_s).most_common(1)[0][0] if floor_s else None,
        "efficiency": floor_s / seconds if floor_s and seconds else None,
    }


def by_component(phase: Phase, fused: dict[str, str]) -> list[dict[str, Any]]:
    """The slowest first. `fused` lists the other components that are timed in a row."""
    groups: dict[str, list[Span]] = defaultdict(list)
    for span in phase["spans"]:
        groups[span["component"]].append(span)
    rows = [
        {"component": name, **totals(spans, phase), "fused": [inner for inner in fused if fused[inner] == name]}
        for name, spans in groups.items()
    ]
    return sorted(rows, key=lambda row: -row["seconds"])


def by_layer(phase: Phase, model: ModelInfo | None) -> list[dict[str, Any]]:
    groups: dict[int, list[Span]] = defaultdict(list)
    for span in phase["spans"]:
        if span["layer"] is not None:
            groups[span["layer"]].append(span)
    layers = model["layers"] if model else []
    return [
        {
            "layer": index,
            "attention": layers[index]["attention"] if index < len(layers) else None,
            "kv_source": layers[index]["kv_source"] if index < len(layers) else None,
            **totals(groups[index], phase),
        }
        for index in sorted(groups)
    ]
