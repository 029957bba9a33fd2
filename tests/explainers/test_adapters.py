import copy
import sys

import pytest
import pytorch_grad_cam as library
import torch
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from torch import nn
from torch.nn import functional as F
from zennit.attribution import Gradient
from zennit.canonizers import SequentialMergeBatchNorm
from zennit.composites import COMPOSITES
from zennit.torchvision import ResNetCanonizer

import salcheck
import zoo
from zoo import Custom, assert_same_maps

TARGETS = torch.tensor([0, 1, 2])
PICTURES = zoo.images(3, (3, 12, 16)) * 2 - 1


def grad_cam(method, model, inputs=PICTURES, **options):
    spec = {"name": "pytorch_grad_cam", "method": method, **options}
    return salcheck.explain(spec, model, inputs, TARGETS)


def lrp(model, inputs=PICTURES, targets=TARGETS, task=None, **options):
    settings = {} if task is None else {"task": task}
    return salcheck.explain({"name": "zennit", **options}, model, inputs, targets, **settings)


def by_the_library(method, model, layers, inputs, arrange=None):
    targets = [ClassifierOutputTarget(target) for target in TARGETS]
    cam = getattr(library, method)(model, layers, arrange)
    maps = cam(inputs, targets)
    cam.activations_and_grads.gradients.clear()
    cam.activations_and_grads.release()
    return torch.from_numpy(maps)[:, None]


def unit(maps):
    flat = maps.flatten(1) - maps.flatten(1).amin(1, keepdim=True)
    return (flat / flat.amax(1, keepdim=True)).nan_to_num().view_as(maps)


@pytest.mark.parametrize(
    "method", ["GradCAMPlusPlus", "AblationCAM", "ShapleyCAM", "FullGrad", "EigenGradCAM"]
)
def test_grad_cam_gives_the_maps_of_the_library_and_prints_nothing(method, capsys):
    model, inputs = zoo.family("conv2d")
    found = grad_cam(method, model, inputs)
    assert capsys.readouterr() == ("", "")
    layers = [] if method == "FullGrad" else [model[6]]
    assert_same_maps(found, by_the_library(method, model, layers, inputs))


def test_grad_cam_is_given_the_grid_of_tokens():
    model, inputs = zoo.family("torchvision vit")
    layers = [model.encoder.layers[1].ln_1]
    expected = by_the_library(
        "HiResCAM", model, layers, inputs, lambda t: t[:, 1:].mT.unflatten(2, (4, 4))
    )
    assert_same_maps(grad_cam("HiResCAM", model, inputs), expected)


def flipped():
    return Custom(lambda m, x: m.net(x.flip(3)), net=zoo.plain_cnn()), PICTURES


def video():
    def body(m, x):
        return m.net(x.flatten(0, 1)).view(len(x), 2, 3).mean(1)

    return Custom(body, net=zoo.plain_cnn()), zoo.images(3, (2, 3, 8, 12))


@pytest.mark.parametrize(
    "make", [lambda: zoo.family("conv1d"), lambda: zoo.family("conv3d"), flipped, video]
)
def test_grad_cam_lays_its_maps_where_the_layer_lies(make):
    model, inputs = make()
    found, own = (
        grad_cam("LayerCAM", model, inputs),
        salcheck.explain("layercam", model, inputs, TARGETS),
    )
    if make is video:  # The library scales each frame by itself.
        found, own = found.flatten(0, 1), own.flatten(0, 1)
    assert_same_maps(unit(found), unit(own))


def test_a_method_that_cannot_follow_a_flip_is_skipped():
    with pytest.raises(salcheck.NotApplicable, match="in their order"):
        grad_cam("ShapleyCAM", *flipped())


def test_grad_cam_reads_a_layer_before_it_is_edited_in_place():
    model, inputs = zoo.family("conv2d")
    found = grad_cam("GradCAM", model, inputs, layer="5")
    model[6].inplace = False
    assert_same_maps(found, by_the_library("GradCAM", model, [model[5]], inputs))


