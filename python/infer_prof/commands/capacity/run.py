"""Measures for `capacity`. Servers take turns, a level at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

from infer_prof import defaults, host, options
from infer_prof.analysis import floors
from infer_prof.commands import kinds
from infer_prof.commands.capacity import MAX_LEVELS, MAX_USERS, Capacity, doubts, figures, lengths, limit, limits
from infer_prof.commands.capacity.prompts_file import read_prompts
from infer_prof.commands.capacity.schema import Data, LoadedServer
from infer_prof.commands.capacity.section import levels_of
from infer_prof.commands.capacity.subject import Subject
from infer_prof.commands.capacity.traffic import Traffic
from infer_prof.errors import InferProfError
from infer_prof.measure import ceilings, flags, plan, recording
from infer_prof.measure.flags import Progress
from infer_prof.pages.text import counted
from infer_prof.prediction import devices
from infer_prof.record import privacy
from infer_prof.runtimes import registry
from infer_prof.runtimes.protocol import RunFailed, RuntimeSpec, Setup, Unavailable
from infer_prof.runtimes.servers.server import ServerRuntime

_SEARCH_LEVELS = 20
# A chunk is two values of a report, which may hold 20 million.
_READS_A_LEVEL, _READS_A_REPORT = 500_000, 7_000_000


def run(asked: Capacity, progress: Progress) -> Data:
    specs, loads, traffic = _specs(asked), _loads(asked), _traffic(asked)
    device = None if asked.device is None else devices.parse(asked.device, kinds.load)
    model = None if asked.model is None else flags.path("MODEL", asked.model)
    setup = Setup(model, asked.threads or host.default_threads(), threads_given=asked.threads is not None)
    settings = {
        "model": model,
        "runtimes": [spec.label for spec in specs],
        "is_search": not loads,
        "slo": limits("", asked.slo),
        "seconds": asked.seconds,
        "prompt_tokens": None if traffic.texts else traffic.prompt_tokens,
        "new_tokens": traffic.new_tokens,
        "prompts": len(traffic.texts) or None,
        "prompts_sha256": privacy.digest(traffic.texts) if traffic.texts else None,
        "shared_prefix": asked.shared_prefix,
        "threads": asked.threads,
        "device": device and device.name,
        "seed": asked.seed,
    }
    data: Data = recording.begin("capacity", settings, host.default_threads()) | {"servers": [], "levels": []}
    with recording.keeping_finished(data, lambda: data["levels"]), ExitStack() as stack:
        subjects = []
        for spec in specs:
            progress(f"Timing {spec.label} without load")
            data["servers"].append(record := _blank(spec))
            with _noting_failure(record):
                runtime = stack.enter_context(closing(spec.runtime_type(spec.options, setup)))
                assert isinstance(runtime, ServerRuntime)
                subjects.append(Subject(runtime, traffic, record))
                subjects[-1].start(asked.shared_prefix)
        _measure(data, subjects, loads, progress)
        for subject in subjects:
            _explain(data, subject, device, progress)
    if data["status"] == "ok" and not any(level["requests"] > level["errors"] for level in data["levels"]):
        data["status"] = "failed"
    if names := dict.fromkeys(server["model"] for server in data["servers"] if server["model"]):
        data["model"] = recording.served_model(name=", ".join(names))
    doubts.add(data)
    return data


def _specs(asked: Capacity) -> list[RuntimeSpec]:
    given = options.listed(asked.runtimes) or ["ollama"] * str(asked.model).startswith("ollama:")
    specs = [registry.parse(str(each)) for each in given]
    if not specs or not all(spec.is_server for spec in specs):
        raise InferProfError("capacity loads a server. Name one, with -r ollama:model=TAG or -r openai:url=URL.")
    for place, spec in enumerate(specs):
        if getattr(spec.options, "ids", None):
            raise InferProfError("capacity sends its prompts as text. Leave out the option ids.")
        if spec.name == "openai":
            specs[place] = replace(spec, options=replace(spec.options, ids=False))
    # Levels name their server by its label, as the report will hold it.
    return plan.labelled([replace(spec, label=privacy.scrub({"label": spec.label})["label"]) for spec in specs])


def _loads(asked: Capacity) -> list[tuple[int | None, float | None]]:
    """Empty for a search."""
    users, rates = (sorted(set(options.listed(each))) for each in (asked.users, asked.rate))
    if users and rates:
        raise InferProfError("Both --users and --rate are given. Give one of them, or neither for a search.")
    if len(users + rates) > MAX_LEVELS:
        raise InferProfError(f"There are {len(users + rates)} levels, and the limit is {MAX_LEVELS}. Give fewer.")
    if rates and rates[0] * asked.seconds < 1:
        raise InferProfError(f"--rate {rates[0]:g} gives no request in {asked.seconds:g} s. Raise it, or --seconds.")
    return [*((each, None) for each in users), *((None, each) for each in rates)]


def _traffic(asked: Capacity) -> Traffic:
    if asked.prompts is not None and asked.prompt_tokens is not None:
        raise InferProfError("Both --prompts and a number of prompt tokens (-p) are given. Give one of them.")
    texts = [] if asked.prompts is None else read_prompts(Path(asked.prompts))
    prompt_tokens = lengths("", asked.prompt_tokens or defaults.PROMPT_TOKENS)
    return Traffic(prompt_tokens, lengths("", asked.new_tokens), texts, seed=asked.seed)


def _blank(spec: RuntimeSpec) -> LoadedServer:
    return {
        "runtime": spec.label,
        "kind": spec.name,
        "model": None,
        "version": None,
        "settings": {},
        "error": None,
        "alone": [],
        "burst": [],
        "burst_tokens": 0,
        "weight_bytes": None,
        "bandwidth_gb_s": None,
    }


@contextmanager
def _noting_failure(record: LoadedServer) -> Iterator[None]:
    """It ends that server's part, and keeps its levels."""
    try:
        yield
    except (RunFailed, Unavailable) as error:
        record["error"] = str(error)


