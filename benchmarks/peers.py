"""The careful hand-written loop and Quantus, each as a skilled user would write them."""

import copy
from functools import partial

import numpy as np
import torch
from captum import attr
from scipy.stats import spearmanr
from skimage.metrics import structural_similarity
from torch import nn

from salcheck.seeding import derive  # Only so that both sides draw the same weights and noise.
from timing import measured


class OneLogit(nn.Module):
    def __init__(self, model, target):
        super().__init__()
        self.model, self.target = model, target

    def forward(self, x):
        return self.model(x)[:, self.target, None]


class Explainers:
    """Batched magnitude maps from Captum, SHAP and torchcam. SHAP's are built once a class.

    Integrated Gradients takes `rows` at a time. CAMs share a forward pass, unless they run `apart`.
    """

    def __init__(self, workload, rows, apart=False):
        self.workload, self.rows, self.apart, self.shaps = workload, rows, apart, {}

    def all(self, model):
        specs, data = self.workload.explainers, (model, self.workload.inputs, self.workload.targets)
        if all(hasattr(self, spec["name"]) for spec in specs) or self.apart:
            return {spec["name"]: self(spec, *data) for spec in specs}
        return self.by_torchcam(specs, *data)

    def __call__(self, spec, model, inputs, targets):
        if not hasattr(self, spec["name"]):
            return self.by_torchcam([spec], model, inputs, targets)[spec["name"]]
        options = {key: value for key, value in spec.items() if key != "name"}
        maps = getattr(self, spec["name"])(
            model, inputs.detach().requires_grad_(), targets, **options
        )
        return maps.detach().float().abs().sum(1).cpu().numpy()

    def by_torchcam(self, *arguments):
        from peer_cams import cams

        return cams(*arguments)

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
        import shap

        values = []
        for index, target in enumerate(targets.tolist()):
            if (model, target) not in self.shaps:
                self.shaps[model, target] = shap.GradientExplainer(
                    OneLogit(model, target), background.to(inputs.device)
                )
            sample, seed = inputs[index : index + 1].detach(), derive(0, "sample", index)
            values.append(self.shaps[model, target].shap_values(sample, samples, rseed=seed))
        return torch.from_numpy(np.concatenate(values)[..., 0])


class TextExplainers:
    """Magnitude maps from Captum on the embeddings, in batches that are padded to their longest."""

    BATCH = 16
    TIMES_INPUT = {"gradient": False, "input_x_gradient": True}

    def __init__(self, workload):
        self.names, self.batches = [spec["name"] for spec in workload.explainers], []
        for start in range(0, len(workload.inputs), self.BATCH):
            texts = workload.inputs[start : start + self.BATCH]
            given = workload.tokenizer(texts, padding=True, return_tensors="pt").to(workload.device)
            ids, mask = given["input_ids"], given["attention_mask"]
            with torch.no_grad():
                targets = _logits(workload.model, ids, mask).argmax(1)
            self.batches.append((ids, mask, targets, mask.sum(1).tolist()))

    def all(self, model):
        return {name: list(self.maps(name, model)) for name in self.names}

    def maps(self, name, model):
        method = attr.LayerGradientXActivation(
            partial(_logits, model), model.get_input_embeddings(), None, self.TIMES_INPUT[name]
        )
        for ids, mask, targets, lengths in self.batches:
            maps = method.attribute(ids, targets, mask).detach().abs().sum(2).cpu().numpy()
            yield from (own[1 : length - 1] for own, length in zip(maps, lengths, strict=True))


def _logits(model, ids, mask):
    return model(ids, attention_mask=mask).logits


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


def redraw(model, root, repeat, where):
    """The weights are salcheck's if they are drawn on the CPU. A GPU's generator gives others."""
    device = next(model.parameters()).device
    generator = torch.default_generator
    if where.type == "cuda":
        generator = torch.cuda.default_generators[where.index]
    if not root:
        generator.manual_seed(derive(0, "draw", repeat, root))
        for token in model.parameters(recurse=False):
            token.data.copy_(torch.empty(token.shape, device=where).normal_(std=0.02))
        return
    for name, module in model.get_submodule(root).named_modules(prefix=root):
        if hasattr(module, "reset_parameters"):
            generator.manual_seed(derive(0, "draw", repeat, name))
            if where == device:
                module.reset_parameters()
            else:
                module.to(where).reset_parameters()
                module.to(device)


def careful_loop(workload, rows, apart=False, draw_on=None):
    """Each map is computed once, and one copy of the model serves every stage and repeat."""
    is_text = workload.tokenizer is not None
    explain = TextExplainers(workload) if is_text else Explainers(workload, rows, apart)
    model, values = copy.deepcopy(workload.model), {}
    trained = explain.all(model)
    for repeat in range(workload.repeats):
        model.load_state_dict(workload.model.state_dict())
        for stage, roots in workload.stages.items():
            for root in roots:
                redraw(model, root, repeat, draw_on or workload.device)
            for explainer, maps in explain.all(model).items():
                for name in workload.metrics:
                    key = explainer, stage, name, repeat
                    values[key] = score(METRICS[name], trained[explainer], maps)
    return values


def best_rows(workload):
    """The best batch size for Integrated Gradients, found by trying."""
    spec = next((s for s in workload.explainers if s["name"] == "integrated_gradients"), None)
    count, seconds = len(workload.inputs), {}
    for rows in [count * 2**power for power in range(6)] * 2 if spec else ():
        with measured() as taken:
            Explainers(workload, rows)(spec, workload.model, workload.inputs, workload.targets)
        seconds[rows] = min(taken.seconds, seconds.get(rows, np.inf))
    return min(seconds, key=seconds.get, default=count)


def quantus_mprt(workload, rows):
    """One call for each explainer and metric. Returns how many models each call explained."""
    import quantus

    shape = workload.inputs.shape[2:]
    for spec in workload.explainers:
        for name, metric in METRICS.items():
            explain = Explainers(workload, rows)

            def explain_func(model, inputs, targets, spec=spec, explain=explain, **_):
                data = (torch.as_tensor(each, device=workload.device) for each in (inputs, targets))
                return explain(spec, model, *data)[:, None]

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
                workload.inputs.cpu().numpy(),
                workload.targets.cpu().numpy(),
                explain_func=explain_func,
                device=str(workload.device),
            )
    return len(scores) + 1  # Its layers, and the trained model twice.
