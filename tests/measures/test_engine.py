"""What measures share, what they are handed, and what their values do not depend on."""

import copy
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import salcheck
import zoo
from salcheck.registry.catalogue import catalogue
from test_tasks import PICTURES, gradient_of, under_every_task

NAMES = [entry["name"] for entry in catalogue("measure") if entry["package"] == "salcheck"]
FEW = {"subset_correlation": {"draws": 5}, "infidelity": {"draws": 5}, "instability": {"draws": 2}}
ALL = [{"name": name, **FEW.get(name, {})} for name in NAMES]
ROWS = Counter()


def measured(model=None, inputs=None, targets=None, **settings):
    defaults = {"randomizations": [], "metrics": [], "measures": ALL, "views": ["signed"]}
    result = zoo.run(model, inputs, targets, **defaults | settings)
    assert result.problems.empty, result.problems
    return result.sample_measures


@pytest.mark.parametrize("family", ["mlp", "conv1d", "conv2d", "conv3d"])
def test_values_depend_on_neither_batch_size_nor_workers(family):
    model, inputs = zoo.family(family)
    model, inputs = model.double(), inputs.double()
    axis = None if family == "mlp" else 1
    settings = {"masks": (inputs[:, 0] if axis else inputs) > 0, "channel_axis": axis}
    whole = measured(model, inputs, **settings)
    assert set(whole["measure"]) == set(NAMES) and whole["value"].notna().all()
    with ThreadPoolExecutor(2) as executor:
        pieces = measured(model, inputs, batch_size=2, executor=executor, **settings)
    pd.testing.assert_frame_equal(pieces, whole, atol=1e-6)


def test_values_depend_on_neither_the_length_nor_the_content_of_padding():
    def body(m, x, mask):
        return m.head((m.inner(x.mT).tanh() * mask[..., None]).sum(1))

    model = zoo.Custom(body, inner=nn.Linear(2, 4), head=nn.Linear(4, 3)).double()
    signals, lengths = zoo.images(4, (2, 20)).double(), torch.tensor([[20], [7], [3], [20]])
    curves = [
        {"name": "faithfulness", "patch": 2, "fills": "blur", "label": "blurred"},
        {"name": "deletion", "summary": "drop", "label": "drop"},
    ]

    def padded(more, value):
        mask, inputs = torch.arange(20 + more) < lengths, F.pad(signals, (0, more))
        return measured(
            model, inputs.where(mask[:, None], value), extra_inputs={"mask": mask}, valid=mask,
            masks=(torch.arange(20 + more) % 2 == 0).expand(4, -1), channel_axis=1,
            measures=ALL + curves,
        )  # fmt: skip

    short = padded(0, 0)
    assert short["value"].notna().mean() > 0.9
    pd.testing.assert_frame_equal(padded(9, 50), short, atol=1e-9)


@under_every_task
def test_measures_follow_the_score_of_every_task(task, make, score):
    model = make()
    maps = (gradient_of(score, model) * PICTURES).sum(1)
    small = {"name": "subset_correlation", "draws": 8, "fraction": 0.01, "baseline": 0}
    assert salcheck.evaluate(small, maps, model, PICTURES, task=task).nanmedian() > 0.8
    options = {"name": "completeness", "baseline": PICTURES[0] * 0.999}
    found = salcheck.evaluate(options, maps / 1000, model, PICTURES, task=task)
    assert found[0] < 0.05
    table = measured(model, PICTURES[:2], task=task, masks=PICTURES[:2, 0] > 0)
    assert set(table.dropna()["measure"]) == set(NAMES)


def counting(m, x):
    ROWS["backward" if x.requires_grad else "forward"] += len(x)
    return m.inner(x)


def rows_for(*measures, explainers=("gradient",), table=False):
    """For each sample, beyond the rows of a run with a measure that needs no pass."""
    found = []
    for listed in (["gini"], measures):
        ROWS.clear()
        model = zoo.Custom(counting, inner=zoo.mlp(16) if table else zoo.cnn())
        settings = {"explainers": explainers, "views": ["magnitude"], "tuned": False}
        measured(model, zoo.images(6, (16,)) if table else None, measures=listed, **settings)
        found.append(ROWS.copy())
    return {kind: rows / 6 for kind, rows in (found[1] - found[0]).items()}


