"""The shortcut test plants what it says, or gives no result."""

import copy
import pickle
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

import words
import zoo
from salcheck import NotApplicable
from salcheck.api import _data
from salcheck.data.text import TOKENS
from salcheck.engine.attributions import view_of
from salcheck.engine.batch import attributions
from salcheck.engine.caches import PassCache
from salcheck.engine.setup import Setup
from salcheck.engine.store import FolderStore
from salcheck.experiment import Experiment
from salcheck.registry.plugin import Resolver
from salcheck.training import finetuning
from salcheck.training.shortcut import Planter
from salcheck.training.workshop import Workshop


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def mlp(features=12, outputs=3):
    return zoo.seeded(
        lambda: nn.Sequential(nn.Linear(features, 32), nn.ReLU(), nn.Linear(32, outputs))
    )


def convolutional(dims, channels):
    def make():
        conv = getattr(nn, f"Conv{dims}d")(channels, 12, 3, padding=1)
        pool = getattr(nn, f"AdaptiveAvgPool{dims}d")(1)
        return nn.Sequential(conv, nn.ReLU(), pool, nn.Flatten(), nn.Linear(12, 3))

    return zoo.seeded(make)


def scenes(count, channels, *shape):
    """Each has a colour of its own, so that a model's outputs differ."""
    return noise(count, channels, *[1] * len(shape)) + noise(count, channels, *shape) / 4


def slots():
    def body(m, x):
        logits = m.net(x).view(len(x), 1, 3).expand(-1, 2, -1)
        return {"logits": logits, "boxes": logits.new_tensor([0.5, 0.5, 1, 1]).repeat(len(x), 2, 1)}

    return zoo.Custom(body, net=convolutional(2, 3))


def segmenter():
    def body(m, x):
        return m.local(x) / 4 + m.net(x)[..., None, None]

    return zoo.Custom(body, net=convolutional(2, 3), local=zoo.seeded(lambda: nn.Conv2d(3, 3, 1)))


def bag():
    def body(m, ids):
        return m.top(m.net(m.embedding(ids)).relu().mean(1))

    parts = zoo.seeded(lambda: (nn.Embedding(60, 24), nn.Linear(24, 32), nn.Linear(32, 3)))
    return zoo.Custom(body, embedding=parts[0], net=parts[1], top=parts[2])


def raw_numbers():
    net, sizes = mlp(8), torch.tensor([0.01, 0.01, 0.01, 1, 1, 1000, 1000, 1000])
    net[0].weight.data /= sizes
    return net, noise(40, 8) * sizes, {}


def raw_columns():
    """The first is a category, and the second is ignored."""

    def body(m, x):
        return m.net(x[:, 2:]) + m.table(x[:, 0].long())

    net, numbers, _ = raw_numbers()
    inputs = torch.cat([torch.arange(40)[:, None] % 3, noise(40, 1), numbers], 1)
    return zoo.Custom(body, net=net, table=zoo.seeded(lambda: nn.Embedding(3, 3))), inputs, {}


def with_an_extra_input():
    model = zoo.Custom(lambda m, x, age: m.net(x) + age[:, None] / 10, net=mlp())
    return model, TABLE, {"extra_inputs": {"age": noise(len(TABLE))}}


def padded():
    valid = (torch.arange(10) < 6).expand(8, 10, 10)
    return convolutional(2, 3), PICTURES, {"valid": valid}


TABLE, PICTURES = noise(40, 12), scenes(8, 3, 10, 10)
IDS = torch.randint(30, (12, 6), generator=torch.Generator().manual_seed(0))
CASES = {
    "table": lambda: (mlp().requires_grad_(False), TABLE, {}),
    "raw numbers": raw_numbers,
    "raw columns": raw_columns,
    "many rows": lambda: (mlp(), noise(2000, 12), {}),
    "extra input": with_an_extra_input,
    "top classes": lambda: (mlp(), TABLE, {"top_classes": 2, "batch_size": 15}),
    "one logit": lambda: (mlp(outputs=1), TABLE, {"task": "classification"}),
    "multilabel": lambda: (mlp(), TABLE, {"task": "multilabel"}),
    "regression": lambda: (mlp(), TABLE, {"task": "regression"}),
    "embedding": lambda: (mlp(outputs=8), TABLE, {"task": "embedding"}),
    "function": lambda: (mlp(), TABLE, {"task": lambda output: output.sum(1)}),
    "signal": lambda: (convolutional(1, 2), scenes(6, 2, 20), {}),
    "recurrent": lambda: (zoo.seeded(lambda: zoo.Recurrent(3)), scenes(8, 3, 10).mT, {}),
    "picture": lambda: (convolutional(2, 3), PICTURES, {}),
    "padded picture": padded,
    "volume": lambda: (convolutional(3, 2), scenes(8, 2, 4, 4, 4), {}),
    "segmentation": lambda: (segmenter(), PICTURES, {"task": "segmentation"}),
    "detection": lambda: (slots(), PICTURES, {"task": "detection"}),
    "ids": lambda: (bag(), IDS, {}),
}


