import random
import threading

import numpy as np
import pytest
import torch
from torch import nn

import salcheck
import salcheck_suites
from salcheck import Retraining, Stage
from salcheck.contracts import KINDS
from salcheck.kit.checks import examine
from salcheck.kit.faults import MENDS
from salcheck.registry.catalogue import catalogue

BUILT_IN = [(k, e["name"]) for k in KINDS for e in catalogue(k) if e["package"] == "salcheck"]


@pytest.mark.parametrize(("kind", "name"), BUILT_IN)
def test_built_in_passes(kind, name):
    options = {name: {"patch": 6, "samples": 72} for name in ("rise", "lime", "kernel_shap")}
    options |= {"captum": {"method": "InputXGradient"}, "pytorch_grad_cam": {"method": "GradCAM"}}
    salcheck.check(kind, name, **options.get(name, {}))


def after(action):
    """An explainer that is sound but for what `action` does to its batch."""

    def explainer(batch):
        result = batch.gradient()
        action(batch)
        return result

    return explainer


def staged(**fields):
    return lambda layers: [Stage("only", **fields)]


def cosine(a, b):
    return torch.cosine_similarity(a.flatten(1), b.flatten(1))


def euclidean(a, b):
    return (a - b).flatten(1).norm(dim=1)


def holding(function):
    lock = threading.Lock()

    def locked(*args):
        with lock:
            return function(*args)

    return locked


def fresh(shape):
    return torch.from_numpy(np.random.default_rng().random(shape))


def with_own_seed(batch):
    return torch.randn(batch.inputs.shape, generator=torch.Generator().manual_seed(0))


def hook(*args):
    return None


class SpoilsPrepared:
    def prepare(self, maps):
        return maps.flatten(1) / maps.flatten(1).norm(dim=1, keepdim=True)

    def compare(self, a, b):
        return a.mul_(b).sum(1)


