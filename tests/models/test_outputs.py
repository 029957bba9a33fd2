"""Outputs are taken for what they are, and odd tensors and precisions do no harm."""

import gc

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import salcheck
import zoo
from zoo import Custom, plain_cnn

PICTURES, TABLE = zoo.images(6, (3, 12, 12)) - 0.5, zoo.images(6, (8,)) - 0.5


@pytest.mark.parametrize("targets", [None, 0])
@pytest.mark.parametrize("inputs", [TABLE, TensorDataset(TABLE, torch.linspace(0, 1.9, 6))])
def test_one_raw_output_without_a_label_of_class_1_is_in_doubt(inputs, targets):
    with pytest.raises(salcheck.SalcheckError, match=r"task: .*regression"):
        salcheck.explain("gradient", nn.Linear(8, 1), inputs, targets)


def test_the_doubt_is_settled_by_the_task_by_labels_or_by_a_sigmoid():
    model = nn.Linear(8, 1, bias=False)
    expected = model.weight.detach() * model(TABLE).sign().detach()
    for found in (
        salcheck.explain("gradient", model, TABLE, task="classification"),
        salcheck.explain("gradient", model, TensorDataset(TABLE, torch.arange(6) % 2)),
        salcheck.explain("gradient", nn.Sequential(model, nn.Sigmoid()), TABLE),
    ):
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("finish", "is_probability"),
    [
        (lambda z: torch.where((p := z.sigmoid()) < 0.3, p / 0.6, 1 - (1 - p) / 1.4), True),
        (lambda z: (z.sigmoid() + (2 * z).sigmoid()) / 2, True),
        (lambda z: 1 / (1 + torch.exp(-z)), True),
        (lambda z: 100 * z.softmax(1), False),
    ],
)
@pytest.mark.filterwarnings("ignore:What was explained")
def test_post_processed_probabilities_are_not_called_logits(finish, is_probability):
    model = Custom(lambda m, x: finish(m.net(x)), net=plain_cnn())
    assert "probabilities" in zoo.run(model, PICTURES, repeats=1).run["model"]["explained"]
    seen = []
    salcheck.explain(
        lambda b: seen.append(b.probabilities(b.inputs)) or b.inputs, model, PICTURES, 2
    )
    if is_probability:
        torch.testing.assert_close(seen[0], model(PICTURES)[:, 2])


def test_logits_between_0_and_1_and_inner_sigmoids_are_still_logits():
    model = nn.Sequential(nn.Linear(8, 4), nn.Sigmoid(), nn.Linear(4, 3))
    model[2].weight.data *= 0.1
    model[2].bias.data.fill_(0.5)
    assert zoo.run(model, TABLE, repeats=1).run["model"]["explained"] == "logits"


def test_targets_are_not_reported_as_accuracy_and_labels_are():
    inputs = zoo.images(12)
    predicted = zoo.cnn()(inputs).argmax(1)
    labels = predicted.where(torch.arange(12) >= 3, (predicted + 1) % 3)
    assert zoo.run(inputs=inputs, targets=labels, repeats=1).run["data"]["accuracy"] is None
    assert zoo.run(inputs=inputs, labels=labels, repeats=1).run["data"]["accuracy"] == 0.75


def test_the_tensors_of_a_medical_loader():
    from monai.data import MetaTensor

    settings = {"explainers": ["integrated_gradients", "occlusion"], "repeats": 1}
    tagged = [{"image": MetaTensor(x, meta={"patient": "a"})} for x in zoo.images()]
    for inputs in (MetaTensor(zoo.images()), tagged):
        zoo.assert_same_pairs(zoo.run(inputs=inputs, **settings), zoo.run(**settings))


@pytest.mark.parametrize("family", ["conv2d", "torchvision vit"])
def test_autocast_inside_forward(family):
    def body(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            return m.net(x)

    net, inputs = zoo.family(family, 3)
    explainers = ["gradcam", "gradient", {"name": "integrated_gradients", "steps": 2}]
    settings = {"explainers": explainers, "metrics": ["pearson"], "repeats": 1}
    tuned, plain = (zoo.run(Custom(body, net=net), inputs, 0, tuned=t, **settings) for t in (1, 0))
    assert tuned.problems.empty
    assert tuned.run["execution"]["rows"] > 1
    zoo.assert_same_pairs(tuned, plain, 0.02)


def test_an_error_in_a_plugins_own_backward_pass_falls_back_to_the_plain_path(monkeypatch):
    from salcheck.model.fast.stem import Stem

    working = Stem.input_gradient
    # The probe has two rows, so it passes.
    monkeypatch.setattr(Stem, "input_gradient", lambda s, g, *a: working(s, g[:2], *a).view(a[1]))
    settings = {"explainers": [{"name": "integrated_gradients", "steps": 2}], "repeats": 1}
    result = zoo.run(**settings)
    assert "plain for some calls" in result.run["execution"]["path"]
    zoo.assert_same_pairs(result, zoo.run(tuned=False, **settings))


def test_a_fast_path_with_a_wrong_gradient_fails_its_probe(monkeypatch):
    from salcheck.model.fast.stem import Stem

    working = Stem.input_gradient
    monkeypatch.setattr(Stem, "input_gradient", lambda *given: working(*given).flip(3))
    zoo.assert_same_pairs(zoo.run(repeats=1), zoo.run(repeats=1, tuned=False), 1e-4)


def test_with_extra_inputs_one_copy_of_the_model_is_alive_at_a_time():
    alive = []

    def counting(batch):
        assert batch.model is not None
        alive.append(sum(type(thing) is nn.Linear for thing in gc.get_objects()))
        return batch.inputs

    model = Custom(lambda m, x, scale: m.fc(x) * scale, fc=nn.Linear(8, 3))
    gc.collect()
    salcheck.explain(counting, model, TABLE, extra_inputs={"scale": torch.ones(6, 1)})
    assert len(alive) == 6
    assert max(alive) == alive[0]
