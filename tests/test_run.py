"""The runner's promises, and the inputs that trip up other tools."""

import copy
import gc
import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import salcheck
import zoo

TARGETS = [0, 1, 2, 0, 1, 2]


class Wrapped(nn.Module):
    def __init__(self, finish, classes=3):
        super().__init__()
        self.net, self.finish = zoo.cnn(classes=classes), finish

    def forward(self, x):
        return self.finish(self.net(x))


def rows_seen(model):
    rows = []
    model.register_forward_pre_hook(lambda module, args: rows.append(len(args[0])))
    return rows


def test_every_combination_has_its_rows_in_stage_order():
    result = zoo.run(
        explainers=["gradcam", "gradient"],
        metrics=["spearman", "topk"],
        repeats=2,
        randomizations=["cascading", {"name": "full", "repeats": 4}],
    )
    assert len(result.summary) == 3 * 4 * 2
    assert len(result.pairs) == 3 * (3 * 2 + 4) * 2 * 6
    assert list(result.summary["stage"][:8:2]) == ["fc", "conv2", "conv1", "all"]
    means = (
        result.pairs.query("explainer == 'gradient'")
        .groupby(["view", "stage", "metric"])["value"]
        .mean()
    )
    for row in result.summary.query("explainer == 'gradient'").itertuples():
        assert row.mean == pytest.approx(means[row.view, row.stage, row.metric])


def test_a_map_is_computed_and_prepared_once_however_many_metrics_there_are():
    maps, prepared = [], []

    def counted(batch):
        maps.append(len(batch))
        return batch.gradient()

    class Counting:
        def prepare(self, values):
            prepared.append(len(values))
            return {"flat": values.flatten(1).numpy()}

        def compare(self, a, b):
            return -np.abs(a["flat"] - b["flat"]).sum(1)

    def counts(metrics, repeats):
        maps.clear(), prepared.clear()
        zoo.run(explainers=[counted], metrics=metrics, repeats=repeats, views=["magnitude"])
        return sum(maps), sum(prepared)

    assert counts([Counting], 2) == counts([Counting, "ssim", "topk"], 2)
    assert np.subtract(counts([Counting], 3), counts([Counting], 2)).tolist() == [3 * 6, 3 * 6]


def test_only_an_explainer_that_heeds_its_seed_is_rerun_under_the_same_one():
    calls = Counter()

    def steady(batch):
        calls["steady"] += 1
        return batch.gradient()

    def noisy(batch):
        calls["noisy"] += 1
        return batch.gradient() + batch.noise()

    summary = zoo.run(explainers=[steady, noisy]).summary
    assert calls["noisy"] == calls["steady"] + 1
    np.testing.assert_allclose(summary["rerun"], 1, atol=1e-6)


def test_one_pass_serves_all_explainers_that_need_the_gradient():
    def passes(repeats):
        model = zoo.cnn()
        rows = rows_seen(model)
        explainers = ["gradcam", "gradient", "input_x_gradient"]
        zoo.run(model, explainers=explainers, repeats=repeats, tuned=False)
        return rows.count(6)

    assert passes(2) - passes(1) == 3  # One for each stage.


def test_a_head_of_negative_weights_gives_undefined_cells():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(200, 3))
    model[3].weight.data = -model[3].weight.data.abs()
    result = zoo.run(model, explainers=[{"name": "gradcam", "layer": "1"}], controls=["sobel"])
    assert set(result.summary["verdict"]) == {"undefined"}
    assert result.summary["mean"].isna().all()
    assert (result.summary["undefined"] == 18).all()
    assert "undefined" in repr(result)


def test_the_same_classes_are_explained_at_every_stage():
    seen = set()

    def spy(batch):
        seen.add(tuple(batch.targets.tolist()))
        return batch.gradient()

    model, inputs = zoo.cnn(), zoo.images() * 40 - 20
    zoo.run(model, inputs, explainers=[spy])
    assert {t for t in seen if len(t) == 6} == {tuple(model(inputs).argmax(1).tolist())}


