import copy

import numpy as np
import pytest
import shap
import torch
from captum import attr
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import salcheck
import zoo

pytestmark = pytest.mark.filterwarnings("ignore:Setting .*hooks", "ignore:Input Tensor")

ACTIVATIONS = torch.tensor([[[[0.0, 2], [1, 3]], [[3, 0], [2, 1]]]])
TARGETS = torch.tensor([0, 1, 2, 0, 1, 2])


def linear_head(weights):
    model = nn.Sequential(nn.Identity(), nn.Flatten(), nn.Linear(weights.numel(), 1, bias=False))
    model[2].weight.data = weights.reshape(1, -1)
    return model


def modular(model):
    """The function of `zoo.CNN`, with activations that Captum can see."""
    model = copy.deepcopy(model)
    layers = model.conv1, nn.ReLU(), nn.MaxPool2d(2), model.conv2, nn.ReLU(), model.pool
    return nn.Sequential(*layers, nn.Flatten(), model.fc)


def explain(name, model=None, inputs=None, targets=TARGETS, **options):
    model, inputs = model or zoo.cnn(), zoo.images() if inputs is None else inputs
    return salcheck.explain({"name": name, **options}, model, inputs, targets)


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        (torch.ones(2, 2, 2), [[3.0, 2], [3, 4]]),
        (torch.tensor([[[-1, 1], [2, 0.5]], [[1, 0], [1, -1]]]), [[0.75, 1.25], [1.125, 2.125]]),
    ],
)
def test_gradcam_gives_the_worked_values(weights, expected):
    maps = explain("gradcam", linear_head(weights), ACTIVATIONS, 1, layer="0")
    assert_close(maps, torch.tensor([[expected]]))


def test_gradcam_weighs_by_the_mean_gradient_not_the_sum():
    model, activation = linear_head(torch.full((4,), 2 / 4)), ACTIVATIONS[:, :1]
    assert explain("gradient", model, activation, 1).sum() == 2
    assert_close(explain("gradcam", model, activation, 1, layer="0"), 0.5 * activation)


@pytest.mark.parametrize(
    ("family", "layer", "mode"),
    [("conv1d", "6", "linear"), ("conv2d", "6", "bilinear"), ("conv3d", "6", "trilinear"),
     ("torchvision resnet", "layer4", "bilinear")],
)  # fmt: skip
def test_gradcam_agrees_with_captum_at_its_default_layer(family, layer, mode):
    model, inputs = zoo.family(family, 6)
    maps = explain("gradcam", model, inputs)
    for module in model.modules():
        module.inplace = False
    method = attr.LayerGradCam(model, model.get_submodule(layer))
    coarse = method.attribute(inputs, TARGETS, relu_attributions=True)
    assert maps.any()
    assert_close(maps, F.interpolate(coarse, inputs.shape[2:], mode=mode), atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "layer", "to_grid"),
    [
        ("timm vit", "blocks.1.norm1", lambda t: t[:, 1:].mT.unflatten(2, (4, 4))),
        ("timm dinov2", "blocks.1.norm1", lambda t: t[:, 5:].mT.unflatten(2, (4, 4))),
        ("hf swin", "swin.layernorm", lambda t: t.mT.unflatten(2, (4, 4))),
        ("timm swin", "norm", lambda t: t.permute(0, 3, 1, 2)),
        ("torchvision swin", "norm", lambda t: t.permute(0, 3, 1, 2)),
    ],
)
def test_gradcam_finds_the_token_grid(family, layer, to_grid):
    model, inputs = zoo.family(family, 6)
    seen = []
    with model.get_submodule(layer).register_forward_hook(lambda *call: seen.append(call[2])):
        score = zoo.logits(model, inputs).gather(1, TARGETS[:, None]).sum()
    activation, gradient = to_grid(seen[0]), to_grid(torch.autograd.grad(score, seen)[0])
    coarse = (gradient.mean((2, 3), keepdim=True) * activation).sum(1, keepdim=True).relu()
    expected = F.interpolate(coarse, inputs.shape[2:], mode="bilinear")
    assert expected.any()
    assert_close(
        explain("gradcam", model, inputs), expected, atol=1e-5 * expected.max().item(), rtol=1e-3
    )


@pytest.mark.parametrize("family", ["conv1d", "conv2d"])
def test_gradcam_follows_a_model_that_takes_its_channels_last(family):
    class ChannelsLast(nn.Sequential):
        def forward(self, x):
            return super().forward(x.movedim(-1, 1))

    model, inputs = zoo.family(family, 6)
    maps = explain("gradcam", ChannelsLast(*model), inputs.movedim(1, -1))
    assert_close(maps.movedim(-1, 1), explain("gradcam", model, inputs))


def test_gradients_match_autograd():
    expected = zoo.gradient_of(zoo.cnn(), zoo.images(), TARGETS)
    assert_close(explain("gradient"), expected)
    assert_close(explain("input_x_gradient"), zoo.images() * expected)


