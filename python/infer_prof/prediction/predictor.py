"""Makes the predictions of one report, each with the prices that its runtime and device have."""

import importlib.util
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial

from infer_prof.analysis import floors
from infer_prof.measure import ceilings
from infer_prof.measure.flags import Progress
from infer_prof.prediction import devices
from infer_prof.prediction.calibration import Calibration
from infer_prof.prediction.case import Case, rate
from infer_prof.prediction.devices import Device
from infer_prof.prediction.prices import Calibrated, Prices, Published
from infer_prof.prediction.work import FLOATS, Work
from infer_prof.record.predictions import DOES_NOT_FIT, SpeedPrediction
from infer_prof.record.schema import PHASES, Machine
from infer_prof.runtimes import registry
from infer_prof.runtimes.protocol import RuntimeSpec, Workload

_MODULES = {"llama.cpp": "llama_cpp", "ollama": "llama_cpp", "openai": "llama_cpp", "torch": "torch"}
_NO_PEAK = "Prefill needs the device's peak. Give tflop_s, and for a CPU have the runtime installed here."


class NoBasis(Exception):
    """Nothing tells this runtime's speed on this device."""


@dataclass
class Predictor:
    machine: Machine
    """The report's own, which gets ceilings if any prediction needs them."""
    threads_given: bool
    progress: Progress
    recalibrates: bool = False

    def __post_init__(self) -> None:
        self._calibrations: dict[str, Calibration] = {}
        self._here = devices.here()

    @cached_property
    def here(self) -> Device:
        threads = self.machine["threads"]
        if floors.ceilings_at(self.machine, threads) is None:
            ceilings.probe(self.machine, threads, (), self.progress)
        return replace(self._here, ceilings=floors.ceilings_at(self.machine, threads))

    def prices(self, work: Work, workload: Workload, device: Device) -> Prices:
        """Ollama and other servers are taken to be llama.cpp."""
        name, is_installed = work.name, work.name == "native" or importlib.util.find_spec(_MODULES[work.name])
        is_ggml = name not in ("native", "torch")
        if is_ggml and not (
            is_installed and device.kind == "cpu" and (device.is_here or device.ceilings or device.tflop_s)
        ):
            return Published.of(self.here if device.is_here else device)
        if device.kind != "cpu":
            raise NoBasis(f"{name} is predicted on CPUs only. Use -r llama.cpp for {device.name}.")
        if not is_installed:
            raise NoBasis("torch is calibrated here, and is not installed: pip install 'infer-prof[torch]'.")
        if name == "torch" and (work.weight_type.upper() not in FLOATS or len(work.plan.weight_types) > 1):
            raise NoBasis("torch runs weights as floats. Give --weights bf16, f16 or f32.")
        if name == "torch" and work.policy and work.policy.name != "none":
            raise NoBasis("torch unpacks a compressed cache at every step, which is not priced. Measure it with bench.")
        here = self.here
        assert here.ceilings
        groups = [op.group for op in (*work.decode(workload), *work.prefill(replace(workload, prompt_tokens=1)))]
        float_type = work.weight_type.upper() if name == "torch" else "F16"
        found = self._calibration(work.runtime).prices(groups, float_type, work.spec.hidden_size)
        return Calibrated(found, here.ceilings, here if device.is_here else device)

    def _calibration(self, runtime: RuntimeSpec) -> Calibration:
        if runtime.is_server:
            runtime = registry.parse("llama.cpp")
        on_cpu = {"llama.cpp": {"gpu_layers": "0"}, "torch": {"device": "cpu"}}.get(runtime.name, {})
        runtime = replace(runtime, written=(runtime.written or {}) | on_cpu)
        settings = self.machine, self.machine["threads"], self.threads_given, self.progress, self.recalibrates
        fresh = Calibration(runtime, *settings)
        return self._calibrations.setdefault(fresh.name, fresh)

    def predict(self, work: Work, workload: Workload, device: Device, *, with_curve: bool = True) -> SpeedPrediction:
        try:
            own, why = self.prices(work, workload, device), None
        except NoBasis as error:
            own, why = None, str(error)
        if own and device.is_here and self.here.ceilings:
            ceilings.add_working_set(self.here.ceilings, work.plan.weight_bytes)
        case = Case(lambda: self.here, partial(self.prices, work, Workload(1, 2, 0, 1, 1)), work, device, own)
        fits, shares = case.fits(workload), case.gpu_shares(workload)
        prediction: SpeedPrediction = {
            "device": device.name,
            "device_title": device.title,
            "runtime": work.runtime.label,
            "weights": work.weight_type,
            "settings": asdict(workload)
            | {"model": work.source.argument, "threads": workload.threads if device.is_here else None},
            "basis": case.prices.basis if case.prices else None,
            "fits": fits,
            "capacity_bytes": device.capacity_bytes,
            "max_context": None if fits is None else case.longest_context(workload),
            "memory_bytes": case.memory(workload),
            "gpu_share": None if fits is not False or shares is None else case.weight_share(shares),
            "prefill_tok_s": None,
            "decode_tok_s": None,
            "phases": {},
            "curve": [],
            "notes": list(case.notes(workload)),
            "missing": {},
        }
        if fits is None:
            example = replace(device, given=device.given | {"memory_gb": "32"}).name
            reason = f"The device's memory is not known. Add it, as in {example}."
            prediction["missing"] |= dict.fromkeys(("fits", "max_context"), reason)
        why = why or (DOES_NOT_FIT if shares is None else None)
        for name in PHASES:
            if phase := None if why else case.phase(name, workload):
                prediction["phases"][name] = phase
                prediction[f"{name}_tok_s"] = rate(name, phase, workload)  # type: ignore[literal-required]
            else:
                prediction["missing"][f"{name}_tok_s"] = why or _NO_PEAK
        prediction["curve"] = list(case.curve(workload)) if with_curve and not why else []
        return prediction
