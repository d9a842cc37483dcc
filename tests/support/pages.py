"""The project's Markdown pages, and the code in them."""

import re
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CONTRIBUTING = ROOT / "CONTRIBUTING.md"
_HUB_ID = re.compile(r"\b(google|HuggingFaceTB|openai-community|Qwen)/[\w.-]+")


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


def command_lines(block):
    lines = block.code.replace("\\\n", " ").splitlines() if block.language == "sh" else []
    return [line for line in lines if re.match(r"infer-prof [a-z]", line)]


def with_tiny_models(code):
    return _HUB_ID.sub(lambda match: "./gemma" if match[1] == "google" else "./model", code)
