"""Scores with their gradient at the input, for experiments on the model."""

from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from salcheck.data.samples import Samples
from salcheck.model.copies import TRAINED, ModelCopy, Weights
from salcheck.model.head import Head
from salcheck.model.intercept import operation_name
from salcheck.model.places.taps import Tap
from salcheck.model.probes.observation import blend
from salcheck.model.rows import Rows
from salcheck.model.trace import EXPORTS
from salcheck.seeding import seeded


@dataclass(frozen=True)
class Slopes:
    """With `uncut`, the gradient also flows through `no_grad` and `detach`."""

    copy: ModelCopy
    head: Head
    rows: Rows
    uncut: bool = False

    def __call__(self, samples: Samples, weights: Weights = TRAINED) -> tuple[Tensor, Tensor]:
        self.copy.install(weights)
        parts = [self._pass(part) for part in samples.split(self.rows.most)]
        scores, gradients = zip(*parts, strict=True)
        return torch.cat(scores), torch.cat(gradients)

    def at(self, taps: list[Tap], samples: Samples, weights: Weights) -> list[Tensor | None]:
        """The gradients at some layers."""
        self.copy.install(weights)
        kept: dict[str, Tensor] = {}
        with ExitStack() as stack, torch.enable_grad(), seeded("probe"):
            for tap in dict.fromkeys(taps):
                stack.enter_context(tap.keep(self.copy.modules, kept))
            score = blend(self.head(self.copy.model, samples)).sum()
            wanted = [kept[tap.name] for tap in taps]
            if not score.requires_grad:
                return [None] * len(taps)
            return list(torch.autograd.grad(score, wanted, allow_unused=True))

    def _pass(self, samples: Samples) -> tuple[Tensor, Tensor]:
        leaf = samples.inputs.detach().requires_grad_()
        with torch.enable_grad(), seeded("probe"):
            with _Uncut() if self.uncut else nullcontext():
                scores = self.head(self.copy.model, samples.at(leaf))
            total = blend(scores).sum() + 0 * leaf.sum()
            return scores.detach(), torch.autograd.grad(total, leaf)[0]


class _Uncut(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        first = args[0] if args and isinstance(args[0], Tensor) and args[0].requires_grad else None
        if first is not None and operation_name(func) in EXPORTS:
            return func(first.detach(), *args[1:], **(kwargs or {}))
        if func is torch._C._set_grad_enabled:
            return func(*args)
        with torch.inference_mode(False), torch.enable_grad():
            result = func(*args, **(kwargs or {}))
            lost = first is not None and isinstance(result, Tensor) and not result.requires_grad
            if lost and first is not None and result.dtype == first.dtype and result.equal(first):
                return first.clone()
        return result
