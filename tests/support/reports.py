"""Looks into reports and at their pages."""

import io

from infer_prof.render import terminal


def codes(report):
    """Without those that depend on what else this machine is doing, or that every quick test would get."""
    return {notice["code"] for notice in report.warnings} - {"busy_machine", "swapping", "few_samples"}


def message(report, code):
    return " ".join(notice["message"] for notice in report.warnings if notice["code"] == code)


def page(report):
    """As a terminal of 80 columns shows it."""
    console = terminal.plain_console()
    console.file, console.width = io.StringIO(), 80
    terminal.show(report, console)
    return console.file.getvalue()


def prose(report):
    """The page without its line breaks, to look for a sentence in."""
    return " ".join(page(report).split())


def widest(shown):
    """Shell lines are never broken, so they don't count."""
    return max(len(line) for line in shown.splitlines() if not line.startswith("    infer-prof "))
