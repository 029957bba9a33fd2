"""Variants of the model: small recipes from which any process can make the same weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from salcheck.data.pool import Pool
from salcheck.data.samples import Samples
from salcheck.model.copies import TRAINED, Weights
from salcheck.model.planted import Planted
from salcheck.model.redraw import is_statistic
from salcheck.model.revival import Reviver
from salcheck.model.runner import Runner
from salcheck.seeding import derive, seed_globals, seeded

Transform = Callable[[Tensor], Tensor] | None


@dataclass(frozen=True, eq=False)
class Variant:
    """`reference` is the key of the variant that this one is compared with.

    One that has a `planted` shortcut is compared with none: its maps are scored on the marks.
    """

    key: str
    repeat: int = 0
    tensors: tuple[str, ...] = ()
    transform: Transform = None
    statistics: str = "reset"
    stored: Weights | None = None
    retarget: Callable[[int, int, np.random.Generator], int] | None = None
    reference: str = "trained"
    planted: Planted | None = None


THE_TRAINED = Variant("trained")


class VariantMaker:
    """Makes variants' weights. A layer is drawn once a repeat, whichever stages need it."""

    def __init__(self, runner: Runner, pool: Pool, seed: int) -> None:
        self.runner, self.reviver, self._seed = runner, Reviver(runner, pool, seed), seed
        self.spare_bytes = 0
        owners = runner.anatomy.owners
        self._owner_of = {name: owner for owner in owners for name in owner.tensors.values()}
        self.everything = tuple(self._owner_of)
        self._kept: dict[tuple[int | str, Transform], dict[str, Tensor]] = {}
        self._latest: tuple[tuple[int | str, Transform], dict[str, Tensor]] | None = None
        self._estimates: dict[str, Weights] = {}

    def weights(self, variant: Variant) -> Weights:
        if variant.stored is not None:
            return self.runner.to_device(variant.stored)
        if not variant.tensors:
            return TRAINED
        weights = self.draw(variant.tensors, variant.repeat, variant.transform)
        if variant.statistics == "keep":
            return {name: tensor for name, tensor in weights.items() if not is_statistic(name)}
        if variant.statistics in ("reestimate", "rescale"):
            rescale = variant.statistics == "rescale"
            if variant.key not in self._estimates:
                self._estimates[variant.key] = self.reviver.calibrate(weights, rescale)
            for name, found in self._estimates[variant.key].items():
                weights[name] = weights[name] * found if rescale else found
        return weights

    def draw(
        self, tensors: tuple[str, ...], repeat: int | str, transform: Transform = None
    ) -> dict[str, Tensor]:
        drawn = self._draws_of((repeat, transform))
        if missing := [name for name in tensors if name not in drawn]:
            with seeded("draw"):
                for name in missing:
                    if name not in drawn:
                        owner = self._owner_of[name]
                        seed_globals(self._seed, "draw", repeat, owner.name)
                        drawn |= self.runner.to_device(owner.draw(transform))
        return {name: drawn[name] for name in tensors}

    def other_targets(self, variant: Variant, targets: list[int], indices: list[int]) -> list[int]:
        """What a variant that retargets makes of these samples' targets."""
        assert variant.retarget is not None
        count, chosen = self.runner.anatomy.choices, []
        with seeded("class"):
            for target, sample in zip(targets, indices, strict=True):
                key = self._seed, "class", variant.repeat, sample, target
                seed_globals(*key)
                chosen.append(
                    int(variant.retarget(target, count, np.random.default_rng(derive(*key))))
                )
        if not all(0 <= target < count for target in chosen):
            raise ValueError(f"it chose a class outside 0 to {count - 1}")
        return chosen

    def retargeted(self, variant: Variant, samples: Samples) -> Samples:
        if variant.retarget is None:
            return samples
        task = self.runner.task
        own = task.numbers(samples)
        other = own.new_tensor(self.other_targets(variant, own.tolist(), samples.indices.tolist()))
        return replace(samples, targets=task.renumbered(samples.targets, other))

    def _draws_of(self, key: tuple[int | str, Transform]) -> dict[str, Tensor]:
        """The latest repeat's draws are at hand, and earlier ones while there is room."""
        if key in self._kept:
            return self._kept[key]
        if self._latest is None or self._latest[0] != key:
            self._latest = key, {}
            size = sum(t.numel() * t.element_size() for t in self.runner.trained.values())
            if size <= self.spare_bytes:
                self.spare_bytes -= size
                self._kept[key] = self._latest[1]
        return self._latest[1]
