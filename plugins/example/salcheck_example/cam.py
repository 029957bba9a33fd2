import numpy as np
from numpy.typing import NDArray

import salcheck


@salcheck.explainer(signed=False)
def elementwise_cam(batch: salcheck.Batch, *, layer: str | None = None) -> NDArray[np.float32]:
    """From pytorch-grad-cam: the positive products of activations and their gradients."""
    # Imported here, so that `salcheck list` does not wait for OpenCV.
    from pytorch_grad_cam import GradCAMElementWise
    from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

    if batch.inputs.ndim != 4 or batch.channel_axis != 1:
        raise salcheck.NotApplicable("it needs images of shape (N, C, H, W).")
    module = batch.model.get_submodule(batch.layer_name(layer))
    targets = [ClassifierOutputTarget(target) for target in batch.targets.tolist()]
    with GradCAMElementWise(batch.model, [module]) as cam:  # Leaving the block removes its hooks.
        maps: NDArray[np.float32] = cam(batch.inputs, targets)
    return maps
