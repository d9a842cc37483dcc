"""The HTML page, in a real browser."""

import itertools
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from infer_prof import Report
from infer_prof.pages import html_file, notebook
from infer_prof.pages.text import duration
from support import browser as browsers
from support import material
from support.material import SPELT_OUT


@pytest.fixture(scope="module")
def browser():
    with browsers.chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def drawn(browser, tmp_path_factory):
    @contextmanager
    def drawn(report, **options):
        report.save(path := tmp_path_factory.mktemp("page") / "run.html")
        with browsers.opened(browser, path, **options) as page:
            page.wait_for_selector("html[data-drawn]")
            yield page
        path.unlink()

    return drawn


@pytest.fixture(scope="module")
def report():
    return material.profiled()


@pytest.fixture(scope="module")
def page(drawn, report):
    with drawn(report, color_scheme="dark") as page:
        yield page


def chart(page, title):
    return page.locator(f'.plot[aria-label="{title}"]')


def traces(page, title):
    return chart(page, title).evaluate("plot => plot.data")


@pytest.mark.slow
def test_the_conclusions_come_first_and_the_charts_are_drawn(page):
    titles = page.locator("h2").evaluate_all("all => all.map(title => title.firstChild.textContent.trim())")
    assert list(dict.fromkeys(titles))[:4] == ["Setup", "Speed", "Findings", "Time by component"]
    assert page.locator('[data-title="Findings"] code').first.inner_text().startswith("infer-prof ")
    for title, mark in (
        ("Prefill time by component", ".barlayer .point"),
        ("Decode time by component", ".barlayer .point"),
        ("Time by layer and component", ".hm image"),
        ("Roofline", ".scatterlayer .point"),
        ("Time to first token", "path.box"),
        ("Time between tokens", "path.box"),
    ):
        assert chart(page, title).locator(mark).count() > 0


def test_the_charts_hold_the_reports_figures(page, report):
    phase = report.runs[0]["phases"]["decode"]
    bands = traces(page, "Decode time by component")
    assert sum(band["x"][0] for band in bands if band["y"][0] == 0) == pytest.approx(phase["seconds"] * 1e3)

    [heat] = traces(page, "Time by layer and component")
    inside_s = sum(row["seconds"] for row in report.layers("decode") if row["run"] == 0)
    assert sum(10**z for row in heat["z"] for z in row if z is not None) == pytest.approx(inside_s)

    memory, *others = traces(page, "Roofline")
    assert memory["y"][0] / memory["x"][0] == pytest.approx(report.machine["read_gb_s"])
    assert memory["y"][1] == pytest.approx(report.machine["f32_gflop_s"])
    row = next(row for row in report.components("decode") if row["component"] == "ffn_gate_up")
    points = [point for trace in others for point in zip(trace["x"], trace["y"], strict=True)]
    assert (row["flops"] / row["bytes"], row["gflop_s"]) in points


def test_pointing_at_a_bar_tells_its_time(page, report):
    plot = chart(page, "Decode time by component")
    name = traces(page, "Decode time by component")[0]["name"]
    plot.locator(".barlayer .point").first.hover(force=True)
    row = next(row for row in report.components("decode") if row["component"] == name)
    assert f"{name}{duration(row['seconds'])}" in plot.locator(".hovertext").text_content()


def test_a_menu_changes_the_view(page):
    menu = page.locator(".chart", has_text="Time by layer").locator("select")
    [before] = traces(page, "Time by layer and component")
    menu.select_option(label="prefill · native")
    [after] = traces(page, "Time by layer and component")
    menu.select_option(index=0)
    assert before["z"] != after["z"]


def test_tables_sort_by_value_across_units_and_keep_their_total(page, report):
    table = page.locator('[data-title="Decode by component"] table')
    times = [duration(row["seconds"]) for row in report.components("decode") if row["run"] == 0]
    assert len({time.split()[1] for time in times}) > 1
    table.get_by_role("button", name="component").click()
    for expected in (times, times[::-1]):
        table.get_by_role("button", name="time").click()
        assert table.locator("tbody td:nth-child(2)").all_inner_texts() == expected
        assert table.locator("tr").last.inner_text().startswith("total")