def test_ablation_reaches_an_activation_that_is_no_module():
    model, inputs = zoo.cnn(), zoo.images(3)
    layers = model.conv1, nn.ReLU(), nn.MaxPool2d(2), model.conv2, nn.ReLU(), model.pool
    modular = nn.Sequential(*layers, nn.Flatten(), model.fc)
    expected = by_the_library("AblationCAM", modular, [modular[4]], inputs)
    assert_same_maps(grad_cam("ablation_cam", model, inputs), expected)


def test_grad_cam_swallows_no_index_error(monkeypatch):
    monkeypatch.setattr(library.GradCAM, "get_cam_weights", lambda *_: [][0])
    with pytest.raises(Exception, match="index out of range"):
        grad_cam("GradCAM", zoo.plain_cnn())


def by_zennit(model, inputs, composite, canonizer, **arguments):
    model, start = copy.deepcopy(model), F.one_hot(TARGETS, 3).float()
    start = start if composite == "excitation_backprop" else start * model(inputs).detach()
    with Gradient(model, COMPOSITES[composite](canonizers=[canonizer], **arguments)) as method:
        return method(inputs.clone(), start)[1].detach()


@pytest.mark.parametrize(
    ("family", "composite", "arguments"),
    [
        ("torchvision resnet", "epsilon_plus_flat", {}),
        ("conv2d", "epsilon_gamma_box", {"low": -1.0, "high": 1.0, "gamma": 0.5}),
        ("conv2d", "excitation_backprop", {}),
        ("conv1d", "epsilon_alpha2_beta1_flat", {}),
        ("conv3d", "epsilon_alpha2_beta1", {}),
        ("mlp", "epsilon_plus", {"epsilon": 0.1}),
    ],
)
def test_zennit_gives_the_maps_of_zennit_by_hand(family, composite, arguments):
    model, inputs = zoo.family(family)
    canonizer = ResNetCanonizer() if "resnet" in family else SequentialMergeBatchNorm()
    expected = by_zennit(model, inputs, composite, canonizer, **arguments)
    assert_same_maps(lrp(model, inputs, composite=composite, arguments=arguments), expected)


def test_zennit_reaches_functions_and_gives_the_first_rule_to_the_layer_that_runs_first():
    def body(m, x):
        x = F.silu(m.norm(m.first(x)), inplace=True)
        return m.head(m.again(m.again(x).relu()).relu_().mean((2, 3)))

    parts = {"head": nn.Linear(4, 3), "again": nn.Conv2d(4, 4, 3), "norm": nn.BatchNorm2d(4)}
    model = zoo.as_if_trained(Custom(body, **parts, first=nn.Conv2d(3, 4, 3)))
    modular = nn.Sequential(
        *(model.first, model.norm, nn.SiLU(), model.again, nn.ReLU(), copy.deepcopy(model.again)),
        *(nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), model.head),
    )
    expected = by_zennit(modular, PICTURES, "epsilon_plus_flat", SequentialMergeBatchNorm())
    assert_same_maps(lrp(model), expected)


@pytest.mark.parametrize("scale", [1, 1e-12])
def test_relevance_sums_to_the_score_through_residual_sums_at_any_scale(scale):
    def body(m, x):
        x = m.a((x * scale) / 0.5).relu()
        branch = m.b(x)
        branch += x
        return m.head(branch.relu().mean((2, 3)))

    parts = {"a": nn.Conv2d(3, 4, 3, bias=False), "b": nn.Conv2d(4, 4, 1, bias=False)}
    model = Custom(body, **parts, head=nn.Linear(4, 3, bias=False))
    scores = model(PICTURES).detach()[range(3), TARGETS]
    assert_same_maps(lrp(model, composite="epsilon_plus").sum((1, 2, 3)), scores, 1e-2)


