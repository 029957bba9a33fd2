"""Models trained again, on other labels or from another start, as variants."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from salcheck.contracts import Retraining
from salcheck.data.columns import Labels, label_array
from salcheck.data.dataset import Data
from salcheck.digest import digest
from salcheck.errors import SalcheckError, located
from salcheck.inputs.checkpoints import fit_state_dict, read_weights
from salcheck.model.copies import Weights, tensors_of
from salcheck.model.runner import Runner
from salcheck.model.variants import Variant, VariantMaker
from salcheck.recipe import Recipe, Training
from salcheck.seeding import derive, seeded
from salcheck.sources import code_of
from salcheck.training.quality import check_labels, quality
from salcheck.training.trainer import Behaviour, recipe_of, train, train_with, trial_training
from salcheck.training.workshop import Facts, OnStep, Trained, Workshop

FITTED = 0.95


@dataclass
class Retrained:
    variant: Variant
    facts: Facts
    twin: Retrained | None = None

    @property
    def fitted(self) -> bool:
        """A checkpoint's labels are unknown, so it is taken at its word."""
        return all(self.facts.get(f"training_{name}", 1) >= FITTED for name in ("accuracy", "r2"))


class _Order(NamedTuple):
    """One model to train. `start` names its first weights."""

    what: str
    labels: Labels
    start: str
    repeat: int
    seed: int
    recipe: Recipe


@dataclass(frozen=True, eq=False)
class _Material:
    data: Data
    fit: Callable[..., Any] | None

    @property
    def can_travel(self) -> bool:
        return all(rows.is_in_memory for rows in (self.data.inputs, *self.data.extras.values()))


