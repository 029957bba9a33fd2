import shutil
from functools import cache

import pytest
from torch import nn

from report import examples
from report.test_passages import sentences
from salcheck.report.page import as_page

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="there is no chromium on PATH")

# Where each cell of the tables ends, and the label that it carries of its own.
CELLS = """cells => cells.map(cell => [
    cell.getBoundingClientRect().right, getComputedStyle(cell, '::before').content
])"""


@cache
def deep():
    """More stages than a sheet of paper has room for."""
    model = examples.seeded(
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 4), *(nn.Linear(4, 4) for _ in range(13)))
    )
    settings = {"explainers": ["gradient"], "metrics": ["spearman"], "views": "magnitude"}
    settings |= {"randomizations": ["cascading", "full"], "measures": ["gini"], "repeats": 1}
    return examples.run(model, examples.noise(1, 8, 8), **settings)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a result's page, which must make no request and raise no error."""
    page, path, requests, errors = browser.new_page(), tmp_path / "report.html", [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))

    def open_page(result):
        path.write_bytes(as_page(result))
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
    assert errors == []


def test_reader_switches_sample_view_and_randomization(opened):
    page = opened(examples.ordinary())
    maps, shown = page.locator("#maps"), page.locator("#maps table:visible")
    assert shown.count() == 1
    first = shown.get_by_alt_text("input").get_attribute("src")
    maps.get_by_role("group", name="sample").locator("label").last.click()
    assert shown.get_by_alt_text("input").get_attribute("src") != first
    assert shown.get_by_alt_text("trained").count() == 3
    maps.get_by_text("signed", exact=True).click()
    assert shown.get_by_alt_text("trained").count() == 2  # Sobel has no signed view.
    maps.get_by_text("full", exact=True).click()
    assert shown.locator(".stages th").all_inner_texts() == ["stage", "trained", "all"]
    for name in ("matrix", "curves", "measures"):
        panel = page.locator(f"#{name} div.panel:visible")
        assert panel.get_attribute("data-randomization") == "full"
    assert page.locator("#agreement .panel:visible").get_attribute("data-view") == "signed"
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")


def test_keyboard_switches_the_curves(opened):
    page = opened(examples.ordinary())
    page.locator("#curves").get_by_label("spearman", exact=True).press("ArrowRight")
    assert page.locator("#curves div.panel:visible").get_attribute("data-metric") == "topk"


def test_hostile_labels_run_nothing_and_fit_a_phone(opened):
    page = opened(examples.hostile())
    page.set_viewport_size({"width": 360, "height": 700})
    page.locator("#maps").get_by_role("group", name="sample").locator("label").last.click()
    assert page.locator("#maps table:visible").count() == 1
    assert page.locator(".findings dt").all_inner_texts() == [*examples.HOSTILE, "broken"]
    assert page.evaluate("window.hacked") is None
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_finding_leads_to_its_evidence(opened):
    page = opened(examples.ordinary())
    page.locator("#maps").get_by_text("full", exact=True).click()
    page.locator(".findings nav[data-row=sobel]").get_by_text("Curves").click()
    found = page.locator("#curves .found:visible")
    assert found.locator("figcaption").inner_text() == "sobel"
    assert 0 < found.bounding_box()["y"] < page.viewport_size["height"]
    assert found.locator("..").get_attribute("data-randomization") == "cascading"


def test_a_map_is_enlarged_beside_the_input_and_its_reference(opened):
    page = opened(examples.retrained("labels"))
    picture = page.locator("#maps table:visible img").last
    picture.press("Enter")
    captions = page.locator("dialog figcaption").all_inner_texts()
    assert captions[:2] == ["input", "gradient, twin"] and len(captions) == 3
    large = page.locator("dialog img").last
    assert large.get_attribute("src") == picture.get_attribute("src")
    assert large.bounding_box()["width"] > 2 * picture.bounding_box()["width"]
    page.keyboard.press("Escape")
    assert not page.locator("dialog").is_visible()
    picture.click()
    assert page.locator("dialog").is_visible()


def test_on_a_phone_every_stage_keeps_its_labels(opened):
    page = opened(deep())
    page.set_viewport_size({"width": 360, "height": 700})
    page.get_by_text("Every stage", exact=True).click()
    table = page.locator("#matrix details table")
    ends, labels = zip(*table.locator("td").evaluate_all(CELLS), strict=True)
    assert max(ends) <= 360
    assert labels == tuple(f'"{stage}"' for stage in range(14, 0, -1))
    assert "magnitude, spearman" in table.locator("th:visible").inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.parametrize("example", [examples.ranked, sentences])
def test_a_scorecard_and_texts_fit_a_phone_and_paper(opened, example):
    page = opened(example())
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    for width, media in ((360, "screen"), (680, "print")):
        page.set_viewport_size({"width": width, "height": 700})
        page.emulate_media(media=media)
        cells = page.locator(":is(.scorecard td, .words):visible").evaluate_all(CELLS)
        assert max(end for end, _ in cells) <= width
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_print_has_every_stage_randomization_and_closed_section(opened):
    page = opened(deep())
    page.evaluate("""addEventListener('beforeprint', () => {
        window.closed_in_print = document.querySelectorAll('details:not([open])').length
    })""")
    assert page.pdf().startswith(b"%PDF")
    assert page.evaluate("window.closed_in_print") == 0
    assert page.locator("details[open]").count() == 0
    page.set_viewport_size({"width": 680, "height": 900})  # A4 within its margins.
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    for name in ("matrix", "measures"):
        assert page.locator(f"#{name} .panel:visible").count() == 2
    assert max(end for end, _ in page.locator("td:visible").evaluate_all(CELLS)) <= 680
    maps = page.locator("#maps tr[data-row]:visible td").evaluate_all(CELLS)
    assert [label for _, label in maps[-2:]] == ['"2"', '"1"']
