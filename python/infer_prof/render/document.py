"""A report's page as sections of text and tables, for HTML and Markdown.

It is read off the terminal's page, so each table and sentence is written once for all three.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from rich import table as rich_table
from rich.text import Text

from infer_prof.render import terminal, widgets
from infer_prof.render.text import joined, value_of
from infer_prof.reports.schema import ReportData

_LEADING = ("Verdict", "Summary", "Findings", "Warnings")
"""A terminal leaves the reader at the end of a page, and a document at its start."""


class Piece(NamedTuple):
    text: str
    styles: frozenset[str]
    """`code`, or the words of the terminal's style, such as `bold` and `red`."""


@dataclass
class Phrase:
    kind: ClassVar[str] = "phrase"
    pieces: list[Piece]
    bar: float | None = None
    """The length of the bar that it draws, as a share."""

    @property
    def text(self) -> str:
        return "" if self.bar is not None else "".join(piece.text for piece in self.pieces).strip()

    @property
    def value(self) -> float | None:
        return value_of(self.text) if self.bar is None else self.bar


@dataclass
class Facts:
    kind: ClassVar[str] = "facts"
    rows: list[list[Phrase]]
    """Each is a key and its text."""


class Column(NamedTuple):
    title: str
    is_figure: bool


@dataclass
class Table:
    kind: ClassVar[str] = "table"
    columns: list[Column]
    rows: list[list[Phrase]]
    totals: list[list[Phrase]]
    """The rows from the first bold one on, if the last is bold."""


@dataclass
class Section:
    title: str
    detail: str = ""
    blocks: list[Phrase | Facts | Table] = field(default_factory=list)


@dataclass
class Document:
    title: str
    subject: str
    byline: str
    lead: list[Section]
    """The conclusions, which go before any chart."""
    body: list[Section]


def of(data: ReportData) -> Document:
    sections = [Section("Setup")]
    for item in terminal.whole_page(data):
        if isinstance(item, widgets.Heading):
            sections.append(Section(item.title, item.detail))
        elif isinstance(item, rich_table.Table):
            sections[-1].blocks.append(_table(item))
        elif not isinstance(item, widgets.Title) and (phrase := _phrase(item)).text:
            sections[-1].blocks.append(phrase)
    sections = [section for section in sections if section.blocks]
    lead = [section for title in _LEADING for section in sections if section.title == title]
    body = [section for section in sections if section.title not in _LEADING]
    if all(section.title == "Warnings" for section in lead):  # Then the tables are the conclusion.
        lead, body = [*lead, *body], []
    software, status = data["software"], data["status"]
    return Document(
        title=f"infer-prof {data['kind']}",
        subject=(data["model"] and data["model"]["name"]) or data["machine"]["cpu"],
        byline=joined(
            status if status != "ok" else None,
            "random weights" if data["model"] and data["model"]["random_weights"] else None,
            data["created"].replace("T", " ").replace("+00:00", " UTC"),
            f"version {software['version']}",
            (software["commit"] or "")[:12],
        ),
        lead=lead,
        body=body,
    )


def _table(table: rich_table.Table) -> Facts | Table:
    columns = [column for column in table.columns if column.header or any(map(str, column.cells))]
    rows = [
        [_phrase(cell, column.style, row.style) for cell, column in zip(cells, columns, strict=True)]
        for row, *cells in zip(table.rows, *(column.cells for column in columns), strict=True)
    ]
    if not table.show_header:
        return Facts(rows)
    is_bold = [row.style == "bold" for row in table.rows]
    end = is_bold.index(True) if is_bold and is_bold[-1] and not is_bold[0] else len(rows)
    return Table([Column(str(column.header), column.justify == "right") for column in columns], rows[:end], rows[end:])


def _phrase(content: object, *outer_styles: object) -> Phrase:
    if not isinstance(content, str | Text):
        raise TypeError(f"A page may hold only text and the widgets' tables, not {type(content).__name__}.")
    text = Text(content) if isinstance(content, str) else content
    return Phrase(list(_pieces(text, outer_styles)), content.share if isinstance(content, widgets.Bar) else None)


def _pieces(text: Text, outer_styles: tuple[object, ...]) -> Iterator[Piece]:
    edges = sorted({0, len(text), *(edge for span in text.spans for edge in (span.start, span.end))})
    for start, end in itertools.pairwise(edges):
        styles = (*outer_styles, text.style, *(span.style for span in text.spans if span.start <= start < span.end))
        words = ["code"] if widgets.COMMAND_STYLE in styles else " ".join(map(str, filter(None, styles))).split()
        yield Piece(text.plain[start:end], frozenset(words))
