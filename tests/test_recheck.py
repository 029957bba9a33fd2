"""Saved work is reused only while a small part of it comes out the same again."""

import copy
import random
import shutil
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import salcheck
import zoo
from salcheck import Retraining, Stage
from salcheck.data.dataset import Data
from salcheck.digest import digest
from salcheck.engine.setup import Setup
from salcheck.experiment import Experiment
from salcheck.training.trainer import behaves_alike, trial_training

pytestmark = pytest.mark.filterwarnings("ignore:The model's accuracy")

# Settings from outside, which no hash of code, weights or options sees.
KNOBS = {}
KNOB_NAMES = (
    *("forward", "backward", "initializer", "explainer", "noise", "inner", "control", "metric"),
    *("measure", "transform", "retarget", "relabel", "fit", "layers", "when randomized"),
)
ARGUMENTS = {
    "seed": [0, 1],
    "repeats": [1, 2],
    "pictures": [0, 2],
    "views": [["magnitude"], ["magnitude", "signed"]],
    "targets": [None, 1],
    "masks": [np.arange(8 * 6).reshape(8, 6) % n > 0 for n in (4, 5)],
    "metrics": [["blend"], ["blend", "cosine"]],
    "explainers": [["mixed", "noisy", "smooth"], ["smooth", "mixed"]],
}
INPUTS = zoo.images(8, (6,))


@pytest.fixture(autouse=True)
def knobs():
    KNOBS.update(dict.fromkeys(KNOB_NAMES, 0))


class Bottom(nn.Linear):
    def reset_parameters(self):
        nn.init.normal_(self.weight, KNOBS["initializer"] / 2)
        nn.init.zeros_(self.bias)

    def forward(self, rows):
        if rows.requires_grad and KNOBS["backward"]:
            rows.register_hook(torch.relu)
        return super().forward(rows - KNOBS["forward"] / 2).tanh()


def model():
    made = nn.Sequential(Bottom(6, 5), nn.Linear(5, 3))
    for index, tensor in enumerate(made.parameters()):
        tensor.data = (torch.arange(tensor.numel()).view_as(tensor) * 1.7 + index).sin()
    return made


def mixed(batch):
    randomized = not batch.model[0].weight.equal(TRAINED_WEIGHT)
    share = KNOBS["explainer"] * 0.01 + KNOBS["when randomized"] * randomized
    return (batch.gradient() + share * batch.inputs) * (1 + batch.masks)


TRAINED_WEIGHT = (torch.arange(30).view(5, 6) * 1.7).sin()


def noisy(batch):
    return batch.gradient() + (1 + KNOBS["noise"]) * torch.randn_like(batch.inputs)


def inner(batch):
    return batch.gradient() + KNOBS["inner"] * batch.inputs


def control(batch):
    return batch.inputs - KNOBS["control"]


def blend(a, b):
    return 1 / (1 + (a - b).abs().pow(1 + KNOBS["metric"]).mean(1))


def first_value(maps, batch):
    return maps[:, KNOBS["measure"]]


def fit(model, inputs, labels, seed):
    nn.functional.cross_entropy(model(inputs), labels).backward()
    for tensor in model.parameters():
        tensor.data -= (1 + KNOBS["fit"]) * tensor.grad


def mine(layers):
    yield Stage("moved", layers[: 1 + KNOBS["layers"]], lambda t: t.flip(0) + KNOBS["transform"])
    yield Stage("class", retarget=lambda target, n, rng: (target + 1 + KNOBS["retarget"]) % n)
    yield Stage("taught", retrain=Retraining(lambda y, *_: np.roll(y, 1 + KNOBS["relabel"])))


