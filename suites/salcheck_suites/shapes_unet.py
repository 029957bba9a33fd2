"""Generated pictures of shapes, and the small U-Net that segments them."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from salcheck_suites.fitting import fitted

SIZE = 32
PICTURES = {"train": 1000, "test": 64}
CLASSES = ("background", "disc", "cross", "frame")
EPOCHS = 8


class UNet(nn.Module):
    """Two steps down and two up, each with a skip connection. It gives logits for every pixel."""

    def __init__(self) -> None:
        super().__init__()
        self.down1 = _block(1, 8)
        self.down2 = _block(8, 16)
        self.bottom = _block(16, 16)
        self.up2 = _block(16 + 16, 8)
        self.up1 = _block(8 + 8, 8)
        self.head = nn.Conv2d(8, len(CLASSES), 1)
        self.halve = nn.MaxPool2d(2)
        self.enlarge = nn.Upsample(scale_factor=2)

    def forward(self, images: Tensor) -> Tensor:
        fine = self.down1(images)
        coarse = self.down2(self.halve(fine))
        hidden = self.bottom(self.halve(coarse))
        hidden = self.up2(torch.cat([self.enlarge(hidden), coarse], 1))
        hidden = self.up1(torch.cat([self.enlarge(hidden), fine], 1))
        logits: Tensor = self.head(hidden)
        return logits


def labelled(seed: int = 0) -> dict[str, Any]:
    """The pictures, with the class of every pixel as `labels`."""
    random = np.random.default_rng(seed)
    splits = [split for split, count in PICTURES.items() for _ in range(count)]
    images, classes = zip(*(_picture(random) for _ in splits), strict=True)
    return {
        "inputs": np.stack(images)[:, None].astype(np.float32),
        "labels": np.stack(classes),
        "metadata": pd.DataFrame({"split": splits}),
        "class_names": list(CLASSES),
    }


def dataset(seed: int = 0) -> dict[str, Any]:
    """Without labels: what is explained is the region that the model finds."""
    return {key: value for key, value in labelled(seed).items() if key != "labels"}


def trained_unet(seed: int = 0) -> UNet:
    """The U-Net after training on the `train` split of `labelled(seed)`."""
    return fitted(UNet, labelled(seed), EPOCHS, seed)


def _block(inputs: int, outputs: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def _picture(random: np.random.Generator) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Two kinds of shape, each in a quarter of its own. Brightness does not tell them apart."""
    image, classes = random.normal(0.15, 0.06, (SIZE, SIZE)), np.zeros((SIZE, SIZE), np.int64)
    kinds = random.choice(range(1, len(CLASSES)), 2, replace=False)
    for kind, quarter in zip(kinds, random.choice(4, 2, replace=False), strict=True):
        centre = SIZE // 4 + SIZE // 2 * np.array(divmod(quarter, 2)) + random.integers(-2, 2, 2)
        inside = _shape(CLASSES[kind], centre, random.integers(4, 7))
        image[inside] += random.uniform(0.4, 0.75)
        classes[inside] = kind
    return image.clip(0, 1), classes


def _shape(kind: str, centre: NDArray[np.int64], radius: np.int64) -> NDArray[np.bool_]:
    offsets = np.abs(np.indices((SIZE, SIZE)) - centre[:, None, None])
    near, far = offsets.min(0), offsets.max(0)
    shapes: dict[str, NDArray[np.bool_]] = {
        "disc": np.hypot(near, far) < radius + 0.5,
        "cross": (far <= radius) & (near <= 1),
        "frame": (far <= radius) & (far >= radius - 1),
    }
    return shapes[kind]
