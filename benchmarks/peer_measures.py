"""The workload `measures` by Quantus."""

from functools import partial

import numpy as np
import quantus
import torch
from torch.nn import functional as F


def explain(name, model, inputs, targets, **_):
    """Magnitude maps, batched. A CAM's backward pass stops at its layer."""
    device = next(model.parameters()).device
    inputs, targets = (torch.as_tensor(each, device=device) for each in (inputs, targets))
    if name in ("gradient", "input_x_gradient"):
        gradient = _gradient(model, inputs, targets)
        maps = gradient if name == "gradient" else gradient * inputs
        return maps.abs().sum(1, keepdim=True).cpu().numpy()
    with torch.no_grad():
        activation = model.forward_features(inputs)
    weights = _gradient(model.forward_head, activation, targets)
    if name == "gradcam":
        weights = weights.mean((2, 3), keepdim=True)
    elif name == "gradcam_pp":
        alpha = 1 / (2 + activation.sum((2, 3), keepdim=True) * weights.relu())
        weights = (alpha * weights.relu()).sum((2, 3), keepdim=True)
    elif name == "layercam":
        weights = weights.relu()
    coarse = (weights * activation).sum(1, keepdim=True).relu()
    return F.interpolate(coarse, inputs.shape[2:], mode="bilinear").cpu().numpy()


def _gradient(function, values, targets):
    values = values.detach().requires_grad_()
    return torch.autograd.grad(function(values).gather(1, targets[:, None]).sum(), values)[0]


class PixelFlipping(quantus.PixelFlipping):
    def custom_preprocess(self, **_):
        """It wants a step that divides one channel, and an eighth of three channels does not."""


def with_quantus(workload):
    """Each map is made once, and the intact probability once for all curves."""
    model, inputs, targets = workload.model, workload.inputs, workload.targets
    steps, draws, device = workload.steps, workload.draws, str(workload.device)
    data = model, inputs.cpu().numpy(), targets.cpu().numpy()
    plain = {"normalise": False, "disable_warnings": True}
    size, radius = inputs[0].numel(), workload.noise * float(np.ptp(data[1], (1, 2, 3)).mean())
    flipping = PixelFlipping(size // steps, perturb_baseline=0.0, **plain)
    metrics = {
        "subset_correlation": quantus.FaithfulnessCorrelation(
            nr_runs=workload.subsets,
            subset_size=round(workload.fraction * size),
            perturb_baseline=0.0,
            return_aggregate=False,
            **plain,
        ),
        "mean": quantus.AvgSensitivity(nr_samples=draws, lower_bound=radius, **plain),
        "max": quantus.MaxSensitivity(nr_samples=draws, lower_bound=radius, **plain),
        "gini": quantus.Sparseness(disable_warnings=True),
    }
    with torch.no_grad():
        intact = model(inputs).softmax(1).gather(1, targets[:, None]).cpu().numpy()
    values = {}
    for name in (spec["name"] for spec in workload.explainers):
        maps = explain(name, *data)
        # Taking out the lowest values first passes through the inputs of insertion.
        for curve, ranked in (("deletion", maps), ("insertion", maps.max() - maps)):
            heights = np.hstack([intact, flipping(*data, ranked, device=device)])
            values[name, curve] = np.trapezoid(heights, dx=1 / steps)
        for label, metric in metrics.items():
            found = metric(*data, maps.copy(), explain_func=partial(explain, name), device=device)
            values[name, label] = np.array(found)
    return values
