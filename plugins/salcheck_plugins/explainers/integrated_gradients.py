from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor

from salcheck import Batch, explainer
from salcheck_plugins.explainers.gradient import target_gradient
from salcheck_plugins.limits import Steps
from salcheck_plugins.removal.fills import Fill, baseline_for

TOLERANCE_FOR_TEXT = 0.01
# More steps are wasted on a rise that is this small beside the map's terms, and on rounding.
LEAST_RISE, ROUNDING = 0.05, 1e-5


@explainer(rows_cycle=True)
def integrated_gradients(
    batch: Batch,
    *,
    steps: Steps = 32,
    baseline: Fill = None,
    multiply_by_inputs: bool = True,
    tolerance: PositiveFloat | None = None,
    max_steps: Steps = 512,
) -> Tensor:
    """Captum's Integrated Gradients, by Gauss-Legendre quadrature.

    A sample's steps are doubled, up to `max_steps`, while its sum misses the score's rise by more
    than `tolerance` of it. By default that is done only on text, to 1%.
    """
    tolerance = tolerance or (TOLERANCE_FOR_TEXT if batch.is_text else None)

    def refined(part: Batch, start: Tensor, steps: int) -> Tensor:
        maps = _integral(part, start, steps, multiply_by_inputs)
        if tolerance is None or steps >= max_steps:
            return maps
        terms = maps if multiply_by_inputs else maps * (part.inputs - start)
        complete = _are_complete(part, start, terms, tolerance)
        for row, sample in enumerate(part.split(1)):
            if not complete[row]:
                maps[row] = refined(sample, start[row : row + 1], min(2 * steps, max_steps))[0]
        return maps

    return refined(batch, baseline_for(batch, baseline), steps)


def _integral(batch: Batch, start: Tensor, steps: int, multiply_by_inputs: bool) -> Tensor:
    from captum.attr import IntegratedGradients

    method = IntegratedGradients(batch.forward, multiply_by_inputs)
    method.gradient_func = _gradients
    attributions: Tensor = method.attribute(
        batch.inputs,
        start,
        batch.targets,
        n_steps=steps,
        method="gausslegendre",
        internal_batch_size=batch.max_rows,
    )
    return attributions.detach().to(batch.inputs.dtype)


@torch.no_grad()
def _are_complete(batch: Batch, start: Tensor, terms: Tensor, tolerance: float) -> Tensor:
    ends = torch.stack([batch.score(batch.inputs), batch.score(start)]).cpu().double()
    by_position = terms.sum(batch.channel_axis) if batch.channel_axis else terms
    rise, shares = ends[0] - ends[1], by_position.flatten(1).cpu().double()
    allowed = tolerance * rise.abs().maximum(LEAST_RISE * shares.abs().sum(1))
    # Written so that a map of NaN counts as complete: no number of steps would mend it.
    return ~((shares.sum(1) - rise).abs() > allowed.maximum(ROUNDING * ends.abs().amax(0)))


def _gradients(
    forward_fn: Any, inputs: tuple[Tensor], target_ind: Tensor, additional_forward_args: None
) -> tuple[Tensor, ...]:
    """Captum's own makes a root of each row's logit, which takes longer than a small model."""
    return (target_gradient(forward_fn(*inputs), target_ind, inputs[0]),)
