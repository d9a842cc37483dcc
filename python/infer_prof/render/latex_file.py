"""A report's tables as LaTeX, to `\\input` into a document that loads booktabs."""

import re
from collections.abc import Iterator

from infer_prof.render import document
from infer_prof.render.document import Column, Facts, Phrase, Section, Table
from infer_prof.render.text import printable
from infer_prof.reports import Report
from infer_prof.reports.privacy import map_strings

_ESCAPES = str.maketrans(
    {
        **{char: f"\\{char}" for char in "&%$#_{}"},
        # After a row's end, LaTeX would read these as its options.
        **{char: f"{{{char}}}" for char in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": "$<$",
        ">": "$>$",
        "|": "$|$",
        "×": r"$\times$",
        "±": r"$\pm$",
        "−": "$-$",
        "–": "--",
        "·": r"$\cdot$",
        "µ": r"$\mu$",
        "←": r"$\leftarrow$",
        "→": r"$\rightarrow$",
        "≤": r"$\le$",
        "≥": r"$\ge$",
        "…": r"\dots{}",
        "\n": " ",
    }
)
_STYLE = r"\centering\footnotesize\setlength{\tabcolsep}{4pt}"
# pdfLaTeX stops at a character that it has no glyph for.
_FOREIGN = re.compile(r"[^ -~À-ÏÑ-Ýß-ïñ-ýÿ]")


def render(report: Report) -> bytes:
    page = document.of(map_strings(report.data, printable))
    sections = [*page.lead, *page.body]
    # A page without tables, such as that of `verify`, gives its lists of facts.
    has_tables = any(isinstance(block, Table) for section in sections for block in section.blocks)
    lines = [f"% {page.title}: {page.subject} ({page.byline})", r"% Needs \usepackage{booktabs}."]
    for section in sections:
        for block in section.blocks:
            if isinstance(block, Table):
                lines += _float(section, block, page.subject)
            elif isinstance(block, Facts) and not has_tables:
                lines += _float(section, Table([Column("", False)] * 2, block.rows, []), page.subject)
    return ("\n".join(lines) + "\n").encode()


def _float(section: Section, table: Table, subject: str) -> Iterator[str]:
    rows = [*table.rows, *table.totals]
    kept = [index for index, column in enumerate(table.columns) if column.title or any(row[index].text for row in rows)]
    caption = f"{subject}: {section.title}" + (f" ({section.detail})" if section.detail else "")
    yield from ("", r"\begin{table}[htbp]", _STYLE, rf"\caption{{{_escaped(caption)}}}")
    yield rf"\begin{{tabular}}{{{''.join('r' if table.columns[index].is_figure else 'l' for index in kept)}}}"
    titles = [[_escaped(column.title) for column in table.columns]]
    parts = [
        *([titles] if any(titles[0]) else []),
        *([[_cell(phrase) for phrase in row] for row in part] for part in (table.rows, table.totals) if part),
    ]
    for place, part in enumerate(parts):
        yield r"\midrule" if place else r"\toprule"
        yield from (" & ".join(row[index] for index in kept) + r" \\" for row in part)
    yield from (r"\bottomrule", r"\end{tabular}", r"\end{table}")


def _escaped(text: str) -> str:
    return _FOREIGN.sub(lambda char: f"(U+{ord(char[0]):04X})", text.translate(_ESCAPES))


def _cell(phrase: Phrase) -> str:
    text = _escaped(phrase.text)
    return rf"\textbf{{{text}}}" if text and all("bold" in piece.styles for piece in phrase.pieces) else text
