"""Gradient explainers run only where the gradient is the model's true slope."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import salcheck
import zoo
from zoo import Custom, plain_cnn

PICTURES = zoo.images(6, (3, 12, 12)) - 0.5
BY_GRADIENT = ["gradient", "integrated_gradients", "shap_gradient", "smoothgrad", "deeplift"]
OCCLUSION = {"name": "occlusion", "window": 3, "stride": 3}


def outcome(model, inputs, explainers=(*BY_GRADIENT, OCCLUSION), **settings):
    settings = {"randomizations": ["full"], "repeats": 1, "explainers": explainers} | settings
    result = zoo.run(model, inputs, 0, **settings)
    assert "failed" not in set(result.problems["status"])
    reasons = dict(zip(result.problems["plugin"], result.problems["reason"], strict=True))
    return reasons, set(result.summary["explainer"])


@pytest.mark.parametrize(
    "read",
    [
        lambda m, column: m.embed(column.long()),
        lambda m, column: m.embed(column.long()) + column[:, None],
        lambda m, column: column.round()[:, None].expand(-1, 4),
        lambda m, column: (column > 1.5).float()[:, None].expand(-1, 4),
        lambda m, column: m.embed(torch.bucketize(column, torch.tensor([0.5, 2.5]))),
    ],
    ids=["cast", "cast and number", "round", "threshold", "buckets"],
)
def test_a_column_that_is_read_as_a_category_is_named(read):
    def body(m, x):
        return m.head(torch.cat([read(m, x[:, 2]), x[:, :2], x[:, 4:]], 1))

    model, table = Custom(body, embed=nn.Embedding(4, 4), head=nn.Linear(8, 2)), torch.randn(8, 6)
    table[:, 2] = torch.tensor([1.0, 1, 0, 3, 2, 1, 0, 3])
    reasons, ran = outcome(model, table)
    assert ran == {"occlusion"}
    assert all("the column 2." in reasons[name] for name in BY_GRADIENT)
    maps = salcheck.explain("occlusion", model, table, 0)
    assert maps[:, 2].any()
    assert not maps[:, 3].any()


def without_gradients(m, x):
    with torch.no_grad():
        return m.backbone(x)


def through_numpy(m, x):
    return m.backbone(torch.from_numpy(np.tanh(x.detach().numpy())))


@pytest.mark.parametrize(
    ("features", "cause"),
    [
        (without_gradients, "'backbone.0' runs without gradients"),
        (lambda m, x: m.backbone(x).detach(), "forward detaches"),
        (lambda m, x: m.backbone(x.data), "forward detaches"),
        (through_numpy, "'backbone.0' reads values that were computed outside torch"),
        (lambda m, x: m.backbone(torch.tensor(x.numpy())), "fails on an input that has one"),
    ],
)
@pytest.mark.parametrize("side", [0.1, None])
def test_a_branch_without_a_gradient_is_named(features, cause, side):
    def body(m, x):
        return m.head(features(m, x) + side * m.side(x) if side else features(m, x))

    model = Custom(body, backbone=plain_cnn()[:-1], side=plain_cnn()[:-1], head=nn.Linear(8, 3))
    reasons, ran = outcome(model, PICTURES)
    assert ran == {"occlusion"}
    assert all(cause in reasons[name] for name in BY_GRADIENT[:4])
    assert {"backbone.0", "backbone.2"} < set(zoo.stages(model, PICTURES))


def test_gradcam_runs_above_a_cut_and_not_below_it():
    net = plain_cnn()
    model = Custom(lambda m, x: m.top(m.low(x).detach()), low=net[:2], top=net[2:])
    low = {"name": "gradcam", "layer": "low", "label": "low"}
    reasons, ran = outcome(model, PICTURES, ["gradcam", low])
    assert ran == {"gradcam"}
    assert "detaches" in reasons["low"]


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(2 * x.detach().numpy())

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def logged(x):
    x.detach().numpy().mean()
    return x / torch.tensor(2.0)


@pytest.mark.parametrize(
    "harmless",
    [
        lambda x: (e := (x - x.amax(1, keepdim=True).detach()).exp()) / e.sum(1, keepdim=True),
        lambda x: x * (x > 0),
        lambda x: x.gather(1, x.argsort(1)),
        lambda x: x.clamp(-0.1, 0.1),
        lambda x: checkpoint(torch.tanh, x, use_reentrant=False),
        Doubled.apply,
        logged,
    ],
    ids=["softmax", "mask", "sort", "clamp", "checkpoint", "by hand", "logged"],
)
def test_what_leaves_the_slope_true_is_no_cut(harmless):
    model = Custom(lambda m, x: m.net(harmless(x)), net=plain_cnn())
    expected = zoo.gradient_of(model, PICTURES, [0] * 6)
    zoo.assert_same_maps(salcheck.explain("gradient", model, PICTURES, 0), expected)
