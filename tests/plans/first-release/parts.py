import numpy as np
from torch import nn


def net(pictures):
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3) if pictures else nn.Linear(9, 4),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(4, 2),
    )
    for tensor in model.parameters():
        tensor.data = tensor.new_tensor(range(tensor.numel())).view_as(tensor) % 7 / 8 - 0.25
    return model


def samples(pictures):
    inputs = (np.arange(72, dtype=np.float32) % 11 / 8).reshape(8, 1, 3, 3)
    split = ["validation"] * 4 + ["test"] * 4
    return {"inputs": inputs if pictures else inputs.reshape(8, 9), "metadata": {"split": split}}
