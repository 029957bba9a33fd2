"""RISE, LIME and KernelSHAP give the right maps, and their shared masks decide no verdict."""

from itertools import permutations, product

import numpy as np
import pytest
import torch
from captum._utils.models.linear_model import SkLearnLinearRegression
from captum.attr import Lime
from scipy.ndimage import map_coordinates
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import salcheck
import zoo
from salcheck.engine.chance import shifted
from salcheck.seeding import derive
from salcheck_plugins.explainers.surrogates import kernel_shap, lime
from salcheck_plugins.removal.units import units_of

ALL = ["rise", "lime", "kernel_shap"]
METRICS = ["spearman", "ssim", "hog", "topk"]


def explain(name, model, inputs, settings=(), **options):
    return salcheck.explain({"name": name, **options}, model, inputs, 0, **dict(settings))


def scored_by(function):
    """A classifier whose first logit is a function of the input."""

    def body(m, x):
        return m.scale(function(x)[:, None].to(x))

    scale = nn.Linear(1, 2, bias=False)
    scale.weight.data = torch.tensor([[1.0], [-1.0]])
    return zoo.Custom(body, scale=scale)


def table(features, count=3):
    model = zoo.seeded(lambda: zoo.mlp(features)).eval().requires_grad_(False)
    return model, zoo.images(count, (features,)) * 8 - 2


def blobs(count, side):
    """Pictures whose superpixels differ in shape and area."""
    return F.interpolate(zoo.images(count, (3, 4, 4)), side, mode="bicubic")


@pytest.mark.parametrize("features", [1, 2, 4, 5])
def test_kernel_shap_is_the_mean_gain_over_all_orders(features):
    model, inputs = table(features)
    gains, orders = torch.zeros_like(inputs), list(permutations(range(features)))
    for order in orders:
        rows = inputs.mean(0).repeat(3, 1)
        for feature in order:
            before = model(rows)[:, 0]
            rows[:, feature] = inputs[:, feature]
            gains[:, feature] += model(rows)[:, 0] - before
    assert_close(explain("kernel_shap", model, inputs, samples=2**features), gains / len(orders))


def test_kernel_shap_is_shaps_with_all_sets_and_near_it_with_a_tenth():
    import shap

    model, inputs = table(12, 2)
    theirs = shap.KernelExplainer(
        lambda rows: model(torch.tensor(rows).float())[:, 0].numpy(), np.ones((1, 12))
    ).shap_values(inputs.numpy(), nsamples=2**12, l1_reg=False, silent=True)
    for samples, within in (2**12, 1e-4), (400, 0.03):
        found = explain("kernel_shap", model, inputs, samples=samples, baseline=1)
        zoo.assert_same_maps(found, torch.tensor(theirs).float(), within)


def test_lime_is_captums_on_all_sets():
    model, inputs = table(6, 1)
    sets = torch.tensor([*product([0, 1], repeat=6)])

    def every_set(*_, **__):
        yield from sets[:, None]

    def weight(_, __, kept, **___):
        distance = 1 - F.cosine_similarity(kept.float(), torch.ones(1, 6))
        return (-(distance**2) / (2 * 0.5**2)).exp() / (sets.sum(1) == kept.sum()).sum()

    theirs = Lime(model, SkLearnLinearRegression(), weight, every_set)
    expected = theirs.attribute(inputs, 0, target=0, n_samples=64)
    zoo.assert_same_maps(explain("lime", model, inputs, baseline=0, kernel_width=0.5), expected)


@pytest.mark.parametrize("name", ["lime", "kernel_shap"])
@pytest.mark.parametrize("options", [{"patch": [5, 4]}, {"segments": 9}])
def test_a_units_positions_sum_to_its_term_of_a_linear_model(name, options):
    inputs, weights, cuts = blobs(2, 14), zoo.images(1, (3, 14, 14), seed=3) - 0.5, []

    def cut(batch):
        cuts.append(units_of(batch, **options).labels)
        return batch.inputs

    model = scored_by(lambda x: (x * weights).sum((1, 2, 3)))
    salcheck.explain(cut, model, inputs, 0)
    found = explain(name, model, inputs, samples=80, baseline=0.25, **options)[:, 0]
    terms = ((inputs - 0.25) * weights).sum(1)
    for labels, own, term in zip(cuts[0], found, terms, strict=True):
        sums = [labels.flatten().bincount(each.flatten()) for each in (own, term)]
        zoo.assert_same_maps(*sums)


