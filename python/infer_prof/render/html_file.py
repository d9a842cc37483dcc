"""One HTML file that needs nothing else: the page's text and tables, and charts drawn by an embedded plotly.js."""

import base64
import dataclasses
import hashlib
import html
from collections.abc import Iterator
from importlib import resources

import jinja2

from infer_prof.render import charts, document
from infer_prof.render.text import duration, number, percent, printable
from infer_prof.reports import Report, names
from infer_prof.reports.privacy import map_strings
from infer_prof.reports.schema import ReportData

_HEADLINES = (
    ("prefill_tok_s", "prefill tokens/s", number),
    ("decode_tok_s", "decode tokens/s", number),
    ("ttft_s", "to the first token", duration),
    ("tpot_s", "a token after that", duration),
)


def render(report: Report) -> bytes:
    data = map_strings(report.data, printable)
    drawn = charts.of(data)
    scripts = [*([_plotly()] if drawn else []), _asset("page.js")]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    page = environment.from_string(_asset("page.html")).render(
        page=document.of(data),
        is_wide=_is_wide,
        headlines=list(_headlines(data)),
        charts=drawn,
        views=[[dataclasses.asdict(view) for view in chart.views] for chart in drawn],
        style=_asset("page.css"),
        scripts=scripts,
        script_hashes=[base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
    )
    return page.encode()


def framed(report: Report) -> str:
    """For a notebook. The frame keeps the two pages' styles and scripts apart."""
    return (
        '<iframe title="infer-prof report" sandbox="allow-scripts allow-downloads" '
        'style="width:100%;height:800px;border:0;resize:vertical" '
        f'srcdoc="{html.escape(render(report).decode())}"></iframe>'
    )


def _is_wide(section: document.Section, neighbours: list[document.Section]) -> bool:
    """Tables go two abreast, and so do the summaries of several runs. Other prose takes the whole width."""
    has_table = any(isinstance(block, document.Table) for block in section.blocks)
    is_repeated = sum(other.title == section.title for other in neighbours) > 1
    is_beside_table = section.title == "Setup" and len(neighbours) > 1
    return not (has_table or is_repeated or is_beside_table)


def _asset(name: str) -> str:
    return (resources.files("infer_prof.render") / "assets" / name).read_text(encoding="utf-8")


def _plotly() -> str:
    from plotly.offline import get_plotlyjs

    # A browser hashes a script after it has changed the line ends.
    return str(get_plotlyjs()).replace("\r\n", "\n")


def _headlines(data: ReportData) -> Iterator[tuple[str, str, str]]:
    """The figure, its meaning and a remark, for the first run that succeeded. A sweep has no one figure."""
    runs = data["runs"]
    index = next((index for index, run in enumerate(runs) if run["status"] == "ok"), None)
    if index is None or names.workload(runs, index):
        return
    for name, meaning, show in _HEADLINES:
        if metric := runs[index]["metrics"].get(name):
            spread = "" if metric["std"] is None else f" ±{percent(metric['std'] / metric['mean'], 0)}"
            yield show(metric["median"]), meaning, f"{names.short(runs, index)} · median{spread}"
