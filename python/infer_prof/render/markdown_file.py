"""GitHub's Markdown, for pasting into a pull request."""

import re
from collections.abc import Iterator

from infer_prof.render import document
from infer_prof.render.document import Facts, Phrase, Section, Table
from infer_prof.render.text import printable
from infer_prof.reports import Report
from infer_prof.reports.privacy import map_strings

_MOST_OPEN_ROWS = 24
_WORD = re.compile(r"([\w@#:/+%=?.-]*[\w@#:/])")
# GitHub turns these into mentions, links and emoji even after a backslash, but not inside a code span.
_LINKED = re.compile(r"@\w|#\d|://|www\.|(?<!\d):[\w+-]+:|\bGH-\d", re.IGNORECASE)
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")
_BLOCK_MARK = re.compile(r"^(\d*)([-+=.)])(?=[-=\s]|$)")


def render(report: Report) -> bytes:
    page = document.of(map_strings(report.data, printable))
    blocks = [f"## {_escaped(page.title)}: {_escaped(page.subject)}", _line(_escaped(page.byline))]
    for section in (*page.lead, *page.body):
        blocks += _section(section)
    return ("\n\n".join(blocks) + "\n").encode()


def _section(section: Section) -> Iterator[str]:
    yield f"### {_escaped(section.title)}" + (f" ({_escaped(section.detail)})" if section.detail else "")
    for block in section.blocks:
        if isinstance(block, Phrase):
            # Indented, a command stays in the list item before it.
            yield "   " * ("code" in block.pieces[-1].styles) + _line(_inline(block))
        elif isinstance(block, Facts):
            yield "\n".join(map(_item, block.rows))
        elif len(block.rows) > _MOST_OPEN_ROWS:
            yield f"<details><summary>{len(block.rows)} rows</summary>\n\n{_table(block)}\n\n</details>"
        else:
            yield _table(block)


def _item(row: list[Phrase]) -> str:
    mark, cells = (row[0].text, row[1:]) if re.fullmatch(r"\d+\.", row[0].text) else ("-", row)
    return f"{mark} {_line(' '.join(map(_inline, cells)))}"


def _table(table: Table) -> str:
    rows = [*table.rows, *table.totals]
    kept = [index for index, column in enumerate(table.columns) if column.title or any(row[index].text for row in rows)]
    lines = [
        [_escaped(table.columns[index].title) for index in kept],
        ["--:" if table.columns[index].is_figure else ":--" for index in kept],
        *([_inline(row[index], in_table=True) for index in kept] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _inline(phrase: Phrase, *, in_table: bool = False) -> str:
    if not phrase.text:
        return ""
    parts = []
    for text, styles in phrase.pieces:
        if "code" in styles:
            parts.append(_code(text.replace("|", r"\|") if in_table else text))
        elif "bold" in styles and text.strip() == phrase.text:
            parts.append(f"**{_escaped(text.strip())}**")
        elif "bold" in styles and text.strip():  # Asterisks in mid-text work only beside some characters.
            parts.append(f"<b>{_escaped(text)}</b>")
        else:
            parts.append(_escaped(text))
    return "".join(parts).strip().replace("\n", "<br>")


def _code(text: str) -> str:
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    pad = " " * (len(fence) > 1)
    return f"{fence}{pad}{text}{pad}{fence}"


def _escaped(text: str) -> str:
    return "".join(_code(part) if _LINKED.search(part) else _MARKUP.sub(r"\\\g<0>", part) for part in _WORD.split(text))


def _line(text: str) -> str:
    """Keeps its start from being read as a list or a rule."""
    return _BLOCK_MARK.sub(r"\1\\\2", text)
