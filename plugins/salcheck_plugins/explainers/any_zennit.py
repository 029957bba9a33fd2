from inspect import signature
from typing import Any, Literal

import torch
from torch import Tensor

from salcheck import Batch, OptionError, explainer
from salcheck_plugins.extras import require

Composite = Literal[
    "epsilon_plus_flat",
    "epsilon_plus",
    "epsilon_gamma_box",
    "epsilon_alpha2_beta1",
    "epsilon_alpha2_beta1_flat",
    "excitation_backprop",
]


@explainer(rows_cycle=True)
def zennit(
    batch: Batch,
    *,
    composite: Composite = "epsilon_plus_flat",
    arguments: dict[str, Any] | None = None,
) -> Tensor:
    """Layer-wise relevance propagation by a composite of zennit, which gets the `arguments`."""
    require("zennit", "zennit")
    from zennit.composites import COMPOSITES

    from salcheck_plugins.explainers.zennit_rules import Rules

    kind = COMPOSITES[composite]
    accepted = signature(kind).parameters
    given = {name: _stabilized for name in ("epsilon", "stabilizer") if name in accepted}
    given |= arguments or {}
    try:
        signature(kind).bind(**given)
    except TypeError as error:
        raise OptionError("arguments", f"{composite}: {error}.") from None
    if "canonizers" in given:
        raise OptionError("arguments", "leave out 'canonizers': the model is canonized for you.")
    model, inputs = batch.model.requires_grad_(False), batch.inputs.detach().requires_grad_()
    targets = batch.targets[:, None]
    with Rules(kind(**given)) as rules:
        scores = model(inputs.clone()).gather(1, targets)
    # Excitation Backprop hands down a probability of 1. The others hand down the score.
    start = torch.ones_like(scores) if composite == "excitation_backprop" else scores.detach()
    try:
        return torch.autograd.grad(scores, inputs, start)[0]
    finally:
        rules.handles.remove()


def _stabilized(divisor: Tensor) -> Tensor:
    """zennit adds a fixed 1e-6, which can swamp the values of a randomized model."""
    size = divisor.abs().reshape(len(divisor), -1).mean(1).view(-1, *[1] * (divisor.ndim - 1))
    return divisor + (1e-6 * size).where(size > 0, 1).copysign(divisor)
