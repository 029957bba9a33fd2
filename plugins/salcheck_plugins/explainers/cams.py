"""Class activation maps. All of them read one pass through `batch.layer()`."""

import torch
from torch import Tensor

from salcheck import Batch, NotApplicable, explainer


@explainer(signed=False, rows_cycle=True)
def gradcam(batch: Batch, *, layer: str | None = None) -> Tensor:
    """Grad-CAM: a layer's channels, weighted by their mean gradient."""
    activation, gradient = feature_maps(batch, layer)
    return cam(batch, gradient.mean(positions(gradient), keepdim=True), activation)


@explainer(signed=False, rows_cycle=True)
def gradcam_pp(batch: Batch, *, layer: str | None = None) -> Tensor:
    """Grad-CAM++: a layer's channels, weighted by their positive gradients."""
    activation, gradient = feature_maps(batch, layer)
    rising = gradient.relu()
    # The paper's G² / (2G² + ΣA·G³), with G² cancelled so that it needs no epsilon.
    alpha = 1 / (2 + total(activation) * rising)
    return cam(batch, total(alpha * rising), activation)


@explainer(signed=False, rows_cycle=True)
def hirescam(batch: Batch, *, layer: str | None = None) -> Tensor:
    """HiResCAM: a layer's activations times their gradients."""
    activation, gradient = feature_maps(batch, layer)
    return cam(batch, gradient, activation)


@explainer(signed=False, rows_cycle=True)
def layercam(batch: Batch, *, layer: str | None = None) -> Tensor:
    """LayerCAM: a layer's activations times their positive gradients."""
    activation, gradient = feature_maps(batch, layer)
    return cam(batch, gradient.relu(), activation)


@explainer(signed=False, rows_cycle=True)
def xgradcam(batch: Batch, *, layer: str | None = None) -> Tensor:
    """XGrad-CAM: a layer's channels, weighted by their gradient where they are active."""
    activation, gradient = feature_maps(batch, layer)
    return cam(batch, ratio(total(gradient * activation), total(activation)), activation)


@explainer(signed=False, rows_cycle=True, ignores_target=True)
def eigencam(batch: Batch, *, layer: str | None = None) -> Tensor:
    """Eigen-CAM: the first principal component of a layer's activations."""
    activation, _ = feature_maps(batch, layer)
    centred = activation - activation.mean(positions(activation), keepdim=True)
    # Scaled to at most 1, so that powers neither overflow nor vanish.
    scaled = ratio(centred.flatten(2), centred.flatten(2).abs().amax((1, 2), keepdim=True))
    direction = _first_direction(scaled.nan_to_num())
    # Its sign is arbitrary. The few positions that stand out get the positive one.
    skew = (direction.mT @ scaled).pow(3).sum(2, keepdim=True)
    weights = direction.where(skew >= 0, -direction)
    return cam(batch, weights.view_as(total(centred)), centred)


def feature_maps(batch: Batch, layer: str | None) -> tuple[Tensor, Tensor]:
    activation, gradient = batch.layer(layer)
    if activation.ndim < 3:
        raise NotApplicable(f"the layer {layer!r} has no positions to lay over the input.")
    return activation, gradient


def cam(batch: Batch, weights: Tensor, activation: Tensor) -> Tensor:
    return batch.resize((weights * activation).sum(1, keepdim=True).relu())


def positions(values: Tensor) -> tuple[int, ...]:
    return tuple(range(2, values.ndim))


def total(values: Tensor) -> Tensor:
    return values.sum(positions(values), keepdim=True)


def ratio(above: Tensor, below: Tensor) -> Tensor:
    """0 where `below` is 0. An epsilon would swamp the small values of a randomized model."""
    return (above / below).where(below != 0, 0)


def _first_direction(values: Tensor) -> Tensor:
    """The first left singular vector of each matrix, from the smaller of its Gram matrices."""
    if values.shape[1] <= values.shape[2]:
        # On the CPU: Apple's GPUs have no solver, and others are slow on many small matrices.
        first: Tensor = torch.linalg.eigh((values @ values.mT).cpu()).eigenvectors[..., -1:]
        return first.to(values)
    first = values @ _first_direction(values.mT)
    return ratio(first, first.norm(dim=1, keepdim=True))
