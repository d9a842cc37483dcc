#!/usr/bin/env python3
"""Draws the top of a saved report's HTML page, for the README. It needs the test extra, and chromium on PATH."""

import argparse
import shutil
import tempfile
from pathlib import Path

import infer_prof
from playwright.sync_api import sync_playwright

WIDTH_PX = 1360
GAP_PX = 7


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="a saved report or bundle")
    parser.add_argument("image", type=Path, nargs="?", default=Path(__file__).parents[1] / "docs/report.png")
    parser.add_argument("--dark", action="store_true")
    parser.add_argument("--whole", action="store_true", help="go on past the fourth chart")
    args = parser.parse_args()
    chromium = shutil.which("chromium") or parser.error("chromium is not on PATH. Install it.")

    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        file = Path(folder) / "report.html"
        try:
            infer_prof.report(args.report, file)
        except infer_prof.InferProfError as error:
            parser.error(str(error))
        page = playwright.chromium.launch(executable_path=chromium).new_page(
            viewport={"width": WIDTH_PX, "height": 600}, color_scheme="dark" if args.dark else "light"
        )
        page.goto(file.as_uri())
        page.wait_for_selector("html[data-drawn]")
        shown = [] if args.whole else page.locator(".chart").all()[:4]
        box = (shown[-1] if shown else page.locator("body")).bounding_box()
        assert box is not None
        height_px = box["y"] + box["height"] + GAP_PX
        page.screenshot(path=args.image, full_page=True, clip={"x": 0, "y": 0, "width": WIDTH_PX, "height": height_px})


if __name__ == "__main__":
    main()
