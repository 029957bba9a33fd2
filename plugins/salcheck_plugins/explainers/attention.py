"""Explainers that read a transformer's attention.

A formula goes from the last layer down, and yields a value a token `[N, tokens]` after each. All
four are evaluated on one capture of the model, of which only these values are kept.
"""

from collections.abc import Callable, Iterator

import torch
from pydantic import PositiveInt
from torch import Tensor

from salcheck import Attention, Batch, NotApplicable, OptionError, explainer


@explainer(signed=False, rows_cycle=True, ignores_target=True)
def attention(batch: Batch, *, depth: PositiveInt = 1) -> Tensor:
    """What the tokens that the head reads attend to in the last layer, averaged over heads."""
    return _maps(batch, _attention, depth)


def _attention(found: Attention) -> Iterator[Tensor]:
    for weights in reversed(found.weights):
        yield _times(found.readout, weights.mean(1))


@explainer(signed=False, rows_cycle=True, ignores_target=True)
def rollout(batch: Batch, *, depth: PositiveInt | None = None) -> Tensor:
    """Attention rollout: the product of the layers' attention, each averaged with the identity."""
    return _maps(batch, _rollout, depth)


def _rollout(found: Attention) -> Iterator[Tensor]:
    row = found.readout
    for weights in reversed(found.weights):
        row = (row + _times(row, weights.mean(1))) / 2
        yield row


@explainer(signed=False, rows_cycle=True)
def gradient_rollout(batch: Batch, *, depth: PositiveInt | None = None) -> Tensor:
    """Chefer's generic rollout, of the positive part of attention times its gradient."""
    return _maps(batch, _gradient_rollout, depth)


def _gradient_rollout(found: Attention) -> Iterator[Tensor]:
    # The identity that it starts from is left out: it is the same in every model, and far larger.
    gain = torch.zeros_like(found.readout)
    for weights, gradient in zip(found.weights[::-1], found.gradients[::-1], strict=True):
        gain = gain + _times(found.readout + gain, (weights * gradient).relu().mean(1))
        yield gain


@explainer(signed=False, rows_cycle=True)
def legrad(batch: Batch, *, depth: PositiveInt | None = None) -> Tensor:
    """LeGrad: the positive gradient at each block's attention, of that block's own score."""
    return _maps(batch, _legrad, depth)


def _legrad(found: Attention) -> Iterator[Tensor]:
    total, queries = torch.zeros_like(found.readout), found.real.sum(1, keepdim=True).clamp_min(1)
    for count, gradient in enumerate(reversed(found.block_gradients), 1):
        total = total + gradient.relu().mean(1).sum(1) / queries
        yield total / count


def _times(rows: Tensor, matrices: Tensor) -> Tensor:
    return torch.einsum("nq,nqk->nk", rows, matrices.to(rows))


def _every_formula(found: Attention) -> dict[str, list[Tensor] | str]:
    """One that does not apply gives its reason, and leaves the others standing."""
    values: dict[str, list[Tensor] | str] = {}
    for formula in (_attention, _rollout, _gradient_rollout, _legrad):
        try:
            values[formula.__name__] = list(formula(found))
        except NotApplicable as reason:
            values[formula.__name__] = str(reason)
    return values


def _maps(
    batch: Batch, formula: Callable[[Attention], Iterator[Tensor]], depth: int | None
) -> Tensor:
    values = batch.attention(_every_formula)[formula.__name__]
    if isinstance(values, str):
        raise NotApplicable(values)
    if depth is not None and depth > len(values):
        raise OptionError("depth", f"it is {depth}, but the model has {len(values)} layers.")
    return batch.over_tokens(values[:depth][-1])
