"""Prints a page, within 80 columns where it can. By default it leaves out the details, to fit about one screen."""

from collections.abc import Iterator

from rich import box
from rich import table as rich_table
from rich import text as rich_text
from rich.console import Console, RenderableType
from rich.segment import Segment, Segments

from infer_prof.pages.blocks import SETUP, Cell, Code, Facts, Head, Page, Paragraph, Table, Text, plain
from infer_prof.pages.text import joined

_EIGHTHS = " ▏▎▍▌▋▊▉"


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # Rich would exit with status 1, which here means that no run succeeded.
        raise BrokenPipeError


def plain_console(*, stderr: bool = False) -> Console:
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def show(page: Page, *, full: bool) -> None:
    console = plain_console()
    for part in _parts(page, full):
        if isinstance(part, str):  # A line, which a break would spoil for pasting.
            console.print(f"    {part}", style="italic cyan", soft_wrap=True)
        else:
            console.print(Segments(_trimmed(console, part)), end="")


def _parts(page: Page, full: bool) -> Iterator[RenderableType]:
    yield rich_text.Text.assemble((page.title, "bold cyan"), (f"  {page.byline}", "dim"))
    has_more = False
    for section in page.sections:
        blocks = [block for block in section.blocks if full or not block.is_detail]
        has_more |= len(blocks) < len(section.blocks)
        if not blocks:
            continue
        if section.title != SETUP:
            cut = (
                block for block in blocks if isinstance(block, Facts | Table) and _shown(block, full) < len(block.rows)
            )
            counts = [f"{_shown(block, full)} of {len(block.rows):,}" for block in cut][:1]
            has_more |= bool(counts)
            subtitle = joined(section.subtitle, *counts)
            yield rich_text.Text.assemble("\n", (section.title, "bold cyan"), (f"  {subtitle}", "dim"))
        for place, block in enumerate(blocks):
            if isinstance(block, Paragraph):
                yield _text(block.text)
            elif isinstance(block, Code):
                yield from block.lines
            elif isinstance(block, Facts):
                yield from _facts(block, _shown(block, full), max(map(_key_width, blocks)))
            else:
                yield from [rich_text.Text()] * bool(place)
                yield _table(block, _shown(block, full))
    if has_more:
        yield rich_text.Text("\nAdd --full for the details, or -o FILE.html for those and the charts.", "dim")


def _shown(block: Facts | Table, full: bool) -> int:
    return len(block.rows[: None if full else block.first])


def _text(spans: Text) -> rich_text.Text:
    return rich_text.Text.assemble(*spans)


def _key_width(block: object) -> int:
    return max((len(plain(fact.key)) for fact in block.rows), default=0) if isinstance(block, Facts) else 0


def _facts(facts: Facts, count: int, key_width: int) -> Iterator[RenderableType]:
    for fact in facts.rows[:count]:
        grid = rich_table.Table.grid(padding=(0, 2, 0, 0))
        grid.add_column(min_width=key_width, no_wrap=True)
        grid.add_column(overflow="fold")
        grid.add_row(_text(fact.key), _text(fact.text))
        yield from (grid, fact.command) if fact.command else (grid,)


def _cell(cell: Cell, head: Head) -> rich_text.Text:
    if not head.bar_width or cell.value is None:
        return _text(cell.text)
    whole, part = divmod(round(cell.value * head.bar_width * 8), 8)
    return rich_text.Text(("█" * whole + _EIGHTHS[part].strip()).ljust(head.bar_width), "cyan")


def _table(table: Table, count: int) -> RenderableType:
    """No cell is ever cut short: text folds, and figures only if nothing else can."""
    result = rich_table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for head in table.heads:
        result.add_column(head.title, justify="right" if head.is_figure else "left", overflow="fold")
    for row in (*table.rows[:count], *table.totals):
        result.add_row(*map(_cell, row, table.heads))
    return result


def _trimmed(console: Console, part: RenderableType) -> Iterator[Segment]:
    """Without the spaces that fill a table's lines, which get in the way when the page is pasted."""
    for line in console.render_lines(part, pad=False):
        while line and not line[-1].text.strip():
            line.pop()
        if line:
            line[-1] = Segment(line[-1].text.rstrip(), line[-1].style)
        yield from (*line, Segment.line())