def test_one_integer_is_the_target_of_all_samples():
    zoo.assert_same_pairs(zoo.run(targets=2), zoo.run(targets=np.full(6, 2)))


def test_top_classes_explains_each_samples_leading_classes():
    result = zoo.run(top_classes=2, randomizations=["full"], repeats=1, views=["signed"])
    top = zoo.cnn()(zoo.images()).topk(2).indices
    assert list(result.pairs["target"]) == top.flatten().tolist()
    assert result.summary["groups"].item() == 6
    second = zoo.run(targets=top[:, 1], randomizations=["full"], repeats=1, views=["signed"])
    np.testing.assert_allclose(result.pairs["value"][1::2], second.pairs["value"], atol=1e-5)


@pytest.mark.parametrize(
    ("finish", "explained"),
    [
        (nn.Softmax(1), "before the final softmax"),
        (lambda z: F.log_softmax(z, dim=1), "before the final softmax"),
        (lambda z: z.softmax(-1).log(), "before the final softmax"),
        (torch.sigmoid, "before the final sigmoid"),
        (lambda z: {"features": z[:, :2], "logits": z}, "logits"),
        (lambda z: SimpleNamespace(logits=z), "logits"),
        (lambda z: (z.sum(), z, None), "logits"),
        (lambda z: z[:, :, None, None], "logits"),
    ],
)
def test_logits_are_found_and_explained(finish, explained):
    expected = zoo.gradient_of(zoo.cnn(), zoo.images(), TARGETS)
    for explainer in ("gradient", lambda b: zoo.gradient_of(b.model, b.inputs, b.targets)):
        found = salcheck.explain(explainer, Wrapped(finish), zoo.images(), TARGETS, tuned=True)
        torch.testing.assert_close(found, expected)
    result = zoo.run(Wrapped(finish), repeats=1)
    assert explained in result.run["model"]["explained"]
    zoo.assert_same_pairs(result, zoo.run(Wrapped(lambda z: z), repeats=1))


def test_probabilities_whose_logits_cannot_be_reached_are_called_that():
    with pytest.warns(UserWarning, match="probabilities"):
        result = zoo.run(Wrapped(lambda z: z.exp() / z.exp().sum(1, keepdim=True)))
    assert result.run["model"]["explained"].startswith("probabilities")


def test_an_ambiguous_output_needs_the_selector():
    model = Wrapped(lambda z: (2 * z, z))
    with pytest.raises(salcheck.SalcheckError, match=r"ambiguous.*output=0"):
        zoo.run(model)
    found = salcheck.explain("gradient", model, zoo.images(), TARGETS, output=1)
    torch.testing.assert_close(found, zoo.gradient_of(zoo.cnn(), zoo.images(), TARGETS))


@pytest.mark.parametrize("finish", [nn.Identity(), torch.squeeze, lambda z: z.sigmoid()[:, 0]])
@pytest.mark.parametrize("batch_size", [1, None])
def test_with_one_logit_class_zero_explains_its_negative(finish, batch_size):
    expected = zoo.gradient_of(zoo.cnn(classes=1), zoo.images(2), [0, 0])
    found = salcheck.explain(
        "gradient", Wrapped(finish, 1), zoo.images(2), [1, 0], batch_size=batch_size
    )
    torch.testing.assert_close(found, expected * torch.tensor([1, -1]).view(2, 1, 1, 1))


