"""Grad-CAM's default layer, and where its positions are laid in the input."""

import pytest
import torch
from captum import attr
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import salcheck
import zoo
from zoo import Custom, assert_same_maps, coarse_cam, enlarged, plain_cnn

PICTURES = zoo.images(4, (3, 16, 24)) - 0.5


def lively(net):
    """With a head that counts every feature for class 0, so that no map is all zero."""
    head = [module for module in net.modules() if isinstance(module, nn.Linear)][-1]
    head.weight.data.abs_()
    return net.eval()


def behind(prepare, net):
    return Custom(lambda m, x: m.net(prepare(x)), net=net)


def gradcam(model, inputs=PICTURES, **options):
    return salcheck.explain({"name": "gradcam", **options}, model, inputs, 0)


def reference(net, inputs):
    return enlarged(coarse_cam(net, net[3], inputs), inputs.shape[2:])


def reason(model, inputs=PICTURES, **options):
    with pytest.raises(salcheck.NotApplicable) as raised:
        gradcam(model, inputs, **options)
    return str(raised.value)


MOVES = {
    "transpose": (lambda x: x.mT, lambda maps: maps.mT),
    "mirror": (lambda x: x.flip(3), lambda maps: maps.flip(3)),
    "turn": (lambda x: x.rot90(1, (2, 3)), lambda maps: maps.rot90(-1, (2, 3))),
    "cut": (lambda x: x[:, :, 2:, :-4], lambda maps: F.pad(maps, (0, 4, 2, 0))),
    "pad": (lambda x: F.pad(x, (6, 4, 0, 8)), lambda maps: maps[:, :, :-8, 6:-4]),
    "index": (lambda x: x[:, :, torch.arange(x.shape[2]).flip(0)], lambda maps: maps.flip(2)),
    "colours": (lambda x: (x[:, [2, 1, 0]] - x.mean((1, 2, 3), True)).tanh(), lambda maps: maps),
}


@settings(max_examples=30)
@given(st.lists(st.sampled_from(sorted(MOVES)), min_size=1, max_size=3))
def test_a_map_is_laid_back_through_whatever_the_model_did_to_its_input(names):
    if "cut" in names:  # Together they could leave a margin of one cell, which counts as none.
        names = [name for name in names if name != "pad"]

    def prepare(x):
        for name in names:
            x = MOVES[name][0](x)
        return x

    net = lively(zoo.seeded(plain_cnn))
    expected = reference(net, prepare(PICTURES))
    for name in reversed(names):
        expected = MOVES[name][1](expected)
    assert_same_maps(gradcam(behind(prepare, net)), expected)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda x: F.interpolate(x, (20, 20), mode="bilinear"),
        lambda x: x[:, :, ::2, ::2],
        lambda x: F.pad(x, (0, 1, 0, 1))[..., :-1, :-1],
        lambda x: F.pixel_unshuffle(x[:, :1], 2)[:, :3],
    ],
)
def test_a_resized_input_is_covered_whole(prepare):
    net = lively(plain_cnn())
    expected = enlarged(coarse_cam(net, net[3], prepare(PICTURES)), (16, 24))
    assert_same_maps(gradcam(behind(prepare, net)), expected)


@pytest.mark.parametrize("padding", [nn.ZeroPad2d((0, 1, 0, 1)), nn.ReflectionPad2d(1)])
def test_padding_that_a_convolution_uses_up_moves_nothing(padding):
    net = lively(plain_cnn())
    net[2] = nn.Sequential(padding, nn.Conv2d(6, 8, 3, 2))
    assert_same_maps(gradcam(net), reference(net, PICTURES))


def test_causal_convolutions_cover_the_whole_signal():
    def body(m, x):
        x = m.a(x)[..., :-8].relu()
        return m.head(m.act(m.b(x)[..., :-16]).mean(2))

    parts = {"a": nn.Conv1d(2, 4, 3, 1, 8, 4), "b": nn.Conv1d(4, 4, 3, 1, 16, 8), "act": nn.ReLU()}
    net, inputs = lively(Custom(body, **parts, head=nn.Linear(4, 2))), torch.randn(3, 2, 48)
    assert_same_maps(gradcam(net, inputs), coarse_cam(net, net.act, inputs))


