"""The gradient CAMs by torchcam."""

from contextlib import ExitStack

from torch import nn
from torchcam import methods


class HiResCAM(methods.LayerCAM):
    """torchcam has none."""

    def _get_weights(self, class_idx, scores, **options):
        self._backprop(scores, class_idx, **options)
        return self.hook_g


class GradCAMpp(methods.GradCAMpp):
    """The paper's weights. torchcam 0.5 leaves out the division, and pytorch-grad-cam adds 1e-6."""

    def _get_weights(self, class_idx, scores, **options):
        self._backprop(scores, class_idx, **options)
        (a,), (g,) = self.hook_a, self.hook_g
        alpha = g**2 / (2 * g**2 + a.sum((2, 3), keepdim=True) * g**3)
        return [(alpha * g).where(g > 0, 0).sum((2, 3))]


CAMS = {
    "gradcam": methods.GradCAM,
    "gradcam_pp": GradCAMpp,
    "hirescam": HiResCAM,
    "layercam": methods.LayerCAM,
    "xgradcam": methods.XGradCAM,
}


def cams(specs, model, inputs, targets):
    """Several of torchcam's maps from one forward pass."""
    with ExitStack() as stack:
        hooked = {s["name"]: stack.enter_context(CAMS[s["name"]](model, s["layer"])) for s in specs}
        scores, maps = model(inputs), {}
        for name, method in hooked.items():
            (coarse,) = method(targets.tolist(), scores, normalized=False, retain_graph=True)
            enlarged = nn.functional.interpolate(coarse[:, None], inputs.shape[2:], mode="bilinear")
            maps[name] = enlarged[:, 0].cpu().numpy()
    return maps
