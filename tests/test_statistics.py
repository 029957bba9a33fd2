import numpy as np
import pytest
from scipy import stats

from salcheck.stats.cells import cell
from salcheck.stats.intervals import estimate
from salcheck.stats.scales import Change, Levels

SIMILARITY = Levels(perfect=1, rerun=1, resampled=1, chance=0, distance=False)


def changed(pairs, model_retained=0):
    return Change(model_retained, np.zeros(len(pairs), bool), np.zeros(len(pairs), bool))


@pytest.mark.parametrize("sizes", [[1] * 10, [8] * 10, [1, 1, 2, 2, 3, 3, 5, 8, 13, 30]])
@pytest.mark.parametrize(
    ("of_repeat", "of_group", "of_pair"), [(1, 0, 0.1), (0, 1, 0.01), (1, 1, 1), (0, 0, 1)]
)
@pytest.mark.parametrize("skewed", [False, True])
def test_the_interval_covers_a_known_mean(sizes, of_repeat, of_group, of_pair, skewed):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(10), sizes)

    def effects(*shape):
        return rng.beta(2, 5, shape) - 2 / 7 if skewed else rng.normal(size=shape)

    covered = 0
    for _ in range(600):
        values = of_repeat * effects(5, 1) + of_group * effects(10)[groups]
        found = estimate(values + of_pair * effects(5, len(groups)), groups)
        covered += found.low <= 0 <= found.high
    assert covered / 600 >= 0.9


def test_with_one_source_of_variance_the_interval_is_students():
    values = np.random.default_rng(0).normal(size=12)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    by_repeat = estimate(np.tile(values[:, None], 7), np.arange(7))
    by_group = estimate(np.tile(values.repeat(3), (4, 1)), np.arange(12).repeat(3))
    for found in (by_repeat, by_group):
        assert (found.low, found.high) == pytest.approx(expected)


def test_the_closed_form_is_what_resampling_repeats_and_groups_gives():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(60, 1)) + rng.normal(size=80) + rng.normal(size=(60, 80))
    means = [values[np.ix_(rng.choice(60, 60), rng.choice(80, 80))].mean() for _ in range(3000)]
    found = estimate(values, np.arange(80))
    assert found.high - found.low == pytest.approx(
        np.ptp(np.percentile(means, [2.5, 97.5])), rel=0.06
    )


def test_figures_are_over_the_repeats_means_and_leave_out_what_is_undefined():
    pairs = np.array([[0.1, 0.3, np.nan], [0.6, 0.6, 0.6], [np.nan] * 3, [0.7, 0.7, 0.7]])
    levels = Levels(perfect=1, rerun=0.9, resampled=0.8, chance=0.1, distance=False)
    found = cell(pairs, np.arange(3), levels, None, changed(pairs), 0.5)
    assert (found["mean"], found["median"]) == pytest.approx((0.5, 0.6))
    assert (found["pairs"], found["undefined"], found["undefined_repeats"]) == (12, 4, 1)
    assert found["retained"] == pytest.approx(0.5)


def around(centre, repeats=5, samples=8, spread=0.01):
    return centre + spread * np.random.default_rng(0).normal(size=(repeats, samples))


@pytest.mark.parametrize(
    ("pairs", "model_retained", "verdict", "reason"),
    [
        (around(0.1), 0, "sensitive", ""),
        (around(0.9), 0, "insensitive", ""),
        (around(0.9), np.nan, "insensitive", ""),
        (around(0.9), 0.8, "inconclusive", "scores"),
        (around(0.5), 0, "inconclusive", "threshold"),
        (around(0.1, repeats=2), 0, "inconclusive", "3 repeats"),
        (around(0.1, samples=4), 0, "inconclusive", "5 samples or groups"),
        (around(1, repeats=1, spread=0), 0, "unchanged", ""),
        (np.where(np.arange(8) < 5, np.nan, around(0.1)), 0, "undefined", "25 of 40"),
    ],
)
def test_verdict_rules(pairs, model_retained, verdict, reason):
    found = cell(
        pairs, np.arange(pairs.shape[1]), SIMILARITY, None, changed(pairs, model_retained), 0.5
    )
    assert found["verdict"] == verdict
    assert reason in found["reason"]
    assert bool(reason) == bool(found["reason"])


@pytest.mark.parametrize(("shift", "side"), [(-0.1, "above"), (0.1, "below"), (0, "level")])
def test_the_control_is_compared_sample_by_sample(shift, side):
    control = np.linspace(-0.8, 0.8, 8)
    found = cell(
        around(0) + control, np.arange(8), SIMILARITY, control + shift, changed(around(0)), 0.5
    )
    assert found["versus_control"] == side
