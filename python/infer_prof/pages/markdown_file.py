"""GitHub's Markdown, for pasting into a pull request."""

import re
from collections.abc import Iterator

from infer_prof.pages.blocks import Code, Fact, Facts, Page, Paragraph, Section, Table, Text, plain

_MOST_OPEN_ROWS = 24
_WORD = re.compile(r"([\w@#:/+%=?.-]*[\w@#:/])")
# GitHub turns these into mentions, links and emoji even after a backslash, but not inside a code span.
_LINKED = re.compile(r"@\w|#\d|://|www\.|(?<!\d):[\w+-]+:|\bGH-\d", re.IGNORECASE)
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")
_BLOCK_MARK = re.compile(r"^(\d*)([-+=.)])(?=[-=\s]|$)")


def render(page: Page) -> str:
    head = [f"## {_escaped(page.title)}: {_escaped(page.subject)}", _line(_escaped(page.byline))]
    return "\n\n".join([*head, *(block for section in page.sections for block in _section(section))]) + "\n"


def _section(section: Section) -> Iterator[str]:
    yield f"### {_escaped(section.title)}" + (f" ({_escaped(section.subtitle)})" if section.subtitle else "")
    for block in section.blocks:
        if isinstance(block, Paragraph):
            yield _line(_inline(block.text))
        elif isinstance(block, Code):
            yield "\n".join([fence := _fence(" ".join(block.lines), 3), *block.lines, fence])
        elif isinstance(block, Facts):
            yield "\n".join(map(_item, block.rows))
        elif len(block.rows) > _MOST_OPEN_ROWS:
            yield f"<details><summary>{len(block.rows)} rows</summary>\n\n{_table(block)}\n\n</details>"
        else:
            yield _table(block)


def _item(fact: Fact) -> str:
    is_numbered = re.fullmatch(r"\d+\.", plain(fact.key))
    mark, parts = (plain(fact.key), [fact.text]) if is_numbered else ("-", [fact.key, fact.text])
    return f"{mark} {_line(' '.join(map(_inline, parts)))}" + (f"<br>{_code(fact.command)}" if fact.command else "")


def _table(table: Table) -> str:
    heads, rows, totals = table.without_bars()
    lines = [
        [_escaped(head.title) for head in heads],
        ["--:" if head.is_figure else ":--" for head in heads],
        *(list(map(_inline, row)) for row in (*rows, *totals)),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _inline(spans: Text) -> str:
    parts = []
    for text, style in spans:
        if "bold" not in style or not text.strip():
            parts.append(_escaped(text))
        elif text.strip() == plain(spans).strip():
            parts.append(f"**{_escaped(text.strip())}**")
        else:  # Asterisks in mid-text work only beside some characters.
            parts.append(f"<b>{_escaped(text)}</b>")
    return "".join(parts).strip().replace("\n", "<br>")


def _fence(text: str, least: int = 1) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    fence = _fence(text)
    pad = " " * (len(fence) > 1)
    return f"{fence}{pad}{text}{pad}{fence}"


def _escaped(text: str) -> str:
    return "".join(_code(part) if _LINKED.search(part) else _MARKUP.sub(r"\\\g<0>", part) for part in _WORD.split(text))


def _line(text: str) -> str:
    """Keeps its start from being read as a list or a rule."""
    return _BLOCK_MARK.sub(r"\1\\\2", text)
