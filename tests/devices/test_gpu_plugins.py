"""Every built-in plugin and task gives on a GPU what it gives on the CPU."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch

import salcheck
import words
import zoo
from salcheck.registry.catalogue import catalogue
from test_tasks import PICTURES, TASKS

FEW = {name: {"samples": 2} for name in ("smoothgrad", "vargrad", "expected_gradients")}
FEW |= {"shap_gradient": {"samples": 2}, "integrated_gradients": {"steps": 2, "max_steps": 4}}
FEW |= {name: {"samples": 80} for name in ("rise", "lime", "kernel_shap")}
FEW |= {"captum": {"method": "InputXGradient"}, "pytorch_grad_cam": {"method": "HiResCAM"}}
MISSING = {name for name in ("pytorch_grad_cam", "zennit") if not find_spec(name)}
ATTENTION = ["attention", "rollout", "gradient_rollout", "legrad"]


def built_in(kind):
    names = {entry["name"] for entry in catalogue(kind) if entry["package"] == "salcheck"}
    return sorted(names - MISSING)


def every_explainer(**options):
    return [{"name": n, **FEW.get(n, {}), **options.get(n, {})} for n in built_in("explainer")]


def assert_as_on_the_cpu(gpu, *arguments, run=zoo.run, **settings):
    settings = {"metrics": ["pearson"], "randomizations": ["full"], "repeats": 1} | settings
    found, expected = (run(*arguments, device=each, **settings) for each in (gpu, "cpu"))
    assert found.run["execution"]["device"] == str(gpu)
    assert found.problems.to_dict("records") == expected.problems.to_dict("records")
    assert found.ok
    assert found.run["execution"]["path"] == expected.run["execution"]["path"]
    zoo.assert_same_pairs(found, expected, 5e-3)
    if len(expected.measures):
        np.testing.assert_allclose(found.measures["mean"], expected.measures["mean"], 5e-3, 5e-3)
    return found


def test_explainers_and_controls_of_pictures(gpu):
    coarse = {name: {"patch": 8} for name in ("rise", "lime", "kernel_shap")}
    explainers = every_explainer(**coarse, occlusion={"window": 8})
    explainers += [{"name": "expected_gradients", "layer": "2", "statistic": "standard_error"}]
    explainers += [{"name": "occlusion", "window": 4, "stride": 4, "baseline": "blur"}]
    found = assert_as_on_the_cpu(
        gpu, zoo.plain_cnn(), PICTURES[:2], explainers=explainers, controls=built_in("control")
    )
    assert set(found.problems["plugin"]) == {*ATTENTION, "embedding_norm", "position", "region"}


def test_metrics_and_measures(gpu):
    pictures = zoo.images(2, (3, 28, 28))
    fills = [{"name": "deletion", "baseline": each} for each in ("sample", "blur", "linear")]
    found = assert_as_on_the_cpu(
        gpu, zoo.plain_cnn(), pictures, metrics=built_in("metric"),
        measures=built_in("measure") + fills, masks=pictures[:, 0] > 0.5,
    )  # fmt: skip
    assert found.problems.empty


def test_randomizations(gpu):
    model, inputs = zoo.family("conv2d")
    training = salcheck.Training(inputs=inputs, labels=[0, 1, 2], epochs=1, learning_rate=1e-6)
    kinds = [*built_in("randomization"), {"name": "full", "statistics": "reestimate"}]
    found = assert_as_on_the_cpu(gpu, model, inputs, randomizations=kinds, training=training)
    assert found.problems.empty


def test_attention(gpu):
    model, inputs = zoo.family("torchvision vit", 2)
    found = assert_as_on_the_cpu(gpu, model, inputs, explainers=[*ATTENTION, "gradcam"])
    assert found.problems.empty


def test_tables(gpu):
    assert_as_on_the_cpu(
        gpu, *zoo.family("mlp"), explainers=every_explainer(), controls=["deviation"],
        measures=["deletion"],
    )  # fmt: skip


@pytest.mark.parametrize("name", ["distilbert", "gpt2_lm", "lstm"])
def test_texts(gpu, name):
    few = name != "distilbert"
    # zennit refuses attention in the backward pass, where any error aborts the stand-in.
    explainers = [
        each for each in every_explainer() if (each["name"], gpu.type) != ("zennit", "sim")
    ]
    assert_as_on_the_cpu(
        gpu, words.model(name), words.TEXTS[:3], tokenizer=words.tokenizer(name == "gpt2_lm"),
        explainers=["input_x_gradient"] if few else explainers, controls=None,
        measures=["deletion"], words=not few,
    )  # fmt: skip


@pytest.mark.filterwarnings("ignore:The model's")
@pytest.mark.parametrize("name", TASKS)
def test_tasks(gpu, name):
    task, make, _ = TASKS[name]
    labels = {"regression": np.linspace(0, 1, 3), "multilabel": np.eye(3)}.get(name)
    assert_as_on_the_cpu(
        gpu, make(), PICTURES[:3], task=task, explainers=["gradient", "gradcam"], controls=None,
        measures=["deletion"], randomizations=["full", "random_class"], labels=labels,
    )  # fmt: skip


def test_every_task_is_among_those():
    assert set(built_in("task")) <= {*TASKS, "generation"}


@pytest.mark.parametrize("kind", ["table", "picture", "text"])
def test_a_ranking_with_its_shortcut_test(gpu, kind, monkeypatch):
    from salcheck.training.finetuning import Plan

    short = {"trial_steps": 1, "steps_a_check": 2, "most_steps": 2}
    monkeypatch.setattr(Plan, "of", lambda runner, of=Plan.of: of(runner)._replace(**short))
    model, inputs, settings = {
        "table": lambda: (*zoo.family("mlp", 8), {}),
        "picture": lambda: (zoo.cnn(), zoo.images(8), {}),
        "text": lambda: (words.model("bag"), words.TEXTS, {"tokenizer": words.tokenizer()}),
    }[kind]()
    settings |= {"explainers": ["input_x_gradient"], "controls": [], "repeats": 1}
    found, expected = (
        salcheck.rank(model, inputs, device=each, complete=True, progress=False, **settings)
        for each in (gpu, "cpu")
    )
    assert found.ok
    assert found.problems[["plugin", "status"]].equals(expected.problems[["plugin", "status"]])
    assert found.recommended == expected.recommended


def test_maps_stay_on_the_device_for_metrics_and_are_kept(gpu, tmp_path, blank_report):
    devices = set()

    def spy(a, b):
        devices.add(a.device)
        return (a * b).flatten(1).sum(1)

    for _ in ("first", "resumed"):
        result = zoo.run(metrics=[spy], device=gpu, keep_maps="all", out=tmp_path, repeats=1)
        assert result.ok and devices == {gpu}


def test_a_plugin_may_return_doubles_from_numpy(gpu):
    def in_numpy(batch):
        return batch.gradient().cpu().numpy().astype(np.float64)

    found = salcheck.explain(in_numpy, zoo.cnn(), zoo.images(), 1, device=gpu)
    zoo.assert_same_maps(found.float(), zoo.gradient_of(zoo.cnn(), zoo.images(), [1] * 6))


def test_noise_from_the_devices_generator_is_unchanged_and_leaves_no_trace(gpu):
    backend = getattr(torch, gpu.type)
    before = backend.get_rng_state(gpu)
    result = zoo.run(explainers=[lambda batch: torch.randn_like(batch.inputs)], device=gpu)
    assert set(result.summary["verdict"]) == {"unchanged"}
    assert result.pairs["value"].min() > 0.999
    assert backend.get_rng_state(gpu).equal(before)
