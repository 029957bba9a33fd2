"""Variants of the model: small recipes from which any process can make the same weights."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from salcheck.data.pool import Pool
from salcheck.model.copies import TRAINED, Weights
from salcheck.model.fast import Tape
from salcheck.model.redraw import is_statistic
from salcheck.model.runner import Runner
from salcheck.seeding import derive, seed_globals, seeded

CALIBRATION_SAMPLES = 16
# A randomized model is revived if two samples' logits differ by less than this share of their size.
LEAST_VARIATION = 1e-4
# Below this, which is near rounding, a randomized model gets no verdict.
BLIND = 1e-5

Transform = Callable[[Tensor], Tensor] | None


@dataclass(frozen=True, eq=False)
class Variant:
    """`reference` is the key of the variant that this one is compared with."""

    key: str
    repeat: int = 0
    tensors: tuple[str, ...] = ()
    transform: Transform = None
    statistics: str = "reset"
    stored: Weights | None = None
    retarget: Callable[[int, int, np.random.Generator], int] | None = None
    reference: str = "trained"


THE_TRAINED = Variant("trained")


def _variation(logits: Tensor) -> float:
    return float((logits[0] - logits[1]).abs().max() / logits.abs().max().clamp(min=1e-30))


class VariantMaker:
    """Makes variants' weights. A layer is drawn once a repeat, whichever stages need it."""

    def __init__(self, network: Runner, pool: Pool, seed: int) -> None:
        self.network, self._pool, self._seed = network, pool, seed
        self.spare_bytes = 0
        self._owner_of = {
            name: owner for owner in network.owners for name in owner.tensors.values()
        }
        self.everything = tuple(self._owner_of)
        self._kept: dict[tuple[int | str, Transform], dict[str, Tensor]] = {}
        self._latest: tuple[tuple[int | str, Transform], dict[str, Tensor]] | None = None
        self._estimates: dict[str, Weights] = {}

    def weights(self, variant: Variant) -> Weights:
        if variant.stored is not None:
            return self.network.to_device(variant.stored)
        if not variant.tensors:
            return TRAINED
        weights = self.draw(variant.tensors, variant.repeat, variant.transform)
        if variant.statistics == "keep":
            return {name: tensor for name, tensor in weights.items() if not is_statistic(name)}
        if variant.statistics in ("reestimate", "rescale"):
            rescale = variant.statistics == "rescale"
            if variant.key not in self._estimates:
                self._estimates[variant.key] = self._calibrate(weights, rescale)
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
                        drawn |= self.network.to_device(owner.draw(transform))
        return {name: drawn[name] for name in tensors}

    def targets(self, variant: Variant, targets: Tensor, samples: list[int]) -> Tensor:
        if variant.retarget is None:
            return targets
        classes = self.network.head.classes
        chosen = []
        with seeded("class"):
            for target, sample in zip(targets.tolist(), samples, strict=True):
                key = "class", variant.repeat, sample, target
                seed_globals(self._seed, *key)
                chosen.append(int(variant.retarget(target, classes, self._rng(*key))))
        if not all(0 <= target < classes for target in chosen):
            raise ValueError(f"it chose a class outside 0 to {classes - 1}")
        return targets.new_tensor(chosen)

    def ignores_input(self, weights: Weights) -> bool:
        inputs, extras, tape = self._two_samples
        partial_variant = len(weights) < len(self.everything)
        if partial_variant and tape.recording:
            self.network.predict(TRAINED, inputs, extras, tape)
        logits = self.network.predict(weights, inputs, extras, tape if partial_variant else None)
        return not _variation(logits) > LEAST_VARIATION

    def is_blind(self, weights: Weights) -> bool:
        """Whether the input, which moves the trained model's logits, has ceased to."""
        inputs, extras, _ = self._two_samples
        return _variation(self.network.predict(weights, inputs, extras)) <= BLIND < self._trained

    @cached_property
    def _trained(self) -> float:
        return _variation(self.network.predict(TRAINED, *self._two_samples[:2]))

    def forget_probe(self) -> None:
        vars(self).pop("_two_samples", None)

    @cached_property
    def _two_samples(self) -> tuple[Tensor, dict[str, Tensor], Tape]:
        inputs, extras = self._calibration()
        other = next((i for i in range(len(inputs)) if not inputs[i].equal(inputs[0])), 1)
        return inputs[[0, other]], {name: rows[[0, 0]] for name, rows in extras.items()}, Tape()

    def _calibration(self) -> tuple[Tensor, dict[str, Tensor]]:
        """A fixed set of the samples. One that stands alone is joined by its scrambled copy."""
        inputs, extras = self._pool.take(CALIBRATION_SAMPLES)
        if (inputs == inputs[0]).all():
            order = torch.from_numpy(self._rng("scramble").permutation(inputs[0].numel()))
            inputs = torch.stack([inputs[0], inputs[0].flatten()[order].view_as(inputs[0])])
            extras = {name: rows[[0, 0]] for name, rows in extras.items()}
        return inputs, extras

    def _calibrate(self, weights: Weights, rescale: bool) -> Weights:
        """One pass in which each redrawn norm takes its statistics from what reaches it.

        With `rescale`, each redrawn layer finds the factor that gives its output a deviation of 1.
        """
        network, modules = self.network, self.network.plain.modules
        found = {name: tensor.clone() for name, tensor in weights.items() if is_statistic(name)}
        installed, (inputs, extras) = {**weights, **found}, self._calibration()

        def estimate(norm: str, module: nn.Module, args: tuple[Any, ...]) -> None:
            # In two passes, which on a CPU is several times faster than `var_mean`.
            values, axes = args[0], [0, *range(2, args[0].ndim)]
            mean = values.mean(axes, keepdim=True)
            found[f"{norm}.running_mean"].copy_(mean.flatten())
            found[f"{norm}.running_var"].copy_((values - mean).square_().mean(axes))

        def enlarge(name: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
            if name in found or not isinstance(output, Tensor) or not output.std() > 0:
                return output
            found[name] = 1 / output.std().float()
            installed[name].mul_(found[name])
            return module.forward(*args)

        with ExitStack() as stack, torch.no_grad(), seeded("pass"):
            for name, tensor in weights.items():
                owner, _, key = name.rpartition(".")
                if key == "running_mean":
                    hook = partial(estimate, owner)
                    stack.enter_context(modules[owner].register_forward_pre_hook(hook))
                elif rescale and key == "weight" and tensor.ndim > 1:
                    installed[name] = tensor.clone()
                    stack.enter_context(
                        modules[owner].register_forward_hook(partial(enlarge, name))
                    )
            network.plain.install(installed)
            placed = {name: network.place(rows) for name, rows in extras.items()}
            network.head(network.plain.model, network.place(inputs).clone(), placed)
        return found

    def _draws_of(self, key: tuple[int | str, Transform]) -> dict[str, Tensor]:
        """The latest repeat's draws are at hand, and earlier ones while there is room."""
        if key in self._kept:
            return self._kept[key]
        if self._latest is None or self._latest[0] != key:
            self._latest = key, {}
            size = sum(tensor.nbytes for tensor in self.network.trained.values())
            if size <= self.spare_bytes:
                self.spare_bytes -= size
                self._kept[key] = self._latest[1]
        return self._latest[1]

    def _rng(self, *parts: int | str) -> np.random.Generator:
        return np.random.default_rng(derive(self._seed, *parts))