@dataclass
class Retrainer:
    """Without a `workshop`, it trains in this process and saves nothing."""

    maker: VariantMaker
    training: Training
    held_out: Data
    seed: int
    workshop: Workshop | None = None
    _done: dict[str, Retrained] = field(default_factory=dict)

    def __post_init__(self) -> None:
        runner, training = self.maker.runner, self.training
        if training.inputs is not None and training.fit is None:
            runner.task.part("loss", "loss to train on; give a `fit`")
        with located("training"):
            self._checkpoints = [self._read(each) for each in training.checkpoints]
            if training.inputs is None:
                return
            self._data = data = self.held_out.like(
                training.inputs, training.labels, training.groups, training.extra_inputs
            )
            if data.labels is None:
                raise SalcheckError("the labels are missing.")
            are_texts = data.text is not None and self.held_out.text is not None
            if data.inputs.shape != self.held_out.inputs.shape and not are_texts:
                raise SalcheckError(
                    f"its samples have shape {data.inputs.shape}, but those to explain have"
                    f" {self.held_out.inputs.shape}."
                )
            if data.extras.keys() != self.held_out.extras.keys():
                raise SalcheckError(f"it needs the extra inputs {list(self.held_out.extras)}.")
            check_labels(runner, data, data.labels, "labels")
            if (data.labels == data.labels[0]).all():
                raise SalcheckError("all labels are the same, so they cannot be permuted.")
            self._labels = data.labels

    def repeats(self, request: Retraining, asked: int | None, default: int) -> int:
        """How many repeats there will be. Ready checkpoints are one each."""
        if request.relabel is None or not self._checkpoints:
            if self.training.inputs is None:
                raise SalcheckError("it needs training inputs and labels, not only checkpoints.")
            return asked or default
        if asked and asked > len(self._checkpoints):
            raise SalcheckError(
                f"it has {asked} repeats, but there are {len(self._checkpoints)} checkpoints."
            )
        return asked or len(self._checkpoints)

    def variants(self, request: Retraining, repeats: list[int]) -> list[Retrained]:
        if request.relabel is None:
            names = {repeat: f"reseeded {repeat}" for repeat in repeats}
            return self._trained([self._order(n, self._labels, n, r) for r, n in names.items()])
        if self._checkpoints:
            return [self._checkpoint(repeat) for repeat in repeats]

        def random(repeat: int, epochs: int | None) -> _Order:
            assert request.relabel is not None
            rng = np.random.default_rng(derive(self.seed, "labels", repeat))
            with seeded(self.seed, "labels", repeat):
                labels = request.relabel(self._labels.copy(), self._data.groups.copy(), rng)
            labels = label_array(labels, len(self._labels), "the new labels")
            return self._order(f"random labels {repeat}", labels, "twins", repeat, epochs)

        first, epochs = random(0, None), None
        if self.training.fit is None and self.training.epochs is None:
            # The first permutation settles the number of epochs for the twin and for all others.
            epochs = self._trained([first])[0].facts["epochs"]
        orders = [first, self._order("twin", self._labels, "twins", 0, epochs)]
        orders += [random(repeat, epochs) if repeat else first for repeat in repeats]
        _, twin, *models = self._trained(orders)
        return [
            Retrained(replace(each.variant, reference=twin.variant.key), each.facts, twin)
            for each in models
        ]

    def _checkpoint(self, repeat: int) -> Retrained:
        weights = self._checkpoints[repeat]
        facts = {"model": f"checkpoint {repeat}", **self._held_out_quality(weights)}
        return Retrained(Variant(digest(repeat, weights), repeat, stored=weights), facts)

    def _order(
        self, what: str, labels: Labels, start: str, repeat: int, epochs: int | None = None
    ) -> _Order:
        recipe = recipe_of(self.training)
        recipe = recipe.model_copy(update={"epochs": recipe.epochs or epochs})
        return _Order(what, labels, start, repeat, derive(self.seed, start) >> 1, recipe)

    def _trained(self, orders: list[_Order]) -> list[Retrained]:
        """Those that are neither at hand nor saved are trained side by side."""
        workshop = self.workshop or Workshop(self.maker)
        shelf, keys = workshop.shelf, [self._key(order) for order in orders]
        new = {key: order for key, order in zip(keys, orders, strict=True) if key not in self._done}
        saved = {key: shelf.saved_model(key, lambda: self._behaviour) for key in new}
        calls = [partial(_train, order) for key, order in new.items() if not saved[key]]
        results = iter(workshop.start(self._material, calls, self._material.can_travel))
        for key, order in new.items():
            weights, facts = saved[key] or next(results)()
            if not saved[key]:
                facts = facts | self._held_out_quality(weights)
                shelf.save_model(key, lambda: self._behaviour, (weights, facts))
            own_key = digest(order.what, sorted(weights.items()))
            self._done[key] = Retrained(Variant(own_key, order.repeat, stored=weights), facts)
        return [self._done[key] for key in keys]

    def _key(self, order: _Order) -> str:
        recipe = order.recipe.model_dump()
        made_of = self._data.hash(), order.labels, order.seed, self.training.fit, recipe
        return digest(order.what, made_of, self.held_out.labels, other=code_of)

    @cached_property
    def _material(self) -> _Material:
        """Training needs no tokenizer, and no second copy of the model to come along with one."""
        text = self._data.text and replace(self._data.text, read=Data.of, name_of=str)
        return _Material(replace(self._data, text=text), self.training.fit)

    @cached_property
    def _behaviour(self) -> Behaviour:
        maker = self.maker
        return trial_training(
            lambda: maker.runner.materialize(maker.draw(maker.everything, "twins")),
            maker.runner.head, self._data, self.training,
        )  # fmt: skip

    def _held_out_quality(self, weights: Weights) -> Facts:
        data = self.held_out
        return _quality("held_out", self.maker.runner, weights, data, data.labels)

    def _read(self, checkpoint: Any) -> Weights:
        runner = self.maker.runner
        if isinstance(checkpoint, nn.Module):
            checkpoint = checkpoint.state_dict()
        if isinstance(checkpoint, Mapping):
            state = fit_state_dict(checkpoint, runner.template)
        elif isinstance(checkpoint, str | Path):
            state = read_weights(Path(checkpoint), runner.template)
        else:
            raise SalcheckError(f"a checkpoint is a file, state dict or model, not {checkpoint!r}.")
        return {
            name: state[name].detach().to("cpu", old.dtype, copy=True)
            for name, old in runner.trained.items()
            if name in state
        }


def _train(order: _Order, material: _Material, maker: VariantMaker, on_step: OnStep) -> Trained:
    runner, data, what = maker.runner, material.data, order.what
    model = runner.materialize(maker.draw(maker.everything, order.start))
    facts: Facts = {"model": what, "seed": order.seed}
    on_step(what)
    if material.fit is None:
        facts["epochs"] = train(
            model, runner.head, data, order.labels, order.seed, order.recipe,
            lambda epoch: on_step(f"{what}, epoch {epoch}"),
        )  # fmt: skip
    else:
        model = train_with(material.fit, model, data, order.labels, order.seed)
    weights = {name: t.detach().cpu().contiguous() for name, t in tensors_of(model).items()}
    return weights, facts | _quality("training", runner, weights, data, order.labels)


def _quality(
    which: str, runner: Runner, weights: Weights, data: Data, labels: Labels | None
) -> Facts:
    if labels is None or not runner.task.has("errors"):
        return {}
    found = quality(runner.materialize(weights), runner.head, data, labels, rows=runner.rows)
    return {f"{which}_{found.name}": found.value}
