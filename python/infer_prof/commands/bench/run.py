"""Measures for `bench`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from infer_prof import options
from infer_prof.commands.bench import Bench, quality
from infer_prof.errors import InferProfError
from infer_prof.measure import flags, plan, recording, timing
from infer_prof.measure.flags import Progress
from infer_prof.record.schema import ReportData
from infer_prof.runtimes import policies, registry
from infer_prof.runtimes.protocol import RuntimeSpec
from infer_prof.runtimes.torch.matrix import matrix


def run(asked: Bench, progress: Progress) -> ReportData:
    specs = plan.specs_of(asked.runtimes)
    if asked.torch_matrix:
        specs = _with_matrix(specs, [] if asked.torch_matrix is True else options.listed(asked.torch_matrix))
    models, types = options.listed(asked.model), options.listed(asked.weights)
    if len(models) > 1:
        specs = _each_with(specs, "model", [flags.path("MODEL", model) for model in models])
    if len(types) > 1:
        specs = _each_with(specs, "weights", types)
    one: Any = {"model": next(iter(models), None), "weights": types[0] if len(types) == 1 else None}
    planned = plan.make(replace(asked, **one), specs)
    spans = quality.spans_of(planned) if asked.quality else []
    data = timing.measure("bench", planned, progress)
    if asked.quality and data["status"] == "ok":
        with recording.keeping_finished(data, lambda: True):
            quality.add(data, planned, spans, progress)
    return data


def _each_with(specs: list[RuntimeSpec], key: str, values: list[str]) -> list[RuntimeSpec]:
    """Each runtime with each value of an option, apart from those that have their own, or no such option."""
    result = []
    for spec in specs or [registry.parse("native")]:
        written = spec.written
        own = "dtype" if (spec.name, key) == ("torch", "weights") else key
        if written is None or own in written or not hasattr(spec.options, own):
            result.append(spec)
            continue
        taken = [value for value in values if own != "dtype" or value in ("f32", "f16", "bf16")]
        names = (value.removeprefix("ollama:") if spec.is_server else value for value in taken)
        result += [policies.with_option(spec, own, name) for name in names] or [spec]
    return result


def _with_matrix(specs: list[RuntimeSpec], filters: Sequence[str]) -> list[RuntimeSpec]:
    base = next((index for index, spec in enumerate(specs) if spec.name == "torch"), None)
    if base is None:
        return specs + matrix(filters, None)
    if specs[base].options.kv:
        raise InferProfError("The torch matrix takes its KV policy from --kv, not from the runtime's kv option.")
    return specs[:base] + matrix(filters, specs[base]) + specs[base + 1 :]
