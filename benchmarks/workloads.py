"""The workloads on which salcheck is compared with its peers."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

import models
import salcheck
from salcheck_suites import glyphs

CAM = {"name": "gradcam", "layer": "layer4"}
GRADIENTS = [{"name": "gradient"}, {"name": "input_x_gradient"}]


@dataclass
class Workload:
    """A model, its samples, and the explainers."""

    model: nn.Module
    inputs: Tensor | list[str]
    explainers: list[dict]

    @property
    def device(self):
        return next(self.model.parameters()).device

    def on(self, device):
        """Call this once before a run. It also fixes the pictures' targets."""
        self.model.to(device)
        self.targets = None
        if isinstance(self.inputs, Tensor):
            self.inputs = self.inputs.to(device)
            with torch.no_grad():
                self.targets = self.model(self.inputs).argmax(1)
        return self

    def but(self, **changes):
        return replace(self, **changes).on(self.device)

    def with_salcheck(self, **settings):
        result = salcheck.run(
            self.model,
            self.inputs,
            self.targets,
            self.explainers,
            views=["magnitude"],
            device=self.device,
            progress=False,
            **self.settings() | settings,
        )
        assert result.ok, result.problems
        return result


@dataclass
class Randomized(Workload):
    """`stages` lists, from the output down, the modules that each stage adds to the cascade.

    "" stands for the model's own parameters, such as a class token.
    """

    stages: dict[str, list[str]]
    repeats: int = 3
    randomization: str = "cascading"
    metrics: tuple[str, ...] = ("spearman", "ssim", "topk")
    tokenizer: Any = None

    @property
    def models(self):
        """How many are explained, the trained one included."""
        return len(self.stages) * self.repeats + 1

    def settings(self):
        return {
            "randomizations": [self.randomization],
            "metrics": self.metrics,
            "repeats": self.repeats,
            "tokenizer": self.tokenizer,
        }


@dataclass
class Measured(Workload):
    """Measures of the trained model's maps."""

    steps: int = 8
    subsets: int = 50
    fraction: float = 0.2
    draws: int = 10
    noise: float = 0.02

    def settings(self):
        subsets = {"draws": self.subsets, "fraction": self.fraction, "baseline": 0}
        noisy = {"name": "instability", "draws": self.draws, "noise": self.noise}
        measures = [
            {"name": "deletion", "steps": self.steps},
            {"name": "insertion", "steps": self.steps},
            {"name": "subset_correlation", **subsets},
            *(noisy | {"label": each, "statistic": each} for each in ("mean", "max")),
            "gini",
        ]
        return {"measures": measures, "randomizations": [], "metrics": [], "controls": []}


def lab(untrained):
    inputs = torch.tensor(glyphs.dataset()["inputs"][300:320])
    stages = {"all": ["head", "conv2", "conv1"]}
    explainers = [{"name": "gradcam", "layer": "conv2"}]
    return Randomized(glyphs.trained_cnn(), inputs, explainers, stages, 30, "full")


def card(untrained):
    model, images = models.with_digits(untrained)
    explainers = [
        {"name": "gradcam", "layer": "conv2"},
        {"name": "integrated_gradients", "steps": 32},
        {"name": "shap_gradient", "samples": 32, "background": images[1::157]},
    ]
    stages = _each_alone("output", "hidden", "conv2", "conv1")
    return Randomized(model, images[::155][:32].clone(), explainers, stages, 5)


def cam(untrained):
    return _on_resnet(untrained, 8, [CAM])


def shared(untrained):
    return _on_resnet(untrained, 8, [CAM, *GRADIENTS])


def path(untrained):
    return _on_resnet(untrained, 1, [{"name": "integrated_gradients", "steps": 16}])


def vit(untrained):
    model, inputs = models.with_photos(models.VIT, untrained)
    stages = _each_alone("head", *(f"blocks.{n}" for n in range(11, -1, -1)))
    stages |= {"blocks.11": ["blocks.11", "norm"], "patch_embed": ["patch_embed", ""]}
    return Randomized(model, inputs[:4], GRADIENTS, stages)


def text(untrained):
    model, tokenizer = models.distilbert(untrained)
    blocks = [f"distilbert.transformer.layer.{n}" for n in range(5, -1, -1)]
    stages = _each_alone("classifier", "pre_classifier", *blocks, "distilbert.embeddings")
    texts, metrics = models.sentences()[:32], ("spearman", "topk")
    return Randomized(model, texts, GRADIENTS, stages, metrics=metrics, tokenizer=tokenizer)


def cams(untrained):
    return _on_resnet(untrained, 8, [*_four_cams(), CAM | {"name": "xgradcam"}])


def measures(untrained):
    model, inputs = models.with_photos(models.RESNET, untrained)
    # At this layer HiResCAM is the same map as Grad-CAM, so salcheck draws their curves once.
    return Measured(model, inputs[:4], [*GRADIENTS, *_four_cams()])


WORKLOADS = {
    make.__name__: make for make in (lab, card, cam, shared, path, vit, text, cams, measures)
}


def _four_cams():
    return [CAM | {"name": name} for name in ("gradcam", "gradcam_pp", "hirescam", "layercam")]


def _each_alone(*names):
    return {name: [name] for name in names}


def _on_resnet(untrained, count, explainers):
    model, inputs = models.with_photos(models.RESNET, untrained)
    blocks = [f"layer{layer}.{block}" for layer in (4, 3, 2, 1) for block in (1, 0)]
    stages = _each_alone("fc", *blocks) | {"conv1": ["conv1", "bn1"]}
    return Randomized(model, inputs[:count], explainers, stages)
