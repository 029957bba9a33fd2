"""Measures against independent libraries, where those are sound."""

import numpy as np
import pytest
import quantus
import torch
from captum.metrics import infidelity
from pytorch_grad_cam.metrics.road import NoisyLinearImputer
from skimage.segmentation import slic
from sklearn.metrics import roc_auc_score

import salcheck
import zoo
from salcheck_plugins.removal.inpainting import inpainted

MODEL, INPUTS = zoo.cnn(channels=3), zoo.images(4, (3, 12, 12)) * 20 - 10
MAPS, MASKS = zoo.images(4, (1, 12, 12), seed=2) ** 3, zoo.images(4, (1, 12, 12), seed=3) > 0.7
TARGETS = torch.tensor([0, 1, 2, 1])
PLAIN = {"normalise": False, "disable_warnings": True}


def ours(name, maps=MAPS, valid=None, **options):
    measure = {"name": name, **options}
    return salcheck.evaluate(measure, maps, MODEL, INPUTS, TARGETS, masks=MASKS, valid=valid)


def theirs(metric, maps=MAPS, inputs=INPUTS, model=MODEL, **more):
    data = inputs.numpy(), TARGETS.numpy(), maps.numpy().copy(), MASKS.numpy()
    return np.array(metric(model, *data, device="cpu", **more), float)


def probabilities(inputs):
    return MODEL(inputs).softmax(1).gather(1, TARGETS[:, None]).detach().numpy()


@pytest.mark.parametrize(
    ("name", "options", "metric"),
    [
        ("gini", {}, quantus.Sparseness(**PLAIN)),
        ("entropy", {}, quantus.Complexity(**PLAIN)),
        ("mask_auc", {}, quantus.AUC(**PLAIN)),
        ("mask_precision", {}, quantus.RelevanceRankAccuracy(**PLAIN)),
        ("mask_precision", {"k": 20}, quantus.TopKIntersection(k=20, **PLAIN)),
        ("mass_in_mask", {}, quantus.RelevanceMassAccuracy(**PLAIN)),
        ("mass_in_mask", {}, quantus.AttributionLocalisation(**PLAIN)),
        ("pointing", {}, quantus.PointingGame(**PLAIN)),
    ],
)
def test_measures_without_passes_match_quantus(name, options, metric):
    expected = theirs(metric, inputs=INPUTS[:, :1], model=zoo.cnn())
    np.testing.assert_allclose(ours(name, **options), expected, atol=1e-5)


def test_deletion_is_the_area_under_quantuss_pixel_flipping():
    curve = theirs(quantus.PixelFlipping(36, perturb_baseline=0.0, **PLAIN))
    expected = np.trapezoid(np.hstack([probabilities(INPUTS), curve]), dx=1 / 12)
    np.testing.assert_allclose(ours("deletion", steps=12), expected, atol=1e-6)


@pytest.mark.parametrize(("order", "their_order"), [("most", "morf"), ("least", "lerf")])
def test_the_drop_on_patches_is_the_mean_of_quantuss_region_perturbation(order, their_order):
    falls = theirs(quantus.RegionPerturbation(4, their_order, 5, perturb_baseline=0.0, **PLAIN))
    fractions = [count / 9 for count in range(1, 6)]
    found = ours("deletion", patch=4, order=order, fractions=fractions, summary="drop")
    np.testing.assert_allclose(found, falls.mean(1), atol=1e-6)


def test_instability_matches_quantuss_sensitivities_on_the_same_noise():
    noisy = []

    def noted(batch):
        noisy.append(batch.inputs)
        return batch.gradient()

    def explain_func(model, inputs, targets, **_):
        return zoo.gradient_of(model, torch.as_tensor(inputs), targets).sum(1, True).numpy()

    measures = [{"name": "instability", "statistic": s, "draws": 3} for s in ("mean", "max")]
    settings = {"randomizations": [], "views": ["signed"], "tuned": False}
    result = zoo.run(MODEL, INPUTS, TARGETS, explainers=[noted], measures=measures, **settings)
    maps, expected = torch.from_numpy(explain_func(MODEL, INPUTS, TARGETS)), []
    for metric in (quantus.AvgSensitivity, quantus.MaxSensitivity):
        draws = iter(noisy[1:])
        made = metric(nr_samples=3, perturb_func=lambda d=draws, **_: next(d).numpy(), **PLAIN)
        expected.extend(theirs(made, maps, explain_func=explain_func))
    assert min(expected) > 0
    np.testing.assert_allclose(result.sample_measures["value"], expected, rtol=1e-4)