FAULTY = [
    ("error", "explainer", lambda batch: 1 / 0, r"test_checks.py, line \d+: ZeroDivisionError"),
    ("error", "explainer", after(lambda batch: batch.inputs.mean((2, 3))), "on signals, tables:"),
    ("error", "control", lambda batch: batch.gradient(), "no attribute 'gradient'"),
    ("shape", "explainer", lambda batch: batch.inputs[..., 1:], r"shape \(6, 3, 16, 19\)"),
    ("shape", "metric", lambda a, b: cosine(a, b).mean(), r"expected \(6,\)"),
    ("shape", "measure", lambda maps, batch: maps, r"expected \(6,\)"),
    ("dtype", "explainer", lambda batch: None, "NoneType"),
    ("dtype", "explainer", lambda batch: batch.gradient().long(), "int64"),
    ("dtype", "metric", lambda a, b: cosine(a, b) * 1j, "complex"),
    ("finite", "explainer", lambda batch: batch.gradient().log(), "NaN"),
    ("finite", "measure", lambda maps, batch: maps.flatten(1).sum(1) / 0, "infinite"),
    ("finite", "metric", lambda a, b: 1 / (euclidean(a, b) ** 2 / euclidean(a, b)), "itself"),
    ("finite", "randomization", staged(reinitialize="all", transform=lambda t: t * 1e30), "logits"),
    ("seed", "explainer", lambda batch: fresh(batch.inputs.shape), "same seed"),
    ("seed", "randomization", staged(reinitialize="all", transform=lambda t: fresh(t.shape)),
     "same seed"),
    ("seed", "randomization", staged(retarget=lambda t, n, rng: (t + 1 + (fresh(1) > 0.5)) % n),
     "same seed"),
    ("batch", "explainer", lambda batch: batch.gradient() / batch.gradient().max(), "the others"),
    ("batch", "control", lambda batch: batch.inputs.squeeze(), "in a batch of 1"),
    ("batch", "metric", lambda a, b: cosine(a - a.mean(), b - b.mean()), "the others"),
    ("batch", "measure", lambda maps, batch: (maps / maps.max()).flatten(1).amax(1), "the others"),
    ("position", "explainer", with_own_seed, "its place"),
    ("position", "control", lambda batch: batch.inputs.flip(0), "its place"),
    ("changed", "explainer", after(lambda batch: batch.inputs.mul_(2)), "batch.inputs"),
    ("changed", "explainer", after(lambda batch: batch.targets.zero_()), "batch.targets"),
    ("changed", "explainer", lambda batch: batch.gradient().abs_(), r"batch.gradient\(\)"),
    ("changed", "explainer", after(lambda b: b.layer("block1")[0].zero_()), r"batch.layer\(\)"),
    ("changed", "explainer", after(lambda b: b.shared("k", b.noise).zero_()), r"batch.shared\(\)"),
    ("changed", "explainer", after(lambda b: next(b.split(1)).inputs.zero_()), "batch.inputs"),
    ("changed", "explainer", after(lambda b: b.model.head.weight.data.zero_()), "head.weight"),
    ("changed", "explainer", after(lambda batch: batch.model.train()), "the mode of batch.model"),
    ("changed", "explainer", after(lambda b: b.model.add_module("head", nn.ReLU())), "'head'"),
    ("changed", "control", lambda batch: batch.noise().abs_(), r"batch.noise\(\)"),
    ("changed", "metric", lambda a, b: cosine(a.mul_(2), b), "the maps"),
    ("changed", "metric", SpoilsPrepared, "what prepare returned"),
    ("changed", "measure", lambda maps, batch: maps.abs_().flatten(1).sum(1), "the maps"),
    ("hooks", "explainer", after(lambda b: b.model.head.register_forward_hook(hook)), "'head'"),
    ("hooks", "explainer", after(lambda b: b.model.head.bias.register_hook(hook)), "head.bias"),
    ("hooks", "explainer", after(lambda _: nn.modules.module.register_module_forward_hook(hook)),
     "global hook"),
    ("globals", "explainer", after(lambda _: torch.set_default_dtype(torch.float64)), "float64"),
    ("signed", "explainer", salcheck.explainer(signed=False)(lambda b: b.gradient()), "negative"),
    ("distance", "metric", euclidean, "is not declared"),
    ("distance", "metric", salcheck.metric(distance=True)(lambda a, b: cosine(a, b)),
     "is declared"),
    ("closest", "metric", lambda a, b: (a * b).flatten(1).sum(1), "another map closer"),
    ("closest", "metric", lambda a, b: torch.ones(len(a)), "unrelated maps"),
    ("worker", "explainer", holding(lambda batch: batch.gradient()), "lock"),
    ("worker", "metric", holding(cosine), "lock"),
    ("worker", "randomization", staged(reinitialize="all", transform=holding(torch.neg)), "lock"),
    ("stages", "randomization", lambda layers: layers, "Stage objects"),
    ("stages", "randomization", staged(), "must set one of"),
    ("stages", "randomization", staged(reinitialize="all", transform=torch.flatten), "shape"),
    ("stages", "randomization", staged(retarget=lambda target, n, rng: n), "class outside"),
    ("effect", "randomization", staged(reinitialize="all", transform=torch.clone), "'only'"),
    ("effect", "randomization", staged(retarget=lambda target, n, rng: target), "'only'"),
    ("effect", "randomization", staged(retrain=Retraining(lambda y, groups, rng: y)), "'only'"),
    ("applies", "randomization", lambda layers: [], "no stage"),
    ("score", "task", lambda output: output.flatten(1).sum(1).detach(), "no gradient"),
]  # fmt: skip


@pytest.mark.parametrize(("check", "kind", "plugin", "words"), FAULTY)
def test_faulty_plugin_fails_that_check_and_no_other(check, kind, plugin, words):
    with pytest.raises(AssertionError, match=words) as raised:
        salcheck.check(kind, plugin)
    assert [name for name in MENDS if f"[{name}]" in str(raised.value)] == [check]
    assert MENDS[check] in str(raised.value)
    assert torch.get_default_dtype() == torch.float32
    assert not nn.modules.module._global_forward_hooks


