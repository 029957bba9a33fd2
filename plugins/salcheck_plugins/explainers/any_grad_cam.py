from collections import Counter
from contextlib import ExitStack, redirect_stderr
from difflib import get_close_matches
from io import StringIO
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map

from salcheck import Batch, NotApplicable, OptionError, explainer
from salcheck_plugins.explainers.cams import feature_maps
from salcheck_plugins.extras import require

_UNSUITED = {
    "ScoreCAM": "it holds a masked input for every channel at once; use scorecam",
    "FinerCAM": "it needs rival classes, and for one target it is GradCAM",
    "RefineCAM": "it reads several layers",
    "SESS": "it runs the model on crops of other sizes",
}
_NEVER_REARRANGE = ("AblationCAM", "ShapleyCAM")


@explainer(signed=False)
def pytorch_grad_cam(batch: Batch, *, method: str, layer: str | None = None) -> Tensor:
    """A CAM class of pytorch-grad-cam by name."""
    require("pytorch_grad_cam", "grad-cam")
    import pytorch_grad_cam as library

    kind = _find(library, method)
    if kind is library.FullGrad:
        if layer is not None:
            raise OptionError("layer", "FullGrad reads every layer, so name none.")
        _check_biases(batch)
        return _maps(library, kind(batch.model.requires_grad_(False), []), batch)
    name = batch.layer_name(layer)
    shapes = []

    def as_pictures(values: Tensor) -> Tensor:
        arranged = batch.arrange(values.to(batch.inputs.dtype), name, "output")
        shapes.append(arranged[:, :1].shape)
        if kind.__name__ in _NEVER_REARRANGE:
            fits = values.ndim == batch.inputs.ndim == 4 and arranged.shape == values.shape
            if not (fits and arranged.allclose(values.to(arranged), 0, 0, equal_nan=True)):
                raise NotApplicable(
                    f"{kind.__name__} needs pictures, and a layer [N, C, H, W] in their order."
                )
        return arranged.unsqueeze(2) if arranged.ndim == 3 else arranged

    model = _Tapped(batch.model, name)
    options = {}
    if kind is library.AblationCAM:  # Its default layer is one object for the whole process.
        options = {"ablation_layer": library.AblationLayer(), "batch_size": batch.max_rows}
    cam = kind(model, [model.tap], as_pictures, **options)
    # It would stretch maps over the input's last axes, wherever the layer's positions lie.
    cam.get_target_width_height = lambda _: None
    if cam.uses_gradients:
        feature_maps(batch, layer)  # Skips a layer that no gradient reaches.
    # Only second derivatives need the weights in the graph, and attention that is not fused.
    model.requires_grad_(not cam.detach)
    with ExitStack() if cam.detach else sdpa_kernel(SDPBackend.MATH):
        coarse = _maps(library, cam, batch).view(shapes[0])
    return torch.from_numpy(
        library.utils.image.scale_cam_image(batch.resize(coarse.to(batch.inputs)).cpu().numpy())
    )


class _Tapped(nn.Module):
    """A model whose layer goes through `tap`, which the library may hook or replace."""

    def __init__(self, model: nn.Module, layer: str) -> None:
        super().__init__()
        self.tap, self.model, self.layer = nn.Identity(), model, layer

    def forward(self, inputs: Tensor) -> Any:
        with self.model.get_submodule(self.layer).register_forward_hook(self._divert):
            return self.model(inputs.clone())

    def _divert(self, module: nn.Module, args: Any, output: Any) -> Any:
        first = next(leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
        values = first if first.requires_grad else first.detach().requires_grad_()
        # Copies, as the library keeps the values and the model may go on to edit them in place.
        passed = self.tap(values.clone()).clone()
        return tree_map(lambda leaf: passed if leaf is first else leaf, output)


def _maps(library: Any, cam: Any, batch: Batch) -> Tensor:
    targets = map(library.utils.model_targets.ClassifierOutputTarget, batch.targets.tolist())
    # Its own `with` would swallow an IndexError. Some methods draw progress bars.
    try:
        with redirect_stderr(StringIO()):
            return torch.from_numpy(cam(batch.inputs, list(targets)))[:, None]
    finally:
        cam.activations_and_grads.gradients.clear()  # Its release fails on one that is a view.
        cam.activations_and_grads.release()


def _find(library: Any, method: str) -> Any:
    def plain(name: str) -> str:
        return name.lower().replace("_", "").replace("-", "")

    names = {
        plain(name): name
        for name, value in vars(library).items()
        if isinstance(value, type) and issubclass(value, library.base_cam.BaseCAM)
    } | {plain(name): name for name in _UNSUITED}
    if (name := names.get(plain(method))) is None:
        close = get_close_matches(plain(method), names, 1)
        hint = f" Did you mean {names[close[0]]!r}?" if close else ""
        raise OptionError("method", f"pytorch-grad-cam has no CAM class {method!r}.{hint}")
    if name in _UNSUITED:
        raise OptionError("method", f"{name} is not offered: {_UNSUITED[name]}.")
    return getattr(library, name)


def _check_biases(batch: Batch) -> None:
    """FullGrad sums the maps of all biases, but sees only those of two kinds of module."""
    if batch.inputs.ndim != 4 or batch.channel_axis != 1:
        raise NotApplicable("FullGrad needs pictures shaped [N, C, H, W].")
    biased = [m for m in batch.model.modules() if isinstance(getattr(m, "bias", None), Tensor)]
    maps = Counter[nn.Module]()

    def count(module: nn.Module, args: Any, output: Any) -> None:
        maps[module] += isinstance(output, Tensor) and output.ndim > 2

    with ExitStack() as stack, torch.no_grad():
        for module in biased:
            stack.enter_context(module.register_forward_hook(count))
        batch.model(batch.inputs.clone())
    for module in biased:
        if maps[module] != (type(module) in (nn.Conv2d, nn.BatchNorm2d)):
            raise NotApplicable(
                "FullGrad reads the biases of Conv2d and BatchNorm2d modules that run once, and"
                f" the model has a {type(module).__name__} with {maps[module]} calls."
            )
