"""Each measure against its formula, on linear models, whose exact attributions are known."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage, stats
from torch import nn
from torch.testing import assert_close

import salcheck
import zoo
from salcheck import SalcheckError

SHAPES = {"table": (12,), "signal": (2, 12), "picture": (3, 6, 8), "volume": (2, 4, 4, 6)}
for_every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


class Linear:
    """A classifier of four samples, in double precision. Class 1 is explained."""

    def __init__(self, shape, count=4):
        self.inputs = zoo.images(count, shape).double() * 2 - 0.5
        size = self.inputs[0].numel()
        self.model = zoo.seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(size, 3))).double()
        self.model.requires_grad_(False)
        self.weights, self.axis = self.model[1].weight[1].view(shape), 1 if shape[1:] else None
        self.maps = zoo.images(count, shape[1:] or shape, seed=2).double() - 0.3

    def summed(self, values):
        return values.sum(1) if self.axis else values

    def exact(self, fill):
        return self.summed(self.weights * (self.inputs - fill))

    def evaluate(self, name, maps=None, **options):
        maps = self.maps if maps is None else maps
        measure = {"name": name, **options}
        return salcheck.evaluate(measure, maps, self.model, self.inputs, 1, channel_axis=self.axis)

    def without(self, removed, fill):
        removed = removed.view_as(self.maps)
        return self.model(self.inputs.where(~(removed[:, None] if self.axis else removed), fill))

    def top(self, count):
        return self.maps.flatten(1).argsort(1, True).argsort(1) < count


def patch_sums(maps, side):
    for axis in range(1, maps.ndim):
        maps = maps.unflatten(axis, (-1, side)).sum(axis + 1)
    return maps.flatten(1)


def area_between(maps, effects, steps):
    effects = effects.gather(1, maps.argsort(1, True))
    counts = [round(maps.shape[1] * j / steps) for j in range(1, steps)]
    return sum(effects[:, :k].sum(1) - effects.flip(1)[:, :k].sum(1) for k in counts) / steps


@for_every_shape
def test_faithfulness_is_the_area_between_the_curves_averaged_over_fills(shape):
    case = Linear(shape)
    areas = [
        area_between(patch_sums(case.maps, 2), patch_sums(case.exact(fill), 2), 5)
        for fill in (case.inputs.mean(0), 0.5, case.inputs[0] / 2)
    ]
    found = case.evaluate("faithfulness", fills=["mean", 0.5, case.inputs[0] / 2], patch=2, steps=5)
    assert_close(found, sum(areas) / 3)


@pytest.mark.parametrize(("shape", "side"), [((12,), 1), ((1, 28, 28), 2), ((1, 588), 3)])
def test_by_default_faithfulness_has_196_patches_and_fills_in_the_mean_and_a_sample(shape, side):
    case = Linear(shape, count=2)
    areas = [
        area_between(patch_sums(case.maps, side), patch_sums(case.exact(fill), side), 8)
        for fill in (case.inputs.mean(0), case.inputs.flip(0))
    ]
    assert_close(case.evaluate("faithfulness"), sum(areas) / 2)


def test_the_blurred_fill_is_a_gaussian_filter_of_a_twentieth_of_each_side():
    case = Linear((2, 20, 40))
    total, weight = (
        ndimage.gaussian_filter(each.numpy(), (0, 0, 1, 2), mode="constant")
        for each in (case.inputs, torch.ones_like(case.inputs))
    )
    effects = case.exact(torch.from_numpy(total / weight))
    expected = area_between(patch_sums(case.maps, 4), patch_sums(effects, 4), 8)
    assert_close(case.evaluate("faithfulness", fills="blur", patch=4), expected)


@for_every_shape
@pytest.mark.parametrize("name", ["deletion", "insertion"])
def test_a_curve_follows_the_probability_into_zeros_or_on_a_table_the_mean(shape, name):
    case = Linear(shape)
    size, fill = case.maps[0].numel(), 0 if case.axis else case.inputs.mean(0)
    counts = [round(size * step / 10) for step in range(11)]
    removals = [case.top(k) if name == "deletion" else ~case.top(k) for k in counts]
    curve = torch.stack([case.without(each, fill).softmax(1)[:, 1] for each in removals])
    assert_close(case.evaluate(name), torch.trapezoid(curve, torch.tensor(counts) / size, dim=0))


def test_the_options_of_a_curve_give_erasers_measures_and_a_ratio():
    case, options = Linear((20,)), {"baseline": 0, "fractions": [0.5, 0.1], "summary": "drop"}

    def probability(removed):
        return case.without(removed, 0).softmax(1)[:, 1]

    intact = probability(case.top(0))
    for name, removed in (("deletion", case.top), ("insertion", lambda k: ~case.top(k))):
        left = (probability(removed(2)) + probability(removed(10))) / 2
        assert_close(case.evaluate(name, **options), intact - left)
        assert_close(case.evaluate(name, output="ratio", **options), 1 - left / intact)
    lowest = case.exact(0).gather(1, case.maps.argsort(1))
    expected = (lowest[:, :2].sum(1) + lowest[:, :10].sum(1)) / 2
    assert_close(case.evaluate("deletion", order="least", output="score", **options), expected)


def test_without_probabilities_a_curve_follows_how_far_the_score_moves():
    case = Linear((8,))
    moved = case.exact(0).gather(1, case.maps.argsort(1, True)).cumsum(1).abs()
    curve, data = -nn.functional.pad(moved, (1, 0)), (case.maps, case.model, case.inputs, 1)
    found = salcheck.evaluate({"name": "deletion", "baseline": 0}, *data, task="regression")
    assert_close(found, torch.trapezoid(curve, dx=1 / 8))
    with pytest.raises(salcheck.NotApplicable, match="needs a task with probabilities"):
        salcheck.evaluate({"name": "deletion", "output": "ratio"}, *data, task="regression")


@for_every_shape
def test_exact_attributions_are_perfect_at_any_scale_and_their_opposite_is_not(shape):
    case = Linear(shape)
    exact, ones = case.exact(case.inputs.mean(0)), torch.ones(4).double()
    assert_close(case.evaluate("subset_correlation", 1e-9 * exact), ones)
    assert_close(case.evaluate("subset_correlation", -exact), -ones)
    assert_close(case.evaluate("infidelity", 7 * exact), 0 * ones)
    assert (case.evaluate("infidelity", -exact) > 1e-4).all()
    assert_close(case.evaluate("completeness", 1.5 * exact, baseline="mean"), ones / 2)
    assert_close(case.evaluate("completeness", case.exact(0)), 0 * ones)


def test_subsets_are_a_fraction_of_the_units_and_give_pearsons_r_and_a_least_squares_fit():
    case, rows = Linear((20,), count=1), []
    case.maps += 9 * case.exact(-9)
    case.model.register_forward_pre_hook(lambda _, given: rows.extend(given[0]))
    found = case.evaluate("subset_correlation", baseline=-9, draws=30, fraction=0.25)
    sets = torch.stack([row == -9 for row in rows if (row == -9).any()]).double()
    assert sets.sum(1).tolist() == [5] * 30 and len(sets.unique(dim=0)) == 30
    sums, falls = sets @ case.maps[0], sets @ case.exact(-9)[0]
    assert found.item() == pytest.approx(stats.pearsonr(sums, falls).statistic)
    found = case.evaluate("infidelity", baseline=-9, draws=30, fraction=0.25)
    assert found.item() == pytest.approx(np.linalg.lstsq(sums[:, None], falls)[1][0] / 30)


@for_every_shape
def test_average_drop_is_the_share_of_probability_lost_under_the_map(shape):
    case = Linear(shape)
    shares = torch.stack([each.relu() / each.max() for each in case.maps])
    dimmed = case.inputs * (shares[:, None] if case.axis else shares)
    before, after = (case.model(x).softmax(1)[:, 1] for x in (case.inputs, dimmed))
    assert_close(case.evaluate("average_drop", baseline=0), (1 - after / before).relu())


@pytest.mark.parametrize("shape", [(12,), (2, 6, 8)])
def test_instability_is_the_relative_change_under_noise_scaled_to_the_sample(shape):
    case, seen = Linear(shape), {}
    case.inputs[..., 0] *= 1000 if case.axis is None else 1

    def itself(batch):
        seen[batch.inputs.sum().item()] = batch.inputs
        return batch.inputs

    measures = [{"name": "instability", "statistic": s, "label": s} for s in ("mean", "max")]
    table = zoo.run(
        case.model, case.inputs, 1, explainers=[itself], measures=measures, randomizations=[],
        views=["signed"], channel_axis=case.axis,
    ).sample_measures  # fmt: skip
    moves = torch.stack(list(seen.values())[1:]) - case.inputs
    ranges = torch.from_numpy(np.ptp(case.inputs.flatten(1).numpy(), 1))[:, None]
    if case.axis is None:
        ranges = ranges.minimum(torch.from_numpy(np.ptp(case.inputs.numpy(), 0)))
    shares = moves.flatten(2) / ranges
    assert len(moves) == 10 and shares.abs().max() <= 0.02
    assert stats.kstest(shares.flatten(), stats.uniform(-0.02, 0.04).cdf).pvalue > 0.01
    changes = torch.stack([case.summed(move).flatten(1).norm(dim=1) for move in moves])
    changes /= case.summed(case.inputs).flatten(1).norm(dim=1)
    np.testing.assert_allclose(table["value"], torch.cat([changes.mean(0), changes.amax(0)]))


@settings(max_examples=10)
@given(st.lists(st.integers(-3, 3), min_size=6, max_size=6).filter(lambda v: len(set(v)) > 1))
def test_gini_is_half_the_relative_mean_difference(values):
    sizes = np.abs(values)
    expected = np.abs(sizes[:, None] - sizes).mean() / (2 * sizes.mean())
    assert Linear((6,), count=1).evaluate("gini", [values]).item() == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(16,), (2, 8, 8)])
def test_exact_attributions_beat_noise_in_the_direction_that_each_measure_declares(shape):
    case = Linear(shape, count=16)
    case.model[1].weight[[0, 2]] = 0
    case.model[1].bias[1] = 1
    curves = [
        {"name": name, "order": order, "summary": summary, "baseline": "mean"}
        for name in ("deletion", "insertion")
        for order in ("most", "least")
        for summary in ("area", "drop")
    ]
    with_mean = [{"name": name, "baseline": "mean"} for name in ("completeness", "average_drop")]
    result = zoo.run(
        case.model, case.inputs, 1, explainers=[], controls=["noise"], metrics=[],
        maps={"exact": case.exact(case.inputs.mean(0))}, views=["signed"], channel_axis=case.axis,
        measures=["faithfulness", "subset_correlation", "infidelity", *with_mean, *curves],
    )  # fmt: skip
    rows = result.differences.set_index("measure")
    for measure in result.run["suite"]["measures"]:
        gap = rows.loc[measure["label"], "difference"]
        assert (gap < 0) == measure["lower_is_better"] and gap, measure["label"]
    assert (rows["p_adjusted"].drop(["completeness", "average_drop"]) < 0.01).all()


def test_ties_are_not_broken_in_reading_order():
    case = Linear((1, 8, 8), count=32)
    case.model[1].weight[1] = torch.linspace(1, 0, 64)
    case.inputs, dot = case.inputs * 0.01 + 1, (torch.arange(64) == 32).view(8, 8)
    ordered = case.evaluate("faithfulness", case.exact(0), fills=0)
    tied = case.evaluate("faithfulness", dot.expand(32, 8, 8), fills=0)
    assert abs(tied.mean()) < 0.1 * ordered.mean()


def test_constant_maps_nan_and_samples_of_one_unit_have_no_value():
    case = Linear((1, 6, 6))
    case.maps[0], case.maps[2, 0, 0] = 1, torch.nan
    assert case.evaluate("faithfulness").isnan().tolist() == [True, False, True, False]
    for name in ("faithfulness", "deletion", "subset_correlation", "infidelity"):
        assert case.evaluate(name, patch=6).isnan().all()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("instability", {}, "needs an explainer, not maps"),
        ("pointing", {}, "needs masks"),
        ("spearman", {}, "That is one of the metrics"),
        ("gini", {"maps": torch.rand(3, 12)}, "there are 3 maps, but 4 samples"),
        ("gini", {"maps": torch.rand(4, 11)}, r"shape \(11,\); expected \(12,\)"),
        ("faithfulness", {"fills": "zero"}, "expected a number, a .npy file or one of"),
        ("faithfulness", {"fills": "blur"}, "needs neighbours, which columns"),
        ("faithfulness", {"fills": torch.rand(5)}, r"fills: its shape is \(5,\)"),
        ("deletion", {"segments": 4}, "superpixels need pictures"),
        ("deletion", {"segments": 4, "patch": 2}, "not both"),
        ("deletion", {"patch": [2, 2]}, "a list of 1"),
        ("completeness", {"baseline": "linear"}, "it is no baseline"),
    ],
)
def test_evaluate_names_the_cause(name, options, message):
    with pytest.raises(SalcheckError, match=message):
        Linear((12,)).evaluate(name, **options)


def test_one_sample_has_no_mean_to_fill_in():
    with pytest.raises(salcheck.NotApplicable, match="there is only one"):
        Linear((12,), count=1).evaluate("faithfulness")


@pytest.mark.parametrize(
    "explainer",
    [{"name": "integrated_gradients"}, {"name": "deeplift"}, {"name": "occlusion", "window": 1}],
    ids=lambda explainer: explainer["name"],
)
def test_an_explainers_baseline_can_be_the_mean_of_all_samples(explainer):
    case = Linear((12,))
    model = nn.Sequential(case.model, nn.ReLU())
    case.model[1].bias += 9
    found = salcheck.explain(explainer | {"baseline": "mean"}, model, case.inputs, 1, batch_size=3)
    assert_close(found, case.exact(case.inputs.mean(0)))
