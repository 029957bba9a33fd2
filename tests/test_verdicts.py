import random

import numpy as np
import pytest
import torch
from scipy.stats import zscore
from torch.nn import functional as F

import salcheck
import zoo

ALL_METRICS = ["spearman", "ssim", "topk"]


def edges(batch):
    return batch.inputs - F.avg_pool2d(batch.inputs, 3, 1, 1)


def torch_noise(batch):
    return torch.randn_like(batch.inputs)


def numpy_noise(batch):
    return np.random.rand(*batch.inputs.shape)


def python_noise(batch):
    return np.reshape([random.random() for _ in range(batch.inputs.numel())], batch.inputs.shape)


def unseedable(batch):
    return np.random.default_rng().normal(size=batch.inputs.shape)


@pytest.mark.parametrize("batch_size", [1, 4, None])
def test_edges_and_seeded_noise_are_unchanged_at_any_batch_size(batch_size):
    explainers = [edges, torch_noise, numpy_noise, python_noise]
    summary = zoo.run(explainers=explainers, metrics=ALL_METRICS, batch_size=batch_size).summary
    assert len(summary) == 4 * 2 * 3 * 3
    assert set(summary["verdict"]) == {"unchanged"}
    spearman = summary[summary["metric"] == "spearman"]
    assert (spearman["resampled"] > 0.999).equals(spearman["explainer"] == "edges")


def test_noise_that_cannot_be_seeded_is_undefined():
    summary = zoo.run(
        inputs=zoo.images(12, (1, 24, 24)), explainers=[unseedable], metrics=ALL_METRICS
    ).summary
    assert set(summary["verdict"]) == {"undefined"}
    assert summary["reason"].str.contains("randomness").all()


def test_the_signed_gradient_is_sensitive():
    result = zoo.run(inputs=zoo.images(10), metrics=ALL_METRICS, repeats=8, views=["signed"])
    assert set(result.summary["verdict"]) == {"sensitive"}
    assert list(result.verdicts["verdict"]) == ["sensitive"]


def test_a_map_that_is_mostly_the_input_is_insensitive():
    def mostly_input(batch):
        return batch.inputs + 0.1 * batch.gradient() / batch.gradient().std()

    summary = zoo.run(explainers=[mostly_input], randomizations=["full"], repeats=10).summary
    assert set(summary["verdict"]) == {"insensitive"}


@pytest.mark.parametrize("views", [["signed"], ["magnitude", "signed"]])
def test_a_map_of_which_only_the_sign_moves_is_not_called_sensitive(views):
    def signs(batch):
        return batch.inputs * batch.gradient().sign().where(batch.gradient() != 0, 1)

    summary = zoo.run(explainers=[signs], views=views, repeats=8).summary
    signed = summary[summary["view"] == "signed"]
    assert set(signed["verdict"]) == {"inconclusive"}
    assert signed["reason"].str.contains("only the sign moved").all()


def test_chance_is_a_map_against_its_own_shifts_and_ignores_a_shared_centre_bias():
    inputs = zoo.images(16)
    blob = salcheck.control("gaussian", inputs)[0, 0]
    every_shift = torch.stack([blob.roll((i, j), (0, 1)) for i in range(12) for j in range(12)])
    expected = salcheck.compare("topk", every_shift, blob.expand(144, 12, 12)).mean()
    chance = zoo.run(inputs=inputs, explainers=["gaussian"], metrics=["topk"]).summary["chance"]
    assert chance[0] == pytest.approx(expected.item(), abs=0.07)


def test_a_distance_gives_the_verdicts_of_its_similarity():
    @salcheck.metric(distance=True)
    def rank_distance(a, b):
        return 3 - 3 * salcheck.compare("spearman", a, b)

    summary = zoo.run(
        explainers=["gradient", "input_x_gradient", edges], metrics=["spearman", rank_distance],
        controls=["sobel"], repeats=5,
    ).summary  # fmt: skip
    similar, distant = (rows for _, rows in summary.groupby("metric", sort=False))
    assert similar["verdict"].nunique() > 2
    for column in ("verdict", "versus_control"):
        assert list(similar[column]) == list(distant[column])
    np.testing.assert_allclose(similar["retained"], distant["retained"], atol=1e-5)


