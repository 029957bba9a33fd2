"""A sample's output depends on that sample alone, and on no earlier call."""

import itertools

import pytest
import torch
from torch import nn

import salcheck
import zoo
from zoo import Custom, assert_same_maps, plain_cnn

PICTURES, SIGNALS = zoo.images(6, (3, 12, 12)) - 0.5, zoo.images(6, (5, 4)) - 0.5
EXPLAINERS = ["gradient", {"name": "integrated_gradients", "steps": 2}]


def by_hooked_model(batch):
    return zoo.gradient_of(batch.model, batch.inputs, batch.targets)


def assert_explained_alone(model, inputs, fresh=lambda: None):
    found = [salcheck.explain(each, model, inputs, 0) for each in ("gradient", by_hooked_model)]
    expected = torch.cat([fresh() or zoo.gradient_of(model, one[None], [0]) for one in inputs])
    for maps in found:
        assert_same_maps(maps, expected)


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x - 0.1 * x.mean(0),
        lambda x: x / x.max(),
        lambda x: x * (1.5 if x.max() > 0.95 else 1),
        lambda x: x + 0.01 * torch.arange(len(x)).view(-1, 1, 1, 1),
    ],
    ids=["mean", "maximum", "a decision in some batches", "place"],
)
def test_a_model_that_mixes_samples_is_run_on_each_alone(mix):
    model = Custom(lambda m, x: m.net(mix(x)), net=plain_cnn())
    inputs = PICTURES * torch.linspace(1, 2, 6).view(-1, 1, 1, 1)
    assert_explained_alone(model, inputs)
    first, second = (zoo.run(model, inputs, 0, batch_size=size, repeats=1) for size in (None, 1))
    zoo.assert_same_pairs(first, second, 1e-4)
    assert "mixes the samples" in " ".join(first.run["model"]["findings"])


def test_a_model_that_predicts_otherwise_alone_is_refused():
    norm = nn.BatchNorm2d(3, track_running_stats=False)
    model = nn.Sequential(norm, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3, bias=False))
    with pytest.raises(salcheck.SalcheckError, match=r"'0' uses the batch's.*batch_size = 1"):
        zoo.run(model, PICTURES)
    table = nn.Sequential(nn.BatchNorm1d(4, track_running_stats=False), nn.Linear(4, 3))
    with pytest.raises(salcheck.SalcheckError, match="fails on a sample alone"):
        zoo.run(table, SIGNALS[:, 0])


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.head(m.slices(x.squeeze(0)).amax(0, keepdim=True)),
        lambda m, x: m.head(m.slices(x[0]).amax(0, keepdim=True)),
        lambda m, x: m.head(m.slices(x.flatten(0, 1)).amax(0))[None],
    ],
)
def test_a_model_that_takes_one_sample_at_a_time_just_works(body):
    model = Custom(body, slices=plain_cnn()[:-1], head=nn.Linear(8, 2))
    bags = zoo.images(5, (4, 3, 8, 8))
    assert_explained_alone(model, bags)
    training = salcheck.Training(bags, [0, 1, 0, 1, 0], epochs=1)
    occlusion = {"name": "occlusion", "window": 4, "stride": 4}
    result = zoo.run(
        model, bags, explainers=[*EXPLAINERS, "gradcam", occlusion], training=training,
        randomizations=["full", {"name": "reseeded", "repeats": 1}], repeats=1,
    )  # fmt: skip
    assert result.problems.empty
    assert result.run["data"]["channel_axis"] == 2


def test_as_many_classes_as_samples_are_not_taken_for_a_batch():
    model = Custom(lambda m, x: m.net(x).mean(0), net=plain_cnn(classes=2))
    expected = zoo.gradient_of(model.net, PICTURES, [0] * 6)
    assert_same_maps(salcheck.explain("gradient", model, PICTURES, 0), expected)


def remembering():
    def body(m, x):
        outputs, hidden = m.gru(x, m.hidden)
        m.hidden = hidden.detach()
        return m.head(outputs.mean(1))

    return Custom(body, gru=nn.GRU(4, 6, batch_first=True), hidden=None, head=nn.Linear(6, 3))


def test_each_call_of_a_model_with_state_starts_afresh():
    model = remembering()
    forgetful = Custom(lambda m, x: m.head(m.gru(x)[0].mean(1)), gru=model.gru, head=model.head)
    first, second = (zoo.run(m, SIGNALS, 0, explainers=EXPLAINERS) for m in (model, forgetful))
    zoo.assert_same_pairs(first, second, 1e-4)
    assert_explained_alone(model, SIGNALS, lambda: setattr(model, "hidden", None))


def test_a_buffer_that_drifts_is_put_back():
    def body(m, x):
        logits = m.net(x - m.level)
        m.level += 1e-6
        return logits

    model = Custom(body, net=plain_cnn())
    model.register_buffer("level", torch.zeros(()))
    result = zoo.run(model, PICTURES, 0)
    assert "keeps state" in " ".join(result.run["model"]["findings"])
    assert model.level == 0


def test_state_left_by_the_users_own_calls_is_refused():
    model = remembering()
    model(SIGNALS[:2])
    with pytest.raises(salcheck.SalcheckError, match="'hidden' still holds values"):
        zoo.run(model, SIGNALS)


def test_state_outside_the_model_is_refused():
    calls = itertools.count()
    model = Custom(lambda m, x: m.net(x + next(calls)), net=plain_cnn())
    with pytest.raises(salcheck.SalcheckError, match="called again on the same samples"):
        zoo.run(model, PICTURES)


def test_a_model_that_takes_one_sample_is_calibrated_on_many():
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
    model, table = Custom(lambda m, x: m.net(x.view(1, 4)), net=net), SIGNALS[:, 0]
    ((_, random),) = salcheck.randomize({"name": "full", "statistics": "reestimate"}, model, table)
    reaching = random.net[0](table).detach()
    torch.testing.assert_close(random.net[1].running_mean, reaching.mean(0))
    torch.testing.assert_close(random.net[1].running_var, reaching.var(0, correction=0))
