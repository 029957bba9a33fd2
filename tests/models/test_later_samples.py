"""What holds for the first sample need not hold for the others."""

import numpy as np
import pytest
import torch
from torch import nn

import salcheck
import zoo
from zoo import Custom, assert_same_maps, plain_cnn

TABLE = zoo.images(16, (12,)) * 2 - 1


def mlp(width):
    return nn.Sequential(nn.Linear(width, 16), nn.Tanh(), nn.Linear(16, 3))


def test_values_that_the_first_sample_switches_off_count_for_the_others():
    model = Custom(lambda m, x: m.net(x[:, :12] * x[:, 12:]), net=mlp(12))
    table = torch.cat([TABLE, torch.ones(16, 12)], 1)
    table[0, 12:20] = 0
    forward, backward = (
        zoo.run(model, rows, 0, metrics=["cosine"]).summary["mean"]
        for rows in (table, table.flip(0))
    )
    np.testing.assert_allclose(forward, backward, atol=1e-4)


def test_a_branch_that_the_first_sample_lacks_keeps_its_stages():
    model = Custom(lambda m, x, has: m.a(x) * has[:, None] + m.b(x), a=mlp(12), b=mlp(12))
    extras = {"has": (torch.arange(16) > 0).float()}
    assert set(zoo.stages(model, TABLE, extra_inputs=extras)) == {"a.0", "a.2", "b.0", "b.2"}


def test_an_expert_that_the_first_samples_do_not_use_is_redrawn_and_named():
    def body(m, x):
        return torch.stack([(m.a if row[0] > 0 else m.b)(row) for row in x])

    model, table = Custom(body, a=nn.Linear(12, 3), b=nn.Linear(12, 3)), TABLE.clone()
    table[:2, 0] = 1
    _, last = salcheck.randomize("cascading", model, table)[-1]
    assert not last.b.weight.equal(model.b.weight)
    assert "stages of their own: b." in " ".join(zoo.run(model, table).run["model"]["findings"])


@pytest.mark.parametrize(
    "cut",
    [
        lambda b, x: x[:, :1] * b(x).detach(),
        lambda b, x: torch.autograd.Variable(b(x)),
        lambda b, x: b(torch.tensor([[value.item() for value in row] for row in x])),
        lambda b, x: (1e4 * b(x)).round() / 1e4,
        lambda b, x: (1e4 * b(x)).long() / 1e4,
    ],
    ids=["off for the first sample", "Variable", "item", "round", "long"],
)
def test_a_cut_beside_a_live_branch_is_found(cut):
    model, table = Custom(lambda m, x: m.a(x) + cut(m.b, x), a=mlp(12), b=mlp(12)), TABLE * 2
    table[0, 0] = 0
    with pytest.raises(salcheck.NotApplicable, match="true slope"):
        salcheck.explain("gradient", model, table, 0)


def test_a_batch_that_is_trimmed_to_its_longest_sequence_is_run_on_each_alone():
    def body(m, x, mask):
        return m.head(m.embed(x[:, : int(mask.sum(1).max())]).tanh().mean(1))

    model = Custom(body, embed=nn.Linear(4, 8), head=nn.Linear(8, 3))
    mask = torch.arange(16) < torch.tensor([16, 16, 12, 8, 6, 4])[:, None]
    inputs = zoo.images(6, (16, 4)) * mask[..., None]
    expected = [
        zoo.gradient_of(lambda x, own=own: model(x, mask=own), one, [0])
        for one, own in zip(inputs.split(1), mask.split(1), strict=True)
    ]
    found = salcheck.explain("gradient", model, inputs, 0, extra_inputs={"mask": mask})
    assert_same_maps(found, torch.cat(expected))


@pytest.mark.usefixtures("blank_report")
def test_saved_work_is_not_reused_after_a_change_that_only_middle_samples_feel(tmp_path):
    model = Custom(lambda m, x: m.net(x.clamp(max=m.top)), net=plain_cnn(), top=100.0)
    pictures = zoo.images(12, (3, 12, 12))
    pictures[3:9] *= 5
    zoo.run(model, pictures, 0, out=tmp_path)
    model.top = 2.0
    zoo.assert_same_pairs(zoo.run(model, pictures, 0, out=tmp_path), zoo.run(model, pictures, 0))


@pytest.mark.usefixtures("blank_report")
def test_saved_work_is_not_reused_after_a_plugin_changes_for_one_class(tmp_path):
    model, pictures = plain_cnn(), zoo.images(24, (3, 12, 12))
    targets, scale = torch.arange(24) // 8, torch.zeros(3)

    def own(batch):
        return batch.gradient() + scale[batch.targets].view(-1, 1, 1, 1) * batch.inputs

    zoo.run(model, pictures, targets, explainers=[own], out=tmp_path)
    scale[1] = 9
    saved, fresh = (
        zoo.run(model, pictures, targets, explainers=[own], out=o) for o in (tmp_path, None)
    )
    zoo.assert_same_pairs(saved, fresh)