def test_infidelity_matches_captums_on_the_same_sets():
    model, image, rows = zoo.cnn(), zoo.images(1) + 1, []
    gradient = zoo.gradient_of(model, image, [1])
    with model.register_forward_pre_hook(lambda _, given: rows.extend(given[0])):
        measure = {"name": "infidelity", "baseline": -1, "patch": 3, "draws": 20}
        found = salcheck.evaluate(measure, gradient * (image + 1), model, image, 1, tuned=False)
    damaged = torch.stack([row for row in rows if (row == -1).any()])
    expected = infidelity(
        model, lambda x: (x - damaged, damaged), image, gradient, target=1, n_perturb_samples=20,
        normalize=True,
    )  # fmt: skip
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("share", [0.2, 0.95])
def test_the_linear_fill_is_roads(share):
    gaps = zoo.images(4, (1, 12, 12), seed=4) < share
    pairs = zip(INPUTS, gaps, strict=True)
    expected = [NoisyLinearImputer(noise=0)(image, (~gap[0]).float()) for image, gap in pairs]
    found = inpainted(INPUTS, gaps, torch.ones_like(gaps), [2, 3])
    torch.testing.assert_close(found, torch.stack(expected), atol=1e-3, rtol=0)


def test_roads_curve_matches_its_imputer_up_to_the_noise():
    kept = MAPS.flatten(1).argsort(1, True).argsort(1).view(4, 12, 12) >= 72
    filled = torch.stack(list(map(NoisyLinearImputer(noise=0), INPUTS, kept.float(), strict=True)))
    expected = (probabilities(INPUTS) - probabilities(filled))[:, 0]
    found = ours("deletion", baseline="linear", fractions=[0.5], summary="drop")
    np.testing.assert_allclose(found, expected, atol=0.03 * np.abs(expected).max())


def test_segments_are_slics_ranked_by_their_mean():
    inputs = torch.nn.functional.interpolate(zoo.images(1, (3, 3, 3)), 12, mode="bilinear")
    labels = torch.from_numpy(slic(inputs[0].permute(1, 2, 0).double().numpy(), 9, sigma=1))
    order = sorted(labels.unique(), key=lambda label: -MAPS[0, 0][labels == label].mean())
    left = [inputs * torch.isin(labels, torch.tensor(order[k:])) for k in range(len(order) + 1)]
    curve = MODEL(torch.cat(left)).softmax(1)[:, 1].detach()
    measure = {"name": "deletion", "segments": 9, "relevance": "mean", "output": "ratio"}
    found = salcheck.evaluate(measure | {"steps": 100}, MAPS[:1], MODEL, inputs, 1)
    assert len(order) > 3
    torch.testing.assert_close(found[0], torch.trapezoid(curve / curve[0], dx=1 / len(order)))


def test_mask_scores_match_scikit_learn_and_a_count_on_the_valid_positions():
    valid = zoo.images(4, (1, 12, 12), seed=5) < 0.7
    valid[..., 0, 0], tied = True, (MAPS * 4).round()
    expected = [roc_auc_score(m[v], a[v]) for m, a, v in zip(MASKS, tied, valid, strict=True)]
    np.testing.assert_allclose(ours("mask_auc", tied, valid), expected, atol=1e-6)
    hits = [m[v][a[v].topk(10).indices].sum() for m, a, v in zip(MASKS, MAPS, valid, strict=True)]
    np.testing.assert_allclose(ours("mask_precision", valid=valid, k=10), np.divide(hits, 10))
