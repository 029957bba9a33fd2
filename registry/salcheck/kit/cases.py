"""The small models and inputs that plugins are tried on."""

from collections import OrderedDict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from salcheck.data.arrays import RowReader
from salcheck.data.samples import Samples
from salcheck.engine.attributions import view_of
from salcheck.engine.batch import Batch
from salcheck.engine.caches import CallState, ChunkContext, PassCache
from salcheck.engine.control_batch import ControlBatch
from salcheck.engine.setup import Setup
from salcheck.errors import SalcheckError
from salcheck.experiment import Experiment
from salcheck.inputs.texts import data_for
from salcheck.seeding import seeded

SAMPLES, CLASSES = 6, 3
TOKENS, VOCABULARY = 12, 20
MAGNITUDES = slice(3)
"""The maps that are never negative. The others are signed."""
# Unequal sides, so that swapped axes show.
SHAPES = {"images": (3, 16, 20), "signals": (8, 24), "tables": (12,), "volumes": (2, 8, 9, 10)}


@dataclass
class Case:
    name: str
    model: nn.Module
    inputs: Tensor

    def experiment(self, **settings: Any) -> Experiment:
        data = data_for(self.model, self.inputs)
        return Experiment.without_plugins(self.model, data, device="cpu", **settings)

    def new_setup(self) -> Setup:
        return Setup(self.experiment())

    @cached_property
    def setup(self) -> Setup:
        return self.new_setup()

    @cached_property
    def samples(self) -> Samples:
        runner, masks = self.setup.runner, self.other_maps > self.other_maps.median()
        given = torch.arange(SAMPLES) % max(1, runner.anatomy.choices)
        data = self.setup.data
        samples = self.setup.samples(0, SAMPLES) if data.text else data.read(np.arange(SAMPLES))
        samples = runner.place(replace(samples, masks=masks))
        return runner.fixed(samples, given if runner.task.traits.shows_all else None)

    @cached_property
    def maps(self) -> Tensor:
        return self._without_padding(_maps(self.setup.map_shape, "maps"))

    @cached_property
    def other_maps(self) -> Tensor:
        return self._without_padding(_maps(self.setup.map_shape, "other maps"))

    def batch(self, rows: list[int], with_model: bool = True) -> ControlBatch:
        runner, samples = self.setup.runner, replace(self.samples[rows], start=0)
        context = ChunkContext(self.setup.pool, runner.anatomy.channel_axis, runner)
        if with_model:
            return Batch(samples, context, PassCache(0), CallState(again=self._maps_at))
        region = self.maps[rows] > self.maps.median()
        return ControlBatch(replace(samples, region=region), context, PassCache(0))

    def _without_padding(self, maps: Tensor) -> Tensor:
        valid = self.setup.samples(0, SAMPLES).valid if self.setup.data.text else None
        return maps if valid is None else maps * valid

    def _maps_at(self, moved: Samples) -> Tensor:
        """Stands for the explainer of `maps`: they follow the inputs."""
        own = self.samples[moved.indices.tolist()]
        change = view_of(
            moved.inputs - own.inputs, "signed", own, self.setup.runner.anatomy.channel_axis
        )
        return self.maps[moved.indices] + change


def small_cases(tried: Collection[str] = ()) -> Iterator[Case]:
    """`tried` gathers those that a plugin accepts. One that accepts none gets rarer models."""
    for name, shape in SHAPES.items():
        with seeded("kit", name):
            model = _classifier(shape)
        yield Case(name, model, _uneven(shape, "inputs"))
    if not tried:
        with seeded("kit", "transformer"):
            model = _Transformer()
        yield Case("a transformer", model, _uneven(SHAPES["images"], "inputs"))
    if not tried:
        yield _text_case(predicts_next=False)


def task_cases(tried: Collection[str] = ()) -> Iterator[Case]:
    """Models with each kind of output. A task that accepts none gets a language model."""
    shape = SHAPES["images"]
    with seeded("kit", "tasks"):
        pixels = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, CLASSES, 1))
        models = {"vectors": _classifier(shape), "pixels": pixels, "boxes": _Detector()}
    yield from (Case(name, model, _uneven(shape, "inputs")) for name, model in models.items())
    if not tried:
        yield _text_case(predicts_next=True)


def _text_case(predicts_next: bool) -> Case:
    """Token ids of unequal lengths, padded with 0."""
    with seeded("kit", "text"):
        ids = torch.randint(1, VOCABULARY, (SAMPLES, TOKENS))
        real = torch.arange(TOKENS) < TOKENS - torch.arange(SAMPLES)[:, None]
        return Case("text", _Reader(predicts_next), ids * real)


class _Reader(nn.Module):
    def __init__(self, predicts_next: bool) -> None:
        super().__init__()
        self.embedding, self._predicts_next = nn.Embedding(VOCABULARY, 8, 0), predicts_next
        self.block1, self.block2 = (nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2))
        self.head = nn.Linear(8, VOCABULARY if predicts_next else CLASSES)

    def forward(self, ids: Tensor) -> Tensor:
        so_far = (self.block1(self.embedding(ids)) * (ids != 0)[..., None]).cumsum(1)
        logits: Tensor = self.head(self.block2(so_far))
        return logits if self._predicts_next else logits[:, -1]


class _Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cells = nn.Conv2d(3, CLASSES + 4, 8, 4)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        slots = self.cells(images).flatten(2).mT
        return {"logits": slots[..., :CLASSES], "pred_boxes": slots[..., CLASSES:].sigmoid()}


class _Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, 8, 4, 4), nn.Embedding(1, 8)
        self.block1, self.block2 = (
            nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(8, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        token = self.token.weight.expand(len(images), 1, -1)
        tokens = torch.cat([token, self.patches(images).flatten(2).mT], 1)
        logits: Tensor = self.head(self.block2(self.block1(tokens))[:, 0])
        return logits


def own_case(model: Any, inputs: Any, examined: bool) -> Case:
    if model is None or inputs is None:
        raise SalcheckError("give both model and inputs, or neither.")
    samples = RowReader(inputs, tokens=True)
    case = Case("your model", model, samples.read(np.arange(SAMPLES) % len(samples)))
    if examined:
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