def test_rise_is_its_formula_in_a_plain_loop():
    model, inputs = zoo.cnn().requires_grad_(False), zoo.images(1)
    generator = np.random.default_rng([derive(0, "sample", 0), *b"rise"])
    shifts = [generator.integers(side, size=100) for side in (4, 3)]
    masks, scores = [], []
    for flips, down, right in zip(generator.random((100, 5, 6)) < 0.4, *shifts, strict=True):
        rows, columns = np.mgrid[:12, :12]
        places = [(rows + down) / 4, (columns + right) / 3]
        masks.append(map_coordinates(flips.astype(float), places, order=1))
        scores.append(model(0.5 + (inputs - 0.5) * torch.tensor(masks[-1]).float())[0, 0].item())
    masks, scores = np.array(masks), np.array(scores) - np.mean(scores)
    shown = masks.mean((1, 2))
    trend = np.polyval(np.polyfit(shown, scores, 3), shown)
    expected = np.tensordot(scores - trend, masks, 1) / masks.sum(0) + trend @ shown / shown.sum()
    found = explain("rise", model, inputs, samples=100, patch=[4, 3], keep=0.4, baseline=0.5)
    zoo.assert_same_maps(found[0, 0], torch.tensor(expected).float())


def test_rise_of_a_table_nears_the_mean_score_given_a_feature():
    model, inputs = table(5, 2)
    sets = torch.tensor([*product([0.0, 1.0], repeat=5)])
    scores = model(inputs[:, None] * sets)[..., 0]
    expected = scores @ sets / 16 - scores.mean(1, keepdim=True)
    zoo.assert_same_maps(explain("rise", model, inputs, samples=4000, baseline=0), expected, 0.1)


@pytest.mark.parametrize("name", ALL)
def test_maps_follow_the_scores_scale_and_ignore_its_offset(name):
    model, inputs = table(9)
    expected = explain(name, model.double(), inputs.double(), samples=60)
    model[2].weight *= 1e-9
    model[2].bias += 5
    zoo.assert_same_maps(explain(name, model, inputs.double(), samples=60) * 1e9, expected)


@pytest.mark.parametrize("name", ALL)
def test_a_response_to_how_much_is_left_prints_no_pattern(name):
    model = scored_by(lambda x: x.mean((1, 2, 3)) ** 3)
    maps = explain(name, model, torch.ones(2, 1, 8, 8), samples=100, patch=2)
    assert 0 < maps.min() > 0.999 * maps.flatten(1).amax(1).min()


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("shape", [(2, 9), (2, 5, 6), (2, 4, 5, 3)])
def test_a_map_ignores_padding_and_neighbours(name, shape):
    model = scored_by(lambda x: (x[:, 0] * x[:, 1].square()).flatten(1).sum(1).sin())
    inputs, options = zoo.images(2, shape) - 0.5, {"patch": 3, "samples": 40}
    inputs[0, ..., -2:], valid = 0, torch.ones(2, *shape[1:], dtype=torch.bool)
    valid[0, ..., -2:] = False
    margins = [2, 1] * (len(shape) - 1)
    settings = {"valid": F.pad(valid, margins), "channel_axis": 1}
    found = explain(name, model, F.pad(inputs, margins), settings, **options)
    alone = explain(name, model, inputs[:1, ..., :-2], {"channel_axis": 1}, **options)
    zoo.assert_same_maps(found[:1], F.pad(F.pad(alone, (0, 2)), margins))
    one_by_one = settings | {"batch_size": 1}
    zoo.assert_same_maps(explain(name, model, F.pad(inputs, margins), one_by_one, **options), found)


@pytest.mark.parametrize("name", ALL)
def test_sequences_of_unequal_length_get_a_value_for_each_token(name):
    def body(m, x, mask):
        return (m.a(x) * mask[..., None]).sum(1)

    model, inputs = zoo.Custom(body, a=nn.Linear(4, 2, bias=False)), zoo.images(3, (13, 4)) - 0.5
    mask = torch.arange(13) < torch.tensor([13, 1, 5])[:, None]
    settings = {"extra_inputs": {"mask": mask}, "valid": mask, "channel_axis": 2}
    terms = (inputs @ model.a.weight[0].detach() * mask)[..., None]
    share, within = (0.5, 0.2) if name == "rise" else (1, 1e-4)
    zoo.assert_same_maps(explain(name, model, inputs, settings), share * terms, within)


