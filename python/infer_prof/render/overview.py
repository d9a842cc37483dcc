"""The head of a page: the model, the machine and the runtimes."""

from collections.abc import Iterable, Iterator

from rich.console import RenderableType
from rich.text import Text

from infer_prof.render import widgets
from infer_prof.render.text import counted, duration, joined, number, size
from infer_prof.reports import names
from infer_prof.reports.schema import Machine, ModelInfo, ReportData, Run

RANDOM_WEIGHTS = Text("random weights", style="bold yellow")


def title(data: ReportData) -> RenderableType:
    software = data["software"]
    return widgets.Title.assemble(
        (f"infer-prof {data['kind']}", "bold cyan"),
        (f"  {joined(software['version'], (software['commit'] or '')[:12])}", "dim"),
    )


def machine_line(machine: Machine) -> str:
    quota = machine["cpu_quota"]
    return joined(
        machine["cpu"],
        counted(machine["usable_cpus"], "CPU") + (f" (quota {quota:g})" if quota else ""),
        f"{size(machine['memory_bytes'])} of memory",
    )


def _model_line(model: ModelInfo) -> Text:
    layers = counted(len(model["layers"]), "layer") if model["layers"] else None
    line = Text(joined(model["name"], model["architecture"], layers))
    return Text(" · ").join([line, RANDOM_WEIGHTS]) if model["random_weights"] else line


def _ceilings_line(machine: Machine) -> str:
    peaks = ", ".join(f"{kind} {number(peak)}" for kind, peak in machine["peak_gflop_s"].items())
    return joined(
        f"memory {number(machine['read_gb_s'])}, cache {number(machine['cache_gb_s'])} GB/s", f"{peaks} GFLOP/s"
    )


def _runtime_lines(runs: list[Run], is_labelled_random: bool) -> Text:
    """For all runs of one runtime."""
    first = runs[0]
    settings = first["settings"]
    threads = sorted({run["settings"]["threads_used"] for run in runs} - {None})
    lines = [
        joined(
            settings["version"] and f"version {settings['version']}",
            settings["device"] or "unknown device",
            settings["weights"] or "unknown weight type",
            "random weights" if settings["random_weights"] and not is_labelled_random else None,
            settings.get("isa") and f"{settings['isa']} kernels",
            (threads and ", ".join([*map(str, threads[:-1]), counted(threads[-1], "thread")])) or "unknown threads",
        ),
        joined(
            *(
                f"{name} {show(value)}"
                for name, show, value in (
                    ("load", duration, first["load_s"]),
                    ("compile", duration, first["compile_s"]),
                    ("cold first token", duration, first["cold_ttft_s"]),
                    ("peak memory", size, max(run["peak_memory_bytes"] or 0 for run in runs)),
                )
                if value
            )
        ),
    ]
    return Text("\n".join(filter(None, lines)))


def section(data: ReportData, more: Iterable[tuple[str, str]] = ()) -> Iterator[RenderableType]:
    model, machine, runs = data["model"], data["machine"], data["runs"]
    rows: list[tuple[str, str | Text]] = [("Model", _model_line(model))] if model else []
    rows.append(("Machine", machine_line(machine)))
    if machine["read_gb_s"]:
        rows.append(("Ceilings", _ceilings_line(machine)))
    done: dict[str, list[int]] = {}
    for index, run in enumerate(runs):
        if run["status"] == "ok":
            done.setdefault(run["label"], []).append(index)
    for label, indices in done.items():
        lines = _runtime_lines([runs[index] for index in indices], bool(model and model["random_weights"]))
        name = names.short(runs, indices[0])
        if len(name) > widgets.KEY_WIDTH or name != label:
            shown = name if name != runs[indices[0]]["runtime"] else names.without_folders(label)
            name, lines = runs[indices[0]]["runtime"], Text.assemble(shown, "\n", lines)
        rows.append((name, lines))
    yield title(data)
    yield widgets.facts([*rows, *more])
