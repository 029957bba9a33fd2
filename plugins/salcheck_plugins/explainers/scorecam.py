import torch
from torch import Tensor

from salcheck import Batch, explainer
from salcheck_plugins.explainers.cams import cam, feature_maps, positions, ratio
from salcheck_plugins.removal.fills import like_inputs


@explainer(signed=False, rows_cycle=True)
def scorecam(batch: Batch, *, layer: str | None = None) -> Tensor:
    """Score-CAM: a layer's channels, weighted by the score of the input that each lets through."""
    activation, _ = feature_maps(batch, layer)
    # A channel has one mask and one weight for all the frames of a sample.
    channels = activation.unflatten(0, (len(batch), -1)).movedim(2, 1)
    low, high = (end(positions(channels), keepdim=True) for end in (channels.amin, channels.amax))
    masks = ratio(channels - low, high - low).movedim(1, 2).flatten(0, 1)
    inputs, valid = batch.inputs, like_inputs(batch, batch.valid)

    def scores(some: Tensor) -> Tensor:
        masked = [inputs * batch.resize(mask).where(valid, 1) for mask in some.split(1, 1)]
        return batch.score(torch.cat(masked)).view(-1, len(batch))

    with torch.no_grad():
        at_once = max(1, batch.max_rows // len(batch))
        weights = torch.cat([scores(some) for some in masks.split(at_once, 1)]).T.softmax(1)
    weights = weights.repeat_interleave(len(activation) // len(batch), 0)
    return cam(batch, weights.view(*weights.shape, *[1] * (activation.ndim - 2)), activation)
