import numpy as np
import pytest
import torch
from scipy import stats

import salcheck
import zoo


def measured(measure, inputs, masks=None, model=None, targets=0):
    """The measure's mean over maps that are the inputs themselves."""
    settings = {
        "explainers": ["input"],
        "views": ["signed"],
        "randomizations": ["full"],
        "repeats": 1,
    }
    result = zoo.run(model, inputs, targets, measures=[measure], masks=masks, **settings)
    return result.measures.query("stage == 'trained'")["mean"].item()


def test_localization_of_a_map_that_overlaps_half_of_its_mask():
    inputs, masks = torch.zeros(2, 1, 12, 12), torch.zeros(2, 12, 12, dtype=torch.uint8)
    inputs[:, 0, 0, :4] = torch.tensor([1.0, 2, 3, 4])
    masks[0, 0, 2:6] = 255  # The second mask is empty, and so is left out.
    assert measured("mask_iou", inputs, masks) == pytest.approx(2 / 6)
    assert measured("pointing", inputs, masks) == 1
    assert measured("pointing", inputs, masks.roll(-3, 2)) == 0
    assert measured("mass_in_mask", inputs, masks) == pytest.approx(7 / 10)


def test_entropy_matches_scipy():
    expected = stats.entropy(zoo.images().flatten(1), axis=1).mean()
    assert measured("entropy", zoo.images()) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", ["deletion", "insertion"])
@pytest.mark.parametrize("classes", [3, 1])
def test_curve_areas_match_a_plain_loop(name, classes):
    model, (image,) = zoo.cnn(classes=classes), zoo.images(1) * 30
    order, curve = image.flatten().argsort(descending=True), []
    for count in range(0, 145, 36):
        top = torch.zeros(144, dtype=torch.bool).index_fill(0, order[:count], True).view_as(image)
        logits = model((image * (top if name == "insertion" else ~top))[None])[0]
        curve.append((logits.softmax(0)[1] if classes > 1 else logits.sigmoid()).item())
    found = measured({"name": name, "steps": 4}, image[None], model=model, targets=1)
    assert found == pytest.approx(np.trapezoid(curve, dx=1 / 4), abs=1e-5)


def test_a_measure_is_given_for_the_trained_model_each_stage_and_the_controls():
    masks = zoo.images() > 0.7
    result = zoo.run(
        measures=["mass_in_mask"], masks=masks, controls=["input"], views=["magnitude"], repeats=1
    )
    rows = result.measures.set_index(["explainer", "stage"])
    assert list(rows.loc["gradient"].index) == ["trained", "fc", "conv2", "conv1", "input"]
    targets = zoo.cnn()(zoo.images()).argmax(1)

    def shares(model):
        maps = zoo.gradient_of(model, zoo.images(), targets).abs()
        return (maps * masks).sum((1, 2, 3)) / maps.sum((1, 2, 3))

    before, after = (
        shares(zoo.cnn()),
        shares(salcheck.randomize("full", zoo.cnn(), zoo.images())[0][1]),
    )
    last = rows.loc["gradient", "conv1"]
    assert (last["trained"], last["mean"]) == pytest.approx(
        (before.mean().item(), after.mean().item()), abs=1e-5
    )
    expected = stats.ttest_rel(after, before).confidence_interval()
    assert (last["difference_low"], last["difference_high"]) == pytest.approx(expected, abs=1e-5)
    assert rows.loc["input", "trained"]["mean"] > 0.4


def test_curves_are_drawn_on_the_trained_model_at_every_stage():
    measures = zoo.run(explainers=["input"], measures=["deletion"], repeats=1).measures
    np.testing.assert_allclose(measures["difference"].dropna(), [0] * 6, atol=1e-7)


def test_a_measure_that_needs_masks_is_skipped_without_them():
    result = zoo.run(measures=["mask_iou", "entropy"])
    assert result.problems.to_numpy()[:, :2].tolist() == [["mask_iou", "skipped"]]
    assert set(result.measures["measure"]) == {"entropy"}