@pytest.mark.parametrize(
    ("shape", "skipped"),
    [
        ((8, 12), {"gradcam", "ssim"}),
        ((8, 3, 128), {"ssim", "sobel", "gaussian"}),
        ((4, 3, 24, 40), set()),
        ((3, 3, 3, 3), {"ssim"}),
        ((2, 2, 8, 10, 12), set()),
    ],
)
def test_rank_metrics_work_on_every_shape_and_the_rest_is_skipped_with_a_reason(shape, skipped):
    model = zoo.seeded(
        zoo.mlp if len(shape) == 2 else lambda: zoo.conv_net(len(shape) - 2, shape[1])
    )
    inputs = zoo.images(shape[0], shape[1:])
    result = salcheck.run(
        model, inputs, explainers=["gradient", "gradcam"], repeats=2, progress=False
    )
    assert set(result.problems["plugin"]) == skipped
    assert set(result.problems["status"]) <= {"skipped"}
    assert result.pairs.query("explainer == 'gradient' and metric != 'ssim'")["value"].notna().all()


def test_a_signal_keeps_its_axes_unless_a_channel_axis_is_named():
    shapes = set()

    def spy(a, b):
        shapes.add(tuple(a.shape[1:]))
        return (a * b).flatten(1).sum(1)

    zoo.run(*zoo.family("lstm"), metrics=[spy], repeats=1)
    assert shapes == {(40, 5)}
    zoo.run(*zoo.family("lstm"), metrics=[spy], repeats=1, channel_axis=2)
    assert shapes == {(40, 5), (40,)}


@pytest.mark.parametrize(
    "name",
    [
        "integrated_gradients",
        "shap_gradient",
        "expected_gradients",
        "smoothgrad",
        "deeplift",
        "occlusion",
    ],
)
def test_extra_inputs_stay_with_their_samples(name):
    class Scaled(nn.Linear):
        def forward(self, x, *, scale):
            return super().forward(x) * scale

    model, inputs, scale = (
        zoo.seeded(lambda: Scaled(5, 3)),
        zoo.images(6, (5,)),
        torch.arange(1.0, 7)[:, None],
    )
    found, plain = (
        salcheck.explain(name, model, inputs, TARGETS, extra_inputs={"scale": s}, batch_size=size)
        for s, size in ((scale, 13), (scale * 0 + 1, 4))
    )
    torch.testing.assert_close(found, plain * scale)


def test_the_callers_model_inputs_and_generators_are_untouched_even_by_a_failure():
    def vandal(batch):
        batch.inputs.zero_()
        next(batch.model.parameters()).data.zero_()
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        raise KeyboardInterrupt

    def generators():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    model, inputs = zoo.family("conv2d", 6)
    model.train()[0].bias.requires_grad_(False)
    model[0].weight.grad = torch.ones_like(model[0].weight)
    state, given, before = copy.deepcopy(model.state_dict()), inputs.clone(), generators()
    explainers = ["gradcam", {"name": "shap_gradient", "samples": 2}, "guided_backprop"]
    zoo.assert_same_pairs(*(zoo.run(model, inputs, explainers=explainers) for _ in "12"), 0)
    with pytest.raises(KeyboardInterrupt):
        zoo.run(model, inputs, explainers=[vandal], progress=True)
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert inputs.equal(given)
    assert generators() == before
    assert all(m.training and not (m._forward_hooks or m._backward_hooks) for m in model.modules())
    assert (model[0].weight.grad == 1).all()
    assert [p.requires_grad for p in model[0].parameters()] == [True, False]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_gradient_mode_does_not_matter(mode):
    model = zoo.cnn()
    with mode():
        result = zoo.run(
            model, zoo.images(), explainers=["gradcam", "integrated_gradients"], repeats=1
        )
    zoo.assert_same_pairs(
        result, zoo.run(explainers=["gradcam", "integrated_gradients"], repeats=1)
    )


def test_no_pass_exceeds_the_batch_size():
    model, spec = zoo.cnn(), {"name": "integrated_gradients", "steps": 40}
    expected = salcheck.explain(spec, model, zoo.images(20), 0)
    rows = rows_seen(model)
    torch.testing.assert_close(
        salcheck.explain(spec, model, zoo.images(20), 0, batch_size=16), expected
    )
    zoo.run(
        model,
        explainers=[spec, "shap_gradient", "occlusion", "deeplift"],
        batch_size=16,
        randomizations=["full"],
        repeats=1,
    )
    assert max(rows) == 16


