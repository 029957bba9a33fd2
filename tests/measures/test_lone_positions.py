import torch
from torch import nn

import salcheck
import zoo


def test_where_one_sample_alone_is_valid_the_mean_is_that_of_the_channel():
    inputs, valid = zoo.images(3, (2, 8)), torch.arange(8) < torch.tensor([[8], [5], [5]])
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 3))
    found = salcheck.explain(lambda b: b.mean(), model, inputs, valid=valid, channel_axis=1)[0]
    torch.testing.assert_close(found[:, :5], inputs.mean(0)[:, :5])
    torch.testing.assert_close(found[:, 7], inputs.mT[valid].mean(0))
