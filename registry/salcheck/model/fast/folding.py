"""Folds a batch norm into the convolution that feeds it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from salcheck.model.fast.rules import intercept
from salcheck.model.trace import Trace

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@dataclass(frozen=True)
class Fold:
    convolution: str
    norm: str
    op: int
    eps: float
    hides: tuple[str, ...]

    @property
    def sources(self) -> list[str]:
        return [f"{self.convolution}.{key}" for key in ("weight", "bias")] + [
            f"{self.norm}.{key}" for key in ("weight", "bias", "running_mean", "running_var")
        ]

    def __call__(self, *sources: Tensor | None) -> tuple[Tensor, Tensor]:
        """The convolution's weight and bias, given the tensors named by `sources`."""
        weight, bias, gain, shift, mean, variance = sources
        assert weight is not None and mean is not None and variance is not None
        scale = torch.rsqrt(variance + self.eps) * (1 if gain is None else gain)
        offset = ((0 if bias is None else bias) - mean) * scale + (0 if shift is None else shift)
        return (weight * scale.reshape(-1, *[1] * (weight.ndim - 1))).to(weight.dtype), offset


def find_folds(trace: Trace) -> Iterator[Fold]:
    """Pairs in which nothing but the norm sees the convolution's output or either's tensors."""
    for name, calls in trace.calls.items():
        if type(trace.modules[name]) not in _CONVOLUTIONS or not _is_bare(trace, name):
            continue
        output = calls[0].outputs[0]
        readers = trace.uses.get(id(output), [])
        if len(readers) == 1 and _only_normalizes(trace, readers[0]):
            norm = trace.ops[readers[0]].caller
            eps = float(trace.modules[norm].eps)
            yield Fold(name, norm, readers[0], eps, tuple(trace.returning(output)))


def skip_norm(norm: nn.Module) -> None:
    """Whatever else the module does, such as timm's activation, it still does."""
    intercept(norm, ["batch_norm"], partial(_skipped, norm.eps))


def _skipped(
    eps: object, _: object, /, input: Tensor, *statistics: Tensor, **options: Any
) -> Tensor:
    if options.get("training") or options.get("eps", eps) != eps:
        raise ValueError("a norm is not called as it was folded")
    return input


def _only_normalizes(trace: Trace, index: int) -> bool:
    """Whether an operation is a module's one batch norm, by that module's own statistics."""
    op = trace.ops[index]
    module = trace.modules[op.caller]
    if op.name != "batch_norm" or not isinstance(module, _NORMS):
        return False
    own = module.running_mean, module.running_var, module.weight, module.bias
    return (
        _is_bare(trace, op.caller)
        and (op.is_ordinary or type(module) in _NORMS)
        and module.running_var is not None
        and not module.training
        and list(map(id, op.inputs[1:])) == [id(tensor) for tensor in own if tensor is not None]
        and sum(trace.ops[i].name == "batch_norm" for i in trace.ops_of(op.caller)) == 1
    )


def _is_bare(trace: Trace, name: str) -> bool:
    """Whether a module is unhooked, run once, and alone in using its tensors."""
    module = trace.modules[name]
    own = {**module._parameters, **module._buffers}
    return (
        len(trace.calls.get(name, ())) == 1
        and not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
        and all(
            trace.names[id(tensor)] == f"{name}.{key}" and len(trace.uses.get(id(tensor), ())) <= 1
            for key, tensor in own.items()
            if tensor is not None
        )
    )