def test_every_check_has_a_plugin_that_fails_it():
    assert {row[0] for row in FAULTY} | {"loading", "suite"} == set(MENDS)


def in_a_fork(shape):
    with torch.random.fork_rng(devices=[]):
        return torch.randn(shape)


@pytest.mark.parametrize(
    "draw",
    [
        torch.randn,
        in_a_fork,
        lambda shape: torch.from_numpy(np.random.standard_normal(shape)),
        lambda shape: torch.tensor([random.random() for _ in range(shape.numel())]).view(shape),
    ],
)
def test_drawing_from_a_global_generator_is_legitimate(draw):
    findings = examine("explainer", lambda batch: batch.gradient() + draw(batch.inputs.shape), {})
    assert not findings.faults
    assert "not checked" in str(findings)


def test_backward_and_a_removed_hook_are_legitimate():
    def by_hand(batch):
        assert isinstance(batch, salcheck.Batch)
        inputs = batch.inputs.requires_grad_()
        with batch.model.head.register_forward_hook(hook):
            batch.model(inputs).gather(1, batch.targets[:, None]).sum().backward()
        return inputs.grad.numpy()

    assert examine("explainer", by_hand, {}).faults == {}


def test_metric_may_be_undefined_on_signed_maps():
    @salcheck.metric(distance=True)
    def divergence(a, b):
        a, b = (x.flatten(1) / x.flatten(1).sum(1, keepdim=True) for x in (a, b))
        return (a * (a / b).log()).sum(1)

    assert examine("metric", divergence, {}).faults == {}


def test_plugin_for_another_kind_of_model_is_checked_on_that_model():
    def recurrent_only(batch):
        if not any(isinstance(module, nn.GRUCell) for module in batch.model.modules()):
            raise salcheck.NotApplicable("it needs a GRU.")
        return batch.gradient()

    with pytest.raises(AssertionError, match=r"(?s)\[applies\].*it needs a GRU"):
        salcheck.check("explainer", recurrent_only)
    model = nn.Sequential(nn.GRUCell(5, 4), nn.Linear(4, 2))
    salcheck.check("explainer", recurrent_only, model=model, inputs=torch.randn(4, 5))


def test_check_leaves_the_generators_alone():
    before = torch.get_rng_state()
    salcheck.check("control", lambda batch: torch.rand_like(batch.inputs))
    assert torch.equal(torch.get_rng_state(), before)


SUITE = """
explainers = ["gradcam"]
[model]
factory = "net.py:build"
[data]
inputs = "inputs.npy"
"""


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"gradcam"', '"gradcamm"', "Did you mean 'gradcam'"),
        ('"gradcam"', '{ name = "gradcam", steps = 2 }', "unknown option 'steps'"),
        ("explainers", "explainer", "unknown key"),
        ("net.py:build", "net.py:built", "model.factory: net.py has no 'built'"),
        ("inputs.npy", "images.npy", "data.inputs: there is no file"),
    ],
)
def test_suite_is_read_without_building_its_model(tmp_path, old, new, words):
    (tmp_path / "net.py").write_text("def build():\n    raise RuntimeError\n")
    np.save(tmp_path / "inputs.npy", np.zeros((2, 3)))
    (file := tmp_path / "suite.toml").write_text(SUITE)
    salcheck.check("suite", file)
    file.write_text(SUITE.replace(old, new))
    with pytest.raises(AssertionError, match=rf"\[suite\].*{words}"):
        salcheck.check("suite", file)


def test_suite_with_a_flawed_plan_fails(tmp_path):
    text = salcheck_suites.batchnorm().read_text()
    (file := tmp_path / "suite.toml").write_text(text.replace('"validation"', '"test"'))
    with pytest.raises(AssertionError, match="would read the test split"):
        salcheck.check("suite", file)
