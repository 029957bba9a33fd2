from typing import Any

from torch import Tensor

from salcheck import Batch, explainer
from salcheck_plugins.explainers.gradient import target_gradient
from salcheck_plugins.limits import Steps
from salcheck_plugins.removal.fills import Fill, baseline_for


@explainer(rows_cycle=True)
def integrated_gradients(
    batch: Batch,
    *,
    steps: Steps = 32,
    baseline: Fill = None,
    multiply_by_inputs: bool = True,
) -> Tensor:
    """Captum's Integrated Gradients, by Gauss-Legendre quadrature."""
    from captum.attr import IntegratedGradients

    method = IntegratedGradients(batch.forward, multiply_by_inputs)
    method.gradient_func = _gradients
    attributions: Tensor = method.attribute(
        batch.inputs,
        baseline_for(batch, baseline),
        batch.targets,
        n_steps=steps,
        method="gausslegendre",
        internal_batch_size=batch.max_rows,
    )
    return attributions.to(batch.inputs.dtype)


def _gradients(
    forward_fn: Any, inputs: tuple[Tensor], target_ind: Tensor, additional_forward_args: None
) -> tuple[Tensor, ...]:
    """Captum's own makes a root of each row's logit, which takes longer than a small model."""
    return (target_gradient(forward_fn(*inputs), target_ind, inputs[0]),)
