"""Tests between explainers: they match SciPy's, and equal explainers seldom differ."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import zoo
from salcheck.stats.differences import holm, p_value, paired

MEASURES = {
    "continuous": lambda rng, shape: rng.normal(size=shape),
    "hit or miss": lambda rng, shape: 1.0 * (rng.random(shape) < 0.6),
    "skewed": lambda rng, shape: rng.lognormal(0, 2, shape),
}
DESIGNS = {"4 samples": [1] * 4, "12 samples": [1] * 12, "unequal groups": [1, 1, 2, 3, 5, 20]}


def by_steps(p):
    """Holm's correction, from its definition."""
    ranked = sorted(p)
    return [min(1, max((len(p) - i) * q for i, q in enumerate(ranked) if q <= own)) for own in p]


@given(st.lists(st.floats(0, 1), max_size=8), st.integers(0, 8))
def test_holm_matches_its_definition_and_passes_over_nan(p, place):
    place = min(place, len(p))
    found = holm(np.insert(np.array(p), place, np.nan))
    np.testing.assert_allclose(found, np.insert(np.array(by_steps(p), float), place, np.nan))


@pytest.mark.parametrize("size", [1, 2])
def test_differences_are_scipys_paired_tests_on_the_groups_with_holms_correction(size):
    result = zoo.run(
        inputs=zoo.images(12), explainers=["gradient", "input_x_gradient", "sobel"],
        controls=["sobel", "noise", "input"], measures=["gini", "entropy"], randomizations=[],
        views=["magnitude"], groups=np.arange(12) // size,
    )  # fmt: skip
    for measure, rows in result.differences.groupby("measure"):
        own = result.sample_measures[result.sample_measures["measure"] == measure]
        values = own.groupby("explainer")["value"].apply(lambda v: v.to_numpy().reshape(-1, size))
        pairs = list(zip(rows["explainer"], rows["other"], strict=True))
        assert len(set(pairs)) == len(pairs) == 9  # Two controls are not set against each other.
        tests = [stats.ttest_rel(values[a].mean(1), values[b].mean(1)) for a, b in pairs]
        np.testing.assert_allclose(rows["p_adjusted"], by_steps([t.pvalue for t in tests]))
        intervals = [test.confidence_interval() for test in tests]
        np.testing.assert_allclose(rows[["ci_low", "ci_high"]], intervals)


def test_hits_and_misses_get_the_exact_sign_test():
    gaps = np.array([1.0] * 7 + [-1] + [0] * 4 + [np.nan])
    assert p_value(gaps, np.arange(13)) == pytest.approx(stats.binomtest(7, 8).pvalue)


def test_one_group_gives_no_test_and_rounding_is_no_difference():
    values = np.linspace(1, 2, 30)
    assert np.isnan(p_value(values, np.zeros(30, int)))
    assert p_value(paired(values, values * (1 + 1e-7)), np.arange(30)) == 1


@pytest.mark.parametrize("sizes", DESIGNS.values(), ids=DESIGNS)
@pytest.mark.parametrize("draw", MEASURES.values(), ids=MEASURES)
def test_equal_explainers_differ_in_at_most_5_percent_of_runs(draw, sizes):
    """Half of a group's samples repeat its value, and a tenth of the maps are undefined."""
    rng, groups, runs, false = np.random.default_rng(0), np.arange(len(sizes)).repeat(sizes), 300, 0
    for _ in range(runs):
        values = draw(rng, (3, len(groups)))
        values = np.where(np.arange(len(groups)) % 2, values, draw(rng, (3, len(sizes)))[:, groups])
        values[rng.random(values.shape) < 0.1] = np.nan
        p = [p_value(paired(a, b), groups) for a, b in combinations(values, 2)]
        false += (holm(np.array(p)) < 0.05).any()
    assert stats.binomtest(false, runs, 0.05, "greater").pvalue > 0.05
