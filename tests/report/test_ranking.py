"""The report of a ranking: one real result, and copies of it with an edited scorecard."""

import math
import re
import shutil
import subprocess

import pandas as pd
import pytest
from markdown_it import MarkdownIt

from report import examples
from report.examples import HOSTILE, Page
from report.test_commands import command, saved
from report.test_exports import texts
from salcheck.criteria import TOO_COSTLY
from salcheck.report import findings
from salcheck.report.matrix import matrices
from salcheck.report.page import as_page

BEST = "input_x_gradient"
USE = f"Use {BEST}: it is the most faithful, finds a planted shortcut and depends on the weights."
NO_SHORTCUT = dict.fromkeys(["shortcut", "shortcut_low", "shortcut_high"], math.nan)


def edited(rows=(), **ranking):
    """`rows` has new values by explainer."""
    result = examples.changed(examples.ranked(), scorecard=examples.ranked().scorecard.copy())
    for label, values in dict(rows).items():
        for column, value in values.items():
            result.scorecard.loc[result.scorecard["explainer"] == label, column] = value
    result.run["ranking"] |= ranking
    return result


def answer(result):
    return " ".join(findings.answer(result, []))


def crowded():
    """Twelve eligible rows, and 25 that are out."""
    result = edited()
    best, _, _, poor, control = result.scorecard.to_dict("records")
    labels = [f"integrated_gradients_{i}" for i in range(37)]
    rows = [best | {"explainer": label, "tier": 1 + i // 6} for i, label in enumerate(labels[:12])]
    causes = "outranked", "faithfulness"
    rows += [poor | {"explainer": k, "failed": causes[i % 2]} for i, k in enumerate(labels[12:])]
    result.scorecard = pd.DataFrame([*rows, control]).astype({"tier": "Int64"})
    cells = result.summary[result.summary["explainer"] == BEST]
    result.summary = pd.concat([cells.assign(explainer=label) for label in labels[:12]])
    result.pictures, result.run["ranking"]["fill_winners"] = result.pictures[:0], {}
    return result, labels


def test_each_form_opens_with_the_answer_then_the_scorecard_then_the_evidence():
    result = examples.ranked()
    row = result.scorecard.iloc[0]
    marks = [
        f"{USE} frozen scores as well, but ignores the upper layers.",
        f"{BEST} and doubled give the same signed maps",
        "a local, known signal in a fine-tuned copy",
        f"{row.faithfulness:.3f} [{row.faithfulness_low:.3f}, {row.faithfulness_high:.3f}]",
        f"not shown to beat the controls {HOSTILE[2]}",
        "how much further the explained score falls",
        "The evidence on sanity",
        "with 99% confidence",
        "worst of 1 to 2 stages, 3 to",
        "gradcam, hirescam, attention, rollout.",
    ]
    pages = Page(examples.page(examples.ranked)).text, Page(result._repr_html_()).text
    for text in (" ".join(repr(result).split()), *pages):
        places = [text.index(mark) for mark in marks]
        assert places == sorted(places)
        assert not re.search(r"\b(nan|None|Not checked)\b|<NA>", text.partition("How this was")[0])
    assert "it has no signed view" not in repr(result)
    assert all("it has no signed view" in text for text in pages)


def test_an_undecided_winner_is_not_said_to_depend_on_the_weights():
    result = edited({BEST: {"sanity": "inconclusive"}})
    result.summary = result.summary.assign(reason="more samples may decide")
    text = answer(result)
    assert text.startswith(f"Use {BEST}: it is the most faithful and finds a planted shortcut.")
    assert re.search("still undecided. .* by spearman, more samples may decide.", text)


def test_a_shortcut_test_without_a_result_is_named_and_not_claimed():
    result = edited({BEST: NO_SHORTCUT, "doubled": NO_SHORTCUT}, no_shortcut="too few were kept")
    assert "finds a planted" not in answer(result)
    for text in (answer(result), result.to_latex(), result.to_markdown()):
        assert "gave no result, and decided nothing: too few were kept." in text


def test_a_tie_and_a_higher_score_limit_the_claim():
    text = answer(edited({"doubled": {"same_as": ""}, "frozen": {"faithfulness": 9}}))
    assert "it is among the most faithful of the eligible, finds" in text
    assert "frozen scores higher, but" in text
    assert re.search("Also in tier 1, .*: doubled.", text)
    assert "ignores" not in answer(edited({"frozen": {"sanity": "insensitive"}}))


def test_a_row_that_is_significantly_less_faithful_is_no_rival():
    assert HOSTILE[2] not in answer(edited({HOSTILE[2]: {"failed": "sanity"}}))


def test_fills_disagree_only_if_their_winners_are_different_maps():
    winners = {"mean": [BEST, "signed"], "sample": ["doubled", "signed"]}
    assert "fill" not in answer(edited(fill_winners=winners))
    text = answer(edited({"doubled": {"same_as": ""}}, fill_winners=winners))
    assert f"it is {BEST} with 'mean' and doubled with 'sample'" in text


def test_a_failure_under_another_randomization_is_told():
    result = edited()
    failure = result.summary[:1].assign(randomization="labels", verdict="insensitive")
    result.summary = pd.concat([result.summary, failure])
    assert f"{BEST} fails under labels" in answer(result)


@pytest.mark.parametrize(("helps", "words"), [(True, "may help"), (False, "are unlikely to help")])
def test_with_nothing_eligible_nothing_is_recommended(helps, words):
    out = {"eligible": False, "tier": pd.NA, "failed": "shortcut", "reason": "it misses the mark."}
    text = answer(edited({BEST: out, "doubled": out}, more_samples_may_help=helps))
    assert text.startswith("No explainer can be recommended: of 4 explainers tried, none is")
    assert f"{BEST}, but it misses the mark. More samples {words}" in text


def test_a_ranking_in_which_only_a_control_ran_says_so():
    result = edited()
    result.scorecard, result.summary = result.scorecard[-1:], result.summary[:0]
    for text in (repr(result), Page(as_page(result)).text):
        assert "No explainer can be recommended: each was skipped or failed." in text
    assert "deviation & magnitude & control" in result.to_latex()


def test_many_rows_fold_into_one_screen_and_stay_in_the_page_and_exports():
    result, labels = crowded()
    screen = repr(result).partition("\nview ")[0]
    assert len(screen.splitlines()) <= 40 and max(map(len, screen.splitlines())) <= 100
    assert set(re.findall(r"integrated_gradients_\d+", screen)) == set(labels)
    markdown = Page(MarkdownIt().enable("table").render(result.to_markdown()))
    assert len(markdown.all("tr")) == 1 + 38 and len(markdown.all("table")) == 1
    assert result.to_latex().count(" & signed & ") == 37
    assert Page(result._repr_html_()).text.count("Its faithfulness is no higher than") == 25


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="there is no pdflatex on PATH")
def test_the_latex_table_fits_the_page_of_an_article(tmp_path):
    tables = examples.ranked().to_latex() + crowded()[0].to_latex()
    row = examples.ranked().scorecard.iloc[0]
    assert (
        rf"{row.shortcut:.2f}\,$_{{\mathrm{{{row.shortcut_low:.2f}}}}}"
        rf"^{{\mathrm{{{row.shortcut_high:.2f}}}}}$"
    ) in tables
    assert r"95\% intervals (99\% for sanity)" in tables and tables.count("begin{tabular}") == 2
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}{tables}"
        r"\end{document}"
    )
    words = ["pdflatex", "-halt-on-error", "-draftmode", "paper.tex"]
    log = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert "Overfull" not in log and "too large" not in log