@pytest.mark.parametrize("axis", [1, 2, 3])
def test_the_channel_axis_is_found_on_any_axis(axis):
    net, inputs = lively(plain_cnn()), zoo.images(5, (3, 3, 8))
    model = behind(lambda x: x.movedim(axis, 1), net)
    assert zoo.run(model, inputs.movedim(1, axis), repeats=1).run["data"]["channel_axis"] == axis
    assert_same_maps(
        gradcam(model, inputs.movedim(1, axis)), reference(net, inputs).movedim(1, axis)
    )


def test_a_volume_without_a_channel_axis_is_not_summed_over_its_depth():
    net, volumes = lively(zoo.conv_net(3, 1)), zoo.images(5, (8, 10, 12))
    model = behind(lambda x: x[:, None], net)
    result = zoo.run(model, volumes, repeats=1, controls=["sobel", "gaussian"])
    assert result.run["data"]["channel_axis"] is None
    assert result.problems.empty
    assert_same_maps(gradcam(model, volumes), gradcam(net, volumes[:, None])[:, 0])


@pytest.mark.parametrize("time_axis", [1, 2])
@pytest.mark.parametrize("samples_first", [True, False])
def test_frames_folded_into_the_batch_each_get_their_own_map(time_axis, samples_first):
    def body(m, x):
        x = x.movedim(time_axis, 1 if samples_first else 0)
        features = m.frame(x.flatten(0, 1)).view(*x.shape[:2], -1)
        return m.head((features if samples_first else features.transpose(0, 1)).flatten(1))

    net = lively(Custom(body, frame=plain_cnn()[:-1], head=nn.Linear(5 * 8, 3)))
    clips = zoo.images(4, (5, 3, 8, 12)).movedim(1, time_axis)
    expected = enlarged(coarse_cam(net, net.frame[3], clips), (8, 12))
    expected = expected.unflatten(0, (4, 5) if samples_first else (5, 4))
    expected = (expected if samples_first else expected.transpose(0, 1)).movedim(1, time_axis)
    assert_same_maps(gradcam(net, clips), expected)


def test_electrodes_that_are_mixed_share_one_map_over_time():
    def body(m, x):
        return m.head(m.act(m.across(m.along(x.mT[:, None]))).mean((2, 3)))

    parts = {"along": nn.Conv2d(1, 4, (5, 1), padding=(2, 0)), "across": nn.Conv2d(4, 4, (1, 8))}
    net = lively(Custom(body, **parts, act=nn.ELU(), head=nn.Linear(4, 2)))
    signals = torch.randn(3, 8, 64)
    assert_same_maps(gradcam(net, signals), coarse_cam(net, net.act, signals)[..., 0])


@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        (lambda x: torch.fft.fft2(x).abs(), "fft_fft2 has mixed"),
        (lambda x: x.flatten(2).sort(2).values.view_as(x), "sort has mixed"),
        (lambda x: x + x.flip(2, 3), "add has mixed"),
        (lambda x: torch.cat([x, x.flip(3)], 3), "no grid"),
    ],
)
def test_where_no_placement_exists_gradcam_is_skipped_with_the_reason(prepare, cause):
    assert cause in reason(behind(prepare, plain_cnn()))


def test_a_spectrogram_is_not_laid_over_the_waveform():
    def spectrogram(x):
        return torch.stft(x, 16, 8, window=torch.hann_window(16), return_complex=True).abs()[
            :, None
        ]

    model, waves = behind(spectrogram, plain_cnn(1)), torch.randn(6, 128)
    assert "stft has mixed" in reason(model, waves)
    assert "ssim" in set(zoo.run(model, waves, metrics=["ssim"]).summary["metric"])


def test_an_ensemble_is_skipped_unless_a_member_is_named():
    net = Custom(lambda m, x: m.one(x) + m.two(x), one=lively(plain_cnn()), two=plain_cnn())
    assert "2 parallel branches, which end in 'one.2', 'two.2'" in reason(net)
    assert_same_maps(gradcam(net, layer="one.3"), reference(net.one, PICTURES))


def test_an_exported_model_is_skipped_for_that_reason():
    exported = torch.export.export(
        plain_cnn(), (PICTURES,), dynamic_shapes=({0: torch.export.Dim.AUTO},)
    )
    assert "torch.export" in reason(exported.module())
    assert zoo.stages(exported.module(), PICTURES) == ["6", "2", "0"]


