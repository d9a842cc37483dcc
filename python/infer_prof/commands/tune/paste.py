"""Settings, as the user's own tool takes them."""

from collections.abc import Iterable

from infer_prof import files
from infer_prof.analysis import retest
from infer_prof.models import Source
from infer_prof.models.hub_gguf import HubGguf
from infer_prof.record import privacy
from infer_prof.runtimes.protocol import Facts, RuntimeSpec, Setup, Workload


def _shell(words: Iterable[object]) -> str:
    """Scrubbed before it is quoted, so that the shell fills in what was taken out."""
    return retest.joined(privacy.scrub([str(word) for word in words]))


def lines(spec: RuntimeSpec, setup: Setup, workload: Workload, facts: Facts, source: Source | None) -> list[str]:
    """The line, or the Modelfile, that gives these settings."""
    own, name = spec.options, spec.name
    model = getattr(own, "model", None) or setup.model or "MODEL"
    if name == "ollama":
        values = {"num_thread": facts.threads, "num_batch": own.batch_size, "num_gpu": own.gpu_layers}
        values["draft_num_predict"] = own.draft_tokens or None
        # The workload's small context would cut the user's prompts. It matters only to how many layers fit.
        values["num_ctx"] = facts.settings["context_tokens"] if (own.gpu_layers or 0) > 0 else None
        settings = (f"PARAMETER {key} {value}" for key, value in values.items() if value is not None)
        return [f"FROM {facts.model['name'].removeprefix('ollama:')}", *settings]
    if name != "llama.cpp":
        sizes = ["-p", workload.prompt_tokens, "-n", workload.new_tokens, "-d", workload.depth]
        words = ["infer-prof", "bench", model, "-r", spec.label, "-t", facts.threads, *sizes]
        return [_shell(words + ["--random-weights"] * setup.random_weights)]
    is_path = files.is_there(files.expanded(model))
    place = (
        ["-hf", model]
        if isinstance(source, HubGguf)
        else ["-m", model if is_path or not source else source.weight_files()[0]]
    )
    words = ["llama-server", *place, "-t", facts.threads, "-b", max(own.batch_size, 2048), "-ub", own.batch_size]
    words += ["-fa", "on" if facts.settings["flash_attn"] else "off", "-ngl", facts.settings["gpu_layers"]]
    words += ["-ctk", own.kv_type, "-ctv", own.kv_type] * (own.kv_type != "f16") + ["--no-mmap"] * (not own.mmap)
    return [_shell(words)]
