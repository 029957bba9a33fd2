"""Measures in the report, and runs that have nothing else."""

import math
import re
from functools import cache
from pathlib import Path

import pandas as pd
import pytest
import torch
from markdown_it import MarkdownIt

import salcheck
from report import examples
from report.examples import HOSTILE, Page
from report.test_commands import command, saved
from report.test_exports import texts
from report.test_tasks import dry_run
from salcheck import SalcheckError
from salcheck.report import measures
from salcheck.report.matrix import matrices
from salcheck.report.page import as_page, saved_note


def even_over(*counts):
    """Maps whose entropy is the log of each count."""
    return (torch.arange(144) < torch.tensor(counts)[:, None]).float().view(-1, 1, 12, 12)


def wide(batch):
    return 1 + batch.inputs.abs() / 100


@cache
def imported():
    maps = {
        "sharp": even_over(2, 4, 2, 4, 2, 4, 2, 4),
        HOSTILE[2]: even_over(4, 2, 4, 2, 4, 2, 4, 3),
        "holed": even_over(0, 0, 99, 98, 97, 96, 95, 94),
    }
    settings = {"explainers": [], "controls": [wide], "measures": ["entropy", "gini"]}
    return examples.run(examples.flat_model(144), examples.noise(1, 12, 12), maps=maps, **settings)


@cache
def shown(result):
    """The words of the terminal, the page, the notebook and the Markdown."""
    markdown = MarkdownIt().enable("table").render(result.to_markdown())
    pages = as_page(result), result._repr_html_(), markdown
    return [" ".join(repr(result).split()), *(Page(page).text for page in pages)]


def marks(result):
    sheet = measures.sheets(result, [])[0]
    return {label.split(" (")[0]: [e.mark for e in row] for (label, _), row in sheet.rows.items()}


def test_a_measure_is_shown_with_direction_interval_controls_and_undefined_maps():
    result = imported()
    row = result.measures.query("explainer == 'sharp' and measure == 'entropy'").iloc[0]
    value = f"{1.5 * math.log(2):.2f}", f"[{row.ci_low:.2f}, {row.ci_high:.2f}]"
    for text in shown(result):
        assert re.search(rf"{value[0]}\*? {re.escape(value[1])}", text)
        for words in ("lower is better", "higher is better", "wide (control)", "2 undefined"):
            assert words in text
        assert f"{HOSTILE[2]} (imported)" in text
    latex = result.to_latex()
    assert rf"\textbf{{{value[0]}{{*}}}}" in latex and f"{row.ci_high:.2f}{{]}}" in latex
    assert r"\$x\_1\textasciicircum{}\$" in latex and "2 undefined" in latex


def test_rows_that_cannot_be_told_from_the_best_are_marked_in_either_direction():
    assert marks(imported()) == {
        "sharp": ["*", "*"],
        HOSTILE[2]: ["†", "†"],
        "holed": ["", ""],
        "wide": ["", ""],
    }


def test_a_control_that_beats_the_best_row_is_named():
    result = examples.changed(imported())
    result.run["suite"]["measures"][0]["lower_is_better"] = False
    assert [row[0] for row in marks(result).values()] == ["", "", "*", "!"]
    assert "it is not shown to beat wide" in shown(result)[0]


def test_a_change_says_how_many_randomized_maps_were_left_out():
    result = examples.ordinary()
    table = result.measures.copy()
    table.loc[table.eval("explainer == 'gradient' and stage == '1'"), "undefined"] = 12
    for text in shown(examples.changed(result, measures=table)):
        assert re.search(r"12 undefined;? change -?\d", text)
        assert "over the pairs where both maps have a value" in text


