"""The page of `gemma`."""

from collections.abc import Iterator

from infer_prof.analysis.breakdown import giga_rate
from infer_prof.commands.gemma.section import Data, OllamaInfo, Prediction
from infer_prof.pages.blocks import (
    Block,
    Column,
    Heading,
    Paragraph,
    Text,
    bars,
    details,
    label,
    note,
    styled,
    table,
    text,
)
from infer_prof.pages.text import counted, duration, joined, number, percent, size
from infer_prof.record import names
from infer_prof.views import components, findings, overview, speed
from infer_prof.views.component_charts import charts as charts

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
_OF_OTHER_FAMILIES = {
    "embedding": "Embedding",
    "rope_q": "RoPE on Q",
    "rope_k": "RoPE on K",
    "rope_global": "Global RoPE",
}
_PULL = "ollama pull gemma4:e2b"
_SHOWN_PROMPT_LENGTH = 200


def page(data: Data) -> Iterator[Block]:
    yield from overview.setup(data)
    yield from speed.section(data)
    yield from findings.section(data)
    yield from components.section(data)
    yield Heading("Prediction")
    if "prediction" in data:
        yield from _prediction(data, data["prediction"])
    yield from _others(data, data["ollama"])
    yield from details(_parts(data) if "parts" in data else (), speed.spreads(data))


def _parts(data: Data) -> Iterator[Block]:
    is_gemma_4 = data["model"] and data["model"]["architecture"] == "gemma4"
    titles = _PART_TITLES | ({} if is_gemma_4 else _OF_OTHER_FAMILIES)
    rows = [
        names.columns(data["runs"], 0)
        | {"part": part["name"], "layer": part["layer"], "seconds": part["seconds"], "efficiency": part["efficiency"]}
        | {"data_in": {True: "cache", False: "memory", None: None}[part["in_cache"]]}
        | {"gb_s": giga_rate(part["bytes"], part["seconds"]), "gflop_s": giga_rate(part["flops"], part["seconds"])}
        for part in data["parts"]
    ]
    yield Heading("Each part alone", "one token · the model's own weights · median")
    yield table(
        "parts",
        rows,
        label("part", of_row=lambda row: titles.get(row["part"], row["part"])),
        *(Column("layer", "layer", "L{}".format), Column("seconds", "time", duration)),
        *(Column("gb_s", "GB/s", number), Column("gflop_s", "GFLOP/s", number), label("data_in", "data in")),
        Column("efficiency", "% of peak", components.of_peak),
    )
    if (sharing := data.get("kv_sharing")) and "seconds" in sharing:
        saved = f"{duration(sharing['seconds'])} and {size(sharing['weight_bytes'])} of reads a token"
        cache = f"{size(sharing['cache_bytes'])} of cache at this length"
        yield note(f"KV sharing in {counted(sharing['layers'], 'layer')} saves at least {saved}, and {cache}.", "")


def _continued(data: Data, prompt: str | None, continuation: str) -> Text:
    settings = data["settings"]
    prompt = prompt or settings["prompt"] or f"[your prompt, {counted(settings['prompt_characters'], 'character')}]"
    shown = prompt if len(prompt) <= _SHOWN_PROMPT_LENGTH else f"…{prompt[-_SHOWN_PROMPT_LENGTH:]}"
    return text(shown, styled("bold green", continuation) or styled("dim", " [stops]"))


def _prediction(data: Data, prediction: Prediction) -> Iterator[Block]:
    if prediction["top"] is None:
        yield note(f"None. {prediction['reason']}", "yellow")
    else:
        token = label("token", "next token", lambda row: f'"{row["token"]}"')
        figures = Column("id", "id"), Column("probability", "probability", percent), bars("probability", 30)
        yield Paragraph(_continued(data, prediction["prompt"], prediction["continuation"] or ""))
        yield from details(table("next_tokens", prediction["top"], token, *figures))
    # In a report without that field, a prompt that the report keeps and the prediction lacks had no tokenizer.
    is_stand_in = prediction.get("is_stand_in", data["settings"]["prompt"] and not prediction["prompt"])
    tokens = counted(prediction["prompt_tokens"], "random token" if is_stand_in else "token")
    times = f"{number(prediction['queries_s'])} queries/s", f"{duration(prediction['layer_mean_s'])} a layer"
    yield from details(note(joined(f"One pass over {tokens}: {duration(prediction['latency_s'])}", *times), ""))


def _others(data: Data, ollama: OllamaInfo) -> Iterator[Block]:
    runs = data["runs"]
    for index, run in enumerate(runs):
        if answer := run["answer"]:
            yield Paragraph(
                text(styled("bold", f"{names.short(runs, index)}: "), _continued(data, None, answer["text"]))
            )
        elif "answer" in run["missing"]:
            yield note(f"No answer from {names.short(runs, index)}. {run['missing']['answer']}")
    if ollama["tag"]:
        yield from details(note(f"Ollama {ollama['version']} is reachable, and has {ollama['tag']}."))
    elif ollama["reachable"]:
        yield note(f"Ollama {ollama['version']} is reachable, but has no Gemma 4. To add it, run:\n{_PULL}")
    elif all(run["runtime"] != "ollama" or run["status"] != "ok" for run in runs):
        steps = "install it from https://ollama.com/download,\nstart it (or set OLLAMA_HOST), and run"
        yield note(f"Ollama is not reachable. To add it, {steps}: {_PULL}")