ACTIVATIONS = {
    "function": lambda m, y: F.relu(y),
    "in place": lambda m, y: (y.relu_(), y)[1],
    "shared module": lambda m, y: m.shared(y),
    "after a norm": lambda m, y: F.gelu(m.norm(y)),
    "by hand": lambda m, y: y * torch.sigmoid(y),
    "after pooling": lambda m, y: F.relu(F.max_pool2d(F.dropout(y, 0.5, False), 2)),
}


@pytest.mark.parametrize("activate", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_a_plain_convolution_is_read_after_its_activation(activate):
    def body(m, x):
        maps = activate(m, m.b(m.shared(m.a(x))))
        return m.head(F.max_pool2d(m.mark(maps), 2).mean((2, 3)))

    parts = {"a": nn.Conv2d(3, 4, 3), "b": nn.Conv2d(4, 4, 3), "norm": nn.BatchNorm2d(4)}
    net = Custom(body, **parts, shared=nn.ReLU(), mark=nn.Identity(), head=nn.Linear(4, 3))
    net.b.bias.data += 0.3
    expected = enlarged(coarse_cam(lively(net), net.mark, PICTURES), (16, 24))
    del net.mark
    net.mark = lambda maps: maps
    assert_same_maps(gradcam(net), expected)
    spec = {"name": "captum", "method": "LayerGradCam", "arguments": {"relu_attributions": True}}
    assert_same_maps(salcheck.explain(spec, net, PICTURES, 0), expected)
    settings = {"explainers": ["gradcam", "gradient"], "metrics": ["pearson"], "repeats": 2}
    tuned, plain = (zoo.run(net, PICTURES, 0, tuned=flag, **settings) for flag in (True, False))
    zoo.assert_same_pairs(tuned, plain, 1e-4)
    assert "plain" not in tuned.run["execution"]["path"]
    salcheck.check("explainer", spec, model=net, inputs=PICTURES)


def test_nesting_does_not_move_the_default_layer():
    block = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))
    net = nn.Sequential(block, nn.Flatten(), nn.Linear(4 * 7 * 11, 3))
    assert zoo.default_layer(net, PICTURES) == "0.2"


def test_a_plugin_may_read_the_layer_at_another_size():
    def at_double_size(batch):
        larger = batch.at(F.interpolate(batch.inputs, scale_factor=2))
        return F.avg_pool2d(larger.resize(larger.layer()[0].sum(1, keepdim=True)), 2)

    net = plain_cnn()
    features = net[:4](F.interpolate(PICTURES, scale_factor=2).flip(3)).sum(1, keepdim=True)
    found = salcheck.explain(at_double_size, behind(lambda x: x.flip(3), net), PICTURES)
    assert_same_maps(found, F.avg_pool2d(enlarged(features.flip(3), (32, 48)), 2))


def inception():
    from torchvision.models import Inception3

    return Inception3(3, transform_input=True, init_weights=False), "Mixed_7c", (3, 107, 107)


def video():
    from torchvision.models.video import resnet

    makers = [resnet.Conv2Plus1D] * 4
    net = resnet.VideoResNet(resnet.BasicBlock, makers, [1] * 4, resnet.R2Plus1dStem, 3)
    return net, "layer4", (3, 16, 32, 32)


def monai_densenet():
    from monai.networks.nets import DenseNet

    net = DenseNet(3, 1, 3, init_features=8, growth_rate=4, block_config=(2, 2))
    return net, "class_layers.relu", (1, 16, 24, 16)


@pytest.mark.parametrize("make", [inception, video, monai_densenet])
def test_published_convolutional_networks_agree_with_captum(make):
    net, layer, shape = make()
    net, inputs = lively(net), zoo.images(2, shape)
    assert zoo.default_layer(net, inputs) == layer
    found = gradcam(net, inputs)
    for module in net.modules():
        module.inplace = False
    coarse = attr.LayerGradCam(net, net.get_submodule(layer)).attribute(
        inputs, 0, None, False, True
    )
    assert_same_maps(found, enlarged(coarse, shape[1:]))