def test_a_measure_of_the_signed_view_or_the_last_stage_alone_keeps_its_place():
    settings = {"measures": ["completeness", "instability"], "explainers": ["gradient"]}
    maps = {"theirs": examples.noise(8).flip(0)}
    result = examples.run(examples.flat_model(8), examples.noise(8), maps=maps, **settings)
    trained, after = measures.sheets(result, matrices(result))
    for sheet in (trained, after):
        assert [e.text == "n/a" for e in sheet.rows["gradient", "magnitude"]] == [True, False]
        assert all(e.interval for e in sheet.rows["gradient", "signed"])
    assert [e.text == "n/a" for e in trained.rows["theirs (imported)", "signed"]] == [False, True]
    assert "theirs No verdict: maps made elsewhere" in shown(result)[0]
    assert "theirs (imported)" in texts(result.plot_cascade())


def test_fifteen_rows_by_eight_small_measures_fit_and_keep_their_digits():
    result = examples.changed(imported(), differences=imported().differences[:0])
    row = result.measures.iloc[0].to_dict() | {"mean": 0.00123, "ci_low": -0.001, "ci_high": 0.003}
    names = [f"measure_{i}" for i in range(8)]
    result.run["suite"]["measures"] = [{"label": n, "lower_is_better": True} for n in names]
    result.measures = pd.DataFrame(
        row | {"explainer": f"integrated_gradients_{i}", "measure": name}
        for i in range(15)
        for name in names
    )
    assert repr(result).count("0.00123 [-0.00100, 0.00300]") == 15 * 8
    assert max(map(len, repr(result).splitlines())) <= 100
    assert result.to_latex().count("{[}$-$0.00100, 0.00300{]}") == 15 * 8
    assert "{lcccc}" not in result.to_latex()


def test_a_run_without_randomization_reads_as_complete(tmp_path):
    result = imported()
    for text in shown(result)[:3]:
        assert "on the trained model, with no randomization" in text
        assert "Agreement" in text
        assert not re.search("Nothing was compared|Not checked|verdict|retained|stage", text)
    pictured = {image["alt"] for image in Page(as_page(result)).all("img")}
    assert pictured == {"input", "wide", "sharp", HOSTILE[2], "holed"}
    assert "randomizations none" in dry_run(result)
    assert result.verdicts.empty and result.matrix().empty
    for missing in (result.plot_matrix, result.plot_curves):
        with pytest.raises(SalcheckError, match="with no randomization"):
            missing()
    command("report", saved(result, tmp_path), "--figures", "png")
    assert [path.name for path in tmp_path.glob("figures/*.png")] == ["maps-magnitude.png"]
    assert "entropy" in (tmp_path / "figures/matrix.tex").read_text()


def test_compare_lists_the_measures_that_moved(tmp_path):
    table = imported().measures.copy()
    edited = table.eval("explainer == 'sharp' and measure == 'entropy'")
    table.loc[edited, ["mean", "ci_low", "ci_high"]] += 2
    folders = saved(imported(), tmp_path / "a"), saved(imported(), tmp_path / "b", measures=table)
    text = " ".join(command("compare", *folders).split())
    assert "1 of 10 shared measures" in text and "sharp magnitude entropy 1.04 3.04 2.00 [" in text


def test_the_note_tells_of_kept_maps_for_as_long_as_they_are_there(tmp_path):
    def note(**settings):
        settings |= {"randomizations": [], "measures": ["gini"], "explainers": ["gradient"]}
        model, inputs = examples.flat_model(8), examples.noise(8)
        return saved_note(examples.run(model, inputs, out=tmp_path, **settings))

    assert "salcheck-maps/ holds" in note(keep_maps="trained")
    assert "embeds none of your inputs.\nsalcheck-maps/ holds" in note(pictures=0)
    afresh = note(overwrite=True)
    assert "embeds 2 of" in afresh and "salcheck-maps" not in afresh


def test_the_note_tells_of_inputs_that_only_the_table_holds(tmp_path):
    note = saved_note(salcheck.load(saved(examples.nothing(), tmp_path)))
    assert "embeds none of your inputs. pictures.parquet beside it holds 2" in note


def test_a_result_of_the_first_format_shows_its_measures_without_marks():
    result = salcheck.load(Path(__file__).parents[1] / "results" / "format-1")
    for text in shown(result):
        assert "4.62 [4.59, 4.65]" in text and "change -0.82 [-2.40, 0.20]" in text
        assert "marks the best" not in text
