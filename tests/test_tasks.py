"""Each task explains its own score, and every plugin works under each."""

import numpy as np
import pytest
import torch
from sklearn.metrics import r2_score
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import salcheck
import zoo
from salcheck.registry.catalogue import catalogue
from zoo import Custom, plain_cnn

PICTURES = zoo.images(6, (3, 16, 16)) * 4 - 2
REFERENCES = zoo.images(4, (5,), seed=7) - 0.5
ROWS = torch.arange(6)
NOT_FOR_CNNS = {"embedding_norm", "position", "attention", "rollout", "gradient_rollout", "legrad"}


def segmenter(classes=3):
    head = nn.Conv2d(6, classes, 1, bias=False)
    return nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.ReLU(), nn.Conv2d(6, 6, 3, 1, 1), head)


def detector():
    def body(m, x):
        slots = m.b(m.a(x).relu()).relu()
        logits = m.classes(slots).flatten(2).mT + x.new_tensor([0, 0, 0, 3])  # No object.
        return {"logits": logits, "pred_boxes": m.boxes(slots).flatten(2).mT.sigmoid()}

    heads = {"classes": nn.Conv2d(6, 4, 1), "boxes": nn.Conv2d(6, 4, 1)}
    return Custom(body, a=nn.Conv2d(3, 6, 3, 2, 1), b=nn.Conv2d(6, 6, 7, 2, 3), **heads)


def best_logit(logits):
    return logits.amax(1)


def mean_logit_of_the_largest_segment(logits):
    scores = []
    for own in logits:
        predicted = own.argmax(0)
        chosen = 1 + int(predicted.flatten().bincount(minlength=3)[1:].argmax())
        scores.append(own[chosen][predicted == chosen].mean())
    return torch.stack(scores)


def nearest_cosine(output):
    return F.cosine_similarity(output[:, None], REFERENCES, dim=2).amax(1)