def test_costly_explainers_are_told_apart_and_failures_stay_listed():
    result = edited()
    result.problems = result.problems.copy()
    result.problems.loc[0, "reason"] = TOO_COSTLY
    result.problems.loc[9] = "mine", "failed", "no luck", "explainer"
    text = repr(result)
    assert "unless named in `explainers`: gradcam." in text and "mine failed: no luck" in text
    assert "says why): hirescam, attention, rollout." in text


def test_passing_only_the_top_stage_is_no_pass():
    result = edited()
    result.summary = result.summary.query("explainer != 'doubled' or stage == '3'")
    found = findings.by_explainer(result, matrices(result))
    assert (found[BEST][0], found["doubled"][0]) == ("Passes.", "Undecided.")
    assert "it took only 1 of 2 stages" in found["doubled"][1]


def test_a_recommended_view_is_not_said_to_fail_with_the_other():
    result = edited()
    own = result.summary[result.summary["explainer"] == BEST]
    other = own.assign(view="magnitude", verdict="insensitive")
    result.summary = pd.concat([other, result.summary], ignore_index=True)
    found = findings.by_explainer(result, matrices(result))
    assert found[BEST][0] == "Magnitude view: fails. Signed view: passes."


def test_figures_leave_out_the_stages_that_a_refuted_explainer_never_took():
    result = examples.ranked()
    assert len(result.plot_cascade().axes[0].images) == 2 + 3 + 3 + 2
    figure = result.plot_curves()
    assert figure.axes[-1].lines[0].get_ydata() == pytest.approx([1, 1, math.nan], nan_ok=True)
    assert "retained, with its 99% interval" in texts(figure)
    assert b"1 explainer that this randomization did not test" in examples.page(examples.ranked)


def test_report_writes_the_scorecard_and_compare_names_both_first_tiers(tmp_path):
    result = examples.ranked()
    first = saved(result, tmp_path / "a")
    assert "scorecard.tex" in command("report", first)
    assert (first / "figures/scorecard.tex").read_text() == result.to_latex()
    assert (first / "figures/scorecard.md").read_text() == result.to_markdown()
    assert (first / "figures/matrix.md").read_text() == result.to_markdown("cascading")
    other = edited({"doubled": {"tier": 2}, "frozen": {"sanity": None}})
    second = saved(other, tmp_path / "b", summary=other.summary.query("explainer != 'frozen'"))
    text = " ".join(command("compare", first, second).split())
    assert f"tier 1: {BEST} (signed), doubled (signed); then {BEST} (signed)" in text
    assert "Only in the first run: 1 cell" in text and "0 of 4 shared cells moved" in text
