"""The fast path must give the plain path's values, pair by pair."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import salcheck
import zoo
from salcheck.model.fast import linear
from salcheck.model.fast.stem import Stem

EXPLAINERS = ["gradcam", "gradient", {"name": "integrated_gradients", "steps": 3}]


def assert_tuned_is_plain(model, inputs, explainers=EXPLAINERS, tolerance=2e-3, **settings):
    settings = {"repeats": 1, "metrics": ["pearson"], "explainers": explainers} | settings
    tuned, plain = (
        zoo.run(model, inputs, tuned=on, pictures=0, **settings) for on in (True, False)
    )
    assert "failed" not in set(tuned.problems["status"])
    zoo.assert_same_pairs(tuned, plain, tolerance)
    return tuned.run["execution"]["path"]


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_every_family_is_tuned_and_keeps_its_values(family):
    path = assert_tuned_is_plain(*zoo.family(family, 2))
    assert "blocks shared" in path
    assert "plain" not in path


class Tricky(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.a, self.b, self.c = (nn.Conv2d(n, 4, 3, padding=1) for n in (1, 4, 4))
        self.norm, self.relu, self.stash = nn.BatchNorm2d(4), nn.ReLU(inplace=True), Stash()
        self.gain, self.fc, self.body = nn.Parameter(torch.ones(1)), nn.Linear(4 * 144, 3), forward

    def forward(self, x):
        return self.fc(self.body(self, x).view(len(x), -1))


class Stash(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 1)

    def forward(self, x):
        self.kept = self.conv(x)
        return self.kept.tanh()


def long_skip(m, x):
    low = m.a(x)
    return m.c(m.b(m.relu(m.norm(low))).relu()) + low + x


def in_place(m, x):
    x -= 0.5
    y = m.a(x)
    y += 1
    z = F.relu(m.norm(m.b(y)), inplace=True)
    return m.c(z).mul_(2)


def relies_on_in_place(m, x):
    y = m.a(x)
    m.relu(y)
    return m.c(m.norm(m.b(y)))


def branching(m, x):
    y = m.a(x)
    return m.c(m.norm(y)) if x.mean() < 0.6 else m.b(y).relu()


def branching_on_weights(m, x):
    y = m.b(m.norm(m.a(x)))
    return m.c(y) if y.mean() > 0 else m.c(y.tanh()) * 2


def borrowed_weights(m, x):
    return m.c(m.b(m.a(x * m.gain) + F.conv2d(x.expand(-1, 4, -1, -1), m.c.weight, padding=1)))


def side_channel(m, x):
    return m.c(m.b(m.stash(m.a(x))) + m.stash.kept)


def looped(m, x):
    y = m.a(x)
    for _ in range(2):
        y = m.relu(m.norm(m.b(y)))
    return m.c(y)


def always_dropping(m, x):
    return m.c(F.dropout(m.b(F.dropout(m.a(x), 0.3)), 0.3))


def branching_on_a_weight(m, x):
    y = m.a(x)
    return m.c((m.norm(y) if m.fc.weight.max() == m.peak else y).tanh())


@pytest.mark.parametrize(
    "forward",
    [long_skip, in_place, relies_on_in_place, branching, branching_on_weights, borrowed_weights,
     side_channel, looped, always_dropping, branching_on_a_weight],
)  # fmt: skip
def test_models_that_resist_tracing_keep_their_values(forward):
    model, inputs = zoo.as_if_trained(zoo.seeded(lambda: Tricky(forward))), zoo.images(4)
    model.peak = model.fc.weight.max().item()
    inputs[2:] += 0.5  # These take the branch that the probe does not see.
    explainers = [*EXPLAINERS[1:], {"name": "gradcam", "layer": "a"}]
    settings = {"randomizations": ["cascading", "independent"], "batch_size": 2, "repeats": 2}
    path = assert_tuned_is_plain(model, inputs, explainers, 1e-4, **settings)
    assert path.startswith("tuned") or forward is always_dropping


def pool(x):
    return F.max_pool2d(x, 3, 1, 1)


class Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.relu()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def checkpointed(function, x):
    return checkpoint(function, x, use_reentrant=False) if x.requires_grad else function(x)


def hooked(x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient / (gradient.norm(dim=1, keepdim=True) + 1e-9))
    return x


POOLED = {
    "function": (True, lambda m, x: m.c(pool(m.b(pool(F.relu(m.a(x) - 1))).relu_()))),
    "module": (True, lambda m, x: m.c(m.b(pool(m.relu(m.norm(m.a(x))))).relu())),
    "result unused": (True, lambda m, x: m.c(m.b(pool((y := m.a(x), m.relu(y))[0])))),
    "read twice": (False, lambda m, x: m.c(pool(y := m.relu(m.a(x))) + m.b(y))),
    "read by a view": (False, lambda m, x: m.c((y := m.a(x))[:, :1] * pool(m.relu(y)))),
    "another ReLU": (False, lambda m, x: m.c(pool(m.relu(m.b(m.relu(m.a(x))))))),
    "another pool": (False, lambda m, x: m.c(pool(m.b(pool(m.relu(m.a(x))))))),
    "own gradient": (False, lambda m, x: m.c(m.b(pool(Surrogate.apply(m.a(x) - 0.3))))),
    "checkpoint": (False, lambda m, x: m.c(checkpointed(lambda y: pool(m.b(y).relu()), m.a(x)))),
    "tensor hook": (False, lambda m, x: m.c(m.b(pool(hooked(m.a(x).relu()))))),
}


@pytest.mark.parametrize("case", POOLED)
def test_pooling_goes_before_a_relu_only_where_nothing_can_tell(case):
    moves, forward = POOLED[case]
    model = zoo.as_if_trained(zoo.seeded(lambda: Tricky(forward)))
    explainers = [*EXPLAINERS[1:], {"name": "gradcam", "layer": "a"}]
    if case in ("module", "result unused"):
        explainers.append({"name": "gradcam", "layer": "relu"})
    settings = {"randomizations": ["cascading", "independent"], "repeats": 2}
    path = assert_tuned_is_plain(model, zoo.images(4), explainers, 1e-4, **settings)
    assert ("pooling before ReLU" in path) == moves
    assert "plain" not in path


def test_a_moved_relu_sees_only_pooled_values():
    def rectified_sizes(tuned):
        def watched(batch):
            with torch.profiler.profile(record_shapes=True) as profile:
                batch.forward(batch.inputs)
            names = "aten::relu", "aten::threshold"
            sizes.extend(e.input_shapes[0][2:] for e in profile.events() if e.name in names)
            return batch.inputs

        sizes = []
        layers = nn.Conv2d(1, 2, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(50, 2)
        salcheck.explain(watched, nn.Sequential(*layers), zoo.images(), tuned=tuned)
        return sizes

    assert (rectified_sizes(False), rectified_sizes(True)) == ([[10, 10]], [[5, 5]])


def test_a_backward_hook_on_a_relu_keeps_its_effect():
    model = zoo.seeded(lambda: Tricky(POOLED["module"][1]))
    model.relu.inplace = False
    model.relu.register_full_backward_hook(lambda _, below, above: above)
    assert_tuned_is_plain(model, zoo.images(4), ["gradient"], 1e-5)


def test_a_plugin_may_send_inputs_of_another_size():
    def enlarged(batch):
        x = batch.inputs.requires_grad_()
        logits = batch.forward(F.interpolate(x, scale_factor=2))
        return torch.autograd.grad(logits[:, 0].sum(), x)[0]

    def forward(m, x):
        # At twice the size, the second ReLU meets the shape that the first had.
        y = m.b(F.max_pool2d(m.a(x).relu(), 2)).relu()
        return F.adaptive_avg_pool2d(m.c(y), 12)

    assert_tuned_is_plain(zoo.seeded(lambda: Tricky(forward)), zoo.images(4), [enlarged], 1e-5)


def test_a_norm_that_holds_its_activation_is_folded():
    model, inputs = zoo.family("timm efficientnet", 2)
    norms = sum(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    explainers = [{"name": "gradcam", "layer": "bn1"}, "gradient"]
    assert f"{norms} norms folded" in assert_tuned_is_plain(model, inputs, explainers)


@pytest.mark.parametrize(
    ("normalize", "folded"),
    [
        (lambda x, *own: F.relu(F.batch_norm(x, *own), inplace=True), True),
        (lambda x, *own: F.batch_norm(x, *own, training=len(x) > 2, momentum=0), True),
        (lambda x, *own: F.batch_norm(x, *own, eps=1.1e-5), False),
    ],
)
def test_a_norm_of_the_users_own_is_folded_only_as_it_is_called(normalize, folded):
    class Norm(nn.BatchNorm2d):
        def forward(self, x):
            return normalize(x, self.running_mean, self.running_var, self.weight, self.bias)

    model = zoo.seeded(lambda: Tricky(lambda m, x: m.c(m.norm(m.a(x)).tanh())))
    model.norm = Norm(4)
    path = assert_tuned_is_plain(zoo.as_if_trained(model), zoo.images(4), EXPLAINERS[1:], 1e-4)
    assert ("folded" in path) == folded


def test_a_block_that_edits_what_its_folded_norm_hands_on_stays_fast():
    def make():
        block = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Conv2d(4, 4, 3))
        return nn.Sequential(nn.Conv2d(1, 4, 3), block, nn.Flatten(), nn.Linear(256, 3))

    path = assert_tuned_is_plain(zoo.as_if_trained(zoo.seeded(make)), zoo.images(4))
    assert "folded" in path
    assert "plain" not in path


def test_a_model_may_keep_gradients_whenever_they_are_on():
    def forward(m, x):
        y = m.a(x)
        if torch.is_grad_enabled():
            y.requires_grad_().retain_grad()
        return m.c(y)

    assert_tuned_is_plain(zoo.seeded(lambda: Tricky(forward)), zoo.images(4), EXPLAINERS[1:])


def test_a_model_that_runs_only_with_gradients_is_refused_with_the_cause():
    model = Tricky(lambda m, x: (y := m.a(x), y.register_hook(print))[0])
    with pytest.raises(salcheck.SalcheckError, match=r"the model fails on inputs.*register a hook"):
        zoo.run(model)


@pytest.mark.parametrize("layer", ["layer2.0.conv1", "layer2.0.bn1", "layer2.0", "conv1", "relu"])
def test_folding_does_not_change_what_a_layers_name_means(layer):
    model, inputs = zoo.family("torchvision resnet", 2)
    explainers = [{"name": "gradcam", "layer": layer}, "gradient"]
    assert "norms folded" in assert_tuned_is_plain(
        model, inputs, explainers, layers=["layer3", "fc"]
    )


def test_plugins_may_take_second_derivatives_or_use_torch_func():
    def curvature(batch):
        x = batch.inputs.requires_grad_()
        (first,) = torch.autograd.grad(batch.forward(x)[:, 0].sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    def functional(batch):
        return torch.func.grad(lambda x: batch.forward(x)[:, 0].sum())(batch.inputs)

    model = zoo.seeded(
        lambda: nn.Sequential(
            nn.Linear(9, 9), nn.Tanh(), nn.Linear(9, 9), nn.Tanh(), nn.Linear(9, 2)
        )
    )
    assert_tuned_is_plain(model, zoo.images(4, (9,)), [curvature, functional], 1e-5)


def test_a_plugin_that_edits_one_buffer_between_passes_is_not_served_stale_values():
    @torch.no_grad()
    def leave_out(batch):
        x, scores = batch.inputs, []
        for column in x.numpy().T:
            column[:] = 0
            scores.append(batch.forward(x)[:, 0])
        return torch.stack(scores, 1)

    assert_tuned_is_plain(zoo.seeded(zoo.mlp), zoo.images(4, (12,)), [leave_out], 1e-5)


def test_the_lower_layers_run_once_for_all_stages_and_repeats():
    calls = []

    class Counted(nn.Conv2d):
        def forward(self, x):
            calls.append(len(x))
            return super().forward(x)

    def rows(repeats):
        model = zoo.cnn()
        model.conv1 = Counted(1, 4, 3, padding=1)
        calls.clear()
        zoo.run(model, explainers=EXPLAINERS, layers=["conv2", "fc"], repeats=repeats)
        return sum(calls)

    assert rows(1) == rows(4) > 0


def test_a_tuned_copy_that_misses_the_logits_is_not_used(monkeypatch):
    monkeypatch.setattr("salcheck.model.fast.folding.Fold.__call__", lambda _, w, b, *__: (w, b))
    path = assert_tuned_is_plain(*zoo.family("conv2d"), tolerance=1e-5)
    assert "folded" not in path


def test_a_hook_on_the_model_sees_the_users_own_layers():
    def first_conv(batch):
        seen = []
        with batch.model[0].register_forward_hook(lambda *call: seen.append(call[2][:, :1])):
            batch.model(batch.inputs)
        return seen[0]

    model, inputs = zoo.family("conv2d")
    found = salcheck.explain(first_conv, model, inputs, tuned=True)
    torch.testing.assert_close(found, model[0](inputs)[:, :1])


@settings(max_examples=200)
@given(*(st.integers(*span) for span in [(1, 4), (1, 8), (1, 5), (0, 5), (8, 21), (8, 21)]))
def test_the_stems_gradient_is_torchs(channels, size, stride, padding, height, width):
    layer = zoo.seeded(lambda: nn.Conv2d(channels, 5, size, stride, padding)).requires_grad_(False)
    x = zoo.images(2, (channels, height, width)).requires_grad_()
    outputs = layer(x), Stem(layer)(x, layer.weight, layer.bias)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in outputs))


@pytest.mark.parametrize("onednn", sorted({False, torch.backends.mkldnn.is_available()}))
@given(st.sampled_from([(300,), (3, 90), (2, 5, 31)]), st.booleans(), st.sampled_from([0, 0.1, 1]))
def test_the_faster_product_has_torchs_values_and_two_derivatives(onednn, rows, has_bias, reached):
    weight, bias = torch.randn(160, 130), torch.randn(160) if has_bias else None
    inputs = torch.randn(130, *rows).movedim(0, -1).requires_grad_()
    incoming = torch.randn(*rows, 160) * (torch.rand(*rows, 1) < reached)

    def derivatives(product):
        values = product(inputs, weight, bias).mul_(0.1)
        first = torch.autograd.grad(values, inputs, incoming, retain_graph=True)[0]
        slope = torch.autograd.grad(values.sin().sum(), inputs, create_graph=True)[0]
        return values, first, torch.autograd.grad(slope.square().sum(), inputs)[0]

    with patch.object(linear, "BY_ONEDNN", onednn):
        found = derivatives(lambda *given: linear.faster_product(F.linear, *given))
    torch.testing.assert_close(found, derivatives(F.linear), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", ["linear", "addmm"])
def test_wide_linear_layers_take_the_faster_product(kind, monkeypatch):
    def body(m, x):
        hidden = m.a(x).relu()
        hidden = m.b(hidden) if kind == "linear" else torch.addmm(m.b.bias, hidden, m.b.weight)
        return m.out(hidden.relu())

    calls, product = [], linear._Product.apply
    monkeypatch.setattr(linear._Product, "apply", lambda *a: calls.append(1) or product(*a))
    model = zoo.Custom(body, a=nn.Linear(4, 300), b=nn.Linear(300, 300), out=nn.Linear(300, 3))
    assert "faster linear" in assert_tuned_is_plain(model, zoo.images(64, (4,)), ["gradient"])
    assert calls