def test_copies_within_a_group_do_not_narrow_the_interval():
    alone = zoo.run().summary
    copied = zoo.run(inputs=zoo.images().repeat(4, 1, 1, 1), groups=list("abcdef") * 4).summary
    np.testing.assert_allclose(
        copied[["ci_low", "ci_high"]], alone[["ci_low", "ci_high"]], atol=1e-5
    )
    assert set(zoo.run(groups=[0, 0, 1, 1, 2, 2]).summary["verdict"]) == {"inconclusive"}


def test_an_explainer_is_summed_up_by_its_worst_stage():
    def blind_to_the_head(batch):
        return batch.resize(batch.layer("conv2")[0].sum(1, keepdim=True))

    result = zoo.run(explainers=[blind_to_the_head], views=["signed"], repeats=6)
    assert list(result.summary["stage"]) == ["fc", "conv2", "conv1"]
    assert result.verdicts[["verdict", "stage"]].to_numpy().tolist() == [["unchanged", "fc"]]
    assert result.matrix().to_numpy().tolist() == [[pytest.approx(1)]]
    assert result.matrix(by_stage=True).shape == (1, 3)


def test_metrics_that_disagree_do_not_add_up_to_sensitive():
    def mostly_input_with_moving_peaks(batch):
        gradient = batch.gradient().flatten(1)
        peaks = gradient >= gradient.topk(14).values[:, -1:]
        return batch.inputs + 2 * peaks.view_as(batch.inputs)

    settings = {"metrics": ["spearman", "topk"], "views": ["signed"], "repeats": 8}
    result = zoo.run(explainers=[mostly_input_with_moving_peaks], **settings)
    assert list(result.verdicts["verdict"]) == ["mixed"]


def test_metric_agreement_is_kendalls_tau_over_the_explainers():
    from scipy.stats import kendalltau

    explainers = ["gradient", "input_x_gradient", "gradcam", "guided_backprop", edges]
    result = zoo.run(explainers=explainers, metrics=["spearman", "topk"], views=["magnitude"])
    expected = kendalltau(*result.matrix().to_numpy().T).statistic
    assert result.metric_agreement["tau"].item() == pytest.approx(expected)
    maps = [salcheck.explain(name, zoo.cnn(), zoo.images()).abs() for name in explainers[:2]]
    row = result.agreement.query("explainer == 'gradient' and other == 'input_x_gradient'").iloc[0]
    assert row["mean"] == pytest.approx(salcheck.compare("spearman", *maps).mean().item(), abs=1e-5)
    assert len(result.agreement) == 5 * 4 * 2


def test_requirements_name_the_cells_that_fall_short():
    require = [
        {"explainer": "gradient", "view": "signed", "verdict": "sensitive", "max_retained": 0.5},
        {"explainer": "edges", "view": "signed", "stage": "fc", "max_retained": 0.5},
    ]
    result = zoo.run(explainers=["gradient", edges], require=require, repeats=8)
    assert result.unmet == [
        "edges, signed, cascading at fc, spearman: retained 1.000, but at most 0.5 is required"
    ]
    assert not result.ok
    assert zoo.run(require=require[:1], repeats=8).ok


def test_a_requirement_is_not_met_by_an_explainer_that_was_skipped():
    require = [{"explainer": "gradcam", "verdict": "sensitive"}]
    result = zoo.run(zoo.mlp(), zoo.images(6, (12,)), explainers=["gradcam"], require=require)
    assert "no cell was computed" in result.unmet[0]


def test_a_map_that_stays_for_half_of_the_pairs_does_not_pass():
    @salcheck.explainer(signed=False)
    def picture_or_negative(batch):
        coin = torch.sin(1e5 * batch.forward(batch.inputs).sum(1)) > 0
        return torch.where(coin.view(-1, 1, 1, 1), batch.inputs, 1 - batch.inputs)

    summary = zoo.run(inputs=zoo.images(24), explainers=[picture_or_negative], repeats=10).summary
    assert (summary["retained_high"] < 0.5).all()
    assert set(summary["verdict"]) == {"inconclusive"}
    assert summary["reason"].str.contains("of the pairs retain over 0.9").all()


