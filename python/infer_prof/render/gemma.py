"""The page of `gemma`."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from infer_prof.render import components, findings, overview, speed, verdict, widgets
from infer_prof.render.text import ABSENT, counted, duration, number, percent, size
from infer_prof.reports import names
from infer_prof.reports.schema import OllamaInfo, Prediction, ReportData

_PART_TITLES = {
    "embedding": "Embedding and scale",
    "rms_norm": "RMSNorm",
    "q_proj": "Q projection",
    "k_proj": "K projection",
    "qk_norm": "QK-norm",
    "v_norm": "V-norm",
    "rope_q": "Sliding RoPE on Q",
    "rope_k": "Sliding RoPE on K",
    "rope_global": "Partial global RoPE",
    "attention": "GQA attention",
    "ffn_gate": "FFN gate",
    "ffn": "Whole FFN",
    "ple": "PLE",
    "layer_scalar": "Layer scalar",
    "kv_sharing": "K and V if unshared",
}
_GEMMA_4_ONLY_WORDS = ("Sliding ", "Partial ", " and scale")
_PULL = "ollama pull gemma4:e2b"
_SHOWN_PROMPT_LENGTH = 200


def page(data: ReportData) -> Iterator[RenderableType]:
    yield from overview.section(data)
    yield from speed.in_depth(data)
    if data["runs"][0]["phases"]:
        yield from components.section(data, [0])
    if "parts" in data:
        yield from _parts(data)
    if "prediction" in data:
        yield from _prediction(data, data["prediction"])
    yield from _others(data, data["ollama"])
    yield from verdict.section(data)
    yield from findings.section(data)


def _parts(data: ReportData) -> Iterator[RenderableType]:
    table = widgets.table("part", ">layer", ">time", ">GB/s", ">GFLOP/s", "data in", ">ceiling")
    for part in data["parts"]:
        seconds, title = part["seconds"], _PART_TITLES.get(part["name"], part["name"])
        if data["model"] and data["model"]["architecture"] != "gemma4":
            for word in _GEMMA_4_ONLY_WORDS:
                title = title.replace(word, "")
        table.add_row(
            title[0].upper() + title[1:],
            ABSENT if part["layer"] is None else f"L{part['layer']}",
            duration(seconds),
            *(number(count / seconds / 1e9 if count else None) for count in (part["bytes"], part["flops"])),
            {True: "cache", False: "memory", None: ABSENT}[part["in_cache"]],
            components.efficiency_cell(part["efficiency"]),
        )
    yield widgets.heading("Each part alone", "one token · the model's own weights · median")
    yield table
    if (sharing := data.get("kv_sharing")) and "seconds" in sharing:
        yield Text(
            f"KV sharing in {counted(sharing['layers'], 'layer')} saves at least {duration(sharing['seconds'])} and "
            f"{size(sharing['weight_bytes'])} of reads a token, and {size(sharing['cache_bytes'])} of cache at this "
            "length."
        )


def _quoted(text: str) -> str:
    return f'"{text}"'


def _continued(prompt: str, continuation: str) -> Text:
    shown = prompt if len(prompt) <= _SHOWN_PROMPT_LENGTH else f"…{prompt[-_SHOWN_PROMPT_LENGTH:]}"
    return Text.assemble(shown, (continuation, "bold green") if continuation else (" [stops]", "dim"))


def _shown_prompt(data: ReportData) -> str:
    settings = data["settings"]
    return str(settings["prompt"] or f"[your prompt, {counted(settings['prompt_characters'], 'character')}]")


def _prediction(data: ReportData, prediction: Prediction) -> Iterator[RenderableType]:
    yield widgets.heading("Prediction")
    if prediction["top"] is None:
        yield widgets.note(f"None. {prediction['reason']}", "yellow")
    else:
        table = widgets.table("next token", ">id", ">probability", "")
        for candidate in prediction["top"]:
            share = candidate["probability"]
            table.add_row(_quoted(candidate["token"]), str(candidate["id"]), percent(share), widgets.bar(share, 30))
        yield _continued(prediction["prompt"] or _shown_prompt(data), prediction["continuation"] or "")
        yield table
    # A prompt that the report keeps and the prediction lacks had no tokenizer.
    is_stand_in = data["settings"]["prompt"] and not prediction["prompt"]
    tokens = counted(prediction["prompt_tokens"], "random token" if is_stand_in else "token")
    yield Text(
        f"One pass over {tokens}: {duration(prediction['latency_s'])} · {number(prediction['queries_s'])} queries/s · "
        f"{duration(prediction['layer_mean_s'])} a layer"
    )


def _others(data: ReportData, ollama: OllamaInfo) -> Iterator[RenderableType]:
    runs = data["runs"]
    yield widgets.heading(
        "Ollama" if all(run["runtime"] in ("native", "ollama") for run in runs) else "Ollama and others"
    )
    if ollama["tag"]:
        yield Text(f"Ollama {ollama['version']} is reachable, and has {ollama['tag']}.")
    elif ollama["reachable"]:
        yield Text(f"Ollama {ollama['version']} is reachable, but has no Gemma 4. To see it here, run:\n  {_PULL}")
    elif all(run["runtime"] != "ollama" or run["status"] != "ok" for run in runs):
        yield Text(
            "Ollama is not reachable. To see it here, install it from\n"
            f"https://ollama.com/download, start it (or set OLLAMA_HOST), and run:\n  {_PULL}"
        )
    for index, run in enumerate(runs):
        if answer := run["answer"]:
            text = _continued(_shown_prompt(data), answer["text"])
            yield Text.assemble((f"{names.short(runs, index)}: ", "bold"), text)
        elif "answer" in run["missing"]:
            yield widgets.note(f"No answer from {names.short(runs, index)}. {run['missing']['answer']}")
    if any(run["status"] == "ok" for run in runs[1:]):
        yield Text()
        yield from speed.side_by_side(data)
    yield from speed.not_run(data)