@pytest.mark.parametrize("multiply", [True, False])
def test_integrated_gradients_is_captums(multiply):
    method = attr.IntegratedGradients(zoo.cnn(), multiply)
    expected = method.attribute(zoo.images(), 0.2, TARGETS, n_steps=9).float()
    options = {"steps": 9, "baseline": 0.2, "multiply_by_inputs": multiply}
    assert_close(explain("integrated_gradients", **options), expected)


@pytest.mark.parametrize("rows", [3, 8, 32, None])  # Part of a sample a pass, up to all of them.
def test_shap_gradient_is_shaps_for_the_target_class(rows):
    background, seeds = zoo.images(4, seed=5), []
    salcheck.explain(
        lambda batch: seeds.extend(batch.seeds) or batch.inputs, zoo.cnn(), zoo.images()
    )
    method = shap.GradientExplainer(zoo.cnn(), background)
    expected = [
        method.shap_values(x[None], 8, rseed=seed)[0, ..., target]
        for x, seed, target in zip(zoo.images(), seeds, TARGETS, strict=True)
    ]
    spec = {"name": "shap_gradient", "samples": 8, "background": list(background)}
    found = salcheck.explain(spec, zoo.cnn(), zoo.images(), TARGETS, batch_size=rows)
    np.testing.assert_allclose(found, expected, atol=1e-7)


def test_a_background_of_the_wrong_shape_is_refused_with_the_right_one():
    with pytest.raises(salcheck.SalcheckError, match=r"background.*expected \(n, 1, 12, 12\)"):
        zoo.run(explainers=[{"name": "shap_gradient", "background": [torch.zeros(12, 12)] * 3}])


class Quadratic(nn.Linear):
    """Its gradient is its input, so smoothing it gives back the noise."""

    def forward(self, x):
        return x.square().sum(1) / 2


def test_smoothgrad_and_vargrad_are_the_moments_under_noise_of_the_samples_range():
    model = Quadratic(1, 1)
    inputs = torch.stack([torch.linspace(0, 1, 50), torch.linspace(-5, 5, 50)])
    mean, variance = (
        explain(name, model, inputs, 1, samples=200) for name in ("smoothgrad", "vargrad")
    )
    spread = torch.tensor([0.15, 1.5])
    assert ((mean - inputs).abs().amax(1) < 4 * spread / 200**0.5).all()
    assert_close(variance.mean(1), spread**2, rtol=0.05, atol=0)


def test_smoothgrad_and_vargrad_are_exactly_the_moments_of_their_draws():
    drawn = []

    def kept(batch):
        drawn.append(batch.inputs.square())
        return drawn[-1]

    mean, variance = (
        explain(name, explainer=kept, samples=4) for name in ("smoothgrad", "vargrad")
    )
    assert_close((variance, mean), torch.var_mean(torch.stack(drawn[:4]), 0, correction=0))


def test_smoothgrad_and_vargrad_share_their_draws_of_any_explainer():
    calls = []

    def counted(batch):
        calls.append(1)
        return batch.gradient()

    def calls_of(*names):
        calls.clear()
        zoo.run(explainers=[{"name": n, "explainer": counted, "samples": 3} for n in names])
        return len(calls)

    assert calls_of("smoothgrad") == calls_of("smoothgrad", "vargrad") > 0


def test_smoothing_without_noise_is_the_inner_explainer():
    inner = {"name": "integrated_gradients", "steps": 4}
    assert_close(explain("smoothgrad", explainer=inner, noise=0, samples=2), explain(**inner))


@pytest.mark.parametrize(
    ("spec", "reference"),
    [
        ({"name": "guided_backprop"}, attr.GuidedBackprop),
        ({"name": "deeplift"}, attr.DeepLift),
        ({"name": "captum", "method": "Deconvolution"}, attr.Deconvolution),
        ({"name": "captum", "method": "saliency"}, attr.Saliency),
    ],
)
def test_captums_rules_reach_functional_relus(spec, reference):
    expected = reference(modular(zoo.cnn())).attribute(zoo.images(), target=TARGETS)
    assert_close(explain(**spec), expected)
    assert not torch.allclose(expected, explain("gradient"), atol=1e-4)


def test_deeplift_is_complete_on_a_resnet_that_reuses_its_relu():
    model, inputs = zoo.family("torchvision resnet", 2)
    model.maxpool = nn.AvgPool2d(2)
    gain = (model(inputs) - model(inputs * 0))[:, 1]
    found = explain("deeplift", model, inputs, 1)
    assert_close(found.sum((1, 2, 3)), gain, atol=1e-4, rtol=1e-3)


def test_guided_gradcam_is_captums_with_linear_upsampling():
    model = modular(zoo.cnn())
    method = attr.GuidedGradCam(model, model[3])
    expected = method.attribute(zoo.images(), TARGETS, interpolate_mode="bilinear")
    assert_close(explain("guided_gradcam"), expected)


