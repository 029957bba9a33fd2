from functools import lru_cache

import numpy as np
import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from salcheck import Batch, NumberOrArray, explainer
from salcheck_plugins.explainers.gradient import target_gradient
from salcheck_plugins.explainers.references import background_for
from salcheck_plugins.limits import Draws


@explainer(rows_cycle=True)
def shap_gradient(
    batch: Batch,
    *,
    samples: Draws = 32,
    background: NumberOrArray = 32,
    local_smoothing: NonNegativeFloat = 0.0,
) -> Tensor:
    """SHAP's GradientExplainer: expected gradients over a background set."""
    references, inputs = background_for(batch, background), batch.inputs
    draws = [_draws(seed, len(references), samples) for seed in batch.seeds]
    picks, fractions = (torch.stack(each, 1).to(inputs.device) for each in zip(*draws, strict=True))
    generators = [torch.Generator().manual_seed(seed) for seed in batch.seeds if local_smoothing]
    total = torch.zeros_like(inputs)
    for some in torch.arange(samples).split(max(1, batch.max_rows // len(batch))):
        starts, ends = references[picks[some]], inputs
        if local_smoothing:
            noise = [torch.randn(inputs.shape[1:], generator=g) for _ in some for g in generators]
            ends = inputs + local_smoothing * torch.stack(noise).view_as(starts).to(inputs)
        share = fractions[some].view(len(some), len(batch), *[1] * (inputs.ndim - 1)).to(inputs)
        points = (share * ends + (1 - share) * starts).flatten(0, 1).requires_grad_()
        gradients = target_gradient(batch.forward(points), batch.targets, points)
        total += (gradients.view_as(starts) * (ends - starts)).sum(0)
    return total / samples


@lru_cache(maxsize=1 << 14)
def _draws(seed: int, references: int, samples: int) -> tuple[Tensor, Tensor]:
    """Which background sample SHAP takes for each draw, and how far it goes from there.

    They depend on the seed alone, so SHAP is asked once for all models. It explains the point
    (1, 0, 0) against the background (0, 1, 0), (0, 1, 1), (0, 1, 2) and so on, so that its draws
    can be read off the points that it visits.
    """
    from shap import GradientExplainer

    watcher, codes = _Watcher(), torch.tensor([[0.0, 1, k] for k in range(references)])
    method = GradientExplainer(watcher, codes, batch_size=samples)
    state = np.random.get_state()  # SHAP seeds it, and only the first call comes this far.
    method.shap_values(torch.tensor([[1.0, 0, 0]]), samples, rseed=seed)
    np.random.set_state(state)
    fractions, rests, picks = watcher.points.T
    return (picks / rests).round().long(), fractions


class _Watcher(nn.Module):
    """A model that keeps the points at which it was last called."""

    def forward(self, points: Tensor) -> Tensor:
        self.points = points.detach()
        return points.sum(1, keepdim=True)
