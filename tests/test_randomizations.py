import copy

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn.utils import parametrizations, prune

import salcheck
import zoo


def changed(model, other):
    after = other.state_dict()
    return {name for name, tensor in model.state_dict().items() if not tensor.equal(after[name])}


def assert_same_state(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), atol=0, rtol=0)


def assert_nothing_trained_survives(model, inputs):
    """Two checkpoints of one architecture must randomize to the very same working model."""
    other = zoo.as_if_trained(salcheck.randomize("full", model, inputs, seed=9)[0][1])
    ((_, first),), ((_, second),) = (salcheck.randomize("full", m, inputs) for m in (model, other))
    for (name, a), b in zip(first.named_parameters(), second.parameters(), strict=True):
        assert a.equal(b), name
    logits = zoo.logits(first, inputs)
    torch.testing.assert_close(logits, zoo.logits(second, inputs))
    assert logits.isfinite().all()
    assert not logits[0].equal(logits[1])


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_no_trained_value_survives_full(family):
    assert_nothing_trained_survives(*zoo.family(family))


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "wrap",
    [parametrizations.weight_norm, parametrizations.spectral_norm, nn.utils.weight_norm,
     nn.utils.spectral_norm, lambda layer: prune.identity(layer, "weight")],
)  # fmt: skip
def test_reparametrized_layers_are_redrawn(wrap):
    model = zoo.cnn()
    wrap(model.conv2), wrap(model.fc)
    assert_nothing_trained_survives(model, zoo.images())
    assert [stage for stage, _ in salcheck.randomize("cascading", model, zoo.images())] == [
        "fc",
        "conv2",
        "conv1",
    ]


def test_a_weight_normed_layer_gets_the_draw_of_the_plain_layer():
    plain, normed = zoo.cnn(), zoo.cnn()
    parametrizations.weight_norm(normed.conv2)
    first, second = (salcheck.randomize("full", m, zoo.images())[0][1] for m in (plain, normed))
    torch.testing.assert_close(first.conv2.weight, second.conv2.weight)


def test_tied_weights_stay_tied_and_frozen_norms_are_reset():
    from torchvision.ops import FrozenBatchNorm2d

    model = nn.Sequential(
        nn.Conv2d(1, 2, 3), FrozenBatchNorm2d(2), nn.Conv2d(2, 2, 3), nn.Conv2d(2, 2, 3),
        nn.Flatten(), nn.Linear(72, 3),
    )  # fmt: skip
    model[3].weight = model[2].weight
    for buffer in model[1].buffers():
        buffer += 0.5
    ((_, random),) = salcheck.randomize("full", model, zoo.images())
    assert random[3].weight is random[2].weight
    assert changed(model, random) == set(model.state_dict())
    assert_same_state(random[1], FrozenBatchNorm2d(2))