def test_relevance_sums_to_the_score_of_a_segment():
    model = nn.Sequential(nn.Conv2d(3, 4, 1, bias=False), nn.ReLU(), nn.Conv2d(4, 3, 1, bias=False))
    model[2].weight.data.abs_()  # The z+ rule drops what no positive weight can take.
    regions = torch.zeros(3, 12, 16)
    regions[:, 2:6, 3:9] = 1
    found = lrp(model, targets=1, task={"name": "segmentation", "regions": regions})
    scores = model(PICTURES).detach()[:, 1, 2:6, 3:9].mean((1, 2))
    assert_same_maps(found[..., 2:6, 3:9].sum((1, 2, 3)), scores, 1e-2)


class OwnBackward(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.tanh())
    backward = staticmethod(lambda _, gradient: gradient)


@pytest.mark.parametrize(
    ("operation", "composite", "named"),
    [
        (lambda x: x * x.sigmoid(), "epsilon_plus", "mul of activations"),
        (lambda x: F.layer_norm(x, x.shape[1:]), "epsilon_plus", "layer_norm"),
        (lambda x: 1 - x, "epsilon_plus", "rsub"),
        (OwnBackward.apply, "epsilon_plus", "OwnBackward"),
        (F.gelu, "excitation_backprop", "gelu"),
    ],
)
def test_zennit_skips_a_model_with_an_operation_that_has_no_rule(operation, composite, named):
    model = Custom(lambda m, x: m.net[1:](operation(m.net[0](x))), net=zoo.plain_cnn())
    with pytest.raises(salcheck.NotApplicable, match=f"no rule for {named}"):
        lrp(model, composite=composite)


def test_an_operation_that_the_score_does_not_use_needs_no_rule():
    net = zoo.plain_cnn()
    assert_same_maps(lrp(nn.Sequential(net, nn.Softmax(1))), lrp(net))


@pytest.mark.parametrize(
    ("method", "reason"), [("AblationCAM", "N, C, H, W"), ("FullGrad", "biases of Conv2d")]
)
def test_grad_cam_skips_a_transformer_where_the_method_is_for_convolutions(method, reason):
    with pytest.raises(salcheck.NotApplicable, match=reason):
        grad_cam(method, *zoo.family("torchvision vit"))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"name": "pytorch_grad_cam", "method": "GradCam+"}, "Did you mean 'GradCAM'"),
        ({"name": "pytorch_grad_cam", "method": "ScoreCAM"}, "use scorecam"),
        ({"name": "pytorch_grad_cam", "method": "FullGrad", "layer": "0"}, "every layer"),
        ({"name": "zennit", "composite": "epsilon"}, "epsilon_plus_flat"),
        ({"name": "zennit", "composite": "epsilon_gamma_box"}, "missing .* 'low'"),
        ({"name": "zennit", "arguments": {"gamma": 1}}, "unexpected .* 'gamma'"),
    ],
)
def test_a_bad_option_is_named(spec, message):
    with pytest.raises(salcheck.SalcheckError, match=message):
        salcheck.explain(spec, zoo.plain_cnn(), PICTURES)


@pytest.mark.parametrize(
    ("spec", "package"),
    [
        ({"name": "pytorch_grad_cam", "method": "GradCAM"}, "grad-cam"),
        ({"name": "zennit"}, "zennit"),
    ],
)
def test_a_missing_library_gives_the_install_command(spec, package, monkeypatch):
    monkeypatch.setitem(sys.modules, spec["name"], None)
    with pytest.raises(salcheck.SalcheckError, match=f"pip install {package}"):
        salcheck.explain(spec, zoo.plain_cnn(), PICTURES)


@pytest.mark.parametrize("method", ["AblationCAM", "FullGrad"])
def test_methods_that_edit_or_hook_the_model_leave_it_as_it_was(method):
    model, inputs = zoo.family("conv2d")
    salcheck.check("explainer", "pytorch_grad_cam", model=model, inputs=inputs, method=method)
