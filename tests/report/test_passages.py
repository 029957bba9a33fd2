"""Texts in the report."""

import re
from functools import cache
from html import unescape

import numpy as np
import pytest
from matplotlib.colors import to_rgb

import words
from report import examples
from report.examples import Page
from report.test_commands import command, saved
from report.test_exports import texts
from report.test_tasks import dry_run, under
from salcheck.report.page import as_page
from salcheck.report.passage import Passage

TEXTS = ["unwatchable <b> $x^$\nfilm", "שלום עולם fine film זה סרט", "a dull film " * 200, "bad"]


@cache
def sentences():
    settings = {"explainers": ["input_x_gradient"], "metrics": ["pearson"], "views": "signed"}
    settings |= {"tokenizer": words.tokenizer(model_max_length=512), "words": True}
    settings |= {"pictures": [0, 1, 2], "repeats": 1}
    with pytest.warns(UserWarning, match="cut to 512 tokens"):
        return examples.run(words.model("bag"), TEXTS, **settings)


def lines(html):
    """For each coloured text, its direction, and its words with their colours."""
    html = html.decode() if isinstance(html, bytes) else html
    spans = r'<span style="background:(#\w+)">(.*?)</span>'
    return [
        (direction, [(unescape(word), to_rgb(fill)) for fill, word in re.findall(spans, line)])
        for direction, line in re.findall(r'<p class="words" dir="(\w+)">(.*?)</p>', html)
    ]


def test_each_word_has_the_colour_of_its_value_trained_above_randomized():
    result = sentences()
    own = result.pictures.query("sample == 0")
    maps = own[own["kind"].isin(["trained", "randomized"])]["image"]
    for html in (examples.page(sentences), result._repr_html_()):
        for image, (_, line) in zip(maps, lines(html)[:4], strict=True):
            assert "".join(word for word, _ in line) == "unwatchable<b>$x^$↵film"
            assert line[0][0] == "unwatchable"  # Three tokens, and one colour.
            values = image[[1, *range(4, 12)]]
            warmth = [red - blue for _, (red, _, blue) in line]
            assert np.corrcoef(values, warmth)[0, 1] > 0.99
        assert "unwatchable <b> $x^$↵film" in Page(html).text
        assert "embeds 3 of the run's texts" in Page(html).text and not Page(html).all("img")


def test_a_text_runs_in_the_direction_of_most_of_its_words():
    directions = {line[0][0]: direction for direction, line in lines(examples.page(sentences))}
    assert directions == {"unwatchable": "ltr", "שלום": "rtl", "a": "ltr"}
    drawn = sentences().plot_cascade(sample=1).axes[0].texts
    lefts = {text.get_text(): text.get_position()[0] for text in drawn}
    order = ["[SEP]", "סרט", "זה", "fine", "film", "עולם", "שלום", "[CLS]"]
    assert sorted(order, key=lefts.get) == order


def test_the_figure_draws_the_words_as_they_are_on_their_colours():
    figure = sentences().plot_cascade()
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert texts(figure).count("unwatchable") == 4 + 2 and "$" in texts(figure)
    fills = figure.axes[0].collections[0].get_facecolors()[:9, :3]
    assert fills == pytest.approx(np.array([c for _, c in lines(examples.page(sentences))[0][1]]))


def test_a_long_text_is_whole_in_the_page_which_says_that_the_model_saw_no_more():
    page = examples.page(sentences)
    assert len(lines(page)[-1][1]) == 510
    assert Page(page).text.count("The text was cut") == 1


def test_an_excerpt_holds_the_words_that_weigh_most_and_says_so():
    values = np.zeros(512, np.int8)
    values[400:440] = -128
    whole = Passage.of(np.array([f" w{i}" for i in range(512)]), np.arange(512))
    excerpt = whole.excerpt(40, [values])
    assert [word.text for word in excerpt.words] == ["…", *(f"w{i}" for i in range(400, 440)), "…"]
    assert "40 of its 512 words" in excerpt.note


def test_padding_is_dropped_and_no_token_is_invisible_or_steers_the_text():
    pieces = np.array(["", "", "a\u202eb", "\n", " ", "", "می\u200cرو", " [SEP] ", "x"])
    found = Passage.of(pieces, np.array([-1, -1, 0, 1, 2, 3, 4, -1, 5])).words
    assert [word.text for word in found] == ["a b", "↵", "␣", "␣", "می\u200cرو", "[SEP]", "x"]
    assert [word.place for word in found] == [2, 3, 4, 5, 6, None, 8]
    assert found[-1].is_spaced and not found[1].is_spaced


def test_texts_can_be_kept_out_and_the_note_is_true(tmp_path):
    saved(sentences(), tmp_path)
    for option, note in (([], "embeds 3 of your texts"), (["--no-pictures"], "embeds none")):
        assert note in command("report", tmp_path, *option)
        assert ("unwatchable" in (tmp_path / "report.html").read_text()) == (not option)
    without = examples.changed(sentences(), pictures=sentences().pictures[:0])
    assert not re.search("unwatchable|embeds", without._repr_html_() + repr(sentences()))


def test_the_wording_fits_text_and_names_a_generated_token():
    result = under("generation", "token", sentences())
    result.run["data"]["class_names"] = dict.fromkeys("01", " film\n")
    shown = Page(as_page(result)).text.partition("Explainers input_x")[0] + dry_run(result)
    assert r"#0: token ' film\n'" in shown and "4 of up to 512 tokens" in shown
    assert not re.search("shifted|pixel|of shape|channel axis|Click a picture", shown)
