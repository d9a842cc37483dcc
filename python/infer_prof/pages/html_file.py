"""One HTML file that needs nothing else: the page's text and tables, and charts drawn by an embedded plotly.js."""

import base64
import dataclasses
import hashlib
from importlib import resources

from infer_prof.pages.blocks import SETUP, Page, Section, Table, plain

_HALF_PAGE_CHARACTERS = 80


def render(page: Page, *, embeds_plotly: bool = True) -> str:
    """Without plotly.js, the page asks the one around it for that."""
    import jinja2

    scripts = [*([plotly()] if page.charts else []), _asset("page.js")]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(_asset("page.html")).render(
        page=page,
        is_wide=_is_wide,
        views=[[dataclasses.asdict(view) for view in chart.views] for chart in page.charts],
        style=_asset("page.css"),
        scripts=scripts if embeds_plotly else scripts[-1:],
        script_hashes=[base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
    )


def _is_wide(section: Section) -> bool:
    """Tables go two abreast where they fit, and prose takes the whole width."""
    widths = [_characters(block) for block in section.blocks if isinstance(block, Table)]
    return max(widths) > _HALF_PAGE_CHARACTERS if widths else section.title != SETUP


def _characters(table: Table) -> int:
    """Its width if no cell is folded."""
    return sum(max(len(plain(cell.text)) for cell in column) + 2 for column in zip(*table.rows, strict=True))


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def plotly() -> str:
    from plotly.offline import get_plotlyjs

    # A browser hashes a script after it has changed the line ends.
    return str(get_plotlyjs()).replace("\r\n", "\n")
