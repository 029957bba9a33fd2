"""`repeats = "auto"`."""

import numpy as np
import pytest

import zoo
from salcheck.stats.cells import cell
from salcheck.stats.scales import Change, Levels
from salcheck.stats.verdicts import GO_ON
from salcheck.values import LOOKS

LEVELS = Levels(1.0, 1.0, 1.0, 0.0, False)


def looks_at(rng, truth, by_model, by_sample, noise, samples=12):
    """The last cell that the looks come to, for pairs with this true mean."""
    pairs = (
        truth + by_model * rng.standard_normal((30, 1)) + by_sample * rng.standard_normal(samples)
    )
    pairs += noise * rng.standard_normal(pairs.shape)
    for count in LOOKS:
        change = Change(0.0, np.zeros(count, bool), np.zeros(count, bool))
        found = cell(pairs[:count], np.arange(samples), LEVELS, None, change, 0.5, is_auto=True)
        if not found["reason"].endswith(GO_ON):
            break
    return found


@pytest.mark.parametrize("spreads", [(0.08, 0.0, 0.02), (0.01, 0.08, 0.05)])
def test_wrong_verdicts_stay_under_five_percent_even_at_the_threshold(spreads):
    rng = np.random.default_rng(0)
    verdicts = [looks_at(rng, 0.5, *spreads)["verdict"] for _ in range(120)]
    assert np.mean([verdict != "inconclusive" for verdict in verdicts]) <= 0.05


def test_a_clear_cell_stops_at_once_and_a_near_one_goes_on_until_it_is_decided():
    rng = np.random.default_rng(1)
    clear, near = looks_at(rng, 0.05, 0.01, 0.02, 0.02), looks_at(rng, 0.42, 0.08, 0.0, 0.02)
    assert (clear["verdict"], clear["repeats"]) == ("sensitive", 3)
    assert near["verdict"] == "sensitive" and near["repeats"] > 3


def test_it_stops_early_and_asks_for_samples_where_repeats_cannot_decide():
    found = looks_at(np.random.default_rng(2), 0.5, 0.002, 0.2, 0.01)
    assert found["repeats"] < 10 and "more samples may" in found["reason"]


def test_a_run_goes_on_only_with_open_cells_and_gives_the_pairs_of_a_fixed_run():
    settings = {"explainers": ["gradient", "sobel"], "views": ["magnitude"], "threshold": 0.2}
    auto = zoo.run(repeats="auto", **settings)
    taken = auto.summary.groupby("explainer")["repeats"].max()
    assert taken["sobel"] == 3 < taken["gradient"]
    assert set(auto.summary["repeats"]) <= set(LOOKS)
    undecided = auto.matrix("reason")[auto.matrix("verdict") == "inconclusive"].stack().dropna()
    assert not any(reason.endswith(GO_ON) for reason in undecided.to_numpy().ravel().astype(str))
    keys = ["explainer", "view", "stage", "metric", "repeat", "sample"]
    both = auto.pairs.merge(zoo.run(repeats=5, **settings).pairs, on=keys)
    assert set(both["repeat"]) == set(range(5))
    np.testing.assert_allclose(both["value_x"], both["value_y"], atol=1e-5)
