import torch
from torch import Tensor

from salcheck import Batch, explainer
from salcheck_plugins.explainers.activations import quietly, with_deeplift_rules
from salcheck_plugins.removal.fills import Fill, baseline_for


@explainer(rows_cycle=True)
def deeplift(batch: Batch, *, baseline: Fill = None) -> Tensor:
    """Captum's DeepLift with the rescale rule."""
    from captum.attr import DeepLift

    parts = []
    for part in batch.split(batch.max_rows // 2):  # Each sample goes in beside its baseline.
        with quietly():
            method = DeepLift(with_deeplift_rules(part))
            parts.append(method.attribute(part.inputs, baseline_for(part, baseline), part.targets))
    return torch.cat(parts)