@pytest.mark.parametrize("activation", [nn.GELU, nn.SiLU, nn.ReLU6])
def test_methods_that_would_turn_into_the_gradient_are_skipped(activation):
    model = zoo.seeded(
        lambda: nn.Sequential(nn.Conv2d(1, 2, 3), activation(), nn.Flatten(), nn.Linear(200, 3))
    )
    names = ["guided_backprop", "guided_gradcam", "deeplift"]
    result = zoo.run(
        model, explainers=[*names, {"name": "captum", "method": "Deconvolution"}, "gradient"]
    )
    assert list(result.problems["plugin"]) == [*names, "captum"]
    assert set(result.problems["status"]) == {"skipped"}
    assert result.problems["reason"].str.contains("gradient").all()
    assert set(result.summary["explainer"]) == {"gradient"}


def test_occlusion_of_a_linear_model_is_weight_times_input():
    model, inputs = zoo.seeded(lambda: nn.Linear(5, 3)), zoo.images(6, (5,))
    assert_close(explain("occlusion", model, inputs), model.weight[TARGETS] * inputs)


@settings(max_examples=25)
@given(
    st.lists(st.integers(1, 6), min_size=1, max_size=3), st.sampled_from([1, 5, None]), st.data()
)
def test_occlusion_is_captums(sides, rows, data):
    window = [data.draw(st.integers(1, side)) for side in sides]
    stride = [data.draw(st.integers(1, width)) for width in window]
    model = zoo.seeded(lambda: nn.Sequential(nn.Flatten(), zoo.mlp(2 * int(np.prod(sides)))))
    inputs, baseline = zoo.images(2, (2, *sides)), zoo.images(1, (2, *sides), seed=4)
    expected = attr.Occlusion(model).attribute(inputs, (2, *window), (2, *stride), baseline, [2, 0])
    spec = {"name": "occlusion", "window": window, "stride": stride, "baseline": baseline}
    found = salcheck.explain(spec, model, inputs, [2, 0], batch_size=rows, channel_axis=1)
    assert_close(found, expected)


def test_occlusion_covers_all_channels_at_once():
    model, inputs = zoo.cnn(channels=3), zoo.images(6, (3, 12, 12))
    expected = attr.Occlusion(model).attribute(inputs, (3, 4, 4), (3, 2, 2), target=TARGETS)
    assert_close(explain("occlusion", model, inputs, window=4), expected)


def test_a_layer_method_of_captum_is_laid_over_the_input():
    options = {"method": "LayerGradCam", "arguments": {"relu_attributions": True}}
    assert_close(explain("captum", **options), explain("gradcam"))


@pytest.mark.parametrize("layer", [None, "conv2"])
def test_expected_gradients_sum_to_the_logit_minus_its_background_mean(layer):
    model, inputs, background = zoo.cnn(), zoo.images() * 3, zoo.images(5, seed=7)
    options = {"background": background, "samples": 500, "layer": layer}
    total = explain("expected_gradients", model, inputs, **options).sum((1, 2, 3))
    error = explain(
        "expected_gradients", model, inputs, statistic="standard_error_of_sum", **options
    )
    gain = (model(inputs) - model(background).mean(0))[range(6), TARGETS]
    assert ((total - gain).abs() < 3.5 * error[:, 0, 0, 0]).all()
    assert error.max() < 0.1 * gain.abs().max()


def test_expected_gradients_standard_error_is_its_spread_over_seeds():
    spec = {"name": "expected_gradients", "samples": 16, "background": zoo.images(5, seed=7)}
    model, inputs = zoo.cnn(), zoo.images(1)
    means = torch.stack([salcheck.explain(spec, model, inputs, 0, seed) for seed in range(40)])
    error = salcheck.explain(spec | {"statistic": "standard_error"}, model, inputs, 0)
    assert error.mean().item() == pytest.approx(means.std(0).mean().item(), rel=0.2)


def test_expected_gradients_nears_shap_as_samples_grow():
    def gap(samples):
        options = {"samples": samples, "background": zoo.images(5, seed=7), "local_smoothing": 0.1}
        ours, theirs = (
            explain(name, inputs=zoo.images(2), targets=0, **options)
            for name in ("expected_gradients", "shap_gradient")
        )
        return (ours - theirs).norm() / theirs.norm()

    assert gap(1600) < 0.12 < gap(16) / 3


@pytest.mark.parametrize("name", ["shap_gradient", "smoothgrad", "expected_gradients"])
def test_a_samples_draws_do_not_depend_on_its_batch(name):
    spec = {"name": name, "samples": 4}
    maps = [salcheck.explain(spec, zoo.cnn(), zoo.images(), batch_size=size) for size in (1, 4)]
    assert_close(*maps)