class Tower(nn.Module):
    """Like OpenCLIP's: tokens first, and a class token that is added to zeros shaped by x."""

    def __init__(self, token):
        super().__init__()
        self.conv1, self.token = nn.Conv2d(3, 16, 4, 4, bias=False), token
        self.class_embedding = nn.Parameter(torch.randn(16))
        self.positional_embedding = nn.Parameter(torch.randn(25, 16))
        layers = (nn.TransformerEncoderLayer(16, 2, 32, 0, norm_first=True) for _ in range(2))
        self.resblocks, self.ln_post = nn.Sequential(*layers), nn.LayerNorm(16)
        self.proj, self.text = nn.Parameter(torch.randn(16, 8)), nn.Linear(5, 8)
        self.register_buffer("prompts", torch.randn(3, 5))

    def forward(self, x):
        x = self.conv1(x).flatten(2).permute(0, 2, 1)
        x = (
            torch.cat([self.class_embedding.to(x) + self.token(x), x], 1)
            + self.positional_embedding
        )
        x = self.ln_post(self.resblocks(x.permute(1, 0, 2)).permute(1, 0, 2)[:, 0]) @ self.proj
        return 10 * F.normalize(x) @ F.normalize(self.text(self.prompts)).T


@pytest.mark.parametrize(
    "token", [lambda x: torch.zeros_like(x[:, :1]), lambda x: x.new_zeros(len(x), 1, 16)]
)
def test_a_tower_with_its_tokens_first(token):
    net = Tower(token).eval()
    assert zoo.stages(net, PICTURES) == ["resblocks.1", "resblocks.0", "conv1"]
    assert zoo.default_layer(net, PICTURES) == "resblocks.1.norm1"
    coarse = coarse_cam(
        net, net.resblocks[1].norm1, PICTURES, lambda t: t[1:].permute(1, 2, 0).unflatten(2, (4, 6))
    )
    assert_same_maps(gradcam(net), enlarged(coarse, (16, 24)))


def test_a_block_that_ends_in_parallel_convolutions_is_read_whole():
    from torchvision.models.squeezenet import Fire

    features = nn.Sequential(nn.Conv2d(3, 4, 3), Fire(4, 2, 3, 3))
    net = nn.Sequential(features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 3))
    assert zoo.default_layer(net, PICTURES) == "0"


@pytest.mark.parametrize(
    "pool",
    [
        lambda m, frames: (m.score(m.hidden(frames).tanh()).softmax(1) * frames).sum(1),
        lambda m, frames: m.encoder(frames).mean(1),
    ],
    ids=["attention", "transformer"],
)
def test_layers_that_weigh_whole_frames_are_not_the_last_feature_maps(pool):
    def body(m, x):
        return m.head(pool(m, m.frame(x.flatten(0, 1)).view(len(x), 5, 8)))

    parts = {"hidden": nn.Linear(8, 4), "score": nn.Linear(4, 1), "head": nn.Linear(8, 3)}
    encoder = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    net = Custom(body, frame=plain_cnn()[:-1], encoder=encoder, **parts)
    assert zoo.default_layer(net, zoo.images(2, (5, 3, 8, 8))) == "frame.3"


def test_parallel_convolutions_are_read_where_they_are_joined():
    def body(m, x):
        return m.head(m.mark(F.relu(torch.cat([m.a(x), m.b(x)], 1))).mean((2, 3)))

    parts = {"a": nn.Conv2d(3, 2, 1), "b": nn.Conv2d(3, 3, 3, padding=1), "head": nn.Linear(5, 3)}
    net = lively(Custom(body, **parts, mark=nn.Identity()))
    assert_same_maps(gradcam(net), coarse_cam(net, net.mark, PICTURES))


@pytest.mark.parametrize(
    "first",
    [
        [nn.Conv1d(2, 4, 31, padding=30, bias=False)],
        [nn.ConstantPad1d((-32, 0), 0), nn.Conv1d(2, 4, 3, padding=1, bias=False)],
    ],
    ids=["full padding", "a crop by negative padding"],
)
def test_gradcam_lies_on_a_burst_whatever_the_padding(first):
    model = nn.Sequential(*first, nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(4, 2))
    for parameter in model.parameters():
        parameter.data.fill_(1)
    signals = torch.zeros(4, 2, 128)
    signals[..., 40:44] = 1
    cam = salcheck.explain("gradcam", model, signals, 0)[0].sum(0)
    assert abs((cam * torch.arange(128)).sum() / cam.sum() - 41.5) < 5
