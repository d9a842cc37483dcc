"""Measures for `profile`."""

from dataclasses import replace
from typing import cast
from urllib.parse import urlsplit

from infer_prof import files
from infer_prof.commands import kinds
from infer_prof.commands.profile import Profile
from infer_prof.commands.profile.section import Data
from infer_prof.errors import InferProfError
from infer_prof.measure import plan, recording, timing
from infer_prof.measure.flags import Progress
from infer_prof.models import Source, resolve
from infer_prof.prediction import devices
from infer_prof.prediction.predictor import Predictor
from infer_prof.prediction.work import Work
from infer_prof.record.predictions import Diagnosis
from infer_prof.record.schema import Run
from infer_prof.runtimes.protocol import RuntimeSpec, Workload
from infer_prof.runtimes.servers.endpoint import is_loopback

_SMALLER, _LEAST_SAVING = "q4_k_m", 1.3


def run(asked: Profile, progress: Progress) -> Data:
    planned = plan.make(asked, plan.specs_of(asked.runtimes))
    servers = {spec.label: spec for spec in planned.specs if spec.is_server}
    device = None if asked.device is None else devices.parse(asked.device, kinds.load)
    if device and not servers:
        raise InferProfError("--device says what a server runs on. Add -r ollama or -r openai, or use predict.")
    data = cast(Data, timing.measure("profile", planned, progress))
    predictor = Predictor(data["machine"], planned.setup.threads_given, progress)
    with recording.keeping_finished(data, lambda: True):
        for index, done in enumerate(data["runs"] if data["status"] == "ok" else []):
            if done["status"] == "ok" and done["label"] in servers:
                diagnosis = Diagnosis(run=index, predicted=None, smaller=None, reason=None)
                try:
                    _diagnose(diagnosis, done, servers[done["label"]], planned.setup.model, device, predictor)
                except InferProfError as error:
                    diagnosis["reason"] = str(error)
                data.setdefault("diagnoses", []).append(diagnosis)
    return data


def _source(model: str | None, done: Run) -> Source:
    """A bare name is only the server's own, and is not sent to the hub."""
    is_file = model and files.is_there(files.expanded(model))
    if model and done["runtime"] == "ollama" and not is_file and "model" not in (done.get("runtime_options") or {}):
        return resolve(done["settings"]["model"])
    if model and (is_file or "/" in model or model.startswith("ollama:")):
        return resolve(model)
    raise InferProfError("Give MODEL: the GGUF, the folder or the hub id of what it serves.")


def _diagnose(
    diagnosis: Diagnosis,
    done: Run,
    spec: RuntimeSpec,
    model: str | None,
    device: devices.Device | None,
    predictor: Predictor,
) -> None:
    settings, source = done["settings"], _source(model, done)
    is_local = is_loopback(urlsplit(settings["url"]).hostname or "")
    if device is None and not (is_local and settings["device"] in ("cpu", None)):
        raise InferProfError("It does not run on this machine's CPU. Name its device with --device.")
    repeat = done["repeats"][len(done["repeats"]) // 2]
    workload = Workload(max(repeat["prompt_tokens"], 1), repeat["new_tokens"], 0, 1, predictor.machine["threads"])
    if device is None or device.is_here:  # The server may hold the memory that it is judged by.
        device = replace(devices.here(), capacity_bytes=predictor.machine["memory_bytes"])
    work = Work(source, spec, None)
    diagnosis["predicted"] = predictor.predict(work, workload, device, with_curve=False)
    if (smaller := work.converted(_SMALLER)).plan.weight_bytes * _LEAST_SAVING < work.plan.weight_bytes:
        diagnosis["smaller"] = predictor.predict(smaller, workload, device, with_curve=False)