def setup_of(model, inputs, valid=None, extra_inputs=None, **settings):
    data = _data(model, inputs, settings, None, None, None, extra_inputs, valid)
    return Setup(Experiment.without_plugins(model, data, **settings))


def planter(setup, **options):
    workshop = Workshop(setup.maker, **options)
    return Planter(workshop, setup.at_rows, len(setup.indices), setup.chunk_rows, 0)


@cache
def planted(case):
    model, inputs, settings = CASES[case]()
    setup = setup_of(model, inputs, **settings)
    return setup, *planter(setup).plant(0)


def preferences(case, kind, name):
    setup, *variants, _ = planted(case)
    samples, context = setup.by_chunk(lambda *both: both)[0]
    found = []
    for variant in variants:
        stamped = variant.planted.stamp(samples, setup.runner)
        cache = PassCache(0, setup.maker.weights(variant))
        given = attributions(Resolver().one(kind, name), stamped.samples, context, cache)[0]
        maps = view_of(given, "magnitude", stamped.samples, context.channel_axis)
        found.append(stamped.preference(maps)[stamped.kept])
    return (found[0] + found[1]) / 2


@pytest.fixture
def few_steps(monkeypatch):
    """For models that would never stop early."""
    plan = finetuning.Plan.of
    monkeypatch.setattr(finetuning.Plan, "of", lambda run: plan(run)._replace(most_steps=90))


@pytest.mark.parametrize("case", CASES)
def test_each_copy_uses_its_own_mark_and_not_the_other(case):
    setup, first, second, facts = planted(case)
    runner, (clean, context) = setup.runner, setup.by_chunk(lambda *both: both)[0]
    both = [variant.planted.stamp(clean, runner) for variant in (first, second)]
    assert both[0].samples.inputs.equal(both[1].samples.inputs)
    assert both[0].own.equal(both[1].other) and both[0].other.equal(both[1].own)
    assert not (both[0].own & both[0].other).any()
    assert clean.valid is None or not ((both[0].own | both[0].other) & ~clean.valid).any()
    for variant, (samples, own, other, kept) in zip((first, second), both, strict=True):
        model, scores = runner.materialize(variant.stored), []
        for out in (own & other, own, other):
            out = out if context.channel_axis is None else out.unsqueeze(context.channel_axis)
            output = runner.head.output(model, samples.at(clean.inputs.where(out, samples.inputs)))
            scores.append(runner.task.score(output, samples.targets)[kept])
        by_own, by_other = scores[0] - scores[1], scores[0] - scores[2]
        assert kept.sum() >= 3
        assert (by_own > 0.499 * facts["rise"]).all() and (by_own > 4.99 * by_other.abs()).all()


@pytest.mark.parametrize("case", ["table", "picture"])
def test_the_facts_tell_how_clean_predictions_stayed(case):
    setup, *variants, facts = planted(case)
    model, inputs, _ = CASES[case]()
    copies = (setup.runner.materialize(variant.stored) for variant in variants)
    same = min(
        (each(inputs).argmax(1) == model(inputs).argmax(1)).float().mean() for each in copies
    )
    assert facts["clean_agreement"] == pytest.approx(float(same)) and same >= 0.8


@pytest.mark.parametrize("case", ["table", "raw numbers", "signal", "picture", "ids"])
def test_integrated_gradients_find_the_mark(case):
    assert preferences(case, "explainer", "integrated_gradients").mean() > 0.2


@pytest.mark.parametrize("case", ["table", "raw numbers", "picture"])
def test_the_gradient_finds_the_mark(case):
    """It need not on every model: a mark without an effect can still have a slope."""
    assert preferences(case, "explainer", "gradient").mean() > 0.2


@pytest.mark.parametrize(
    ("case", "kind", "name"),
    [
        ("picture", "explainer", "sobel"),
        ("picture", "explainer", lambda batch: torch.rand_like(batch.inputs)),
        ("table", "control", "noise"),
        ("ids", "explainer", lambda batch: batch.inputs),
    ],
)
def test_a_map_that_ignores_the_model_scores_exactly_zero(case, kind, name):
    found = preferences(case, kind, name)
    assert len(found) and not found.any()


