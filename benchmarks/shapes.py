"""Models and inputs of other shapes than the five workloads have. They serve as factories too."""

from itertools import pairwise

import torch
from torch import nn

from salcheck_suites.digits import DigitCNN


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(18, 32, batch_first=True), nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.lstm(x)[0].mean(1))


def convolutions(dims, channels):
    conv, norm, pool = (
        getattr(nn, f"{n}{dims}d") for n in ("Conv", "BatchNorm", "AdaptiveAvgPool")
    )
    widths = [channels, 8, 16, 32]
    layers = [
        layer
        for before, after in pairwise(widths)
        for layer in (conv(before, after, 3, 2, 1), norm(after), nn.ReLU())
    ]
    return nn.Sequential(*layers, pool(1), nn.Flatten(), nn.Linear(32, 4))


def vit():
    import timm

    return timm.create_model("vit_tiny_patch16_224", depth=4, num_classes=10)


def mlp():
    return nn.Sequential(
        nn.Linear(50, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 4)
    )


INPUTS = {
    "ViT": (vit, (2, 3, 224, 224)),
    "table": (mlp, (2000, 50)),
    "signal": (lambda: convolutions(1, 18), (4, 18, 20_000)),
    "LSTM": (Recurrent, (2, 20_000, 18)),
    "volume": (lambda: convolutions(3, 1), (2, 1, 64, 64, 64)),
    "digits": (DigitCNN, (64, 1, 28, 28)),
}


def model(name):
    torch.manual_seed(0)
    return INPUTS[name][0]().eval()


def data(name):
    inputs = torch.rand(INPUTS[name][1], generator=torch.Generator().manual_seed(0))
    return {"inputs": inputs, "masks": (inputs[:, 0] if inputs.ndim > 3 else inputs) > 0.5}


def training(name):
    inputs = torch.cat([data(name)["inputs"]] * 2)
    return {"inputs": inputs, "labels": torch.arange(len(inputs)) // 2 % 2}
