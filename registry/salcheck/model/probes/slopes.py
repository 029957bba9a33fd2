"""Logits with their gradient at the input, for experiments on the model."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from salcheck.model.copies import TRAINED, ModelCopy, Weights
from salcheck.model.head import Head
from salcheck.model.probes.observation import Probe, blend
from salcheck.model.trace import EXPORTS, operation_name
from salcheck.seeding import seeded


@dataclass(frozen=True)
class Slopes:
    """With `uncut`, the gradient also flows through `no_grad` and `detach`."""

    classifier: ModelCopy
    head: Head
    rows: int
    uncut: bool = False

    def __call__(self, probe: Probe, weights: Weights = TRAINED) -> tuple[Tensor, Tensor]:
        self.classifier.install(weights)
        parts = [self._pass(probe[at : at + self.rows]) for at in range(0, len(probe), self.rows)]
        logits, gradients = zip(*parts, strict=True)
        return torch.cat(logits), torch.cat(gradients)

    def _pass(self, probe: Probe) -> tuple[Tensor, Tensor]:
        leaf = probe.inputs.detach().requires_grad_()
        with torch.enable_grad(), seeded("probe"):
            with _Uncut() if self.uncut else nullcontext():
                logits = self.head(self.classifier.model, leaf.clone(), probe.extras)
            score = blend(logits).sum() + 0 * leaf.sum()
            return logits.detach(), torch.autograd.grad(score, leaf)[0]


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
