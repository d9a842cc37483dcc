"""The fields of a `gemma` report."""

import statistics

from typing_extensions import NotRequired, TypedDict

from infer_prof.analysis import floors
from infer_prof.record.schema import Derived, ReportData, Work


class Part(Work):
    name: str
    layer: int | None
    samples: list[float]
    working_set_bytes: int
    threads: int
    seconds: NotRequired[Derived[float]]
    in_cache: NotRequired[Derived[bool | None]]


class KvSharing(TypedDict):
    layers: int
    cache_bytes: int
    """What those layers would hold at the run's full context."""
    seconds: NotRequired[Derived[float]]
    weight_bytes: NotRequired[Derived[int]]


class Candidate(TypedDict):
    id: int
    token: str
    probability: float


class Prediction(TypedDict):
    prompt: str | None
    prompt_tokens: int
    is_stand_in: NotRequired[bool]
    """Whether random tokens stood in for the prompt, for want of a tokenizer."""
    top: list[Candidate] | None
    continuation: str | None
    reason: str | None
    """Why `top` and `continuation` are None."""
    samples: list[float]
    """Seconds for the one pass over the prompt."""
    layer_samples: list[float]
    """The part of each that was spent inside the layers."""
    latency_s: NotRequired[Derived[float]]
    queries_s: NotRequired[Derived[float]]
    layer_mean_s: NotRequired[Derived[float]]


class OllamaInfo(TypedDict):
    reachable: bool
    version: str | None
    tag: str | None
    reason: str | None


class Data(ReportData):
    ollama: OllamaInfo
    # Unless it was interrupted before them
    parts: NotRequired[list[Part]]
    kv_sharing: NotRequired[KvSharing | None]
    prediction: NotRequired[Prediction]


def summarise(data: Data) -> None:
    _parts(data)
    _kv_sharing(data)
    if prediction := data.get("prediction"):
        layers = len(data["model"]["layers"]) if data["model"] else 1
        prediction["latency_s"] = statistics.median(prediction["samples"])
        prediction["queries_s"] = 1 / prediction["latency_s"]
        prediction["layer_mean_s"] = statistics.median(prediction["layer_samples"]) / layers


def _parts(data: Data) -> None:
    machine, parts = data["machine"], data.get("parts", [])
    largest_cache_bytes = max(machine["cache_bytes"].values(), default=None)
    for part in parts:
        part["seconds"] = statistics.median(part["samples"])
        part["in_cache"] = None if largest_cache_bytes is None else part["working_set_bytes"] <= largest_cache_bytes
        ceilings, set_bytes = floors.ceilings_at(machine, machine["threads"]), part["working_set_bytes"]
        # Others use that cache too, so a probe as large as the part may find no room where the part had found some.
        if ceilings and part["in_cache"]:
            set_bytes = min(set_bytes, ceilings.get("resident_set_bytes", set_bytes))
        floors.set_floor(part, part["seconds"], floors.Limits.of(ceilings, set_bytes))


def _kv_sharing(data: Data) -> None:
    sharing, model = data.get("kv_sharing"), data["model"]
    part = next((part for part in data.get("parts", []) if part["name"] == "kv_sharing"), None)
    if not (sharing and model and part):
        return
    # The part is timed on one layer's shapes, and its work grows with the width of the keys and values.
    widths = [layer["kv_heads"] * layer["head_dim"] for layer in model["layers"]]
    shared = [width for width, layer in zip(widths, model["layers"], strict=True) if layer["kv_source"] is not None]
    scale = sum(shared) / widths[part["layer"] or 0]
    sharing["weight_bytes"] = round(scale * ((part["bytes"] or 0) - (part["activation_bytes"] or 0)))
    sharing["seconds"] = scale * part["seconds"]
    # Alone, those weights may sit in a cache. In a real pass they would come from wherever the others do.
    run = data["runs"][0]
    for phase in (run["phases"] or {}).values():
        if limits := floors.Limits.of(floors.ceilings_for(data["machine"], run), phase["working_set_bytes"]):
            sharing["seconds"] = max(sharing["seconds"], sharing["weight_bytes"] / limits.stream_bytes_s)
