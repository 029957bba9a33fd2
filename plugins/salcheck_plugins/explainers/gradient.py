import torch
from torch import Tensor

from salcheck import Batch, explainer


@explainer(rows_cycle=True)
def gradient(batch: Batch) -> Tensor:
    """The gradient of the score at the input."""
    return batch.gradient()


@explainer(rows_cycle=True)
def input_x_gradient(batch: Batch) -> Tensor:
    """The input times its gradient."""
    return batch.inputs * batch.gradient()


def target_gradient(logits: Tensor, targets: Tensor, points: Tensor) -> Tensor:
    """The gradient of each row's target logit. The rows cycle through the targets."""
    chosen = targets.repeat(len(logits) // targets.numel())[:, None]
    return torch.autograd.grad(logits.gather(1, chosen).sum(), points)[0]
