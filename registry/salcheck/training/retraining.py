"""Models trained again, on other labels or from another start, as variants."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from salcheck.contracts import Retraining
from salcheck.data.columns import Labels, label_array
from salcheck.data.dataset import Data
from salcheck.digest import digest
from salcheck.errors import SalcheckError, located
from salcheck.inputs.checkpoints import fit_state_dict, read_weights
from salcheck.model.copies import Weights, tensors_of
from salcheck.model.variants import Variant, VariantMaker
from salcheck.recipe import Recipe, Training
from salcheck.seeding import derive, seeded
from salcheck.sources import code_of
from salcheck.training.quality import check_labels, quality
from salcheck.training.trainer import Behaviour, train, train_with, trial_training

FITTED = 0.95

Facts = dict[str, Any]
Maker = Callable[[], tuple[Weights, Facts]]
Keeper = Callable[[str, Maker, Callable[[], Behaviour]], tuple[Weights, Facts]]


@dataclass
class Retrained:
    variant: Variant
    facts: Facts
    twin: "Retrained | None" = None

    @property
    def fitted(self) -> bool:
        """A checkpoint's labels are unknown, so it is taken at its word."""
        return all(self.facts.get(f"training_{name}", 1) >= FITTED for name in ("accuracy", "r2"))


@dataclass
class Retrainer:
    """`keep(key, make, behaviour)` may serve a model that an earlier run trained."""

    maker: VariantMaker
    training: Training
    held_out: Data
    seed: int
    keep: Keeper = lambda key, make, behaviour: make()
    on_epoch: Callable[[str, int], None] = lambda what, epoch: None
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

    def variant(self, request: Retraining, repeat: int) -> Retrained:
        if request.relabel is None:
            return self._trained(f"reseeded {repeat}", self._labels, f"reseeded {repeat}", repeat)
        if self._checkpoints:
            weights = self._checkpoints[repeat]
            facts = {"model": f"checkpoint {repeat}", **self._held_out_quality(weights)}
            return Retrained(Variant(digest(repeat, weights), repeat, stored=weights), facts)

        def random(repeat: int, epochs: int | None) -> Retrained:
            assert request.relabel is not None
            rng = np.random.default_rng(derive(self.seed, "labels", repeat))
            with seeded(self.seed, "labels", repeat):
                labels = request.relabel(self._labels.copy(), self._data.groups.copy(), rng)
            labels = label_array(labels, len(self._labels), "the new labels")
            return self._trained(f"random labels {repeat}", labels, "twins", repeat, epochs)

        # The first permutation settles the number of epochs for the twin and for all others.
        first = random(0, None)
        epochs = first.facts.get("epochs")
        own = random(repeat, epochs) if repeat else first
        twin = self._trained("twin", self._labels, "twins", 0, epochs)
        key, stored = own.variant.key, own.variant.stored
        return Retrained(
            Variant(key, repeat, stored=stored, reference=twin.variant.key), own.facts, twin
        )

    def _trained(
        self, what: str, labels: Labels, start: str, repeat: int, epochs: int | None = None
    ) -> Retrained:
        runner, training = self.maker.runner, self.training
        seed = derive(self.seed, start) >> 1
        recipe = Recipe(
            epochs=training.epochs or epochs,
            learning_rate=training.learning_rate,
            batch_size=training.batch_size,
        )

        def make() -> tuple[Weights, Facts]:
            model = runner.materialize(self.maker.draw(self.maker.everything, start))
            facts: Facts = {"model": what, "seed": seed}
            self.on_epoch(what, 0)
            if training.fit is None:
                facts["epochs"] = train(
                    model, runner.head, self._data, labels, seed, recipe,
                    lambda epoch: self.on_epoch(what, epoch),
                )  # fmt: skip
            else:
                model = train_with(training.fit, model, self._data, labels, seed)
            weights = {name: t.detach().cpu().contiguous() for name, t in tensors_of(model).items()}
            facts |= self._quality("training", weights, self._data, labels)
            return weights, facts | self._held_out_quality(weights)

        memo = digest(what, labels, epochs)
        if memo not in self._done:
            made_of = self._data.hash(), labels, seed, training.fit, recipe.model_dump()
            key = digest(what, made_of, self.held_out.labels, other=code_of)
            weights, facts = self.keep(key, make, lambda: self._behaviour)
            variant = Variant(digest(what, sorted(weights.items())), repeat, stored=weights)
            self._done[memo] = Retrained(variant, facts)
        return self._done[memo]

    @cached_property
    def _behaviour(self) -> Behaviour:
        maker = self.maker
        return trial_training(
            lambda: maker.runner.materialize(maker.draw(maker.everything, "twins")),
            maker.runner.head, self._data, self.training,
        )  # fmt: skip

    def _held_out_quality(self, weights: Weights) -> Facts:
        return self._quality("held_out", weights, self.held_out, self.held_out.labels)

    def _quality(self, which: str, weights: Weights, data: Data, labels: Labels | None) -> Facts:
        runner = self.maker.runner
        if labels is None or not runner.task.has("errors"):
            return {}
        found = quality(runner.materialize(weights), runner.head, data, labels, rows=runner.rows)
        return {f"{which}_{found.name}": found.value}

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