def test_two_curves_serve_deletion_insertion_both_orders_and_faithfulness():
    curves = [
        {"name": name, "order": order, "steps": 8}
        for name in ("deletion", "insertion")
        for order in ("most", "least")
    ]
    both = {"name": "faithfulness", "fills": "mean"}
    assert rows_for(*curves, both, table=True) == {"forward": 2 + 2 * 7}
    assert rows_for(*curves, explainers=["gradient", "sobel"]) == {"forward": 2 + 2 * 2 * 7}


def test_all_explainers_share_the_subsets_and_the_noisy_passes():
    explainers = ["gradient", "input_x_gradient", "gradcam"]
    assert rows_for("subset_correlation", "infidelity", explainers=explainers) == {"forward": 51}
    both = [{"name": "instability", "statistic": each} for each in ("mean", "max")]
    assert rows_for(*both, explainers=explainers) == {"backward": 10}


def halved(maps, batch):
    return batch.explain_again(torch.cat([batch.inputs, batch.inputs / 2]))[len(batch) :, ..., 0]


def test_explain_again_has_the_view_and_the_weights_of_each_stage():
    def corner(maps, batch):
        return halved(maps, batch)[:, 0]

    model, inputs = zoo.cnn(), zoo.images() * 4 - 2
    table = measured(
        model, inputs, 1, explainers=["gradient", "input_x_gradient"], measures=[corner],
        randomizations=["cascading"], metrics=["spearman"], repeats=2, batch_size=4,
        views=["magnitude", "signed"],
    ).set_index(["stage", "repeat", "explainer", "view"]).sort_index()  # fmt: skip
    stages = salcheck.randomize("cascading", model, inputs, repeat=1)
    for stage, repeat, own in [("trained", 0, model), *((name, 1, m) for name, m in stages)]:
        gradient = zoo.gradient_of(own, inputs / 2, [1] * 6)[:, 0, 0, 0]
        found = table.loc[stage, repeat]["value"]
        np.testing.assert_allclose(found["gradient", "magnitude"], gradient.abs(), atol=1e-6)
        expected = gradient * inputs[:, 0, 0, 0] / 2
        np.testing.assert_allclose(found["input_x_gradient", "signed"], expected, atol=1e-6)


def test_explain_again_explains_the_other_class_the_twin_and_the_retrained_model():
    inputs, labels, fitted = zoo.images(6, (12,)) * 4 - 2, torch.arange(6) % 3, {}
    model = zoo.seeded(lambda: nn.Sequential(nn.Linear(12, 8), nn.Tanh(), nn.Linear(8, 3)))

    def fit(model, inputs, given, seed):
        model[2].weight.data[:, :6] += given
        fitted.setdefault(given.equal(labels), copy.deepcopy(model))

    table = measured(
        model, inputs, 1, measures=[halved], randomizations=["labels", "random_class"], repeats=1,
        metrics=["spearman"], training=salcheck.Training(inputs, labels, None, fit),
    ).query("repeat == 0")  # fmt: skip

    def slopes(model, target):
        return zoo.gradient_of(model, inputs / 2, [target] * 6)[:, 0].numpy()

    rows = table.groupby(["randomization", "stage"], sort=False, observed=True)["value"]
    _, twin, retrained, other = (values.to_numpy() for _, values in rows)
    np.testing.assert_allclose(twin, slopes(fitted[True], 1), atol=1e-6)
    np.testing.assert_allclose(retrained, slopes(fitted[False], 1), atol=1e-6)
    assert np.isclose(other, [slopes(model, 0), slopes(model, 2)], atol=1e-6).any(0).all()


def test_an_explainers_own_noise_is_no_instability():
    def noisy(batch):
        return batch.noise() + torch.randn_like(batch.inputs)

    assert not measured(explainers=[noisy], measures=["instability"])["value"].any()


def test_a_costly_measure_is_taken_only_at_each_randomizations_last_stage():
    result = zoo.run(
        measures=["faithfulness", "gini"], randomizations=["cascading", "bottom_up"], repeats=1,
        controls=["sobel"],
    )  # fmt: skip
    for table in (result.measures.query("randomization != 'control'"), result.sample_measures):
        where = table[table["measure"] == "faithfulness"][["explainer", "randomization", "stage"]]
        assert where.drop_duplicates().to_numpy().tolist() == [
            ["gradient", "none", "trained"],
            ["gradient", "cascading", "conv1"],
            ["gradient", "bottom_up", "fc"],
            ["sobel", "none", "trained"],
        ]
        assert table[table["measure"] == "gini"]["stage"].nunique() == 4
