"""The workloads on which salcheck is compared with its peers."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn

from salcheck_suites import digits, glyphs, photos

METRICS = ["spearman", "ssim", "topk"]
CAM = {"name": "gradcam", "layer": "layer4"}


@dataclass
class Workload:
    """`stages` lists, from the output down, the modules that each stage adds to the cascade.

    "" stands for the model's own parameters, such as a class token.
    """

    model: nn.Module
    inputs: Tensor
    explainers: list[dict]
    randomization: str
    stages: dict[str, list[str]]
    repeats: int

    def __post_init__(self):
        with torch.no_grad():
            self.targets = self.model(self.inputs).argmax(1)


def lab():
    inputs = torch.tensor(glyphs.dataset()["inputs"][300:320])
    stages = {"all": ["head", "conv2", "conv1"]}
    explainers = [{"name": "gradcam", "layer": "conv2"}]
    return Workload(glyphs.trained_cnn(), inputs, explainers, "full", stages, 30)


def card():
    images = torch.tensor(digits.dataset()["inputs"])
    explainers = [
        {"name": "gradcam", "layer": "conv2"},
        {"name": "integrated_gradients", "steps": 32},
        {"name": "shap_gradient", "samples": 32, "background": images[1::157]},
    ]
    stages = {name: [name] for name in ("output", "hidden", "conv2", "conv1")}
    inputs = images[::155][:32].clone()
    return Workload(digits.trained_cnn(), inputs, explainers, "cascading", stages, 5)


def cam():
    return _on_resnet(8, CAM)


def shared():
    return _on_resnet(8, CAM, {"name": "gradient"}, {"name": "input_x_gradient"})


def path():
    return _on_resnet(1, {"name": "integrated_gradients", "steps": 16})


def cams():
    names = "gradcam", "gradcam_pp", "hirescam", "layercam", "xgradcam"
    return _on_resnet(8, *(CAM | {"name": name} for name in names))


def vit():
    model, inputs = model_and_photos("vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    stages = {name: [name] for name in ("head", *(f"blocks.{n}" for n in range(11, -1, -1)))}
    stages |= {"blocks.11": ["blocks.11", "norm"], "patch_embed": ["patch_embed", ""]}
    explainers = [{"name": "gradient"}, {"name": "input_x_gradient"}]
    return Workload(model, inputs[:4], explainers, "cascading", stages, 3)


WORKLOADS = {make.__name__: make for make in (lab, card, cam, shared, path, cams, vit)}


@cache
def model_and_photos(name):
    """A pretrained model, and eight photos: scikit-image's six, and two of them mirrored."""
    import timm

    model = timm.create_model(name, pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    inputs = torch.stack([prepare(photo.convert("RGB")) for photo in photos.dataset()["inputs"]])
    return model, torch.cat([inputs, inputs[:2].flip(3)])


def _on_resnet(count, *explainers):
    model, inputs = model_and_photos("resnet18.a1_in1k")
    blocks = [f"layer{layer}.{block}" for layer in (4, 3, 2, 1) for block in (1, 0)]
    stages = {name: [name] for name in ("fc", *blocks)} | {"conv1": ["conv1", "bn1"]}
    return Workload(model, inputs[:count], list(explainers), "cascading", stages, 3)
