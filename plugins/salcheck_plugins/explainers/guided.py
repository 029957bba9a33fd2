from torch import Tensor

from salcheck import Batch, explainer
from salcheck_plugins.explainers.activations import quietly, with_guided_rule
from salcheck_plugins.explainers.cams import gradcam


@explainer(rows_cycle=True)
def guided_backprop(batch: Batch) -> Tensor:
    """Captum's Guided Backprop: only positive gradients pass back through a ReLU."""
    from captum.attr import GuidedBackprop

    def compute() -> Tensor:
        with quietly():
            method = GuidedBackprop(with_guided_rule(batch))
            attributions: Tensor = method.attribute(batch.inputs.clone(), batch.targets)
        return attributions.detach()

    return batch.shared("guided_backprop", compute)


@explainer(rows_cycle=True)
def guided_gradcam(batch: Batch, *, layer: str | None = None) -> Tensor:
    """Guided Backprop times Grad-CAM."""
    return gradcam(batch, layer=layer) * guided_backprop(batch)
