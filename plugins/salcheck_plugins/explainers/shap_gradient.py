from collections.abc import Callable

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from salcheck import Batch, NumberOrArray, explainer
from salcheck_plugins.explainers.gradient import target_gradient
from salcheck_plugins.explainers.references import background_for
from salcheck_plugins.limits import Draws

MOST_NESTED_CALLS = 16


@explainer(rows_cycle=True)
def shap_gradient(
    batch: Batch,
    *,
    samples: Draws = 32,
    background: NumberOrArray = 32,
    local_smoothing: NonNegativeFloat = 0.0,
) -> Tensor:
    """SHAP's GradientExplainer: expected gradients over a background set."""
    from shap import GradientExplainer

    model = _SharedPass()
    method = GradientExplainer(
        model, background_for(batch, background).float(), batch_size=samples,
        local_smoothing=local_smoothing,
    )  # fmt: skip

    def explain(sample: Tensor, seed: int) -> Tensor:
        if local_smoothing:
            torch.manual_seed(seed)
        return torch.from_numpy(method.shap_values(sample[None].float(), samples, rseed=seed))

    groups = batch.split(min(MOST_NESTED_CALLS, batch.max_rows // samples))
    values = [value for group in groups for value in model.serve(group, explain)]
    return torch.cat(values)[..., 0].to(batch.inputs)


class _SharedPass(nn.Module):
    """The model that SHAP is handed: one output, with the gradient of the target's logit.

    SHAP gets one sample a call, since its draws depend on a sample's place in the batch. So that
    several calls share a pass, each starts the next one before it is answered.
    """

    _gradient_at: Callable[[Tensor], Tensor] = torch.zeros_like  # For SHAP's constructor.

    def forward(self, points: Tensor) -> Tensor:
        return (points * self._gradient_at(points.detach())).sum().view(1, 1)

    def serve(self, group: Batch, explain: Callable[[Tensor, int], Tensor]) -> list[Tensor]:
        calls = zip(group.inputs, group.seeds, strict=True)
        asked: list[Tensor] = []
        answers: list[Tensor] = []
        values: list[Tensor] = []

        def gradient_at(points: Tensor) -> Tensor:
            asked.append(points)
            if call := next(calls, None):
                values.insert(0, explain(*call))
            else:
                answers.extend(_gradients(group, torch.stack(asked, 1)).unbind(1))
            return answers.pop()

        self._gradient_at = gradient_at
        try:
            first = explain(*next(calls))
        finally:
            del self._gradient_at  # A cycle, which would keep the variant's weights alive.
        return [first, *values]


def _gradients(batch: Batch, points: Tensor) -> Tensor:
    """At points `[draws, N, ...]`."""
    parts = [part.requires_grad_() for part in points.flatten(0, 1).split(batch.max_rows)]
    found = [target_gradient(batch.forward(part), batch.targets, part) for part in parts]
    return torch.cat(found).view_as(points)
