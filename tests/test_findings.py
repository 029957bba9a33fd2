"""The findings of Adebayo et al., on real digits, and the glyph set's own."""

import pytest
import torch

import salcheck
from salcheck_suites import digits
from salcheck_suites.fitting import fitted


@pytest.fixture(scope="module")
def data():
    return digits.dataset()


@pytest.fixture(scope="module")
def model(data):
    return fitted(digits.DigitCNN, data, epochs=2, seed=0)


@pytest.fixture(scope="module")
def cascade(model, data):
    explainers = ["gradient", "input_x_gradient", "guided_backprop"]
    explainers += [
        {"name": "gradcam", "layer": "relu2"},
        {"name": "integrated_gradients", "steps": 4},
    ]
    result = salcheck.run(
        model,
        data["inputs"][::250],
        explainers=explainers,
        metrics=["spearman"],
        repeats=8,
        progress=False,
    )
    return result.summary.set_index(["explainer", "view", "stage"]).sort_index()


def test_the_signed_gradient_and_gradcam_are_sensitive(cascade):
    assert set(cascade.loc["gradient", "signed"]["verdict"]) == {"sensitive"}
    assert set(cascade.loc["gradcam", "magnitude"]["verdict"]) == {"sensitive"}


def test_guided_backprop_ignores_the_upper_layers_and_changes_with_the_lowest(cascade):
    cells = cascade.loc["guided_backprop", "signed"]
    assert list(cells["verdict"][["output", "hidden", "conv1"]]) == [
        "insensitive",
        "insensitive",
        "sensitive",
    ]


@pytest.mark.parametrize("explainer", ["integrated_gradients", "input_x_gradient"])
def test_the_input_multiplier_keeps_the_magnitude_while_the_sign_collapses(cascade, explainer):
    assert (cascade.loc[explainer, "magnitude"]["retained"] > 0.95).all()
    assert (cascade.loc[explainer, "signed"]["retained"].abs() < 0.15).all()


def test_a_model_that_memorized_random_labels_has_other_gradients_than_its_twin(data):
    def small():
        return torch.nn.Sequential(
            torch.nn.Flatten(), torch.nn.Linear(784, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)
        )

    training = salcheck.Training(data["inputs"][1::20], data["labels"][1::20])
    result = salcheck.run(
        fitted(small, data, epochs=1, seed=0),
        data["inputs"][::50],
        data["labels"][::50],
        labels=data["labels"][::50],
        explainers=["gradient"],
        randomizations=["labels"],
        views=["signed"],
        training=training,
        progress=False,
    )
    twin, *random = result.run["stages"][0]["training"]
    assert twin["held_out_accuracy"] > 0.7
    assert all(m["training_accuracy"] > 0.95 and m["held_out_accuracy"] < 0.25 for m in random)
    assert set(result.summary["verdict"]) == {"sensitive"}


def test_glyphlab_shows_mask_iou_before_and_after_randomization():
    changes = {"explainers": ["gradcam"], "randomizations": [{"name": "full", "repeats": 30}]}
    result = salcheck.run_suite("glyphlab", progress=False, **changes)
    assert result.run["model"]["parameters"] == 2979
    assert result.run["data"]["accuracy"] > 0.8
    assert set(result.summary["pairs"]) == {600}
    assert set(result.summary["verdict"]) == {"sensitive"}
    iou = result.measures.query("explainer == 'gradcam'").set_index("stage")
    assert iou["trained"]["all"] == pytest.approx(iou["mean"]["trained"])
    assert iou["difference_low"]["all"] < iou["difference"]["all"] < iou["difference_high"]["all"]
