"""Predicts every mix of device, runtime and weight type, and with `check` measures those of this machine."""

import itertools
from dataclasses import asdict
from typing import Any

from infer_prof import host, options
from infer_prof.analysis import metrics
from infer_prof.commands import kinds
from infer_prof.commands.predict import Predict
from infer_prof.commands.predict.section import Data
from infer_prof.context import default_prompt_tokens
from infer_prof.errors import InferProfError
from infer_prof.measure import loading, plan, recording, timing, warnings
from infer_prof.measure.flags import Progress
from infer_prof.measure.settings import Settings
from infer_prof.models import describe
from infer_prof.prediction import devices
from infer_prof.prediction.predictor import Predictor
from infer_prof.prediction.work import Work, weights_of
from infer_prof.record.predictions import DOES_NOT_FIT, SpeedPrediction
from infer_prof.runtimes import policies, registry
from infer_prof.runtimes.protocol import RuntimeSpec, Workload
from infer_prof.runtimes.refusals import require_room

_MAX_PREDICTIONS = 256
_CHECK_REPEAT = 3


def run(asked: Predict, progress: Progress) -> Data:
    source, threads = loading.source_of(asked.model), asked.threads or host.default_threads()
    places = [devices.parse(each, kinds.load) for each in options.listed(asked.devices)] or [devices.here()]
    if asked.check and not any(device.is_here for device in places):
        raise InferProfError('--check runs the model on this machine. Add --device "this machine", or leave it out.')
    cases = [
        (device, spec, weights)
        for device in places
        for spec, weights in itertools.product(_specs(asked, device), options.listed(asked.weights) or [None])
    ]
    if len(cases) > _MAX_PREDICTIONS:
        raise InferProfError(
            f"That makes {len(cases)} predictions, and the limit is {_MAX_PREDICTIONS}. Ask for fewer."
        )
    limit = source.spec.context_length
    prompt_tokens = asked.prompt_tokens or default_prompt_tokens(limit, asked.depth, asked.new_tokens)
    workload = Workload(prompt_tokens, asked.new_tokens, asked.depth, asked.batch, threads)
    require_room(limit, workload, prompt_tokens)

    data: Data = recording.begin(
        "predict", {"model": source.argument, "check": asked.check, **asdict(workload)}, threads
    )
    data["model"], data["predictions"] = describe(source, random_weights=False), []
    predictor = Predictor(data["machine"], asked.threads is not None, progress, asked.recalibrate)
    with recording.keeping_finished(data, lambda: data["predictions"]):
        for device, spec, weights in cases:
            own = loading.source_of(name) if (name := _own_model(spec)) else source
            work = Work(own, spec, weights_of(spec) or weights)
            data["predictions"].append(prediction := predictor.predict(work, workload, device))
            if asked.check and device.is_here:
                _check(prediction, work, workload, asked, progress)
    if data["machine"]["ceilings"]:
        warnings.of_threads(data, [threads])
    return data


def _own_model(spec: RuntimeSpec) -> str | None:
    name: str | None = getattr(spec.options, "model", None)
    return name and (f"ollama:{name.removeprefix('ollama:')}" if spec.is_server else name)


def _specs(asked: Predict, device: devices.Device) -> list[RuntimeSpec]:
    specs = plan.specs_of(asked.runtimes) or [registry.parse("native" if device.kind == "cpu" else "llama.cpp")]
    if any(spec.name == "openai" for spec in specs):
        raise InferProfError("openai is an interface, which says nothing of speed. Use -r llama.cpp for llama-server.")
    for spec in specs:
        placed = getattr(spec.options, "gpu_layers", None), getattr(spec.options, "device", None)
        usual = (None, -1, 0, "cpu") if device.kind == "cpu" else (None, -1)
        if any(each not in usual for each in placed):
            raise InferProfError(
                f"predict puts as much of the model on {device.name} as fits, so it can't follow {spec.label}. "
                "Leave out gpu_layers and device, and name the device with --device."
            )
    return policies.with_policies(specs, asked.kv)


def _check(prediction: SpeedPrediction, work: Work, workload: Workload, asked: Predict, progress: Progress) -> None:
    """Each runs alone, as it was calibrated. A GGUF that is on this machine brings its own weights."""
    prediction["measured"], is_random = None, work.source.format != "gguf" or not work.source.weights_cached()
    if not prediction["fits"] or (is_random and work.name not in ("native", "torch")):
        reason = f"To be checked, {work.name} needs the GGUF on this machine." if prediction["fits"] else DOES_NOT_FIT
        prediction["missing"]["measured"] = reason
        return
    sizes: dict[str, Any] = asdict(workload) | {"threads": asked.threads, "repeat": _CHECK_REPEAT}
    settings = Settings(work.source.argument, weights=work.weights, random_weights=is_random, **sizes)
    (done,) = timing.runs_of(settings, [work.runtime], progress)
    if not done["repeats"]:
        prediction["missing"]["measured"] = done["reason"] or ""
        return
    samples, peak_bytes = metrics.samples_of(done["repeats"], workload.batch), done["peak_memory_bytes"]
    tables = sum(held for _, _, held in work.plan.tables) if is_random and work.name == "native" else 0
    prediction["measured"] = {
        "prefill_tok_s": samples["prefill_tok_s"],
        "decode_tok_s": samples["decode_tok_s"],
        "peak_memory_bytes": peak_bytes and peak_bytes - tables,
    }
