from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from salcheck import Batch, InnerExplainer, explainer
from salcheck_plugins.doubles import in_double
from salcheck_plugins.limits import Draws
from salcheck_plugins.ranges import range_of


@explainer(rows_cycle=True)
def smoothgrad(
    batch: Batch,
    *,
    explainer: InnerExplainer = "gradient",
    samples: Draws = 25,
    noise: NonNegativeFloat = 0.15,
) -> Tensor:
    """SmoothGrad: the mean of an explainer's maps at noisy copies of the input."""
    return _moments(batch, explainer, samples, noise)[0]


@explainer(signed=False, rows_cycle=True)
def vargrad(
    batch: Batch,
    *,
    explainer: InnerExplainer = "gradient",
    samples: Annotated[Draws, Field(ge=2)] = 25,
    noise: NonNegativeFloat = 0.15,
) -> Tensor:
    """VarGrad: the variance of an explainer's maps at noisy copies of the input."""
    return _moments(batch, explainer, samples, noise)[1]


def _moments(
    batch: Batch, inner: InnerExplainer, samples: int, noise: float
) -> tuple[Tensor, Tensor]:
    def compute() -> tuple[Tensor, Tensor]:
        inputs, spread = batch.inputs, noise * range_of(batch)
        # In double precision: squares of a randomized model's gradients can underflow.
        draws = (
            in_double(batch.at(inputs.addcmul(spread, batch.noise(draw))).explain(inner))
            for draw in range(samples)
        )
        mean = next(draws)
        squares = torch.zeros_like(mean)
        for count, maps in enumerate(draws, 2):
            step = maps.sub_(mean)
            mean.add_(step, alpha=1 / count)
            squares.addcmul_(step, step, value=1 - 1 / count)
        return mean.to(inputs.dtype), _narrowed(squares / samples, inputs.dtype)

    return batch.shared(("smoothing", inner.identity, samples, noise), compute)


def _narrowed(values: Tensor, dtype: torch.dtype) -> Tensor:
    """In `dtype`, unless a map is too faint for it."""
    peaks = values.flatten(1).amax(1)
    return values if ((peaks > 0) & (peaks < 1e-25)).any() else values.to(dtype)
