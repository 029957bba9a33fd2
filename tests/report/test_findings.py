import re

import pandas as pd
import pytest

import salcheck
from report import examples
from salcheck.report import findings
from salcheck.report.matrix import matrices

PLAN = {
    "question": "Does the <map> need the model?",
    "hypothesis": "It does.",
    "risks": ["Few samples.", "One seed."],
    "statement": "Locked before the run.",
    "deviations": [],
    "decision": None,
}


def about_gradient(*edits):
    """The findings once every cell retains 0.1 and passes, except for `(query, verdict, share)`."""
    summary = examples.ordinary().summary.assign(verdict="sensitive", retained=0.1, reason="")
    for query, verdict, retained in edits:
        summary.loc[summary.eval(query), ["verdict", "retained"]] = verdict, retained
    result = examples.changed(examples.ordinary(), summary=summary)
    return findings.by_explainer(result, matrices(result))["gradient"]


def test_every_explainer_gets_an_outcome_even_one_that_raised():
    result = examples.ordinary()
    outcomes = {k: v[0] for k, v in findings.by_explainer(result, matrices(result)).items()}
    assert list(outcomes) == ["gradient", "sobel", "blank", "broken"]
    assert outcomes["sobel"] == "Fails."
    assert outcomes["blank"] == "Undecided."
    assert outcomes["broken"] == "Not checked: it failed to run."


def test_a_pass_needs_every_view_and_metric():
    assert about_gradient()[:2] == [
        "Passes.",
        "The magnitude map passes by every metric (at most 0.10 retained).",
    ]
    assert about_gradient(("metric == 'topk'", "inconclusive", 0.5))[0] == "Undecided."


def test_one_bad_stage_under_one_metric_is_not_averaged_away():
    assert about_gradient(("metric == 'topk' and stage == '3'", "insensitive", 0.9))[:2] == [
        "Mixed: the metrics disagree.",
        "The magnitude map fails by topk (0.90 retained at stage 3) and passes by spearman (at most"
        " 0.10 retained).",
    ]


def test_views_that_disagree_are_called_so():
    assert (
        about_gradient(("view == 'magnitude'", "unchanged", 1))[0] == "Mixed: the views disagree."
    )


def test_a_failure_outside_the_cascade_spoils_a_pass():
    lines = about_gradient(("randomization == 'full' and view == 'signed'", "insensitive", 0.8))
    assert lines[0] == "Mixed: the randomizations disagree."
    assert lines[-1] == "The signed map fails by spearman and topk under full."


def test_full_alone_is_called_weak_evidence():
    result = examples.ordinary()
    alone = examples.changed(result, summary=result.summary.query("randomization == 'full'"))
    assert "weak evidence" in repr(alone)
    assert "weak evidence" not in repr(result)


def test_reseeded_gets_no_verdict_and_never_leads():
    assert "No verdict" in repr(examples.retrained("reseeded"))
    assert "Findings under labels" in repr(examples.retrained("reseeded", "labels"))


def test_measures_under_labels_start_from_the_twin():
    result = examples.retrained("reseeded", "labels")
    twin = result.measures.query("randomization == 'labels'")["trained"].iloc[0]
    assert f"twin {twin:.2f}" in repr(result)
    assert "change from the twin's map" in " ".join(repr(result).split())


@pytest.mark.parametrize("example", [examples.ordinary, examples.hostile, examples.nothing])
def test_terminal_lines_fit_and_end_without_padding(example):
    lines = repr(example()).splitlines()
    assert max(map(len, lines)) <= 100
    assert lines == [line.rstrip() for line in lines]
    assert "cannot prove one faithful" in " ".join(lines)


def test_terminal_prints_markup_as_it_is():
    text = repr(examples.hostile())
    assert "[red]a\\b[/] *c*" in text
    assert "<b>no luck</b> [bold]" in text


def test_many_metrics_continue_in_another_table():
    result = examples.ordinary()
    names = [f"metric_{i}" for i in range(7)]
    one = result.summary.query("metric == 'topk' and randomization == 'full'")
    wide = pd.concat([one.assign(metric=name) for name in names], ignore_index=True)
    text = repr(examples.changed(result, summary=wide))
    assert text.count("1.00 fails") == 7
    assert max(map(len, text.splitlines())) <= 100


def test_plan_comes_before_the_findings_in_terminal_and_notebook():
    result = examples.changed(examples.ordinary())
    result.run["plan"] = PLAN
    for text in (repr(result), examples.Page(result._repr_html_()).text):
        assert text.index(PLAN["question"]) < text.index("One seed.") < text.index("Findings")
        assert "Decision" not in text


def test_an_explainer_that_ignores_the_target_is_told_why_it_fails():
    @salcheck.explainer(ignores_target=True)
    def hidden(batch):
        activation, _ = batch.layer("1")
        return activation[:, :8]

    @salcheck.explainer(ignores_target=True)
    def blind(batch):
        return batch.inputs

    settings = {"explainers": [hidden, blind], "randomizations": ["cascading", "random_class"]}
    result = examples.run(examples.flat_model(8), examples.noise(8), **settings)
    found = findings.by_explainer(result, matrices(result))
    assert found["hidden"][0] == found["blind"][0] == "Fails."
    assert (
        "under random_class, which explains another target, and at stage 3," in found["hidden"][-1]
    )
    assert "random_class" in found["blind"][-1] and "stage" not in found["blind"][-1]
    assert "By design" not in repr(examples.ordinary())


def test_explainers_with_the_same_maps_are_counted_as_one():
    def doubled(batch):
        return 2 * batch.gradient()

    def negated(batch):
        return -batch.gradient()

    explainers = ["gradient", doubled, negated, "input_x_gradient"]
    result = examples.run(examples.flat_model(32), examples.noise(32), explainers=explainers)
    for text in (" ".join(repr(result).split()), examples.Page(result._repr_html_()).text):
        assert "gradient, doubled and negated give the same magnitude maps" in text
        assert "gradient and doubled give the same signed maps" in text
        assert text.count("count them as one") == 2
    assert "as one" not in repr(examples.ordinary())


def test_a_report_opens_with_who_passed_and_recommends_nobody():
    summary = examples.ordinary().summary.copy()
    summary.loc[summary["explainer"] == "gradient", "verdict"] = "sensitive"
    result = examples.changed(examples.ordinary(), summary=summary)
    assert " ".join(repr(result).split("\n", 1)[1].split()).startswith(
        "gradient passes the randomization check; sobel fails; blank is undecided; broken was not"
        " checked. The check asks only whether a map changes when the model is randomized. A pass"
        " is no recommendation"
    )
    summary.loc[summary["explainer"] == "gradient", "verdict"] = "insensitive"
    assert "No explainer passes the randomization check; gradient and sobel fail;" in repr(result)
    assert "No explainer gets a verdict" in repr(examples.retrained("reseeded"))


def test_the_tables_own_verdicts_appear_only_where_the_outcomes_are_explained():
    result = examples.ordinary()
    for text in (
        repr(result),
        examples.Page(examples.page(examples.ordinary)).text,
        result.to_latex(),
    ):
        assert not re.search("(?<!')\\b(in)?(sensitive|conclusive)", text)
    assert "saved as 'inconclusive'" in repr(result)
