"""The project's Markdown pages, and the code in them."""

from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CONTRIBUTING = ROOT / "CONTRIBUTING.md"


class Block(NamedTuple):
    language: str
    code: str
    is_excused: bool
    """Whether `<!-- not run: REASON -->` stands above it."""


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    return [
        Block(token.info, token.content, before.content.startswith("<!-- not run:"))
        for before, token in pairwise(tokens(page))
        if token.type == "fence"
    ]