def _measure(
    data: Data, subjects: list[Subject], loads: list[tuple[int | None, float | None]], progress: Progress
) -> None:
    settings, turns = data["settings"], len(loads) or _SEARCH_LEVELS
    most_reads = min(_READS_A_LEVEL, _READS_A_REPORT // (turns * len(data["servers"])))
    for turn in range(turns):
        for subject in subjects:
            record = subject.record
            users, rate = loads[turn] if loads else (limit.next_users(levels_of(data, record["runtime"])), None)
            if record["error"] is None and (users or rate):
                progress(
                    f"Level {turn + 1} of {record['runtime']}: {counted(users, 'user') if users else f'{rate:g}/s'}"
                )
                with _noting_failure(record):
                    level = subject.level(users, rate, settings["seconds"], most_reads)
                    figures.summarise(level, settings["slo"], record["alone"])
                    data["levels"].append(level)
                    subject.settle()


def _explain(data: Data, subject: Subject, device: devices.Device | None, progress: Progress) -> None:
    """Measures what only the reason needs: the slots, and the bandwidth that decode is held against."""
    record, levels = subject.record, levels_of(data, subject.record["runtime"])
    if record["error"] or not levels:
        return
    asked, served = max(each["most_in_flight"] for each in levels), max(each["most_decoding"] for each in levels)
    if asked > served > 0:
        progress(f"Counting the slots of {record['runtime']}")
        with _noting_failure(record):
            subject.count_slots(served + 1, min(asked, MAX_USERS))
    is_here = subject.runtime.endpoint.is_local and record["settings"]["device"] in ("cpu", None)
    machine, probed = data["machine"], device and device.ceilings
    if limit.of(record, levels, data["settings"]["slo"])["cause"] == "decode":
        record["weight_bytes"] = subject.runtime.weight_bytes()
    if record["weight_bytes"]:
        if device.is_here if device else is_here:
            ceilings.probe(machine, machine["threads"], [], progress)
            probed = floors.ceilings_at(machine, machine["threads"])
        nominal = device.bandwidth_gb_s if device else None
        record["bandwidth_gb_s"] = floors.memory_bytes_s(probed) / 1e9 if probed else nominal
