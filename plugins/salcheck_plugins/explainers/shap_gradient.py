import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from salcheck import Batch, NumberOrArray, explainer
from salcheck_plugins.explainers.gradient import target_gradient
from salcheck_plugins.explainers.references import background_for
from salcheck_plugins.explainers.shap_draws import shap_draws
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
    draws = [shap_draws(seed, len(references), samples) for seed in batch.seeds]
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
