"""salcheck's measures against Quantus's, on the same work and in one process.

python benchmarks/measures.py [--rounds N] [--photos N] [--subsets N] [--draws N]
"""

import argparse
import statistics
import warnings
from functools import partial

import numpy as np
import quantus
import torch
from torch.nn import functional as F

import salcheck
from memory import measured
from workloads import resnet_and_photos

STEPS, FRACTION, NOISE = 8, 0.2, 0.02
# At this layer HiResCAM is the same map as Grad-CAM, so salcheck draws their curves once.
CAMS = ["gradcam", "gradcam_pp", "hirescam", "layercam"]
EXPLAINERS = ["gradient", "input_x_gradient", *CAMS]
# Their zeros are tied, and Quantus takes ties in another order, so their curves are not compared.
TIED = ["gradcam", "hirescam"]
# Instabilities differ by their random draws. Quantus's subsets are made of single values.
TOLERANCES = {"deletion": 0.02, "insertion": 0.02, "gini": 1e-3, "mean": 0.1, "max": 0.1}


def with_salcheck(model, inputs, targets, subsets, draws):
    result = salcheck.run(
        model,
        inputs,
        targets,
        explainers=[{"name": e, "layer": "layer4"} if e in CAMS else e for e in EXPLAINERS],
        measures=[
            {"name": "deletion", "steps": STEPS},
            {"name": "insertion", "steps": STEPS},
            {"name": "subset_correlation", "draws": subsets, "fraction": FRACTION, "baseline": 0},
            *(
                {"name": "instability", "label": s, "statistic": s, "draws": draws, "noise": NOISE}
                for s in ("mean", "max")
            ),
            "gini",
        ],
        randomizations=[],
        metrics=[],
        controls=[],
        views=["magnitude"],
        progress=False,
    )
    assert result.problems.empty, result.problems
    cells = result.sample_measures.groupby(["explainer", "measure"], observed=True)["value"]
    return {key: values.to_numpy() for key, values in cells}


def explain(name, model, inputs, targets, **_):
    """Magnitude maps, batched. A CAM's backward pass stops at its layer."""
    inputs, targets = torch.as_tensor(inputs), torch.as_tensor(targets)
    if name not in CAMS:
        gradient = _gradient(model, inputs, targets)
        maps = gradient if name == "gradient" else gradient * inputs
        return maps.abs().sum(1, keepdim=True).numpy()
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
    return F.interpolate(coarse, inputs.shape[2:], mode="bilinear").numpy()


def _gradient(function, values, targets):
    values = values.detach().requires_grad_()
    return torch.autograd.grad(function(values).gather(1, targets[:, None]).sum(), values)[0]


class PixelFlipping(quantus.PixelFlipping):
    def custom_preprocess(self, **_):
        """It wants a step that divides one channel, and an eighth of three channels does not."""


def with_quantus(model, inputs, targets, subsets, draws):
    """Each map is made once, and the intact probability once for all curves."""
    plain = {"normalise": False, "disable_warnings": True}
    size, radius = inputs[0].numel(), NOISE * float(np.ptp(inputs.flatten(1).numpy(), 1).mean())
    flipping = PixelFlipping(size // STEPS, perturb_baseline=0.0, **plain)
    metrics = {
        "subset_correlation": quantus.FaithfulnessCorrelation(
            nr_runs=subsets,
            subset_size=round(FRACTION * size),
            perturb_baseline=0.0,
            return_aggregate=False,
            **plain,
        ),
        "mean": quantus.AvgSensitivity(nr_samples=draws, lower_bound=radius, **plain),
        "max": quantus.MaxSensitivity(nr_samples=draws, lower_bound=radius, **plain),
        "gini": quantus.Sparseness(disable_warnings=True),
    }
    with torch.no_grad():
        intact = model(inputs).softmax(1).gather(1, targets[:, None]).numpy()
    values, data = {}, (model, inputs.numpy(), targets.numpy())
    for name in EXPLAINERS:
        maps = explain(name, *data)
        # Taking out the lowest values first passes through the inputs of insertion.
        for curve, ranked in (("deletion", maps), ("insertion", maps.max() - maps)):
            heights = np.hstack([intact, flipping(*data, ranked, device="cpu")])
            values[name, curve] = np.trapezoid(heights, dx=1 / STEPS)
        for label, metric in metrics.items():
            found = metric(*data, maps.copy(), explain_func=partial(explain, name), device="cpu")
            values[name, label] = np.array(found)
    return values


def largest_gaps(ours, theirs):
    """Instabilities are compared by their ratio, after the mean over explainers and photos."""
    gaps = {}
    for measure in TOLERANCES:
        is_curve = measure in ("deletion", "insertion")
        names = [name for name in EXPLAINERS if not (is_curve and name in TIED)]
        a, b = (np.array([side[name, measure] for name in names]) for side in (ours, theirs))
        is_relative = measure in ("mean", "max")
        gaps[measure] = np.abs(np.log(a.mean() / b.mean()) if is_relative else a - b).max()
        assert gaps[measure] <= TOLERANCES[measure], (measure, a, b)
    return gaps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="the median of these is shown")
    parser.add_argument("--photos", type=int, default=4)
    parser.add_argument("--subsets", type=int, default=50)
    parser.add_argument("--draws", type=int, default=10)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    model, photos = resnet_and_photos()
    inputs = photos[: arguments.photos]
    with torch.no_grad():
        work = model, inputs, model(inputs).argmax(1), arguments.subsets, arguments.draws
    sides = {"salcheck": with_salcheck, "Quantus": with_quantus}
    for side in sides.values():  # Imports and first calls are not timed.
        side(model, F.interpolate(inputs, 64), work[2], 3, 1)
    seconds, values = {name: [] for name in sides}, {}
    for _ in range(arguments.rounds):
        for name, side in sides.items():
            with measured() as taken:
                values[name] = side(*work)
            seconds[name].append(taken.seconds)
    own, peer = map(statistics.median, seconds.values())
    print("| workload | salcheck, s | Quantus, s | ratio |\n" + "|---" * 4 + "|")
    print(f"| measures | {own:.2f} | {peer:.2f} | {peer / own:.1f}x |")
    gaps = largest_gaps(*values.values())
    print("Largest gaps:", ", ".join(f"{name} {gap:.0e}" for name, gap in gaps.items()))
