"""What a page is made of. A command's `page` yields blocks, and each heading starts a section."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from infer_prof.pages.charts import Chart
from infer_prof.pages.text import ABSENT


class Span(NamedTuple):
    text: str
    style: str = ""
    """Words out of bold, dim, cyan, green, magenta, red and yellow."""


Text: TypeAlias = tuple[Span, ...]
TextLike: TypeAlias = str | Text


def styled(style: str, *parts: TextLike) -> Text:
    spans = (span for part in parts for span in ([Span(part)] if isinstance(part, str) else part))
    return tuple(Span(span.text, f"{style} {span.style}".strip()) for span in spans if span.text)


def text(*parts: TextLike) -> Text:
    return styled("", *parts)


def plain(spans: Text) -> str:
    return "".join(span.text for span in spans)


@dataclass(frozen=True)
class Block:
    _: KW_ONLY
    is_detail: bool = False
    """A terminal shows it only on request."""


@dataclass(frozen=True)
class Heading(Block):
    title: str
    subtitle: str = ""


@dataclass(frozen=True)
class Paragraph(Block):
    text: Text


@dataclass(frozen=True)
class Code(Block):
    """Lines to paste, which are never broken."""

    lines: list[str]


class Fact(NamedTuple):
    key: Text
    text: Text
    command: str = ""
    """A line for a shell, which is never broken."""


@dataclass(frozen=True)
class Facts(Block):
    rows: list[Fact]
    first: int | None = None
    """The rows after so many are details."""


class Cell(NamedTuple):
    text: Text
    value: float | None
    """What it sorts by. In a column of bars, the bar's length as a share."""


class Bar(NamedTuple):
    width: int
    """In characters."""
    most: float
    """The value that fills it."""


@dataclass(frozen=True)
class Column:
    """How `table` shows a record's `key`. `show` takes the value, and `of_row` in its place the whole record."""

    key: str
    title: str
    show: Callable[[Any], TextLike] = str
    is_figure: bool = True
    of_row: Callable[[Any], TextLike] | None = None
    bar: Bar | None = None


class Head(NamedTuple):
    title: str
    is_figure: bool
    bar_width: int
    """0 unless it is a column of bars."""


@dataclass(frozen=True)
class Table(Block):
    name: str
    """Its key in `Report.tables`."""
    records: list[dict[str, Any]]
    heads: list[Head]
    rows: list[list[Cell]]
    totals: list[list[Cell]]
    first: int | None = None
    """The rows after so many are details."""

    def without_bars(self) -> tuple[list[Head], list[list[Text]], list[list[Text]]]:
        """The heads, the rows and the totals, for a format that draws none."""
        kept = [index for index, head in enumerate(self.heads) if not head.bar_width]
        rows, totals = ([[row[index].text for index in kept] for row in part] for part in (self.rows, self.totals))
        return [self.heads[index] for index in kept], rows, totals


@dataclass(frozen=True)
class Headlines(Block):
    """Large figures at the top of the HTML page, each with its meaning and a remark."""

    figures: list[tuple[str, str, str]]


def note(words: TextLike, style: str = "dim") -> Paragraph:
    return Paragraph(styled(style, words))


def facts(rows: Iterable[tuple[str, TextLike]], key_style: str = "bold", first: int | None = None) -> Facts:
    return Facts([Fact(styled(key_style, key), text(value)) for key, value in rows], first)


def details(*blocks: Block | Iterable[Block]) -> Iterator[Block]:
    for each in blocks:
        yield from (replace(block, is_detail=True) for block in ([each] if isinstance(each, Block) else each))


def label(key: str, title: str | None = None, of_row: Callable[[Any], TextLike] | None = None) -> Column:
    return Column(key, key if title is None else title, is_figure=False, of_row=of_row)


def bars(key: str, width: int, most: float = 1.0) -> Column:
    return Column(key, "", is_figure=False, bar=Bar(width, most or 1.0))


def _cell(column: Column, row: Mapping[str, Any], style: str) -> Cell:
    value = row.get(column.key)
    if column.bar:
        return Cell((), None if value is None or style else max(value / column.bar.most, 0.0))
    shown = column.of_row(row) if column.of_row else ABSENT if value is None else column.show(value)
    value = value["value"] if isinstance(value, dict) else value
    return Cell(styled(style, shown), value if isinstance(value, int | float) else None)


def _flat(row: Mapping[str, Any]) -> dict[str, Any]:
    """An estimate under `key` becomes `key`, `key_low` and `key_high`. Keys that start with _ are only for showing."""
    return {
        key if part == "value" else f"{key}_{part}": inner
        for key, value in row.items()
        if not key.startswith("_")
        for part, inner in (value.items() if isinstance(value, dict) else [("value", value)])
    }


def table(
    name: str,
    rows: Iterable[Mapping[str, Any]],
    *columns: Column,
    totals: Iterable[Mapping[str, Any]] = (),
    first: int | None = None,
    records: Iterable[Mapping[str, Any]] | None = None,
) -> Table:
    """`records` are for a table whose rows are a pivot of them."""
    rows = list(rows)
    heads = [Head(column.title, column.is_figure, column.bar.width if column.bar else 0) for column in columns]
    body = [[_cell(column, row, "") for column in columns] for row in rows]
    foot = [[_cell(column, row, "bold") for column in columns] for row in totals]
    return Table(name, [_flat(row) for row in (rows if records is None else records)], heads, body, foot, first)


@dataclass
class Section:
    title: str
    subtitle: str = ""
    blocks: list[Paragraph | Code | Facts | Table] = field(default_factory=list)

    @property
    def is_detail(self) -> bool:
        return all(block.is_detail for block in self.blocks)


@dataclass
class Page:
    title: str
    subject: str
    byline: str
    headlines: list[tuple[str, str, str]]
    sections: list[Section]
    """The answer first, and then those that hold only details."""
    charts: list[Chart]


SETUP = "Setup"
"""The title of the blocks before any heading."""


def page_of(title: str, subject: str, byline: str, blocks: Iterable[Block], charts: Iterable[Chart]) -> Page:
    sections, headlines = [Section(SETUP)], []
    for block in blocks:
        if isinstance(block, Heading):
            sections.append(Section(block.title, block.subtitle))
        elif isinstance(block, Headlines):
            headlines += block.figures
        elif isinstance(block, Paragraph | Code | Facts | Table):
            sections[-1].blocks.append(block)
    sections = sorted((section for section in sections if section.blocks), key=lambda section: section.is_detail)
    return Page(title, subject, byline, headlines, sections, [chart for chart in charts if chart.views])
