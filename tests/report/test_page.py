import base64
import io
import re
from itertools import product

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from report import examples
from report.examples import HOSTILE, Page
from salcheck.report.chart import Chart
from salcheck.report.curves import Curve, Curves
from salcheck.report.page import as_page, saved_note
from salcheck.report.tiles import Painter
from salcheck.report.wording import OUTCOMES


def decoded(img):
    return Image.open(io.BytesIO(base64.b64decode(img["src"].split(",")[1])))


def painter(*shape, channel_axis=None, names=None, **options):
    return Painter(
        {"shape": shape, "channel_axis": channel_axis, "feature_names": names}, **options
    )


def test_sections_come_in_reading_order():
    text = Page(examples.page(examples.ordinary)).text
    marks = "Findings under cascading", "cannot prove", "Comparison matrix", "The maps, stage"
    marks += "What is retained", "Measures after", "Agreement between", "no luck", "How this was"
    places = [text.index(mark) for mark in marks]
    assert places == sorted(places)


def test_a_cell_shows_its_interval_levels_and_undefined_count():
    result = examples.ordinary()
    c = result.summary.query("explainer == 'gradient' and randomization == 'full'").iloc[0]
    text = Page(examples.page(examples.ordinary)).text
    assert (
        f"{c.retained:z.2f} {OUTCOMES[c.verdict]} [{c.retained_low:z.2f}, {c.retained_high:z.2f}]"
        f" 0/24 undefined mean {c['mean']:z.2f}, chance {c.chance:z.2f}, control {c.control:z.2f}"
    ) in text
    assert "24/24 undefined" in text
    assert "nan" not in text.lower().split()


def test_the_input_is_pictured_as_it_was_given():
    result = examples.ordinary()
    given = examples.noise(1, 12, 12)[result.pictures["sample"][0], 0].numpy()
    shown = np.asarray(decoded(Page(examples.page(examples.ordinary)).all("img")[0]))
    assert np.corrcoef(given.ravel(), shown.ravel())[0, 1] > 0.999


def test_users_text_adds_no_tags_to_page_or_notebook():
    result = examples.hostile()
    for html, scripts in ((as_page(result), 1), (result._repr_html_(), 0)):
        page = Page(html)
        assert all(label in page.text for label in HOSTILE)
        assert len(page.all("script")) == scripts
        assert not page.all("u") + page.all("s")
        assert all(img["src"].startswith("data:image/png") for img in page.all("img"))


def test_a_run_in_which_everything_failed_says_why():
    result = examples.nothing()
    text = Page(as_page(result)).text
    assert "Nothing was compared" in text
    assert "broken failed: ValueError: <b>no luck</b>" in text
    assert "Comparison matrix" not in text


def test_saved_run_writes_the_page_and_pictures_can_be_left_out(tmp_path):
    model, inputs = examples.flat_model(144), examples.noise(1, 12, 12)
    for count, words in ((2, "embeds 2 of your inputs"), (0, "embeds none")):
        folder = tmp_path / str(count)
        result = examples.run(model, inputs, pictures=count, out=folder)
        images = Page((folder / "report.html").read_bytes()).all("img")
        assert len({img["src"] for img in images if img["alt"] == "input"}) == count
        assert bool(images) == bool(count)
        assert words in saved_note(result)
        assert str(folder / "report.html") in saved_note(result)


@pytest.mark.parametrize(
    ("shape", "settings", "words"),
    [
        ((8,), {}, "Each feature has a bar"),
        ((200,), {}, "a bar's height"),
        ((3, 80), {"channel_axis": 1}, "a bar's height"),
        ((80, 3), {"channel_axis": -1}, "a bar's height"),
        ((80, 3), {}, "a band for each channel"),
        ((2, 6, 10, 10), {}, "middle slice"),
    ],
)
def test_each_kind_of_data_gets_a_fitting_picture(shape, settings, words):
    page = Page(as_page(examples.shaped(*shape, **settings)))
    assert words in page.text
    assert all(
        decoded(img).getextrema()[0] != decoded(img).getextrema()[1] for img in page.all("img")
    )


def test_a_feature_bar_points_the_way_of_its_sign():
    bars = painter(2).map(np.array([127, -64], np.int8), "signed").convert("RGB")
    (red, _, blue), middle = bars.getpixel((bars.width - 1, 3)), bars.width // 2
    assert red > blue
    red, _, blue = bars.getpixel((middle - 15, 9))
    assert blue > red
    assert bars.getpixel((middle - 18, 9)) == bars.getpixel((0, 3)) == (255, 255, 255)


