"""Stages follow the flow of data from the input to the explained number."""

import pytest
import torch
from torch import nn

import salcheck
import zoo
from zoo import Custom, plain_cnn

PICTURES = zoo.images(6, (3, 12, 12)) - 0.5


class Wrapper(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(2 * x - 1)


def conv(inputs=4):
    return nn.Conv2d(inputs, 4, 3, padding=1)


def tensors_by_stage(model, inputs=PICTURES, **settings):
    result = zoo.run(model, inputs, 0, randomizations=["independent"], repeats=1, **settings)
    return {stage["stage"]: stage["tensors"] for stage in result.run["stages"]}


JOINS = {
    "sum": torch.add,
    "lerp": lambda a, b: torch.lerp(a, b, 0.5),
    "maximum": torch.maximum,
    "stack": lambda a, b: torch.stack([a, b]).mean(0),
}


@pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)
@pytest.mark.parametrize(
    ("wrap", "prefix", "top"),
    [
        (Wrapper, "net.", []),
        (lambda net: nn.Sequential(nn.Identity(), Wrapper(net)), "1.net.", []),
        (lambda net: nn.Sequential(net, nn.Linear(3, 3)), "0.", ["1"]),
    ],
)
def test_a_wrapper_leaves_a_model_with_a_skip_its_stages(join, wrap, prefix, top):
    def body(m, x):
        x = m.a(x).relu()
        return m.head(m.c(join(x, m.b(x).relu())).mean((2, 3)))

    net = Custom(body, a=conv(3), b=conv(), c=conv(), head=nn.Linear(4, 3))
    assert zoo.stages(wrap(net), PICTURES) == top + [prefix + n for n in ("head", "c", "b", "a")]


@pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)
def test_a_residual_block_is_one_stage_however_it_joins_its_paths(join):
    class Block(Custom):
        pass

    def block():
        return Block(lambda m, x: join(x, m.b(m.a(x).relu())), a=conv(), b=conv())

    parts = {"stem": conv(3), "one": block(), "two": block(), "head": nn.Linear(4, 3)}
    net = Custom(lambda m, x: m.head(m.two(m.one(m.stem(x))).mean((2, 3))), **parts)
    assert zoo.stages(net, PICTURES) == ["head", "two", "one", "stem"]


@pytest.mark.parametrize(
    "finish",
    [
        lambda main, aux: {"logits": main, "aux": aux},
        lambda main, aux: {"logits": main.softmax(1), "aux": aux.softmax(1)},
        lambda main, aux: main + 0 * aux.sum(),
        lambda main, aux: torch.cat([main, aux], 1)[:, :3],
        lambda main, aux: main + torch.zeros_like(aux),
    ],
)
def test_a_head_that_does_not_move_the_output_is_no_stage(finish):
    def body(m, x):
        low = m.stem(x).relu()
        return finish(m.main(low), m.aux(low))

    net = Custom(body, stem=conv(3), main=plain_cnn(4), aux=plain_cnn(4))
    assert zoo.stages(net, PICTURES) == ["main.6", "main.2", "main.0", "stem"]
    assert zoo.default_layer(net, PICTURES) == "main.3"
    result = zoo.run(net, PICTURES, 0, randomizations=["cascading", "independent"])
    assert "unchanged" not in set(result.summary["verdict"])
    assert result.run["model"]["explained"].startswith("logits")


def test_the_selected_output_decides_the_stages():
    net = Custom(lambda m, x: (m.one(x), m.two(x)), one=plain_cnn(), two=plain_cnn())
    assert zoo.stages(net, PICTURES, output=0) == ["one.6", "one.2", "one.0"]
    assert zoo.stages(net, PICTURES, output=1) == ["two.6", "two.2", "two.0"]
    with pytest.raises(salcheck.SalcheckError, match="'two' has no weights that reach"):
        zoo.stages(net, PICTURES, output=0, layers=["one", "two"])


def test_an_ensemble_is_randomized_from_all_its_heads_down():
    net = Custom(lambda m, x: m.one(x) + m.two(x), one=plain_cnn(), two=plain_cnn())
    assert zoo.stages(net, PICTURES) == ["two.6", "one.6", "two.2", "one.2", "two.0", "one.0"]


def test_a_branch_for_covariates_joins_the_stage_where_it_meets_the_input():
    net = Custom(lambda m, x, age: m.net(x) + m.side(age), net=plain_cnn(), side=zoo.mlp(2))
    found = tensors_by_stage(net, extra_inputs={"age": torch.rand(6, 2)})
    assert list(found) == ["net.6", "net.2", "net.0"]
    assert {"side.0.weight", "side.2.weight"} < set(found["net.6"])


@pytest.mark.parametrize(
    "constant", [lambda t, x: t.type_as(x), lambda t, x: t + torch.zeros_like(x[:, :1, :1, :1])]
)
def test_a_layer_that_takes_only_a_shape_or_type_from_the_input_is_no_stage(constant):
    def body(m, x):
        return m.net(x) + m.prior(constant(m.code, x).flatten(1))

    parts = {"code": nn.Parameter(torch.rand(1, 2, 1, 1)), "prior": nn.Linear(2, 3)}
    assert zoo.stages(Custom(body, net=plain_cnn(), **parts), PICTURES) == [
        "net.6",
        "net.2",
        "net.0",
    ]


def test_flow_is_followed_through_a_buffer_that_is_filled_in_place():
    def body(m, x):
        features = x.new_zeros(len(x), 16)
        features[:, :8] = m.left(x)
        features[:, 8:].copy_(m.right(x))
        return m.head(features)

    net = Custom(body, left=plain_cnn()[:-1], right=plain_cnn()[:-1], head=nn.Linear(16, 3))
    assert zoo.stages(net, PICTURES) == ["head", "right.2", "left.2", "right.0", "left.0"]


def test_a_norm_belongs_to_the_layer_that_feeds_it_not_the_one_that_ran_last():
    def body(m, x):
        a, b = m.a(x), m.b(x)
        return m.head((m.norm(a) * b).mean((2, 3)))

    net = Custom(body, a=conv(3), b=conv(3), norm=nn.BatchNorm2d(4), head=nn.Linear(4, 3))
    assert "norm.weight" in tensors_by_stage(net)["a"]


def test_googlenet_with_its_auxiliary_heads_running():
    from torchvision.models import GoogLeNet

    class Training(GoogLeNet):
        def forward(self, x):
            logits, aux2, aux1 = self._forward(x)
            return {"logits": logits, "aux1": aux1, "aux2": aux2}

        def train(self, mode=True):
            super().train(mode).training = True  # Its children keep their mode.
            return self

    net, inputs = Training(3, init_weights=True), zoo.images(2, (3, 64, 64))
    blocks = [name for name, _ in net.named_children() if name.startswith(("conv", "inception"))]
    assert zoo.stages(net, inputs) == ["fc", *blocks[::-1]]
    assert zoo.default_layer(net, inputs) == "inception5b"
