"""The careful hand-written loop and Quantus, each as a skilled user would write them."""

import copy
from contextlib import ExitStack

import numpy as np
import shap
import torch
from captum import attr
from scipy.stats import spearmanr
from skimage.metrics import structural_similarity
from torch import nn
from torchcam import methods

from salcheck.seeding import derive  # Only so that both sides draw the same weights and noise.


class OneLogit(nn.Module):
    def __init__(self, model, target):
        super().__init__()
        self.model, self.target = model, target

    def forward(self, x):
        return self.model(x)[:, self.target, None]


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
            maps[name] = enlarged[:, 0].numpy()
    return maps


class Explainers:
    """Batched magnitude maps from Captum, SHAP and torchcam. SHAP's are built once a class."""

    def __init__(self, workload, rows):
        self.workload, self.rows, self.shaps = workload, rows, {}

    def all(self, *data):
        specs = self.workload.explainers
        if len(specs) > 1 and all(spec["name"] in CAMS for spec in specs):
            return cams(specs, *data)
        return {spec["name"]: self(spec, *data) for spec in specs}

    def __call__(self, spec, model, inputs, targets):
        if not hasattr(self, spec["name"]):
            return cams([spec], model, inputs, targets)[spec["name"]]
        options = {key: value for key, value in spec.items() if key != "name"}
        maps = getattr(self, spec["name"])(
            model, inputs.detach().requires_grad_(), targets, **options
        )
        return maps.detach().float().abs().sum(1).numpy()

    def gradcam(self, model, inputs, targets, layer):
        method = attr.LayerGradCam(model, model.get_submodule(layer))
        coarse = method.attribute(inputs, targets, relu_attributions=True)
        return attr.LayerAttribution.interpolate(coarse, tuple(inputs.shape[2:]), "bilinear")

    def gradient(self, model, inputs, targets):
        return attr.Saliency(model).attribute(inputs, targets, abs=False)

    def input_x_gradient(self, model, inputs, targets):
        return attr.InputXGradient(model).attribute(inputs, targets)

    def integrated_gradients(self, model, inputs, targets, steps):
        method = attr.IntegratedGradients(model)
        return method.attribute(inputs, 0, targets, n_steps=steps, internal_batch_size=self.rows)

    def shap_gradient(self, model, inputs, targets, samples, background):
        values = []
        for index, target in enumerate(targets.tolist()):
            if (model, target) not in self.shaps:
                self.shaps[model, target] = shap.GradientExplainer(
                    OneLogit(model, target), background
                )
            sample, seed = inputs[index : index + 1].detach(), derive(0, "sample", index)
            values.append(self.shaps[model, target].shap_values(sample, samples, rseed=seed))
        return torch.from_numpy(np.concatenate(values)[..., 0])


def spearman(a, b):
    return spearmanr(a.ravel(), b.ravel()).statistic


def ssim(a, b):
    return structural_similarity(_normalized(a), _normalized(b), data_range=1)


def topk(a, b):
    wa, wb = _top(a.ravel()), _top(b.ravel())
    return np.minimum(wa, wb).sum() / max(wa.sum(), wb.sum())


METRICS = {"spearman": spearman, "ssim": ssim, "topk": topk}


def _normalized(values):
    low, high = np.percentile(values, [1, 99]).astype(values.dtype)
    if low == high:
        low, high = values.min(), values.max()
    return (values.clip(low, high) - low) / (high - low)


def _top(values):
    k = max(1, round(values.size / 10))
    cut = np.partition(values, -k)[-k]
    above, tied = values > cut, values == cut
    share = (k - above.sum()) / tied.sum() if cut > values.min() else 0
    return above + np.float32(share) * tied


def score(metric, first, second):
    pairs = zip(first, second, strict=True)
    return [metric(a, b) if np.ptp(a) and np.ptp(b) else np.nan for a, b in pairs]


def redraw(model, root, repeat):
    if not root:
        torch.default_generator.manual_seed(derive(0, "draw", repeat, root))
        for token in model.parameters(recurse=False):
            nn.init.normal_(token, std=0.02)
        return
    for name, module in model.get_submodule(root).named_modules(prefix=root):
        if hasattr(module, "reset_parameters"):
            torch.default_generator.manual_seed(derive(0, "draw", repeat, name))
            module.reset_parameters()


def careful_loop(workload, rows):
    """Each map is computed once, and one copy of the model serves every stage and repeat."""
    explain, model = Explainers(workload, rows), copy.deepcopy(workload.model)
    data = model, workload.inputs, workload.targets
    trained = explain.all(*data)
    values = {}
    for repeat in range(workload.repeats):
        model.load_state_dict(workload.model.state_dict())
        for stage, roots in workload.stages.items():
            for root in roots:
                redraw(model, root, repeat)
            for explainer, maps in explain.all(*data).items():
                for name, metric in METRICS.items():
                    key = explainer, stage, name, repeat
                    values[key] = score(metric, trained[explainer], maps)
    return values


def quantus_mprt(workload, rows):
    """One call for each explainer and metric. Returns how many models each call explained."""
    import quantus

    shape = workload.inputs.shape[2:]
    for spec in workload.explainers:
        for name, metric in METRICS.items():
            explain = Explainers(workload, rows)

            def explain_func(model, inputs, targets, spec=spec, explain=explain, **_):
                return explain(spec, model, torch.as_tensor(inputs), torch.as_tensor(targets))[
                    :, None
                ]

            def similarity(a, b, name=name, metric=metric, **options):
                if name != "spearman":
                    return np.array(score(metric, a.reshape(-1, *shape), b.reshape(-1, *shape)))
                # Its own batched Spearman is the faster one, but can raise on a constant map.
                values, varied = np.full(len(a), np.nan), (np.ptp(a, 1) > 0) & (np.ptp(b, 1) > 0)
                if varied.any():
                    batched = quantus.similarity_func.correlation_spearman
                    values[varied] = batched(a[varied], b[varied], **options)
                return values

            test = quantus.MPRT(
                similarity,
                abs=False,
                normalise=False,
                disable_warnings=True,
            )
            scores = test(
                workload.model,
                workload.inputs.numpy(),
                workload.targets.numpy(),
                explain_func=explain_func,
                device="cpu",
            )
    return len(scores) + 1  # Its layers, and the trained model twice.
