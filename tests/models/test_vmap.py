"""Models that call `torch.vmap`, as transformers 4 does for its causal masks."""

import pytest
import torch
from torch import nn

import salcheck
import zoo


def looped(function):
    return lambda rows: torch.stack([function(row) for row in rows])


class Mapped(nn.Module):
    def __init__(self, masks=looped, values=looped):
        super().__init__()
        self.fc, self.second, self.first = nn.Linear(144, 3), nn.Linear(12, 12), nn.Linear(12, 12)
        self.masks, self.values = masks, values

    def forward(self, x):
        places = torch.arange(12)
        causal = self.masks(lambda i: self.masks(lambda j: j <= i)(places))(places)
        bright = self.masks(lambda dark: ~dark)(x < 0.1)
        hidden = self.values(torch.tanh)(self.first(x * causal * bright))
        return self.fc(self.second(hidden).flatten(1))


@pytest.mark.parametrize("tuned", [True, False])
def test_masks_from_vmap_give_the_stages_and_values_of_a_loop(tuned):
    inputs, mapped, loop = torch.rand(6, 1, 12, 12), Mapped(masks=torch.vmap), Mapped()
    loop.load_state_dict(mapped.state_dict())
    settings = {"explainers": ["gradient"], "metrics": ["pearson"], "repeats": 1}
    found = zoo.run(mapped, inputs, tuned=tuned, **settings)
    assert [stage["stage"] for stage in found.run["stages"]] == ["fc", "second", "first"]
    assert found.problems.empty
    zoo.assert_same_pairs(found, zoo.run(loop, inputs, tuned=False, **settings), 1e-4)


def test_vmap_over_activations_is_refused_with_the_way_out():
    with pytest.raises(salcheck.SalcheckError, match=r"torch\.vmap.*batch axis or a loop"):
        zoo.run(Mapped(values=torch.vmap), torch.rand(6, 1, 12, 12), explainers=["gradient"])
