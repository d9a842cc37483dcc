"""The pieces that give every terminal page one look, within 80 columns.

`document.py` reads a page's structure back from these pieces, so a page that keeps to them also has HTML and Markdown.
"""

from collections.abc import Iterable

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

KEY_WIDTH = 12
"""The most that a key of `facts` should take."""
COMMAND_STYLE = "italic cyan"
_EIGHTHS = " ▏▎▍▌▋▊▉"


class Title(Text):
    """The first line of a page."""


class Heading(Text):
    title: str
    detail: str


class Bar(Text):
    share: float


def heading(title: str, detail: str = "") -> RenderableType:
    result = Heading("\n")
    result.append_tokens([(title, "bold cyan"), (f"  {detail}" if detail else "", "dim")])
    result.title, result.detail = title, detail
    return result


def command(line: str) -> Text:
    """A line for a shell."""
    return Text.assemble((line, COMMAND_STYLE))


def note(text: str, style: str = "dim") -> RenderableType:
    return Text(text, style=style)


def table(*headers: str) -> Table:
    """A header that starts with > marks a column of figures. No cell is ever cut short: text folds."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0), header_style="bold")
    for header in headers:
        result.add_column(header.lstrip(">"), justify="right" if header.startswith(">") else "left", overflow="fold")
    return result


def facts(rows: Iterable[tuple[str, str | Text]], key_style: str = "bold") -> Table:
    grid = Table.grid(padding=(0, 2, 0, 0))
    grid.add_column(style=key_style, no_wrap=True)
    grid.add_column(overflow="fold")
    for row in rows:
        grid.add_row(*row)
    return grid


def bar(share: float, width: int, style: str = "cyan") -> Text:
    whole, part = divmod(round(max(share, 0.0) * width * 8), 8)
    result = Bar(("█" * whole + _EIGHTHS[part].strip()).ljust(width), style=style)
    result.share = share
    return result
