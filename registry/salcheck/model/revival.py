"""Notices a randomized model whose output has ceased to follow its input, and revives it."""

from collections import defaultdict, deque
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from salcheck.data.pool import Pool
from salcheck.data.samples import Samples
from salcheck.model.copies import TRAINED, Weights
from salcheck.model.fast import Tape
from salcheck.model.redraw import is_statistic
from salcheck.model.runner import Runner
from salcheck.seeding import derive, seeded
from salcheck.values import BLIND

CALIBRATION_SAMPLES = 16
# Sample by sample, a norm at first sees values that those below it scaled by too few samples.
SWEEPS_ALONE = 3
# A randomized model is revived if two samples' scores differ by less than this share of their size.
LEAST_VARIATION = 1e-4


class Reviver:
    def __init__(self, runner: Runner, pool: Pool, seed: int) -> None:
        self._runner, self._pool, self._seed = runner, pool, seed
        self._tape = Tape()

    def has_faded(self, weights: Weights, is_partial: bool) -> bool:
        tape = self._recorded() if is_partial else None
        return not self._variation(weights, tape) > LEAST_VARIATION

    def is_blind(self, weights: Weights) -> bool:
        """Whether the input, which moves the trained model's scores, has ceased to."""
        return self._trained_variation > BLIND >= self._variation(weights, self._recorded())

    def free_memory(self) -> None:
        self._tape = Tape()

    def calibrate(self, weights: Weights, rescale: bool) -> Weights:
        """One pass in which each redrawn norm takes its statistics from what reaches it.

        With `rescale`, each redrawn layer finds the factor that gives its output a deviation of 1.
        """
        runner, modules = self._runner, self._runner.plain.modules
        found = {name: tensor.clone() for name, tensor in weights.items() if is_statistic(name)}
        installed, samples = {**weights, **found}, self._samples()
        calls = len(samples) if runner.head.alone else 1
        moments: dict[str, deque[Tensor]] = defaultdict(partial(deque, maxlen=calls))

        def estimate(norm: str, module: nn.Module, args: tuple[Any, ...]) -> None:
            # In two passes, which on a CPU is several times faster than `var_mean`.
            values, axes = args[0], [0, *range(2, args[0].ndim)]
            mean = values.mean(axes, keepdim=True)
            moments[norm].append(
                torch.stack([mean.flatten(), (values - mean).square_().mean(axes)])
            )
            means, variances = torch.stack(list(moments[norm]), 1)
            found[f"{norm}.running_mean"].copy_(means.mean(0))
            found[f"{norm}.running_var"].copy_(variances.mean(0) + means.var(0, correction=0))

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
            runner.plain.install(installed)
            for _ in range(SWEEPS_ALONE if runner.head.alone else 1):
                runner.head.output(runner.plain.model, samples)
        return found

    def _recorded(self) -> Tape:
        if self._tape.recording:
            self._variation(TRAINED, self._tape)
            self._tape.recording = False  # Only the fast copy ends a recording by itself.
        return self._tape

    @cached_property
    def _trained_variation(self) -> float:
        return self._variation(TRAINED)

    def _variation(self, weights: Weights, tape: Tape | None = None) -> float:
        scores = self._runner.predict(weights, self._pair, tape).choices
        return float((scores[0] - scores[1]).abs().max() / scores.abs().max().clamp(min=1e-30))

    @cached_property
    def _pair(self) -> Samples:
        """Two inputs, with the same extra inputs and target."""
        samples = self._samples()
        inputs = samples.inputs
        other = next((row for row in range(len(inputs)) if not inputs[row].equal(inputs[0])), 1)
        shows_all = self._runner.task.traits.shows_all
        first = self._runner.fixed(samples[:1], torch.zeros(1).long() if shows_all else None)
        return first.at(inputs[[0, other]])

    def _samples(self) -> Samples:
        """A fixed set of the samples. One that stands alone is joined by its scrambled copy."""
        samples = self._runner.place(self._pool.take(CALIBRATION_SAMPLES))
        first = samples.inputs[0]
        if not (samples.inputs == first).all():
            return samples
        order = np.random.default_rng(derive(self._seed, "scramble")).permutation(first.numel())
        scrambled = first.flatten()[torch.from_numpy(order)].view_as(first)
        return samples[[0, 0]].at(torch.stack([first, scrambled]))