def test_one_explainer_twice_gets_two_labels_with_its_options_recorded():
    result = zoo.run(
        explainers=[{"name": "integrated_gradients", "steps": n} for n in (8, 32)], repeats=1
    )
    labels = ["integrated_gradients(steps=8)", "integrated_gradients(steps=32)"]
    assert list(result.summary["explainer"].unique()) == labels
    assert [e["options"]["steps"] for e in result.run["suite"]["explainers"]] == [8, 32]


def test_cells_do_not_depend_on_the_other_explainers_or_their_order():
    explainers = [
        "gradcam",
        "gradient",
        {"name": "shap_gradient", "samples": 2},
        {"name": "vargrad", "samples": 2},
    ]

    def cells(chosen):
        summary = zoo.run(*zoo.family("conv2d"), explainers=chosen, repeats=1).summary
        return summary.sort_values(["explainer", "view", "stage"], ignore_index=True)

    together = cells(explainers)
    pd.testing.assert_frame_equal(together, cells(explainers[::-1]), check_exact=True)
    alone = pd.concat([cells([each]) for each in explainers])
    alone = alone.sort_values(["explainer", "view", "stage"], ignore_index=True)
    pd.testing.assert_frame_equal(together, alone, check_exact=True)


def test_batch_sizes_give_the_same_values_to_rounding():
    explainers = [
        "gradient",
        {"name": "smoothgrad", "samples": 2},
        {"name": "shap_gradient", "samples": 2},
    ]
    first, *others = (
        zoo.run(
            inputs=zoo.images(10),
            explainers=explainers,
            metrics=["pearson"],
            batch_size=size,
            repeats=1,
        )
        for size in (1, 3, 10)
    )
    for other in others:
        zoo.assert_same_pairs(first, other, 1e-5)
        np.testing.assert_allclose(first.summary["chance"], other.summary["chance"], atol=1e-5)


def test_many_runs_leave_no_tensors_behind():
    def tensors():
        gc.collect()
        return sum(type(thing) in (torch.Tensor, nn.Parameter) for thing in gc.get_objects())

    model = zoo.cnn()
    for index in range(20):
        explainer = (lambda batch: 1 / 0) if index == 10 else "gradcam"
        zoo.run(model, zoo.images(2), explainers=[explainer], repeats=1, layers=["fc"], pictures=0)
        if index == 5:
            settled = tensors()
    assert tensors() <= settled


def test_arrays_datasets_and_other_precisions_give_the_same_result():
    expected = zoo.run()
    dataset = TensorDataset(zoo.images(), zoo.cnn()(zoo.images()).argmax(1))
    for inputs in (zoo.images().double().numpy(), dataset, list(zoo.images())):
        zoo.assert_same_pairs(zoo.run(inputs=inputs), expected)
    assert zoo.run(zoo.cnn().bfloat16(), zoo.images().half()).pairs["value"].notna().all()
    assert zoo.run(zoo.cnn().double(), explainers=["gradcam", "shap_gradient"], repeats=1).ok
    zoo.assert_same_pairs(zoo.run(nn.DataParallel(zoo.cnn())), expected)


def test_data_too_large_to_keep_is_read_a_chunk_at_a_time(monkeypatch):
    expected = zoo.run(batch_size=4)
    monkeypatch.setattr("salcheck.data.arrays.KEPT_BYTES", 0)
    zoo.assert_same_pairs(zoo.run(inputs=TensorDataset(zoo.images()), batch_size=4), expected)


def test_accuracy_near_chance_gets_a_warning_with_the_likely_causes():
    with pytest.warns(UserWarning, match="near chance.*weights.*preprocessing.*class order"):
        zoo.run(inputs=zoo.images(12), labels=TARGETS * 2, repeats=1)


