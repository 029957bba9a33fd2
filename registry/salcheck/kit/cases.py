"""The small models and inputs that plugins are tried on."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from salcheck.data.dataset import Data
from salcheck.engine.batch import Batch, CallState, ChunkContext, ControlBatch, PassCache
from salcheck.engine.job import Rows
from salcheck.engine.setup import Setup
from salcheck.errors import SalcheckError
from salcheck.seeding import seeded
from salcheck.settings import Settings

SAMPLES, CLASSES = 6, 3
MAGNITUDES = slice(3)
"""The maps that are never negative. The others are signed."""
# Unequal sides, so that swapped axes show.
SHAPES = {"images": (3, 16, 20), "signals": (8, 24), "tables": (12,), "volumes": (2, 8, 9, 10)}


@dataclass
class Case:
    name: str
    model: nn.Module
    inputs: Tensor

    def new_setup(self) -> Setup:
        return Setup(self.model, Data.of(self.inputs), None, Settings(device="cpu"))

    @cached_property
    def setup(self) -> Setup:
        return self.new_setup()

    @cached_property
    def targets(self) -> Tensor:
        return torch.arange(SAMPLES) % self.setup.network.head.classes

    @cached_property
    def maps(self) -> Tensor:
        return _maps(self.setup.map_shape, "maps")

    @cached_property
    def other_maps(self) -> Tensor:
        return _maps(self.setup.map_shape, "other maps")

    def batch(self, samples: list[int], with_model: bool = True) -> ControlBatch:
        setup, network = self.setup, self.setup.network
        masks = self.other_maps[samples] > self.other_maps.median()
        rows = Rows(0, samples, self.inputs[samples], self.targets[samples], masks=masks)
        setting = ChunkContext(setup.pool, network.channel_axis, network if with_model else None)
        return (Batch if with_model else ControlBatch)(
            rows.on(network), setting, PassCache(0), CallState()
        )


def small_cases() -> Iterator[Case]:
    for name, shape in SHAPES.items():
        with seeded("kit", name):
            model = _classifier(shape)
        yield Case(name, model, _uneven(shape, "inputs"))


def own_case(model: Any, inputs: Any) -> Case:
    if model is None or inputs is None:
        raise SalcheckError("give both model and inputs, or neither.")
    samples = Data.of(inputs).inputs
    case = Case("your model", model, samples.read(np.arange(SAMPLES) % len(samples)))
    case.setup  # noqa: B018 - a model that does not run is not the plugin's fault
    return case


def _uneven(shape: tuple[int, ...], key: str) -> Tensor:
    """Samples of different sizes, so that a statistic of the whole batch shows."""
    with seeded("kit", key):
        scales = torch.linspace(0.5, 2, SAMPLES).view(-1, *[1] * len(shape))
        return scales * torch.randn(SAMPLES, *shape)


def _maps(shape: tuple[int, ...], key: str) -> Tensor:
    maps = _uneven(shape, key)
    maps[MAGNITUDES].abs_()
    return maps


def _classifier(shape: tuple[int, ...]) -> nn.Module:
    axes = len(shape) - 1
    norm = getattr(nn, f"BatchNorm{max(axes, 1)}d")

    def block(width: int) -> nn.Module:
        if not axes:
            return nn.Sequential(nn.Linear(width, 8), norm(8), nn.ReLU())
        return nn.Sequential(getattr(nn, f"Conv{axes}d")(width, 8, 3, 2, 1), norm(8), nn.ReLU())

    body = OrderedDict(block1=block(shape[0]), block2=block(8), flatten=nn.Flatten())
    features = nn.Sequential(body).eval()(torch.zeros(1, *shape)).shape[1]
    return nn.Sequential(body | {"head": nn.Linear(features, CLASSES)})