def test_a_shrunken_map_keeps_its_one_peak():
    peak = np.zeros((112, 112), np.int8)
    peak[11, 101] = 127
    small = painter(3, 224, 224, channel_axis=1, side=56).map(peak, "magnitude").convert("L")
    assert np.argwhere(np.asarray(small) < 60).tolist() == [[5, 50]]


def test_a_curve_breaks_at_a_missing_stage():
    values = np.array([1, np.nan, 0.5, 0])
    curve = Curve(values, values, values, {})
    chart = Chart(Curves("r", "v", "m", list("abcd"), {"e": curve}))
    assert [c for c in chart.line(values) if c.isalpha()] == ["M", "M", "L"]
    assert chart.band(curve).count("z") == 1
    heights = {text: y for y, text in chart.ticks}
    assert f",{heights['1']}M" in chart.line(values)
    assert chart.line(values).endswith(f",{heights['0']}")


def test_twelve_explainers_by_fourteen_stages_of_noise_stay_a_few_megabytes():
    result, rng = examples.changed(examples.ordinary()), np.random.default_rng(0)
    labels, stages = [f"e{i}" for i in range(12)], [f"s{i}" for i in range(14)]
    maps = list(product(labels, ["magnitude", "signed"]))
    cell = result.summary.iloc[0].to_dict() | {"randomization": "cascading"}
    result.summary = pd.DataFrame(
        cell | {"explainer": explainer, "view": view, "stage": stage, "metric": metric}
        for (explainer, view), stage, metric in product(maps, stages, "abc")
    )
    result.run["stages"] = [result.run["stages"][-1] | {"stage": stage} for stage in stages]
    rows = []
    for sample in range(4):
        rows.append(("input", "", "", "", "", sample, 0, rng.random((3, 112, 112))))
        for (explainer, view), stage in product(maps, ["", *stages]):
            image = rng.integers(-127 * (view == "signed"), 128, (112, 112), np.int8)
            kind, randomization = ("randomized", "cascading") if stage else ("trained", "")
            rows.append((kind, explainer, view, randomization, stage, sample, 0, image))
    result.pictures = pd.DataFrame(rows, columns=result.pictures.columns)
    result.pairs = result.pictures.drop(columns="image").assign(metric="a", repeat=0, value=0.5)
    page = as_page(result)
    assert page.count(b"<img") == 4 * 2 * (12 * 15 + 1)
    assert len(page) < 6_000_000


def test_a_picture_has_its_own_pairs_share_beside_that_of_all_pairs():
    result = examples.ordinary()
    sample = result.pictures["sample"].iloc[-1]
    where = "explainer == 'gradient' and view == 'signed' and stage == '3' and metric == 'spearman'"
    cell = result.summary.query(where).iloc[0]
    value = result.pairs.query(f"{where} and repeat == 0 and sample == {sample}")["value"].item()
    own, pooled = f"{(value - cell.chance) / (1 - cell.chance):z.2f}", f"{cell.retained:z.2f}"
    assert own != pooled
    assert f"{own}{pooled}" in Page(examples.page(examples.ordinary)).text
    figure = result.plot_cascade(view="signed", sample=sample)
    assert f"{own} ({pooled})" in [text.get_text() for text in figure.axes[0].texts]


def test_under_labels_the_twin_is_named_as_the_reference():
    result = examples.retrained("labels")
    text = Page(as_page(result)).text
    assert text.count("compared with the twin's map") == 2 and "values for the twin's map" in text
    assert not re.search("(with|for|from) the trained map", text)
    figure = result.plot_curves()
    assert figure.axes[0].get_xticklabels()[0].get_text() == "twin"
    assert "the twin's map" in figure.get_suptitle()
    assert "twin" not in Page(examples.page(examples.ordinary)).text


def test_no_figure_or_reason_is_left_to_a_tooltip():
    result = examples.ordinary()
    page = Page(examples.page(examples.ordinary))
    assert not [tag for tag, attributes in page.tags if "title" in attributes]
    for cell in result.summary.query("explainer == 'gradient'").itertuples():
        assert f"[{cell.retained_low:z.2f}, {cell.retained_high:z.2f}]" in page.text
    assert all(reason in page.text for reason in result.summary["reason"].dropna())
