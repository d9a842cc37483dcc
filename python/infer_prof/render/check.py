"""The terminal page of `check`."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from infer_prof.render import widgets
from infer_prof.render.text import counted, number, percent
from infer_prof.reports.schema import CheckStage, LayerInfo, ReportData

_PROMPTS = {"given": "of your text", "built-in": "of built-in text", "random": "drawn at random"}


def _name(stage: CheckStage) -> str:
    return stage["stage"] if stage["layer"] is None else f"layer {stage['layer']}"


def _kind(layer: LayerInfo) -> str:
    return layer["attention"] + ("" if layer["kv_source"] is None else f", KV←L{layer['kv_source']}")


def _error(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.1e}"


def page(data: ReportData) -> Iterator[RenderableType]:
    check, model = data["check"], data["model"]
    assert model is not None
    converted = ", converted at load" if data["settings"]["weights"] else ""
    tokens = f"{counted(check['tokens'], 'token')} {_PROMPTS[check['prompt']]}"
    yield widgets.heading("Check", "the native engine against transformers")
    yield widgets.facts(
        [
            ("Model", f"{model['name']} ({model['architecture']})"),
            ("Engine", f"{', '.join(check['weight_types'])} weights{converted}; {data['machine']['isa']} kernels"),
            (
                "Reference",
                f"transformers {data['software']['libraries']['transformers']}, the file's weights in float32",
            ),
            ("Prompt", tokens + (f", the last {n} fed one at a time" if (n := check["decoded_tokens"]) else "")),
        ]
    )

    yield widgets.heading("Hidden state", "relative error")
    table = widgets.table("stage", "attention", ">so far", ">its own", "")
    for stage in check["stages"]:
        kind = "" if stage["layer"] is None else _kind(model["layers"][stage["layer"]])
        cells = (_name(stage), kind, _error(stage["error"]), _error(stage["own_error"]))
        table.add_row(*cells, "diverges" * stage["diverged"], style="red" if stage["diverged"] else None)
    yield table
    yield widgets.note("A stage's own error is what it adds when both sides start from the same input.")

    yield widgets.heading("Logits")
    if logits := check["logits"]:
        yield widgets.facts(
            [
                ("Relative L2 error", number(logits["relative_error"])),
                ("Largest error", number(logits["max_error"])),
                ("KL from the reference", f"{number(logits['kl_mean'])} nats, at most {number(logits['kl_max'])}"),
                ("Top-1 agreement", percent(logits["top1_agreement"])),
            ]
        )
    else:
        yield widgets.note("Some logits are not finite, so they can't be compared.", "red")

    yield widgets.heading("Verdict")
    if first := check["first_divergence"]:
        limit = f"its own error is {_error(first['own_error'])}, and the limit is {check['tolerance']:g}"
        yield Text(f"The first to diverge is {'the ' * (first['layer'] is None)}{_name(first)}: {limit}.", "bold red")
    else:
        yield Text(f"They agree: no stage adds more error than the limit of {check['tolerance']:g}.", "bold green")
