from collections.abc import Iterator
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from salcheck import Batch, NotApplicable, NumberOrArray, explainer
from salcheck_plugins.doubles import in_double
from salcheck_plugins.explainers.gradient import target_gradient
from salcheck_plugins.explainers.references import background_for
from salcheck_plugins.limits import Draws


@explainer(rows_cycle=True)
def expected_gradients(
    batch: Batch,
    *,
    samples: Annotated[Draws, Field(ge=2)] = 64,
    background: NumberOrArray = 32,
    local_smoothing: NonNegativeFloat = 0.0,
    layer: str | None = None,
    statistic: Literal["mean", "standard_error", "standard_error_of_sum"] = "mean",
) -> Tensor:
    """Expected gradients, batched: at the input or at a layer's input, or their standard error."""
    references = background_for(batch, background)
    total = squares = torch.zeros((), dtype=torch.float64)
    for ends, starts, fractions in _draws(batch, references, samples, local_smoothing):
        if layer is None:
            points = torch.lerp(starts, ends, _column(fractions, ends)).requires_grad_()
            terms = ends.sub_(starts).mul_(
                target_gradient(batch.forward(points), batch.targets, points)
            )
        else:
            terms = _at_layer(batch, batch.layer_name(layer), ends, starts, fractions)
        if statistic == "standard_error_of_sum":
            terms = _column(terms.flatten(1).sum(1), terms).expand_as(terms)
        for term in terms.split(len(batch)):
            total = in_double(term).add_(total)
            if statistic != "mean":
                squares = in_double(term).square_().add_(squares)
    mean = total / samples
    if statistic == "mean":
        return mean.to(batch.inputs.dtype)
    return ((squares / samples - mean**2).relu() / (samples - 1)).sqrt().to(batch.inputs.dtype)


def _draws(
    batch: Batch, references: Tensor, samples: int, smoothing: float
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Inputs, background samples and fractions of the way, as many draws at once as fit."""
    uniform = batch.uniform(2 * samples).T
    picks = (uniform[:samples] * len(references)).long()
    fractions = uniform[samples:].to(batch.inputs)
    for draws in torch.arange(samples).split(max(1, batch.max_rows // len(batch))):
        ends = [
            batch.inputs + smoothing * batch.noise(draw) if smoothing else batch.inputs
            for draw in draws.tolist()
        ]
        yield torch.cat(ends), references[picks[draws].flatten()], fractions[draws].flatten()


def _at_layer(batch: Batch, layer: str, ends: Tensor, starts: Tensor, fractions: Tensor) -> Tensor:
    """The path runs between the two inputs of the layer. Its terms are laid over the input."""
    seen: list[Tensor] = []

    def enter(module: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if len(seen) < 2:
            seen.append(args[0].clone())
            return args
        if len(args[0]) != len(fractions):
            raise NotApplicable(f"the input of {layer!r} does not have the samples first.")
        seen.append(torch.lerp(seen[0], seen[1], _column(fractions, seen[0])).requires_grad_())
        return seen[2].clone(), *args[1:]

    with batch.model.get_submodule(layer).register_forward_pre_hook(enter):
        with torch.no_grad():
            batch.model(starts.clone())
            batch.model(ends.clone())
        logits = batch.model(ends.clone())
    start, end, points = seen
    terms = (end - start) * target_gradient(logits, batch.targets, points)
    coarse = batch.arrange(terms, layer, "input").sum(1, keepdim=True)
    fine = batch.resize(coarse)
    return fine * (coarse[0].numel() / fine[0].numel())


def _column(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (like.ndim - 1))
