import math

import pandas as pd
import pytest
from typer.testing import CliRunner

import salcheck
from report import examples
from salcheck.cli import app
from salcheck.report.comparison import changes
from salcheck.results.claim import claimed
from salcheck.results.folder import save


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).output


def saved(result, folder, **fields):
    folder.mkdir(exist_ok=True)
    save(examples.changed(result, **fields), folder)
    return folder


def one_cell(retained, half, verdict="sensitive"):
    names = dict.fromkeys(["explainer", "view", "randomization", "stage", "metric"], "x")
    ends = {"retained_low": retained - half, "retained_high": retained + half}
    return pd.DataFrame([names | ends | {"retained": retained, "verdict": verdict}])


def test_report_restores_the_page_and_a_damaged_spreadsheet(tmp_path):
    saved(examples.ordinary(), tmp_path)
    before = {name: (tmp_path / name).read_bytes() for name in ("report.html", "summary.csv")}
    (tmp_path / "report.html").unlink()
    (tmp_path / "summary.csv").write_text("explainer\n")
    assert "embeds 2 of your inputs" in command("report", tmp_path)
    assert {name: (tmp_path / name).read_bytes() for name in before} == before
    assert (tmp_path / "figures/matrix.md").read_text() == salcheck.load(tmp_path).to_markdown()


def test_report_can_leave_the_inputs_out_of_page_and_figures(tmp_path):
    saved(examples.shaped(8, views="signed"), tmp_path)
    output = command("report", tmp_path, "--no-pictures", "--figures", "png")
    assert "embeds none" in output
    assert "remain in pictures.parquet" in output
    assert b"<img" not in (tmp_path / "report.html").read_bytes()
    assert sorted(path.name for path in tmp_path.glob("figures/*.png")) == [
        "curves-cascading-signed.png",
        "matrix-cascading.png",
    ]


def test_a_label_cannot_lead_a_figure_out_of_its_folder(tmp_path):
    randomization = {"name": "full", "label": "../../Up"}
    model, inputs = examples.flat_model(8), examples.noise(8)
    settings = {"explainers": ["gradient"], "metrics": ["topk"], "views": "signed"}
    examples.run(model, inputs, randomizations=[randomization], out=tmp_path, **settings)
    command("report", tmp_path, "--figures", "pdf")
    for name in ("matrix-up", "curves-up-signed", "cascade-up-signed"):
        assert (tmp_path / f"figures/{name}.pdf").read_bytes().startswith(b"%PDF")


def test_report_refuses_a_folder_without_a_result_or_room(tmp_path):
    with pytest.raises(salcheck.SalcheckError, match="holds no result"):
        command("report", tmp_path)
    (saved(examples.nothing(), tmp_path) / "figures").write_text("mine")
    with pytest.raises(salcheck.SalcheckError, match="cannot write"):
        command("report", tmp_path)


@pytest.mark.parametrize("content", ["{}", "[1]", "null", "{", '{"plan": 1, "rule": 1, "used": 1}'])
def test_a_strangers_decision_file_is_not_an_ablation(tmp_path, content):
    (tmp_path / "decision.json").write_text(content)
    with pytest.raises(salcheck.SalcheckError, match="is not salcheck's"):
        command("report", tmp_path)
    assert "Report:" in command("report", saved(examples.nothing(), tmp_path))


def test_a_new_result_removes_salchecks_figures_and_no_others(tmp_path):
    result, figures = examples.shaped(8, views="signed"), tmp_path / "figures"
    command("report", saved(result, tmp_path), "--figures", "png")
    command("report", tmp_path)
    theirs = {"matrix.tex", "cascade-mine-signed.png", "copy.md"}
    (figures / "matrix.tex").write_text("edited")
    (figures / "cascade-mine-signed.png").write_text("mine")
    (figures / "copy.md").write_bytes((figures / "matrix.md").read_bytes())
    saved(result, tmp_path)
    assert {path.name for path in figures.iterdir()} == theirs


def test_overwriting_removes_the_figures_with_the_result(tmp_path):
    command("report", saved(examples.nothing(), tmp_path))
    with claimed(tmp_path, {"weights": "others"}, overwrite=True) as claim:
        assert (tmp_path / "figures/matrix.md").exists()
        claim.begin()
    assert not (tmp_path / "figures").exists()


def test_a_change_is_set_against_both_intervals():
    change = changes(one_cell(0.1, 0.03), one_cell(0.3, 0.04)).iloc[0]
    assert (change["change"], change["low"], change["high"]) == pytest.approx((0.2, 0.15, 0.25))


@pytest.mark.parametrize(
    ("first", "second", "status"),
    [
        ((0.1, 0.03), (0.16, 0.04), "moved"),
        ((0.16, 0.03), (0.1, 0.04), "moved"),
        ((0.1, 0.03), (0.14, 0.04), "same"),
        ((1, 0), (1 - 1e-7, 0), "same"),
        ((0.45, 0.04), (0.47, 0.04, "inconclusive"), "verdict"),
        ((0.1, 0.03), (math.nan, 0, "undefined"), "defined"),
        ((math.nan, 0, "undefined"), (math.nan, 0, "undefined"), "same"),
        ((0.5, 0.1, None), (0.5, 0.1, None), "same"),
    ],
)
def test_status_of_a_cell(first, second, status):
    assert changes(one_cell(*first), one_cell(*second))["status"].tolist() == [status]


def test_compare_lists_moves_and_cells_of_one_run(tmp_path):
    result = examples.ordinary()
    summary = result.summary.query("explainer != 'blank'").copy()
    edited = summary.eval("explainer == 'sobel' and stage == 'all' and metric == 'topk'")
    summary.loc[edited, ["retained", "retained_low", "retained_high"]] = 0.2, 0.1, 0.3
    summary.loc[edited, "verdict"] = "sensitive"
    first, second = saved(result, tmp_path / "a"), saved(result, tmp_path / "b", summary=summary)
    text = " ".join(command("compare", first, second).split())
    assert "all topk 1.00 fails 0.20 passes -0.80 [-0.90, -0.70]" in text
    assert "Only in the first run: 12 cells" in text
    assert "blank, signed, cascading: spearman and topk at 3 and 1" in text
    assert "1 of 18 shared cells moved; 1 verdict changed." in text
    assert "0 of 30 shared cells moved" in command("compare", first, first)


@pytest.mark.parametrize("other", [examples.nothing, examples.hostile])
def test_compare_says_when_the_runs_share_nothing(tmp_path, other):
    folders = saved(examples.ordinary(), tmp_path / "a"), saved(other(), tmp_path / "b")
    assert "no cell in common" in command("compare", *folders)
