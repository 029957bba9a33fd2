"""Which explainer `rank` recommends, on a model whose true attributions are known."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pandas as pd
import pytest
import torch
from torch import nn

import salcheck
import zoo
from salcheck import SalcheckError

ROWS = torch.randn(40, 10, generator=torch.Generator().manual_seed(0))
WEIGHTS = torch.tensor([3.0, -2.5, 2, -1.5, 1, 0.3, 0.2, -0.1, 0.05, 0.02])


def linear():
    """It computes `WEIGHTS @ x` as the logit of class 1, and its negative for class 0."""
    model = zoo.seeded(lambda: nn.Sequential(nn.Linear(10, 20), nn.ReLU(), nn.Linear(20, 2)))
    with torch.no_grad():
        model[0].weight.copy_(torch.cat([torch.eye(10), -torch.eye(10)]))
        model[2].weight.copy_(torch.outer(torch.tensor([-1.0, 1]), torch.cat([WEIGHTS, -WEIGHTS])))
        model[0].bias.zero_(), model[2].bias.zero_()
    return model


@salcheck.explainer(rows_cycle=True)
def exact(batch):
    return batch.inputs * batch.gradient()


@salcheck.explainer(rows_cycle=True)
def copied(batch):
    """The trained model's exact attributions, whatever the model."""
    return batch.inputs * WEIGHTS * (2 * batch.targets[:, None] - 1)


@salcheck.explainer(rows_cycle=True)
def seeded_noise(batch):
    scores = batch.score(batch.inputs).tolist()
    seeds = [torch.Generator().manual_seed(int(abs(score) * 1e3)) for score in scores]
    return torch.stack([torch.randn(10, generator=each) for each in seeds])


@salcheck.explainer(rows_cycle=True)
def misplaced(batch):
    return exact(batch).roll(5, 1)


@salcheck.explainer(rows_cycle=True)
def blurred(batch):
    own = exact(batch)
    return own + 0.8 * own.roll(1, 1)


BAD = [copied, seeded_noise, misplaced, "input"]


def rank(explainers, **settings):
    settings = {"views": ["signed"], "metrics": ["spearman"], "progress": False} | settings
    return salcheck.rank(linear(), ROWS, explainers=explainers, **{"repeats": 3} | settings)


@cache
def ranked(complete):
    return rank([*BAD, blurred, exact], complete=complete)


def test_the_exact_attribution_is_recommended_and_each_fake_fails_for_its_own_reason():
    result = ranked(False)
    assert result.recommended == [("exact", "signed")]
    assert result.scorecard.set_index("explainer")["failed"].to_dict() == {
        "exact": "",
        "copied": "sanity",
        "blurred": "outranked",
        "seeded_noise": "faithfulness",
        "misplaced": "faithfulness",
        "input": "faithfulness",
        "deviation": "control",
    }
    best = result.scorecard.iloc[0]
    assert best["eligible"] and best["tier"] == 1 and best["shortcut_low"] > 0.3
    assert best["passes"] == 1 and best["seconds"] > 0 and best["instability"] > 0
    maps = salcheck.explain(exact, linear(), ROWS)
    expected = salcheck.evaluate("faithfulness", maps, linear(), ROWS).mean()
    assert best["faithfulness"] == pytest.approx(expected.item(), rel=1e-5)


def test_work_goes_only_to_rows_that_can_win_unless_it_is_to_be_complete():
    stages = ranked(False).summary.groupby("explainer")["stage"].nunique()
    assert stages.to_dict() == {"copied": 1, "exact": 2}
    assert ranked(False).verdicts.set_index("explainer").loc["copied", "verdict"] == "unchanged"
    card = ranked(True).scorecard.set_index("explainer").drop("deviation")
    assert card[["sanity", "retained", "shortcut", "instability"]].notna().all(axis=None)
    assert card["tier"].dropna().to_dict() == {"exact": 1, "blurred": 2}
    assert card.loc["input", "shortcut"] == 0
    assert ranked(True).recommended == ranked(False).recommended


def test_with_only_bad_explainers_nothing_is_recommended():
    result = rank(BAD)
    assert result.recommended == [] and not result.scorecard["eligible"].any()
    assert result.run["ranking"]["shortcuts"] == []


def test_too_few_samples_give_no_recommendation_and_say_that_more_would_help():
    result = salcheck.rank(linear(), ROWS[:4], explainers=[exact], progress=False)
    assert result.recommended == [] and result.run["ranking"]["more_samples_may_help"]


def test_it_resumes_uses_workers_and_obeys_requirements(tmp_path):
    require = [{"explainer": "exact", "tier": 1}, {"explainer": "blurred", "eligible": True}]
    require += [{"explainer": "blurred", "tier": 1}, {"explainer": "copied", "eligible": True}]
    settings = {"out": tmp_path, "require": require}
    with ThreadPoolExecutor(1) as executor:
        first = rank([copied, blurred, exact], executor=executor, **settings)
    assert [line.split(" is ")[0] for line in first.unmet] == ["blurred", "copied"]
    assert not first.ok
    again = rank([copied, blurred, exact], **settings)
    assert again.run["reused"]["share"] == 1 and again.run["reused"]["models"] > 0
    pd.testing.assert_frame_equal(again.scorecard, first.scorecard)
    assert salcheck.load(tmp_path).recommended == [("exact", "signed")]
    with pytest.raises(SalcheckError, match="are for `salcheck rank`"):
        zoo.run(require=[{"eligible": True}])


def test_by_default_it_tries_what_is_installed_applies_and_is_not_too_costly():
    wide = zoo.seeded(lambda: zoo.mlp(310))
    result = salcheck.rank(wide, zoo.images(3, (310,)) + 5, progress=False, views=["signed"])
    tried, skipped = set(result.scorecard["explainer"]), result.problems.set_index("plugin")
    assert {"gradient", "integrated_gradients", "integrated_gradients(baseline=mean)"} <= tried
    assert "captum" not in {*tried, *skipped.index} and result.ok
    assert all("over 300 passes" in skipped.loc[name, "reason"] for name in ("occlusion", "lime"))