def logit_of_the_best_box(output):
    best = output["logits"].softmax(2)[..., :3].flatten(1).argmax(1)
    return output["logits"][ROWS, best // 3, best % 3]


def area(output):
    return output.sigmoid().mean((1, 2, 3))


TASKS = {
    "classification": ("classification", plain_cnn, best_logit),
    "multilabel": ("multilabel", plain_cnn, best_logit),
    "regression": ("regression", lambda: plain_cnn(classes=1), lambda output: output[:, 0]),
    "segmentation": ("segmentation", segmenter, mean_logit_of_the_largest_segment),
    "embedding": (
        {"name": "embedding", "references": REFERENCES},
        lambda: plain_cnn(classes=5),
        nearest_cosine,
    ),
    "detection": ("detection", detector, logit_of_the_best_box),
    "a function": (area, segmenter, area),
}
under_every_task = pytest.mark.parametrize(("task", "make", "score"), TASKS.values(), ids=TASKS)


def gradient_of(score, model, inputs=PICTURES):
    inputs = inputs.clone().requires_grad_()
    return torch.autograd.grad(score(model(inputs)).sum(), inputs)[0]


def by_model(batch):
    """As a plugin for classifiers is written, with rows that do not cycle."""
    inputs = batch.inputs.repeat_interleave(2, 0).requires_grad_()
    logits = batch.model(inputs).gather(1, batch.targets.repeat_interleave(2)[:, None])
    return torch.autograd.grad(logits.sum(), inputs)[0][::2]


def by_score(batch):
    inputs = batch.inputs.requires_grad_()
    return torch.autograd.grad(batch.score(inputs).sum(), inputs)[0]


@under_every_task
@pytest.mark.parametrize("settings", [{}, {"tuned": True, "batch_size": 4}])
def test_the_gradient_is_autograds_on_the_tasks_score(task, make, score, settings):
    model = make()
    for explainer in ("gradient", by_model, by_score):
        found = salcheck.explain(explainer, model, PICTURES, task=task, **settings)
        zoo.assert_same_maps(found, gradient_of(score, model), 1e-4)


@under_every_task
def test_an_edge_detector_is_unchanged_and_the_signed_gradient_is_not(task, make, score):
    result = zoo.run(make(), PICTURES, task=task, explainers=["sobel", "gradient"], repeats=5)
    verdicts = result.summary.groupby(["explainer", "view"])["verdict"].agg(set)
    assert verdicts["sobel", "magnitude"] == {"unchanged"}
    assert verdicts["gradient", "signed"] <= {"sensitive", "inconclusive"}
    assert result.run["task"]["name"] in repr(result).partition("\n")[0]


@under_every_task
def test_every_built_in_plugin_works(task, make, score, monkeypatch):
    def built_in(kind):
        names = [entry["name"] for entry in catalogue(kind) if entry["package"] == "salcheck"]
        return [{"name": name, **few.get(name, {})} for name in names]

    if task != "classification":  # These 13,000 paired tests see only numbers, and no task.
        monkeypatch.setattr("salcheck.stats.measures.compared", lambda *_: [])

    few = {name: {"samples": 2} for name in ("smoothgrad", "vargrad", "expected_gradients")}
    few |= {"shap_gradient": {"samples": 2}, "integrated_gradients": {"steps": 2}}
    few |= {"occlusion": {"window": 8}, "captum": {"method": "LayerGradientXActivation"}}
    few |= {name: {"patch": 8, "samples": 24} for name in ("rise", "lime", "kernel_shap")}
    few |= {"pytorch_grad_cam": {"method": "HiResCAM"}}
    few |= {name: {"steps": 2} for name in ("faithfulness", "deletion", "insertion")}
    few |= {name: {"draws": 4} for name in ("subset_correlation", "infidelity")}
    few |= {"instability": {"draws": 1}}
    result = zoo.run(
        make(), PICTURES[:3], task=task, explainers=built_in("explainer"),
        controls=built_in("control"), measures=built_in("measure"), masks=PICTURES[:3, 0] > 0,
        repeats=1, randomizations=["full", "random_class"],
    )  # fmt: skip
    assert set(result.problems["plugin"]) <= {"region", "random_class", "zennit", *NOT_FOR_CNNS}
    assert result.ok
    assert result.measures.query("explainer == 'gradient'")["mean"].notna().all()


def test_a_region_stays_fixed_for_every_randomized_model():
    model = segmenter()
    settings = {"randomizations": ["full"], "views": ["signed"], "metrics": ["pearson"]}
    everywhere = torch.ones(6, 16, 16)
    result = zoo.run(model, PICTURES, 1, valid=everywhere, repeats=1, **settings)
    region = model(PICTURES).argmax(1) == 1
    ((_, random),) = salcheck.randomize("full", model, PICTURES)
    maps = (gradient_of(lambda z: z[:, 1] * region, each).sum(1) for each in (model, random))
    np.testing.assert_allclose(result.pairs["value"], salcheck.compare("pearson", *maps), atol=1e-4)


def test_a_region_is_drawn_is_the_first_control_and_bounds_the_positions_that_count():
    regions = torch.zeros(6, 16, 16)
    regions[:, 5:9, 6:12] = 1
    seen = []

    def spy(batch):
        seen.append(batch.valid)
        return batch.gradient()

    task = {"name": "segmentation", "regions": regions}
    model = segmenter()
    result = zoo.run(model, PICTURES, 2, task=task, explainers=[spy], controls=None)
    assert list(result.agreement["other"].unique()) == ["region", "sobel", "gaussian"]
    drawn = result.pictures.query("kind == 'region'")["image"]
    assert [image.tolist() for image in drawn] == [(127 * regions[0]).tolist()] * 4
    assert seen[0].equal(F.max_pool2d(regions, 5, 1, 2) > 0)  # Two convolutions of 3 x 3.
    by_masks = {"name": "segmentation", "regions": "masks"}
    zoo.assert_same_pairs(
        result, zoo.run(model, PICTURES, 2, task=by_masks, masks=regions, explainers=[spy])
    )


def test_a_binary_segmenter_that_ends_in_a_sigmoid_is_explained_before_it():
    net = segmenter(1)
    model = Custom(lambda m, x: {"out": m.net(x).sigmoid()}, net=net)
    region = net(PICTURES)[:, 0] > 0
    expected = gradient_of(lambda z: (z[:, 0] * region).sum((1, 2)) / region.sum((1, 2)), net)
    zoo.assert_same_maps(salcheck.explain("gradient", model, PICTURES), expected)


def test_a_box_is_drawn_and_its_head_is_in_no_stage():
    model = detector()
    model.boxes.weight.data *= 0
    model.boxes.bias.data = torch.tensor([0.25, 0.5, 0.5, 0.25]).logit()
    result = zoo.run(model, PICTURES, repeats=1)
    box = torch.zeros(16, 16)
    box[6:10, 0:8] = 127
    assert result.pictures.query("kind == 'region'")["image"].iloc[0].tolist() == box.tolist()
    assert result.run["model"]["layers"] == ["classes", "b", "a"]
    assert 3 not in set(result.pairs["target"])


def test_a_detector_that_filters_its_boxes_is_refused():
    def body(m, x):
        return [{"boxes": torch.ones(1, 4), "scores": row} for row in m.net(x)]

    with pytest.raises(salcheck.SalcheckError, match="Two-stage detectors have no fixed slots"):
        zoo.run(Custom(body, net=plain_cnn()), PICTURES, task="detection")


def test_without_references_an_embedding_is_compared_with_the_nearest_other_sample():
    model = plain_cnn(classes=5)
    fixed = F.normalize(model(PICTURES)).detach()
    nearest = (fixed @ fixed.T - 2 * torch.eye(6)).argmax(1)
    expected = gradient_of(lambda output: (F.normalize(output) * fixed[nearest]).sum(1), model)
    found = salcheck.explain("gradient", model, PICTURES, task="embedding")
    zoo.assert_same_maps(found, expected, 1e-2)


def test_one_of_several_outputs_of_a_regression_has_its_own_stages():
    def body(m, x):
        hidden = m.trunk(x).tanh()
        return torch.cat([m.age(hidden), m.weight(hidden)], 1)

    parts = {"trunk": nn.Linear(4, 8), "age": nn.Linear(8, 1), "weight": nn.Linear(8, 1)}
    model, table = Custom(body, **parts), zoo.images(6, (4,))
    result = zoo.run(model, table, 1, task="regression", repeats=1)
    assert result.run["model"]["layers"] == ["weight", "trunk"]
    with pytest.raises(salcheck.SalcheckError, match="has output 2, which is out of range"):
        zoo.run(model, table, 2, task="regression")


@pytest.mark.parametrize(
    ("make", "labels", "expected"),
    [
        (plain_cnn, None, "classification"),
        (lambda: nn.Sequential(plain_cnn(), nn.Sigmoid()), None, "multilabel"),
        (plain_cnn, torch.eye(3).repeat(2, 1) + torch.eye(3).repeat(2, 1).roll(1, 1), "multilabel"),
        (plain_cnn, zoo.images(6, (3,)), "regression"),
        (lambda: plain_cnn(classes=1), [151, 75, 141, 206, 135, 97], "regression"),
        (lambda: plain_cnn(classes=1), [0, 1, 1, 0, 1, 0], "classification"),
        (segmenter, None, "segmentation"),
        (detector, None, "detection"),
    ],
)
@pytest.mark.filterwarnings("ignore:The model's")
def test_labels_or_the_output_settle_the_task(make, labels, expected):
    assert zoo.run(make(), PICTURES, labels=labels, repeats=1).run["task"]["name"] == expected


@pytest.mark.parametrize(
    ("make", "task", "message"),
    [
        (segmenter, "classification", r"\(2, 3, 16, 16\)\. Tasks that fit: segmentation\.$"),
        (plain_cnn, "segmentation", "fit: classification, embedding, multilabel, regression.$"),
        (detector, "regression", "Tasks that fit: detection.$"),
        (plain_cnn, area, "'area' does not fit.*IndexError.*Tasks that fit: classification"),
        (
            lambda: Custom(lambda m, x: {"pooler_output": m.net(x)}, net=plain_cnn()),
            None,
            "embedding",
        ),
    ],
)
def test_a_task_that_does_not_fit_names_those_that_would(make, task, message):
    with pytest.raises(salcheck.SalcheckError, match=message):
        zoo.run(make(), PICTURES, task=task)


def test_a_regression_is_retrained_on_its_real_labels():
    table = torch.randn(48, 6)
    values = table[:, 0] - 0.5 * table[:, 1]
    model = nn.Sequential(nn.Linear(6, 64), nn.ReLU(), nn.Linear(64, 1))
    training = salcheck.Training(table[:32], values[:32], learning_rate=0.02)
    with pytest.warns(UserWarning, match="R²"):
        result = zoo.run(
            model, table[32:], labels=values[32:], training=training, views=["signed"],
            randomizations=["labels", "random_class"],
        )  # fmt: skip
    assert result.run["data"]["r2"] == pytest.approx(
        r2_score(values[32:], model(table[32:]).detach()), abs=1e-5
    )
    twin, *random = result.run["stages"][0]["training"]
    assert twin["held_out_r2"] > 0.8
    assert all(each["training_r2"] > 0.95 and each["held_out_r2"] < 0.3 for each in random)
    assert "no other target" in result.problems["reason"].item()


@pytest.mark.parametrize(
    ("make", "labels"),
    [(segmenter, (PICTURES[:, 0] > 0).long()), (plain_cnn, (PICTURES[:, :, 0, 0] > 0).long())],
)
@pytest.mark.filterwarnings("ignore:The model's")
def test_labels_with_several_values_a_sample_are_permuted_whole(make, labels):
    taught = []
    training = salcheck.Training(PICTURES, labels, fit=lambda m, x, y, seed: taught.append(y))
    zoo.run(make(), PICTURES, labels=labels, randomizations=["labels"], training=training)
    assert not taught[0].equal(labels)
    assert sorted(taught[0].tolist()) == sorted(labels.tolist())
    built_in = salcheck.Training(PICTURES, labels, epochs=60, learning_rate=0.03)
    result = zoo.run(
        make(), PICTURES, labels=labels, randomizations=["reseeded"], training=built_in
    )
    assert result.run["stages"][0]["training"][0]["training_accuracy"] > 0.6


def test_a_task_without_a_loss_skips_the_built_in_trainer():
    training = salcheck.Training(PICTURES, [0, 1] * 3)
    result = zoo.run(segmenter(), PICTURES, task=area, randomizations=["labels"], training=training)
    assert "'area' has no loss" in result.problems["reason"].item()


def test_deletion_without_probabilities_follows_the_distance_from_the_intact_score():
    model, table = nn.Linear(4, 1, bias=False), torch.ones(5, 4)
    model.weight.data = torch.tensor([[4.0, 3, 2, 1]])
    deletion = {"name": "deletion", "baseline": 0}
    result = zoo.run(model, table, task="regression", measures=[deletion], repeats=1)
    expected = -np.trapezoid([0, 4, 7, 9, 10], dx=0.25)
    assert result.measures["mean"][0] == pytest.approx(expected)


def test_explained_names_the_argument_that_takes_the_inputs():
    class TwoInputs(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = plain_cnn()

        def forward(self, age, image):
            return self.net(image) * age

    model, age = TwoInputs(), zoo.images(6, (1,))
    expected = gradient_of(lambda logits: logits[:, 0], lambda image: model(age, image))
    for explainer in ("gradient", by_model):
        settings = {"explained": "image", "extra_inputs": {"age": age}, "tuned": True}
        assert_close(salcheck.explain(explainer, model, PICTURES, 0, **settings), expected)


def test_a_changed_task_does_not_reuse_saved_work(tmp_path):
    model = plain_cnn(classes=5)
    for references in (REFERENCES, REFERENCES + 0.3):
        task = {"name": "embedding", "references": references}
        saved, fresh = (zoo.run(model, PICTURES, 0, task=task, out=out) for out in (tmp_path, None))
        zoo.assert_same_pairs(saved, fresh)


def test_the_checks_find_a_task_that_is_broken():
    for task, check in (
        (
            lambda output: (output - output.mean(0)).flatten(1).sum(1).square() + output.mean(),
            "batch",
        ),
        (lambda output: output.flatten(1).sum(1).detach(), "score"),
        (lambda output: output, "applies"),
    ):
        with pytest.raises(AssertionError, match=rf"\[{check}\]"):
            salcheck.check("task", task)


def test_a_sample_is_not_compared_with_its_own_embedding_or_a_copys():
    model, twice = plain_cnn(classes=5), PICTURES[[0, 0, 1, 1]]
    embeddings = model(twice).detach()
    expected = gradient_of(
        lambda output: F.cosine_similarity(output, embeddings.flip(0)), model, twice
    )
    for task in ("embedding", {"name": "embedding", "references": embeddings}):
        zoo.assert_same_maps(salcheck.explain("gradient", model, twice, task=task), expected, 1e-2)
        with_first = salcheck.explain("gradient", model, twice, 0, task=task)
        assert with_first.flatten(1).any(1).tolist() == [False, False, True, True]


@pytest.mark.filterwarnings("ignore:The model's")
def test_one_hot_and_soft_labels_are_classes():
    model, soft = plain_cnn(), (zoo.images(6, (3,), seed=3) * 4).softmax(1)
    accuracy = (model(PICTURES).argmax(1) == soft.argmax(1)).float().mean().item()
    for net, labels in (
        (nn.Sequential(model, nn.Softmax(1)), soft),
        (model, F.one_hot(soft.argmax(1), 3)),
    ):
        training = salcheck.Training(PICTURES, labels, epochs=2)
        result = zoo.run(
            net, PICTURES, labels=labels, training=training, randomizations=["reseeded"]
        )
        assert result.ok
        assert result.run["task"]["name"] == "classification"
        assert result.run["data"]["accuracy"] == pytest.approx(accuracy)


def detector_of_probabilities():
    return Custom(
        lambda m, x: ((out := m.net(x))["logits"].softmax(2), out["pred_boxes"]), net=detector()
    )


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (plain_cnn, {"labels": PICTURES[:, :, 0, 0].softmax(1)}, "soft classes"),
        (lambda: segmenter(1), {}, 'a position.*task = "segmentation"'),
        (lambda: segmenter(1), {"labels": PICTURES[:, 0].abs()}, "labels: .*such as depth"),
        (detector_of_probabilities, {"task": "detection"}, "these are probabilities"),
        (
            segmenter,
            {"task": {"name": "segmentation", "regions": torch.ones(16, 16)}},
            "regions.*one for each",
        ),
        (segmenter, {"task": area, "targets": 1}, "targets: 'area' has none"),
        (plain_cnn, {"explained": "picture"}, "`explained` names"),
    ],
)
def test_what_could_be_misread_is_refused(make, settings, message):
    with pytest.raises(salcheck.SalcheckError, match=message):
        zoo.run(make(), PICTURES, **settings)