def test_a_layer_that_the_model_does_not_register_stops_the_run():
    class Hiding(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden, self.fc = [nn.Linear(4, 4)], nn.Linear(4, 2)

        def forward(self, x):
            return self.fc(self.hidden[0](x))

    with pytest.raises(salcheck.SalcheckError, match="would survive"):
        zoo.run(Hiding(), zoo.images(6, (4,)))


def test_stages_follow_execution_not_declaration():
    class Backwards(nn.Module):
        def __init__(self):
            super().__init__()
            self.last, self.norm = nn.Linear(4, 2), nn.BatchNorm1d(4)
            self.unused, self.first = nn.Linear(1, 1), nn.Linear(4, 4)

        def forward(self, x):
            return self.last(self.norm(self.first(x)).relu())

    model = zoo.as_if_trained(Backwards())
    stages = dict(salcheck.randomize("independent", model, zoo.images(6, (4,))))
    assert list(stages) == ["last", "first"]
    assert changed(model, stages["last"]) == {"last.weight", "last.bias"}
    assert {"first.weight", "norm.running_var", "unused.weight"} <= changed(model, stages["first"])


def test_resnet18_has_ten_stages():
    from torchvision.models import resnet18

    blocks = [f"layer{layer}.{block}" for layer in (4, 3, 2, 1) for block in (1, 0)]
    stages = salcheck.randomize("cascading", resnet18(), zoo.images(2, (3, 32, 32)))
    assert [name for name, _ in stages] == ["fc", *blocks, "conv1"]


def test_a_vit_has_a_stage_for_its_embedding_each_block_and_its_head():
    model, inputs = zoo.family("torchvision vit")
    stages = dict(salcheck.randomize("independent", model, inputs))
    assert len(stages) == 4
    assert {"class_token", "encoder.pos_embedding"} < changed(model, stages["conv_proj"])
    assert "encoder.ln.weight" in changed(model, stages["encoder.layers.encoder_layer_1"])


def test_named_layers_begin_the_stages():
    model, inputs = zoo.family("torchvision resnet")
    stages = dict(salcheck.randomize("independent", model, inputs, layers=["fc", "layer3"]))
    assert list(stages) == ["fc", "layer3"]
    assert {name.split(".")[0] for name in changed(model, stages["layer3"])} == {"layer3", "layer4"}
    ((_, full),) = salcheck.randomize("full", model, inputs, layers=["fc", "layer3"])
    assert "conv1.weight" in changed(model, full)


def test_a_layer_has_one_draw_a_repeat_in_all_randomizations():
    def stages(name, **options):
        return dict(salcheck.randomize(name, zoo.cnn(), zoo.images(), **options))

    full = stages("full")["all"]
    assert_same_state(stages("cascading")["conv1"], full)
    assert list(stages("bottom_up")) == ["conv1", "conv2", "fc"]
    assert_same_state(stages("bottom_up")["fc"], full)
    assert_same_state(stages("independent")["conv2"].conv2, full.conv2)
    assert changed(zoo.cnn(), stages("independent")["conv2"]) == {"conv2.weight", "conv2.bias"}
    for other in (stages("full", repeat=1), stages("full", seed=1)):
        assert changed(full, other["all"]) == set(full.state_dict())


def test_equal_layers_get_distinct_draws_from_their_own_initializer():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    ((_, random),) = salcheck.randomize("full", model, zoo.images(2, (64,)))
    assert not random[0].weight.equal(random[1].weight)
    weights = random[0].weight.detach().flatten()
    assert stats.kstest(weights, stats.uniform(-1 / 8, 2 / 8).cdf).pvalue > 0.001


def test_shuffling_keeps_each_tensors_values():
    model = zoo.cnn()
    ((_, random),) = salcheck.randomize({"name": "full", "weights": "shuffle"}, model, zoo.images())
    assert not random.fc.weight.equal(model.fc.weight)
    assert random.fc.weight.flatten().sort().values.equal(model.fc.weight.flatten().sort().values)


def test_running_statistics_are_reset_kept_or_estimated_again():
    model, inputs = zoo.family("conv2d", 6)

    def randomized(**options):
        return salcheck.randomize({"name": "full", **options}, model, inputs)[0][1]

    assert_same_state(randomized()[1], nn.BatchNorm2d(4))
    assert randomized(statistics="keep")[1].running_var.equal(model[1].running_var)
    again = randomized(statistics="reestimate")
    torch.testing.assert_close(again[1].running_mean, again[0](inputs).mean((0, 2, 3)))


def test_statistics_are_estimated_again_where_reset_ones_would_silence_the_input():
    def deep():
        blocks = [m for _ in range(24) for m in (nn.Linear(8, 8), nn.BatchNorm1d(8), nn.SiLU())]
        return nn.Sequential(*blocks, nn.Linear(8, 3))

    model, inputs = zoo.seeded(deep), zoo.images(6, (8,))
    reset = salcheck.randomize({"name": "full", "statistics": "reset"}, model, inputs)[0][1]
    assert reset(inputs).std(0).max() < 1e-7
    assert salcheck.randomize("full", model, inputs)[0][1](inputs).std(0).min() > 1e-2
    result = zoo.run(model, inputs, randomizations=["full"])
    assert result.run["stages"][0]["statistics"] == "reestimate"


def test_run_scores_the_very_models_that_randomize_gives():
    model, inputs = zoo.family("conv2d", 5)
    targets = [0, 1, 2, 0, 1]
    result = zoo.run(model, inputs, targets, repeats=2, seed=3, views=["signed"])
    trained = zoo.gradient_of(copy.deepcopy(model), inputs, targets).sum(1)
    for (stage, repeat), pairs in result.pairs.groupby(["stage", "repeat"]):
        random = dict(salcheck.randomize("cascading", model, inputs, 3, repeat))[stage]
        maps = zoo.gradient_of(random, inputs, targets).sum(1)
        expected = [
            stats.spearmanr(a.ravel(), b.ravel()).statistic
            for a, b in zip(trained, maps, strict=True)
        ]
        np.testing.assert_allclose(pairs["value"], expected, atol=1e-4)


def test_model_retained_is_the_correlation_of_the_logits():
    model, inputs = zoo.cnn(), zoo.images()
    summary = zoo.run(
        model, inputs, randomizations=["independent"], repeats=1, batch_size=4
    ).summary
    for stage, random in salcheck.randomize("independent", model, inputs):
        expected = stats.pearsonr(
            *(m(inputs).detach().flatten() for m in (model, random))
        ).statistic
        np.testing.assert_allclose(
            summary[summary["stage"] == stage]["model_retained"], expected, atol=1e-5
        )


def test_random_class_explains_another_class_seeded_for_each_sample():
    def targets_seen(batch_size):
        seen = {}

        def spy(batch):
            for value, target in zip(batch.inputs[:, 0, 0, 0], batch.targets, strict=True):
                seen.setdefault(value.item(), set()).add(target.item())
            return batch.gradient()

        settings = {"randomizations": ["random_class"], "repeats": 1, "batch_size": batch_size}
        result = zoo.run(inputs=zoo.images(12), targets=1, explainers=[spy], **settings)
        assert result.summary["model_retained"].isna().all()
        return seen

    seen = targets_seen(12)
    assert set(map(frozenset, seen.values())) == {frozenset({1, 0}), frozenset({1, 2})}
    assert seen == targets_seen(5)


def test_random_class_skips_the_magnitude_of_a_single_logit():
    result = zoo.run(zoo.cnn(classes=1), targets=1, randomizations=["random_class"])
    assert list(result.summary["view"]) == ["signed"]
    assert result.summary["mean"].item() == pytest.approx(-1)
    assert "single logit" in result.problems["reason"].item()