def run(out, **chosen):
    plugins = {"mixed": mixed, "noisy": noisy, "blend": blend, "cosine": "cosine"}
    plugins["smooth"] = {"name": "smoothgrad", "explainer": inner, "samples": 2}
    arguments = {name: values[chosen.get(name, 0)] for name, values in ARGUMENTS.items()}
    for kind in ("explainers", "metrics"):
        arguments[kind] = [plugins[name] for name in arguments[kind]]
    return zoo.run(
        model(), INPUTS, randomizations=["cascading", mine], controls=[control], out=out,
        measures=[first_value], training=salcheck.Training(INPUTS, [0, 1, 2, 2] * 2, fit=fit),
        tuned=False, **arguments,
    )  # fmt: skip


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    KNOBS.update(dict.fromkeys(KNOB_NAMES, 0))
    return run(tmp_path_factory.mktemp("first"))


@pytest.fixture
def folder(first_run, tmp_path):
    """A folder that holds the work of a run with nothing changed."""
    return shutil.copytree(first_run.folder, tmp_path / "saved")


def tables(result):
    assert result.ok
    return result.pairs, result.summary, result.agreement, result.measures


@pytest.mark.usefixtures("blank_report")
def test_after_any_one_change_a_rerun_gives_a_fresh_folders_numbers(first_run, folder):
    chosen, names = dict.fromkeys(ARGUMENTS, 0), [*KNOB_NAMES, *ARGUMENTS]
    random.Random(0).shuffle(names)
    before = first_run
    for name in names:
        (KNOBS if name in KNOBS else chosen)[name] ^= 1
        again, fresh = run(folder, **chosen), run(None, **chosen)
        for found, expected in zip(tables(again), tables(fresh), strict=True):
            pd.testing.assert_frame_equal(found, expected, atol=1e-6, obj=f"after {name}")
        assert digest(list(again.pictures["image"])) == digest(list(fresh.pictures["image"]))
        if name in KNOBS and (name != "noise" or not chosen["explainers"]):
            assert not all(map(pd.DataFrame.equals, tables(before), tables(fresh), strict=True)), (
                name
            )
        before = fresh
    assert run(folder, **chosen).run["reused"]["share"] == 1


def test_a_run_says_what_it_reused_and_what_changed(first_run, folder):
    assert "No saved work was reused." in repr(first_run)
    assert "all values and 2 retrained models." in repr(run(folder))
    KNOBS["noise"] = 1
    assert "Changed since it was saved: noisy." in " ".join(repr(run(folder)).split())
    reused = salcheck.load(folder).run["reused"]
    assert 0.5 < reused["share"] < 0.8 and reused["changed"] == ["noisy"]
    assert "saved: noisy" in (folder / "report.html").read_text()


@pytest.mark.usefixtures("blank_report")
def test_work_that_was_out_of_the_suite_is_kept_and_checked_when_it_is_back(folder):
    run(folder, explainers=1)
    assert run(folder).run["reused"]["share"] == 1
    KNOBS["noise"] = 1
    run(folder, explainers=1)
    zoo.assert_same_pairs(run(folder), run(None))


@pytest.mark.usefixtures("blank_report")
def test_without_the_record_of_its_check_nothing_is_reused(folder):
    next(folder.rglob("recheck-*")).unlink()
    KNOBS["explainer"] = 1
    zoo.assert_same_pairs(run(folder), run(None))


@pytest.mark.usefixtures("blank_report")
def test_a_plugin_that_fails_for_once_keeps_its_saved_work(folder):
    del KNOBS["noise"]
    assert not run(folder).ok
    KNOBS["noise"] = 0
    assert run(folder).run["reused"]["share"] == 1


@pytest.mark.usefixtures("blank_report")
def test_maps_that_are_blank_on_the_checked_samples_vouch_for_nothing(tmp_path):
    def middle(batch):
        shown = (batch.inputs == INPUTS[4]).all(1, keepdim=True)
        return inner(batch) * shown

    zoo.run(model(), INPUTS, explainers=[middle], out=tmp_path)
    KNOBS["inner"] = 1
    runs = (zoo.run(model(), INPUTS, explainers=[middle], out=out) for out in (tmp_path, None))
    zoo.assert_same_pairs(*runs)


