"""Models that researchers write themselves, in ways that defeat a guess."""

import copy

import pytest
import torch
from captum import attr
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import salcheck
import zoo
from zoo import Custom


def default_layer(model, inputs):
    result = zoo.run(model, inputs, explainers=["gradcam"], randomizations=["full"], repeats=1)
    return result.run["suite"]["explainers"][0].get("layers")


def noise_tunnel(batch):
    method = attr.NoiseTunnel(attr.InputXGradient(batch.model))
    return method.attribute(batch.inputs, target=batch.targets, nt_samples=3, stdevs=0.0)


@pytest.mark.filterwarnings("ignore:Input Tensor")
@pytest.mark.parametrize("explainer", [noise_tunnel, {"name": "captum", "method": "DeepLiftShap"}])
def test_methods_that_repeat_rows_their_own_way_get_the_right_extra_inputs(explainer):
    model = Custom(lambda m, x, scale: m.fc(x) * scale, fc=nn.Linear(5, 3))
    inputs, scale = zoo.images(6, (5,)), torch.arange(1.0, 7)[:, None]
    found, plain = (
        salcheck.explain(explainer, model, inputs, 0, extra_inputs={"scale": s})
        for s in (scale, scale * 0 + 1)
    )
    assert_close(found, plain * scale)


def test_a_lambda_over_the_model_uses_the_copy():
    class Closing(nn.Module):
        def __init__(self):
            super().__init__()
            self.low, self.norm, self.fc = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)
            self.features = lambda x: self.norm(self.low(x))

        def forward(self, x):
            return self.fc(self.features(x))

    model, inputs = Closing().requires_grad_(False), zoo.images(6, (4,))
    before = copy.deepcopy(model.state_dict())
    ((_, random),) = salcheck.randomize("full", model, inputs)
    assert_close(random(inputs), random.fc(random.norm(random.low(inputs))))
    assert_close(model.state_dict(), before)


def test_a_frozen_layer_in_a_plain_list_stops_the_run():
    hidden = [nn.Linear(4, 4).requires_grad_(False)]
    model = Custom(lambda m, x: m.fc(m.hidden[0](x)), hidden=hidden, fc=nn.Linear(4, 2))
    with pytest.raises(salcheck.SalcheckError, match="would survive"):
        zoo.run(model, zoo.images(6, (4,)))


def test_a_head_with_norm_in_its_name_is_a_stage():
    class NormedLinear(nn.Linear):
        pass

    model = nn.Sequential(nn.Linear(4, 4), NormedLinear(4, 2))
    assert list(dict(salcheck.randomize("cascading", model, zoo.images(6, (4,))))) == ["1", "0"]


def test_an_initializer_may_assign_to_its_children():
    class Gated(Custom):
        def reset_parameters(self):
            nn.init.ones_(self.gate)
            self.fc.bias.data = torch.zeros(2)

    model = Gated(
        lambda m, x: m.fc(x * m.gate), gate=nn.Parameter(torch.rand(4)), fc=nn.Linear(4, 2)
    )
    bias = model.fc.bias.clone()
    assert salcheck.randomize("full", model, zoo.images(6, (4,)))[0][1].gate.equal(torch.ones(4))
    assert model.fc.bias.equal(bias)


def test_a_padded_transformer_is_one_function_with_and_without_gradients():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
    model = Custom(
        lambda m, x, pad: m.fc(m.encoder(x, src_key_padding_mask=pad).mean(1)),
        encoder=encoder,
        fc=nn.Linear(8, 3),
    )
    extras = {"pad": (torch.arange(10) > 3).expand(6, 10)}
    first, second = (
        zoo.run(model, zoo.images(6, (10, 8)), explainers=[name], extra_inputs=extras, repeats=1)
        for name in ("gradient", "input")
    )
    assert list(first.summary["model_retained"]) == pytest.approx(
        list(second.summary["model_retained"]), abs=1e-4
    )


def test_time_steps_are_not_mistaken_for_patches():
    def columns(m, x):
        return m.fc(m.gru(m.conv(x).relu().mean(2).mT)[0].mean(1))

    parts = {"gru": nn.GRU(4, 4, batch_first=True), "fc": nn.Linear(4, 3)}
    assert default_layer(
        Custom(columns, conv=nn.Conv2d(1, 4, 3, padding=1), **parts), zoo.images(2, (1, 16, 64))
    ) == ["conv+relu"]
    rows = Custom(lambda m, x: m.fc(m.gru(x[:, 0])[0].mean(1)), **parts)
    assert default_layer(rows, zoo.images(2, (1, 16, 4))) is None


def test_an_attention_gate_is_not_the_last_block():
    def pooled(m, x):
        features = m.conv(x).relu()
        return m.fc((features * m.gate(features).sigmoid()).mean((2, 3)))

    model = Custom(pooled, conv=nn.Conv2d(1, 4, 3), gate=nn.Conv2d(4, 1, 1), fc=nn.Linear(4, 3))
    assert default_layer(model, zoo.images()) == ["conv+relu"]


@pytest.mark.parametrize(
    ("patchify", "patch"),
    [
        (
            lambda x: x.view(-1, 1, 8, 2, 3, 8).permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2),
            (2, 8),
        ),
        (lambda x: x.unfold(2, 8, 8).unfold(3, 2, 2).reshape(len(x), 24, 16), (8, 2)),
        (lambda x: F.unfold(x, 4, stride=4).mT, (4, 4)),
    ],
)
@pytest.mark.parametrize("token_first", [True, False])
def test_patches_cut_by_hand_are_laid_where_they_came_from(patchify, patch, token_first):
    def body(m, x):
        pieces = [m.token.expand(len(x), 1, 4), m.embed(patchify(x))]
        return m.fc(m.norm(torch.cat(pieces if token_first else pieces[::-1], 1)).mean(1))

    parts = {"embed": nn.Linear(16, 4, bias=False), "norm": nn.Identity(), "fc": nn.Linear(4, 3)}
    model, inputs = (
        Custom(body, token=nn.Parameter(torch.ones(1, 1, 4)), **parts),
        zoo.images(2, (1, 16, 24)),
    )
    seen = []
    salcheck.explain(
        lambda batch: seen.append(batch.layer("norm")[0]) or batch.inputs, model, inputs
    )
    assert_close(seen[0], F.conv2d(inputs, model.embed.weight.view(4, 1, *patch), stride=patch))


@pytest.mark.parametrize(
    "activation",
    [
        lambda x: x * (1 + torch.erf(x)),
        lambda x: x.clamp(min=0),
        torch.sin,
        lambda x: x * x.sigmoid(),
    ],
)
def test_deeplift_is_skipped_for_activations_written_by_hand(activation):
    model = Custom(lambda m, x: m.b(activation(m.a(x))), a=nn.Linear(4, 4), b=nn.Linear(4, 2))
    result = zoo.run(model, zoo.images(6, (4,)), explainers=["deeplift"])
    assert list(result.problems["status"]) == ["skipped"]


def test_an_attribute_called_device_that_means_something_else_is_kept():
    def body(m, x):
        return m.net(x) * {"scanner B": 2}.get(m.device, 1)

    model, rows = zoo.Custom(body, net=zoo.mlp(5), device="scanner B"), zoo.images(2, (5,))
    found = salcheck.explain("gradient", model, rows, 0)
    zoo.assert_same_maps(found, zoo.gradient_of(model, rows, [0, 0]))
