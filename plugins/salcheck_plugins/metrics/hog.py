import numpy as np
import torch
from torch import Tensor

from salcheck import NotApplicable, metric
from salcheck_plugins.metrics.correlation import Pearson
from salcheck_plugins.metrics.ssim import normalized

LEAST_SIDE = 6


@metric(neighbours=True)
class HOG(Pearson):
    """Pearson correlation of scikit-image's histograms of oriented gradients."""

    def prepare(self, maps: Tensor) -> Tensor:
        from skimage.feature import hog

        if maps.ndim != 3 or min(maps.shape[1:]) < LEAST_SIDE:
            raise NotApplicable(
                f"it needs 2-D maps of {LEAST_SIDE} or more each way, not {tuple(maps.shape[1:])}."
            )
        # Between 7 and 14 cells a side, which makes 16 pixels at 224.
        cell = [max(2, min(side // 7, 16), side // 14) for side in maps.shape[1:]]
        # HOG's block normalization has a fixed epsilon, so the scale must be fixed too.
        pictures = normalized(maps).cpu().numpy()
        features = np.stack([hog(picture, pixels_per_cell=cell) for picture in pictures])
        return super().prepare(torch.from_numpy(features))