@pytest.mark.usefixtures("blank_report")
def test_another_batch_size_reuses_even_what_draws_from_the_global_generators(tmp_path):
    settings = {"inputs": zoo.images(9), "explainers": [noisy, "gradcam"], "out": tmp_path}
    zoo.run(batch_size=4, **settings)
    assert zoo.run(batch_size=7, **settings).run["reused"]["share"] == 1


@pytest.mark.usefixtures("blank_report")
def test_overwrite_starts_afresh_even_when_the_run_before_was_not_finished(tmp_path):
    zoo.run(out=tmp_path)
    (tmp_path / "run.json").unlink()
    assert zoo.run(out=tmp_path, overwrite=True).run["reused"]["share"] == 0


def shifted(batch, share):
    # Alike on the samples that are checked again, so that only their keys tell them apart.
    return batch.gradient() + share * batch.inputs * (batch.inputs == INPUTS[4])


@pytest.mark.parametrize(
    "make", [lambda share: partial(shifted, share=share), lambda s: lambda b: shifted(b, s)]
)
@pytest.mark.usefixtures("blank_report")
def test_closures_and_partials_of_one_function_never_share_values(tmp_path, make):
    def stages(layers):
        for shift in (1, 2):
            yield Stage(f"by {shift}", layers, lambda tensor, shift=shift: tensor + shift)

    settings = {"explainers": [make(0), make(9)], "randomizations": [stages]}
    saved, fresh = (zoo.run(model(), INPUTS, out=out, **settings) for out in (tmp_path, None))
    zoo.assert_same_pairs(saved, fresh)
    assert saved.summary.query("view == 'signed'")["mean"].nunique() == 4


@pytest.mark.usefixtures("blank_report")
def test_a_fit_that_needs_full_batches_is_still_checked(tmp_path):
    def in_batches(model, inputs, labels, seed):
        if len(inputs) >= 64:
            fit(model, inputs, labels, seed)

    def retrained(out):
        training = salcheck.Training(zoo.images(90, (6,)), [0, 1, 2] * 30, fit=in_batches)
        return zoo.run(model(), INPUTS, randomizations=["reseeded"], training=training, out=out)

    retrained(tmp_path)
    assert retrained(tmp_path).run["reused"]["models"] == 3
    KNOBS["fit"] = 1
    zoo.assert_same_pairs(retrained(tmp_path), retrained(None))


def test_a_short_training_does_not_blow_up_rounding():
    data, training = Data.of(zoo.images(40, (6,)), [0, 1] * 20), salcheck.Training([], epochs=9)
    start = zoo.seeded(lambda: nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)))
    head, found = Setup(Experiment.without_plugins(start, data)).runner.head, []
    for _ in range(2):
        found.append(trial_training(partial(copy.deepcopy, start), head, data, training))
        start[0].weight.data *= 1 + 2e-7
    assert behaves_alike(*found)


@pytest.mark.usefixtures("blank_report")
def test_a_slow_explainer_is_saved_after_each_variant(tmp_path, monkeypatch):
    monkeypatch.setattr("salcheck.engine.worker.SECONDS_A_RECORD", 0)
    monkeypatch.setattr("salcheck.engine.store.SECONDS_BETWEEN_SAVES", -1)
    parts = []

    def watching(batch):
        parts.append(len(list(tmp_path.rglob("part-*"))))
        return batch.gradient()

    zoo.run(explainers=[watching], out=tmp_path)
    assert set(np.diff(parts[-9:])) == {1}


def test_a_librarys_warning_is_shown_once():
    def loud(batch):
        with warnings.catch_warnings():
            warnings.warn("an old option", stacklevel=1)
        return batch.gradient()

    with pytest.warns(UserWarning, match="an old option") as caught:
        zoo.run(explainers=[loud])
    assert len(caught) == 1