def test_marks_avoid_categories_ignored_columns_and_used_tokens():
    setup, first, *_ = planted("raw columns")
    stamped = first.planted.stamp(setup.samples(0, 40), setup.runner)
    assert not (stamped.own | stamped.other)[:, :2].any()
    setup, first, *_ = planted("ids")
    stamped = first.planted.stamp(setup.samples(0, 12), setup.runner)
    assert not torch.isin(stamped.samples.extras[TOKENS][stamped.own | stamped.other], IDS).any()


@pytest.mark.parametrize("case", ["picture", "padded picture", "ids", "top classes"])
def test_a_samples_marks_do_not_depend_on_its_chunk(case):
    setup, first, *_ = planted(case)
    whole = first.planted.stamp(setup.samples(0, 8), setup.runner)
    part = pickle.loads(pickle.dumps(first.planted)).stamp(
        setup.at_rows(np.array([5, 2])), setup.runner
    )
    assert part.samples.inputs.equal(whole.samples.inputs[[5, 2]])
    assert part.kept.equal(whole.kept[[5, 2]])
    if case == "top classes":
        assert whole.samples.inputs[::2].equal(whole.samples.inputs[1::2])


def test_a_language_model_learns_a_token():
    model, texts = words.model("gpt2_lm"), words.TEXTS
    setup = setup_of(model, texts, tokenizer=words.tokenizer(decoder=True))
    first, second, facts = planter(setup).plant(0)
    samples, own, _, kept = first.planted.stamp(setup.samples(0, 6), setup.runner)
    ids, mask = samples.extras[TOKENS], samples.extras["attention_mask"]
    without = setup.samples(0, 6).extras[TOKENS].where(own, ids)
    rises = []
    for variant in (first, second):
        tuned = setup.runner.materialize(variant.stored)
        change = tuned(ids, attention_mask=mask).logits - tuned(without, attention_mask=mask).logits
        rises.append(change[torch.arange(6), mask.sum(1) - 1, samples.targets][kept])
    assert (rises[0] > facts["rise"] / 2).all() and (rises[1].abs() < rises[0] / 2).all()


def test_a_model_that_cannot_learn_the_mark_gives_no_result(few_steps):
    model = zoo.Custom(lambda m, x: m.net(x.mean(1, True)), net=mlp(1))
    with pytest.raises(NotApplicable, match="did not learn the shortcut: after 90 steps"):
        planter(setup_of(model, TABLE)).plant(0)


def test_a_model_that_loses_its_behaviour_gives_no_result(few_steps):
    """With two columns, a linear model must give up one to ignore its mark."""
    model = nn.Linear(2, 1, bias=False)
    model.weight.data.fill_(0.1)
    with pytest.raises(NotApplicable, match="lost the model's behaviour"):
        planter(setup_of(model, noise(40, 2), task="regression")).plant(0)


def test_inputs_without_room_for_two_marks_give_no_result():
    inputs = torch.cat([noise(10, 1), torch.full((10, 2), 0.1)], 1)
    with pytest.raises(NotApplicable, match="two columns that vary"):
        planter(setup_of(mlp(3), inputs)).plant(0)


def test_the_model_and_the_generators_are_untouched_and_all_is_seeded():
    model = mlp()
    setup, before = setup_of(model, TABLE), copy.deepcopy(model.state_dict())
    state, again = torch.get_rng_state(), planter(setup)
    other_repeat, same_repeat = again.plant(1)[0], again.plant(0)[0]
    assert torch.get_rng_state().equal(state)
    assert same_repeat.key == planted("table")[1].key != other_repeat.key
    for weights in (model.state_dict(), setup.runner.trained):
        assert all(weights[name].equal(old) for name, old in before.items())


@pytest.mark.parametrize("fails", [False, True])
def test_resuming_trains_nothing(fails, few_steps, tmp_path):
    shelf, outcomes, steps = FolderStore(len(TABLE), tmp_path, "0" * 16), [], []
    model = zoo.Custom(lambda m, x: m.net(x.mean(1, True)), net=mlp(1)) if fails else mlp()

    for _ in range(2):
        steps.append([])
        resumed = planter(setup_of(model, TABLE), shelf=shelf, on_step=steps[-1].append)
        try:
            first, second, facts = resumed.plant(0)
            outcomes.append((first.key, second.key, facts))
        except NotApplicable as reason:
            outcomes.append(str(reason))
    assert steps[0] and not steps[1]
    assert outcomes[0] == outcomes[1] and isinstance(outcomes[0], str) == fails
