import csv
import io
import subprocess
import sys

import matplotlib
import pytest
from markdown_it import MarkdownIt
from matplotlib.text import Text

from report import examples
from report.examples import HOSTILE, Page
from salcheck import SalcheckError
from salcheck.report.markup import as_csv
from salcheck.results.folder import save

PLOTS = "plot_matrix", "plot_cascade", "plot_curves"


def texts(figure):
    return [text.get_text() for text in figure.findobj(Text)]


def test_markdown_renders_labels_as_they_were_written():
    page = Page(MarkdownIt().enable("table").render(examples.hostile().to_markdown()))
    assert all(label in page.text for label in HOSTILE)
    assert {tag for tag, _ in page.tags} == {
        "p",
        "strong",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
    }
    assert len(page.all("td")) == 3 * len(HOSTILE)


def test_markdown_and_latex_hold_the_matrix():
    result = examples.ordinary()
    cell = "1.00 fails [1.00, 1.00]"
    assert f"| sobel | magnitude | {cell} | {cell} |" in result.to_markdown()
    assert r"sobel & 1.00 fails & 1.00 fails \\" in result.to_latex()
    # Two matrices, the trained maps' measures, and those after each randomization.
    assert result.to_latex().count(r"\begin{tabular}") == 5
    assert result.to_latex("full").count(r"\begin{tabular}") == 3
    with pytest.raises(SalcheckError, match="Did you mean 'full'"):
        result.to_markdown("ful")


def test_latex_escapes_labels():
    latex = examples.hostile().to_latex()
    assert r"\$x\_1\textasciicircum{}\$ \& 100\% \{\#\textasciitilde{}\} & " in latex
    assert r"{[}red{]}a\textbackslash{}b{[}/{]} {*}c{*} & " in latex


def test_a_spreadsheet_finds_no_formula():
    rows = csv.DictReader(io.StringIO(as_csv(examples.hostile().summary).decode()))
    assert {row["explainer"] for row in rows if "cmd" in row["explainer"]} == {f"'{HOSTILE[3]}"}


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize("plot", PLOTS)
def test_figures_draw_labels_that_are_not_valid_mathematics(plot):
    before = dict(matplotlib.rcParams.copy())
    figure = getattr(examples.hostile(), plot)()
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert any(HOSTILE[2] in text for text in texts(figure))
    assert dict(matplotlib.rcParams.copy()) == before


def test_curves_plot_the_summary():
    result = examples.ordinary()
    cells = result.summary.query(
        "explainer == 'gradient' and view == 'signed' and metric == 'topk'"
        " and randomization == 'cascading'"
    )
    lines = result.plot_curves(view="signed", metric="topk").axes[0].lines
    retained, threshold, chance, control, _ = (line.get_ydata().tolist() for line in lines)
    assert retained == [1, *cells["retained"]]
    assert (threshold, chance) == ([0.5] * 3, [0] * 3)
    expected = cells.eval("(control - chance) / (rerun - chance)")
    assert control[1:] == pytest.approx(expected.tolist())


def test_cascade_has_a_tile_for_the_input_each_control_and_each_map():
    assert len(examples.ordinary().plot_cascade().axes[0].images) == 1 + 2 + 3 * (1 + 2)
    assert "twin" in texts(examples.retrained("reseeded", "labels").plot_cascade())


def test_a_plot_of_what_is_not_there_says_what_is():
    result = examples.ordinary()
    with pytest.raises(SalcheckError, match="Did you mean 'spearman'"):
        result.plot_curves(metric="sperman")
    with pytest.raises(SalcheckError, match="no sample 99"):
        result.plot_cascade(sample=99)
    with pytest.raises(SalcheckError, match="no pictures"):
        examples.changed(result, pictures=result.pictures[:0]).plot_cascade()
    for plot in PLOTS:
        with pytest.raises(SalcheckError, match="nothing to plot"):
            getattr(examples.nothing(), plot)()


def test_page_needs_no_matplotlib_and_figures_no_pyplot_or_torch(tmp_path):
    save(examples.changed(examples.shaped(8, views="signed")), tmp_path)
    script = f"""
import sys, salcheck
from salcheck.report.page import as_page
result = salcheck.load({str(tmp_path)!r})
as_page(result)
assert "matplotlib" not in sys.modules
result.plot_matrix(), result.plot_cascade(), result.plot_curves()
assert not {{"matplotlib.pyplot", "torch"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