def with_nan():
    inputs = zoo.images()
    inputs[4, 0, 1, 1] = torch.nan
    return inputs


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": zoo.images(4), "targets": [1]}, "targets: its length is 1, but there are 4"),
        ({"targets": [0, 1, 2, 3, 0, 0]}, "sample 3 has class 3, which is out of range"),
        ({"targets": -1}, "out of range"),
        ({"targets": [0.5] * 6}, "whole numbers"),
        ({"targets": torch.eye(6)}, "one value a sample"),
        ({"inputs": with_nan()}, "sample 4 holds NaN"),
        ({"inputs": zoo.images(0)}, "no samples"),
        ({"inputs": zoo.images(6, (3, 12, 12))}, r"fails on inputs of shape \(N, 3, 12, 12\)"),
        ({"inputs": zoo.images().byte()}, "uint8"),
        ({"inputs": DataLoader(zoo.images())}, r"pass its \.dataset"),
        ({"inputs": [torch.ones(1, 12, 12), torch.ones(1, 9, 9)]}, "sample 1 has shape"),
        ({"groups": [1, 2]}, "groups: its length is 2"),
        ({"masks": torch.ones(6, 5, 5)}, r"masks: each has shape \(5, 5\)"),
        ({"repeat": 3}, "unknown key 'repeat'. Did you mean 'repeats'"),
        ({"repeats": 0}, "repeats: should be greater than 0"),
        ({"views": ["abs"]}, "views.0.: should be 'magnitude' or 'signed'"),
        ({"layers": ["conv3"]}, "layers.0.: the model has no module 'conv3'"),
        ({"device": "abacus"}, "device: 'abacus'"),
        ({"metrics": []}, "metrics: the list is empty"),
        ({"metrics": [{"name": "topk", "k": 999}]}, "metrics.0..k: it is 999"),
        ({"randomizations": ["labels"]}, "needs training data"),
        ({"explainers": ["gradcm"]}, "Did you mean 'gradcam'"),
        ({"explainers": ["gradient", "gradient"]}, "listed 2 times"),
        (
            {"explainers": [{"name": "gradcam", "layr": "x"}]},
            "unknown option 'layr'. Did you mean 'layer'",
        ),
        (
            {"explainers": [{"name": "gradcam", "layer": "conv3"}]},
            r"explainers\[0\].layer: the model has no module 'conv3'",
        ),
        (
            {"explainers": [{"name": "integrated_gradients", "steps": 0}]},
            r"explainers\[0\].steps: should be greater",
        ),
        (
            {"explainers": [{"name": "smoothgrad", "explainer": "gradien"}]},
            "Did you mean 'gradient'",
        ),
        ({"explainers": ["captum"]}, "method: this option is required"),
        (
            {"require": [{"explainer": "gradcam", "verdict": "sensitive"}]},
            "the suite has no 'gradcam'",
        ),
        ({"repeats": 10**8}, "the limit is 200,000,000"),
    ],
)
def test_bad_input_gets_one_clear_error_before_any_long_work(arguments, message, tmp_path):
    model = zoo.cnn()
    rows = rows_seen(model)
    with pytest.raises(salcheck.SalcheckError, match=message):
        zoo.run(model, out=tmp_path / "result", **arguments)
    assert len(rows) < 10
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("explainer", ["gradcam", "guided_backprop", "deeplift"])
def test_copies_of_the_model_are_freed_without_the_garbage_collector(explainer):
    def parameters():
        return sum(type(thing) is nn.Parameter for thing in gc.get_objects())

    model = Wrapped(nn.Softmax(1))
    zoo.run(model, explainers=[explainer], repeats=1)
    gc.collect()
    gc.disable()
    try:
        before = parameters()
        zoo.run(model, explainers=[explainer], repeats=1)
        assert parameters() == before
    finally:
        gc.enable()
