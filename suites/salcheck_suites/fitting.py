"""The training loop of the ready suites' small models."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F


def fitted[M: nn.Module](make: Callable[[], M], data: dict[str, Any], epochs: int, seed: int) -> M:
    """A new model after training on the `train` split. The seed decides everything."""
    train = (data["metadata"]["split"] == "train").to_numpy()
    images, labels = torch.tensor(data["inputs"][train]), torch.tensor(data["labels"][train])
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        model = make()
        optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
        for _ in range(epochs):
            for batch in torch.randperm(len(images)).split(40):
                F.cross_entropy(model(images[batch]), labels[batch]).backward()
                optimizer.step()
                optimizer.zero_grad()
    return model.eval()
