"""A server shows no components, so its findings come from its rates beside their prediction and their floor."""

from collections.abc import Iterator
from typing import Any, cast

from infer_prof.analysis import forecasts, retest
from infer_prof.analysis.metrics import PHASE_METRICS
from infer_prof.pages.text import duration, percent
from infer_prof.record.predictions import Diagnosis, SpeedPrediction
from infer_prof.record.schema import Finding, ReportData


def of(data: ReportData) -> Iterator[Finding]:
    """For the last workload of each server."""
    diagnoses: list[Diagnosis] = cast(Any, data).get("diagnoses", [])
    for diagnosis in {data["runs"][each["run"]]["label"]: each for each in diagnoses}.values():
        if predicted := diagnosis["predicted"]:
            for name in predicted["phases"]:
                yield from _of_phase(data, diagnosis, predicted, name)


def _of_phase(data: ReportData, diagnosis: Diagnosis, predicted: SpeedPrediction, name: str) -> Iterator[Finding]:
    run, phase, device = data["runs"][diagnosis["run"]], predicted["phases"][name], predicted["device"]
    if (metric := run["metrics"][PHASE_METRICS[name]]) is None:
        return
    before_s, expected, floor_s = metric["median"], phase["seconds"], phase["floor_s"]
    runtime, title = retest.runtime_of(run), f"{name.capitalize()} takes {duration(metric['median'])}"
    again = retest.line("profile", data, run, [runtime])

    def finding(code: str, message: str, after_s: float | None, command: str, loss: str | None = None) -> Finding:
        forecast = forecasts.of(before_s, after_s, is_limit=code == "bound") if after_s else None
        return forecasts.finding(code, diagnosis["run"], name, message, command, forecast, loss)

    if floor_s and before_s < floor_s:
        cause = "So the server runs on another device, drafts, or has smaller weights than MODEL. Name its device:"
        message = f"{title}, under the floor of {duration(floor_s)} on {device}. {cause}"
        yield finding("device", message, None, f"{again} --device DEVICE")
        return
    if before_s > (expected["high"] or before_s):
        gap = f"{title}, where llama.cpp is predicted to take {duration(expected['value'])} on {device}."
        if name == "prefill" and run["settings"]["skips_shared_layers"] is False:
            cause = "This Ollama runs the KV-shared layers for every prompt token, which llama.cpp skips."
            yield finding("server", f"{gap} {cause} Upgrade it, and measure again:", expected["value"], again)
        else:
            cause = "Its threads, batch size or GPU layers may be off."
            cause = "Part of the model is on the CPU." if run["settings"]["device"] == "cpu+gpu" else cause
            tune = retest.line("tune", data, run, [runtime if run["runtime"] == "ollama" else "llama.cpp"])
            yield finding("server", f"{gap} {cause} Search for better settings:", expected["value"], tune)
    if name == "decode" and (smaller := diagnosis["smaller"]) and name in smaller["phases"]:
        ratio = smaller["phases"][name]["seconds"]["value"] / expected["value"]
        where = retest.where_to_get(smaller["settings"]["model"], True, smaller["weights"])
        message = f"Use {smaller['weights']} weights. {where} Predicted: decode {1 / ratio:.2f}× as fast."
        message += " It changes the output, and this measures how much:"
        flags = "--weights", f"q8_0,{smaller['weights']}", "--quality"
        command = retest.of_model("bench", data, run, *flags, model=smaller["settings"]["model"])
        yield finding("weights", message, before_s * ratio, command, "coarse rounding")
    if floor_s:
        reach = f"{title}, and reaches {percent(floor_s / before_s, 0)} of peak on {device}."
        message = f"{reach} The native engine shows the components on this machine's CPU:"
        command = retest.of_model("profile", data, run, model=predicted["settings"]["model"])
        yield finding("bound", message, floor_s, command)