def only_the_last_bias(layers):
    yield salcheck.Stage("bias", [salcheck.Layer("bias", ("fc.bias",))])


def nothing_at_all(layers):
    yield salcheck.Stage("same weights", layers, transform=lambda tensor: tensor)
    yield salcheck.Stage("same class", retarget=lambda target, classes, rng: target)


@pytest.mark.parametrize("randomization", [only_the_last_bias, nothing_at_all])
def test_a_map_is_not_unchanged_where_the_score_did_not_move(randomization):
    summary = zoo.run(targets=0, randomizations=[randomization]).summary
    assert set(summary["verdict"]) == {"inconclusive"}
    assert summary["reason"].str.contains("did not move the model's own score").all()


def deep_network():
    """Its trained weights carry the input through. Freshly drawn ones lose it on the way."""
    layers = [m for _ in range(20) for m in (torch.nn.Linear(16, 16), torch.nn.ReLU())]
    for layer in layers[::2]:
        torch.nn.init.kaiming_normal_(layer.weight)
    return torch.nn.Sequential(*layers, torch.nn.Linear(16, 3))


@pytest.mark.parametrize("with_extras", [False, True])
def test_a_randomized_model_that_ignores_its_input_is_revived_or_gives_no_verdict(with_extras):
    net, inputs = deep_network(), zoo.images(8, (16,)) * 4 - 2
    model = zoo.Custom(lambda m, x, shift=0: m.net(x) + shift, net=net)
    extras = {"shift": torch.rand(8, 1)} if with_extras else None
    result = zoo.run(
        model, inputs, 0, extra_inputs=extras, views=["signed"], repeats=5,
        randomizations=["full", {"name": "full", "statistics": "reset", "label": "as drawn"}],
    )  # fmt: skip
    revived, faded = result.summary.itertuples()
    assert [stage["rescaled"] for stage in result.run["stages"]] == [True, False]
    assert revived.verdict == "sensitive"
    assert faded.verdict == "undefined"
    assert "ignores the input" in faded.reason
    assert salcheck.randomize("full", net, inputs)[0][1](inputs).std(0).min() > 1e-2


def test_on_a_table_the_order_of_the_columns_means_nothing():
    def ramp(batch):
        return torch.arange(24.0).expand_as(batch.inputs)

    @salcheck.metric()
    def same_steps(a, b):
        return (a.diff() == b.diff()).float().mean(1)

    inputs = zoo.images(32, (24,))
    result = zoo.run(
        zoo.mlp(24), inputs, explainers=[ramp], metrics=["ssim", same_steps], controls=None
    )
    # Rolled, 22 of 23 steps would stay. Permuted, a step is 1 with a probability of 1/24.
    assert result.summary["chance"][0] == pytest.approx(1 / 24, abs=0.02)
    assert list(result.problems["plugin"]) == ["ssim"]
    assert set(result.agreement["other"]) == {"deviation"}
    expected = np.abs(zscore(inputs.numpy()))
    np.testing.assert_allclose(salcheck.control("deviation", inputs), expected, atol=1e-5)


@pytest.mark.parametrize("metric", ["ssim", "hog"])
def test_patches_that_all_models_share_do_not_count_as_retained(metric):
    def random_patches(batch):
        seed = int(1e6 * batch.forward(batch.inputs[:1]).abs().sum())
        values = torch.rand(len(batch), 1, 6, 6, generator=torch.Generator().manual_seed(seed))
        return F.interpolate(values, 48)

    summary = zoo.run(
        inputs=zoo.images(16, (1, 48, 48)), explainers=[random_patches], metrics=[metric],
        randomizations=["full"], views=["magnitude"], repeats=5,
    ).summary  # fmt: skip
    assert abs(summary["retained"].item()) < 0.1
