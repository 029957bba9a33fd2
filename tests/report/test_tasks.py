"""The report under tasks other than classification, on records that are edited to be theirs."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import salcheck
from report import examples
from report.examples import HOSTILE, Page
from report.test_commands import command, saved
from report.test_exports import texts
from report.test_page import decoded, painter
from salcheck.report import preview, text
from salcheck.report.page import as_page
from salcheck.results.result import made_public

YELLOW = 255, 214, 0


def under(name, target, result=None, **options):
    result = examples.changed(result or examples.ordinary())
    record = {"name": name, "label": name, "description": "Its own words.", "options": options}
    result.run["task"] = record | {"package": "theirs", "version": "2", "target": target}
    result.run["model"] |= {"classes": None, "explained": "a number"}
    return result


def with_region(result, mask):
    inputs = result.pictures.query("kind == 'input'")
    regions = inputs.assign(kind="region", image=[mask] * len(inputs))
    result.pictures = pd.concat([result.pictures, regions], ignore_index=True)
    return result


def dry_run(result):
    out, extra = io.StringIO(), {"retrained": 0, "problems": []}
    preview.show(result.run | extra, text.console(file=out))
    return " ".join(out.getvalue().split())


def test_a_regression_is_reported_with_r2_and_without_classes():
    result = under("regression", "output")
    result.run["data"] |= {"accuracy": None, "r2": -0.25}
    page = Page(as_page(result)).text
    for shown in (repr(result), page, Page(result._repr_html_()).text):
        assert "Sequential (regression) on 8 samples, R² -0.25" in shown
    assert "task regression explained a number" in dry_run(result)
    assert "R² -0.250" in dry_run(result)
    assert "Its own words." in page and "regression, from theirs 2" in page
    for shown in (repr(result), page.partition("How this was run")[0], dry_run(result)):
        assert not any(word in shown for word in ("class", "logit", "accuracy", "None"))


def test_a_released_result_is_a_classification():
    result = salcheck.load(Path(__file__).parents[1] / "results" / "format-1")
    assert "task" not in result.run
    assert "(classification) on" in repr(result)
    assert " classes" in Page(as_page(result)).text


@pytest.mark.parametrize(("word", "ending"), [("reference", ": reference {}"), ("", "")])
def test_a_title_uses_the_tasks_word_and_no_name_of_a_class(word, ending):
    result = under("embedding", word)
    result.run["data"]["class_names"] = dict.fromkeys("012", "cat")
    sample, target = result.pictures[["sample", "target"]].iloc[0]
    title = f"#{sample}{ending.format(target)}"
    assert title in [choice["value"] for choice in Page(as_page(result)).all("input")]
    assert f"cascading, magnitude maps of {title}" in texts(result.plot_cascade())


def test_retrained_regressions_report_their_r2():
    result = under("regression", "output", examples.retrained("reseeded", "labels"))
    result.run["stages"][-1]["training"] = [
        {"model": "twin", "training_r2": 0.99, "held_out_r2": 0.5},
        *({"model": "random", "training_r2": r2, "held_out_r2": -r2} for r2 in (0.96, 0.98)),
    ]
    shown = " ".join(repr(result).split())
    assert "the twin reached 0.99 training R² and 0.50 held-out R²" in shown
    assert "0.96 to 0.98 training R² and -0.98 to -0.96 held-out R²" in shown


@pytest.mark.parametrize("shape", [(1, 12, 12), (2, 6, 12, 12)])
def test_the_region_is_outlined_on_the_input_in_page_and_figure(shape, tmp_path):
    mask = np.zeros((12, 12), np.int8)
    mask[:3, 6:9] = 127
    result = with_region(under("segmentation", "class", examples.shaped(*shape)), mask)
    result = salcheck.load(saved(result, tmp_path))
    page, figure = Page(as_page(result)), result.plot_cascade()
    for image in (decoded(page.all("img")[0]), figure.axes[0].images[0].get_array()):
        line = (np.asarray(image) == YELLOW).all(-1)
        cells = line.reshape(12, len(line) // 12, 12, -1).any((1, 3))
        assert np.argwhere(cells != (mask > 0)).tolist() == [[1, 7]]  # The middle stays clear.
    assert "yellow outline" in page.text and "yellow outline" in " ".join(texts(figure))


def test_a_region_that_cannot_be_seen_is_not_called_outlined():
    empty = np.zeros((12, 12), np.int8)
    assert "outside this slice" in painter(1, 6, 12, 12, channel_axis=1).region_note(empty)
    signal = with_region(under("segmentation", "class", examples.shaped(200)), np.ones(200, "i1"))
    assert "outline" not in Page(as_page(signal)).text


def test_a_tasks_record_stays_text_and_keeps_no_secret():
    result = made_public(under(HOSTILE[0], HOSTILE[1], token="hush", rows="/home/ann/rows.npy"))
    page = Page(as_page(result))
    assert HOSTILE[0] in page.text and len(page.all("script")) == 1
    assert "hush" not in str(result.run) and "/home/ann" not in str(result.run)


def test_compare_says_when_tasks_or_their_options_differ(tmp_path):
    first = saved(under("embedding", "reference", rows="a"), tmp_path / "a")
    second = saved(under("embedding", "reference", rows="b"), tmp_path / "b")
    third = saved(examples.ordinary(), tmp_path / "c")
    assert "embedding, rows: a, then b" in command("compare", first, second)
    assert "different tasks" not in command("compare", first, second)
    assert "different tasks, embedding and classification" in command("compare", first, third)