@pytest.mark.slow
def test_the_theme_follows_the_system_until_it_is_switched(page):
    def reds():
        page.wait_for_selector("html[data-drawn]")
        script = "all => all.map(each => +getComputedStyle(each).backgroundColor.match(/\\d+/)[0])"
        return page.locator("body, .plot .main-svg:first-child").evaluate_all(script)

    assert max(reds()) < 50
    page.click("#theme")
    assert min(reds()) > 200


@pytest.mark.slow
def test_a_sweep_has_curves(drawn):
    with drawn(material.swept()) as page:
        curves = {each["name"]: (each["x"], each["y"]) for each in traces(page, "Prefill speed by prompt tokens")}
        assert curves == {"slow": ([8, 64], [16, 128]), "fast": ([8, 64], [32, 256])}
        assert "Install it." in page.inner_text("main")


@pytest.mark.slow
def test_runtimes_are_stacked_side_by_side_and_the_unmeasured_has_no_chart(drawn):
    with drawn(material.compared()) as page:
        bands = traces(page, "Prefill time by component")
        assert {band["name"]: dict(zip(band["y"], band["x"], strict=True)) for band in bands} == {
            "ffn_gate_up": {0: 250},
            "ffn_act": {0: 125},
            "lm_head": {1: 250},
            "other": {0: 125, 1: 250},
        }
        assert chart(page, "Roofline").count() == chart(page, "Decode time by component").count() == 0


@pytest.mark.slow
def test_foreign_text_stays_text(drawn, report):
    with drawn(material.awkward(report)) as page:
        assert page.inner_text("h1") == SPELT_OUT
        assert f'"{SPELT_OUT}"' in page.locator("td").all_inner_texts()
        assert SPELT_OUT in chart(page, "Time to first token").locator(".ytick").all_text_contents()
        assert page.locator("img, b, svg .ytick a").count() == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["machine", "check", "diff", "verify", "capacity"])
def test_reports_without_runs_have_a_page(kind, drawn):
    report = next(report for report in map(Report.load, material.SAVED) if report.kind == kind)
    with drawn(report) as page:
        assert page.title().startswith(f"infer-prof {kind}")
        assert page.locator("dd").count() > 0
        assert (page.locator(".plot .point").count() > 0) == (kind != "verify")


@pytest.mark.slow
@pytest.mark.parametrize("path", material.SAVED, ids=lambda path: path.stem)
def test_no_column_is_clipped_at_1200_pixels(path, browser, tmp_path):
    # Without the charts, whose script takes seconds to load.
    (tmp_path / "run.html").write_text(html_file.render(Report.load(path)._page()), encoding="utf-8")
    with browsers.opened(browser, tmp_path / "run.html") as page:
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"] == 1200
        hidden_px = page.locator(".scroll").evaluate_all("all => all.map(each => each.scrollWidth - each.clientWidth)")
        assert not any(hidden_px)


@pytest.fixture
def kernel(monkeypatch):
    """Shows reports as a cell of a new notebook would."""
    monkeypatch.setattr(notebook, "_holder", {})
    requests = itertools.count()

    def run_cell(cell, *reports, deleted=()):
        header = {"msg_id": next(requests), "metadata": {"cellId": cell, "deletedCells": list(deleted)}}
        shell = SimpleNamespace(parent_header=header)
        monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
        return [report._repr_html_() for report in reports]

    return run_cell


@pytest.mark.slow
def test_the_reports_of_a_notebook_share_one_plotting_script(browser, kernel, tmp_path):
    outputs = [*kernel("a", material.swept(), material.swept()), *kernel("b", material.swept())]
    assert [len(output) > 1e6 for output in outputs] == [True, False, False]
    (path := tmp_path / "notebook.html").write_text(f"<meta charset=utf-8>{''.join(reversed(outputs))}", "utf-8")
    with browsers.opened(browser, path) as page:
        for frame in (page.frame_locator("iframe").nth(index) for index in range(3)):
            frame.locator("html[data-drawn]").wait_for()
            assert frame.locator(".plot .point").count() > 0
        assert page.evaluate("typeof Plotly") == "undefined"


def test_the_script_comes_again_when_its_output_is_gone(kernel):
    cells = [("a", ()), ("b", ()), ("a", ()), ("b", ()), ("b", ["a"])]
    sizes = [len(kernel(cell, material.swept(), deleted=deleted)[0]) for cell, deleted in cells]
    assert [size > 1e6 for size in sizes] == [True, False, True, False, True]
