"""The manual's links lead somewhere, and its examples run: with tiny models, and with sizes cut down."""

import re
import shlex
import shutil
from pathlib import Path

import infer_prof
import pytest
from infer_prof import Report, options
from infer_prof.cli import driver, parser
from infer_prof.engine import kv_policy
from infer_prof.runtimes import registry
from support import pages
from support.pages import command_lines, with_tiny_models
from support.peers import require

SAVED = Path(__file__).parents[1] / "saved"
ONLY_PARSED = re.compile(r"ollama:|openai:|cuda|--torch-matrix|compile=")
MOST = {"prompt_tokens": 32, "new_tokens": 4, "depth": 32, "repeat": 2, "warmup": 1, "samples": 1, "threads": 1}
MOST["seconds"] = 1
WITHOUT_A_MODEL = {"gemma": {"model": "gemma"}, "mask": {"vocab_size": [1000], "batch": [1]}, "draft": {"groups": [1]}}


def page_name(page):
    return page.name


def anchors(page):
    parsed = pages.tokens(page)
    titles = [parsed[index + 1].content for index, token in enumerate(parsed) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.slow
@pytest.mark.parametrize("page", [*pages.MANUAL, pages.CONTRIBUTING], ids=page_name)
def test_links_resolve(page):
    parts = [child for token in pages.tokens(page) for child in token.children or ()]
    for link in filter(None, (part.attrGet("href") or part.attrGet("src") for part in parts)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    readme = pages.MANUAL[0].read_text(encoding="utf-8")
    assert [page.name for page in pages.MANUAL[1:] if f"(docs/{page.name}" not in readme] == []


def cut_down(settings):
    def at_most(value, most):
        return sorted({min(each, most) for each in value}) if isinstance(value, list) else min(value, most)

    return {name: at_most(settings[name], most) for name, most in MOST.items() if settings.get(name) is not None}


@pytest.fixture
def _stand_ins(tmp_path, monkeypatch, probes, quick_calibration, tiny_gemma4, tiny_llama, tiny_llama_gguf):
    """An empty folder but for the files that examples may take for granted."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_gemma4, "gemma")
    shutil.copytree(tiny_llama, "model")
    for name in ("model.gguf", "m.gguf"):
        shutil.copy(tiny_llama_gguf, name)
    report = Report.load(SAVED / "profile.json")
    for name in ("run.json", "run.zip", "run.csv", "old.json", "new.json", "main.zip", "branch.zip"):
        report.save(name)
    for name in ("profile", "bench", "gemma", "check", "kv", "mask", "draft", "predict", "tune"):
        command = getattr(infer_prof, name)
        monkeypatch.setitem(
            vars(infer_prof), name, lambda *args, run=command, **settings: run(*args, **settings | cut_down(settings))
        )


def try_line(line, is_excused):
    name, settings = parser.parse(shlex.split(with_tiny_models(line), comments=True)[1:])
    if is_excused or ONLY_PARSED.search(line):
        for runtime in options.listed(settings.get("runtimes") or settings.get("runtime")):
            registry.parse(runtime)
        for policies in options.listed(settings.get("kv")):
            kv_policy.sweep(policies)
        return
    if "llama.cpp" in line:
        require("llama_cpp")
    if name in WITHOUT_A_MODEL and settings["model"] is None:
        settings |= WITHOUT_A_MODEL[name]
    if "repeat" in settings:
        settings["repeat"] = MOST["repeat"]
    assert driver.execute(name, settings | cut_down(settings)) == "ok", line


def has_examples(page):
    return any(block.language == "python" or command_lines(block) for block in pages.blocks(page))


@pytest.mark.slow
@pytest.mark.usefixtures("_stand_ins")
@pytest.mark.parametrize("page", list(filter(has_examples, pages.MANUAL)), ids=page_name)
def test_examples_run(page, capsys):
    names = {"infer_prof": infer_prof, "pandas": require("pandas")}
    for block in pages.blocks(page):
        if block.language == "python":
            program = compile(with_tiny_models(block.code), page.name, "exec")
            if not block.is_excused and not ONLY_PARSED.search(block.code):
                exec(program, names)
        for line in command_lines(block):
            try_line(line, block.is_excused)
            # A command succeeds if any one of its runtimes does.
            assert not re.search(r"\bfailed\b", capsys.readouterr().out), line
