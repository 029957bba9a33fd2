import pytest
import torch
from torch import nn

import salcheck


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("explainer", "elementwise_cam"),
        ("control", "contrast"),
        ("randomization", "sign_flip"),
        ("metric", "total_variation"),
        ("suite", "example"),
    ],
)
def test_plugin_keeps_its_contract(kind, name):
    salcheck.check(kind, name)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Flatten(), nn.Linear(4 * 8 * 10, 3))


def test_elementwise_cam_follows_its_formula(model):
    inputs, targets = torch.randn(2, 1, 8, 10), [2, 0]
    gradient = model[2].weight[targets].view(2, 4, 8, 10)
    expected = (gradient * model[0](inputs)).relu().sum(1, keepdim=True)
    maps = salcheck.explain({"name": "elementwise_cam", "layer": "0"}, model, inputs, targets)
    expected = expected - expected.amin((2, 3), keepdim=True)  # The library scales to [0, 1].
    torch.testing.assert_close(maps, expected / expected.amax((2, 3), keepdim=True))


def test_total_variation_is_zero_for_a_multiple_and_one_for_disjoint_maps():
    a, b = torch.tensor([[1.0, 3, 0], [1, 0, 0]]), torch.tensor([[2.0, 6, 0], [0, 5, 5]])
    assert salcheck.compare("total_variation", a, b).tolist() == [0, 1]


def test_sign_flip_keeps_the_sizes_of_the_weights(model):
    _, flipped = salcheck.randomize("sign_flip", model, torch.randn(2, 1, 8, 10))[0]
    assert torch.equal(flipped[2].weight.abs(), model[2].weight.abs())
    assert 0.4 < (flipped[2].weight != model[2].weight).float().mean() < 0.6
    assert torch.equal(flipped[0].weight, model[0].weight)