def test_lime_and_kernel_shap_share_their_passes_and_try_no_set_twice():
    inputs, rows = zoo.images(3, (6,)), []
    counted = scored_by(lambda x: rows.append(len(x)) or x.prod(1))

    def both(batch):
        rows.clear()
        return lime(batch) + kernel_shap(batch)

    salcheck.explain(both, counted, inputs, 0)
    assert sum(rows) == 3 * 2**6


@pytest.mark.parametrize("name", ALL)
def test_too_few_samples_are_refused_and_the_default_grows_with_the_units(name):
    weights, inputs = zoo.images(1, (200,), seed=3) - 0.5, zoo.images(1, (200,))
    model = scored_by(lambda x: (x * weights).sum(1))
    with pytest.raises(salcheck.SalcheckError, match=r"1024 are too few .* 200 units.* 1200"):
        explain(name, model, inputs, samples=1024, baseline=0)
    found = explain(name, model, inputs, baseline=0)
    assert salcheck.compare("pearson", found, inputs * weights) > 0.9
    with pytest.raises(salcheck.SalcheckError, match="2049 units"):
        explain(name, scored_by(lambda x: x.sum(1)), zoo.images(2, (2049,)))


def test_nothing_is_retained_by_the_partition_or_the_masks_alone():
    def body(m, x):
        """Unrelated scores for any two inputs, and for any two draws of the weights."""
        return (100 * m.a(x.flatten(1))).sin()

    explainers = [
        {"name": "rise", "patch": 6, "samples": 100},
        {"name": "lime", "segments": 16, "samples": 150},
        {"name": "kernel_shap", "patch": 6, "samples": 100},  # The last patches are narrow.
        {"name": "occlusion", "window": 3, "stride": 3},
    ]
    model = zoo.Custom(body, a=nn.Linear(3 * 21 * 21, 2).double())
    summary = zoo.run(
        model, blobs(16, 21).double(), 0, explainers=explainers, metrics=METRICS,
        randomizations=["full"], channel_axis=1, valid=torch.ones(16, 21, 21),
    ).summary  # fmt: skip
    assert len(summary) == 4 * 2 * 4
    assert summary["retained"].abs().max() < 0.2


def test_values_on_superpixels_that_ignore_the_model_are_unchanged():
    def fake(batch):
        units = units_of(batch, segments=16)
        return units.spread((units.uniform(batch, "fake", 1)[0] - 0.5) / units.areas())

    model = zoo.plain_cnn()
    result = zoo.run(
        model, blobs(3, 21), explainers=[fake], metrics=METRICS, randomizations=["full"]
    )
    assert list(result.summary["verdict"]) == ["unchanged"] * 8


@pytest.mark.parametrize("power", [0, -1])
def test_chance_keeps_irregular_parts_and_how_values_follow_their_areas(power):
    generator = np.random.default_rng(0)
    centres, places = generator.random((30, 2, 1, 1)) ** 2 * 40, np.mgrid[:40, :40]
    parts = torch.tensor(((places - centres) ** 2).sum(1).argmin(0)).unique(return_inverse=True)[1]
    areas = parts.flatten().bincount().double()
    sums = 1 + 0.1 * torch.tensor(generator.random(len(areas)))
    one = (sums * areas**power)[parts]
    moved = shifted(one[None], generator.random((1, 4)))[0]
    assert all(len(moved[parts == part].unique()) == 1 for part in range(len(areas)))
    assert (moved != one).float().mean() > 0.8
    assert_close(moved, one, rtol=0.15, atol=0)


def test_chance_rolls_the_sums_of_unequal_patches_if_they_are_shared_out_and_else_the_values():
    sides, values = torch.tensor([6, 6, 6, 2]), 1 + zoo.images(1, (4, 4))
    areas = sides[:, None] * sides

    def enlarged(cells):
        return cells.repeat_interleave(sides, 1).repeat_interleave(sides, 2)

    for divisor in (1, areas):
        moved = shifted(enlarged(values / divisor), np.array([[0.25, 0.5, 0, 0]]))
        expected = enlarged(values.roll((-1, -2), (1, 2)) / divisor)
        assert_close(moved, expected, rtol=0.2, atol=0)


def test_chance_rolls_maps_that_are_flat_but_have_no_parts():
    smooth = F.interpolate(zoo.images(1, (1, 3, 3)), 40, mode="bicubic")[0, 0]
    maps = torch.stack([smooth, smooth.clamp(max=0.4), (smooth * 20).round(), (smooth > 0.5) + 1.0])
    fractions = np.tile([0.25, 0.5, 0, 0], (4, 1))
    assert shifted(maps, fractions).equal(maps.roll((-10, -20), (1, 2)))
