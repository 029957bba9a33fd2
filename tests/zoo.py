"""Small models of the families that users bring, each with fitting inputs."""

import torch
from torch import nn
from torch.nn import functional as F


class CNN(nn.Module):
    def __init__(self, classes=3, channels=1):
        super().__init__()
        self.conv1 = nn.Conv2d(channels, 4, 3, padding=1)
        self.conv2 = nn.Conv2d(4, 8, 3, padding=1)
        self.pool = nn.AdaptiveAvgPool2d(4)
        self.fc = nn.Linear(128, classes)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = self.pool(F.relu(self.conv2(x)))
        return self.fc(x.view(len(x), -1))


class Recurrent(nn.Module):
    def __init__(self, features=5):
        super().__init__()
        self.lstm = nn.LSTM(features, 8, num_layers=2, dropout=0.5, batch_first=True)
        self.fc = nn.Linear(8, 3)

    def forward(self, x):
        return self.fc(self.lstm(x)[0].mean(1))


def seeded(make, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return make()


def cnn(**options):
    return seeded(lambda: CNN(**options)).eval()


def images(count=6, shape=(1, 12, 12), seed=1):
    return torch.rand(count, *shape, generator=torch.Generator().manual_seed(seed))


def as_if_trained(model):
    """Every tensor moved off its initial value, so that a survivor can be told from a fresh one."""
    generator = torch.Generator().manual_seed(2)
    parameters = dict(model.named_parameters())
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if "running" in name or name in parameters:
                noise = torch.rand(tensor.shape, generator=generator)
                tensor += 0.2 * noise if tensor.ndim == 1 else 0.04 * (noise - 0.5)
    return model.eval()


def conv_net(dims, channels):
    conv, norm = getattr(nn, f"Conv{dims}d"), getattr(nn, f"BatchNorm{dims}d")
    return nn.Sequential(
        *(conv(channels, 4, 3, padding=1), norm(4), nn.ReLU(), nn.Dropout(0.5)),
        *(conv(4, 6, 3, stride=2, padding=1), norm(6), nn.ReLU(inplace=True)),
        *(getattr(nn, f"AdaptiveAvgPool{dims}d")(2), nn.Flatten(), nn.Linear(6 * 2**dims, 3)),
    )


def mlp(features=12):
    return nn.Sequential(nn.Linear(features, 16), nn.ReLU(), nn.Linear(16, 3))


def _torchvision(name):
    from torchvision import models
    from torchvision.models import convnext, efficientnet, resnet

    class NarrowResNet(resnet.ResNet):
        def __init__(self):
            super().__init__(resnet.BasicBlock, [1, 1, 1, 1], num_classes=3)
            self.fc = nn.Linear(64, 3)

        def _make_layer(self, block, planes, *args, **options):
            return super()._make_layer(block, 64, *args, **options)

    block, stage = efficientnet.MBConvConfig, convnext.CNBlockConfig
    return {
        "resnet": NarrowResNet,
        "efficientnet": lambda: models.EfficientNet(
            [block(1, 3, 1, 16, 8, 1), block(4, 3, 2, 8, 16, 2)], 0.2, num_classes=3
        ),
        "convnext": lambda: models.ConvNeXt([stage(8, 16, 1), stage(16, None, 2)], num_classes=3),
        "vit": lambda: models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=3),
        "swin": lambda: models.SwinTransformer([4, 4], 8, [2, 2], [1, 2], [4, 4], num_classes=3),
    }[name]()


def _timm(name):
    import timm

    name, options = {
        "resnet": ("test_resnet", {}),
        "efficientnet": ("test_efficientnet", {}),
        "convnext": ("convnext_atto", {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 16)}),
        "vit": ("test_vit", {"img_size": 64, "depth": 2}),
        "swin": (
            "swin_tiny_patch4_window7_224",
            {
                "img_size": 64,
                "window_size": 4,
                "embed_dim": 8,
                "depths": (2, 2),
                "num_heads": (1, 2),
            },
        ),
        "dinov2": (
            "vit_small_patch14_reg4_dinov2",
            {"img_size": 56, "embed_dim": 12, "depth": 2, "num_heads": 2},
        ),
    }[name]
    return timm.create_model(name, num_classes=3, **options)


def _hugging_face(name):
    import transformers as hf

    small = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    small |= {"image_size": 32, "patch_size": 8}
    stages = {"hidden_sizes": [8, 16], "depths": [1, 2]}
    config = {
        "resnet": lambda: hf.ResNetConfig(embedding_size=8, **stages),
        "efficientnet": lambda: hf.EfficientNetConfig(
            width_coefficient=0.25, depth_coefficient=0.2, hidden_dim=320, initializer_range=0.3
        ),
        "convnext": lambda: hf.ConvNextConfig(num_stages=2, **stages),
        "vit": lambda: hf.ViTConfig(intermediate_size=32, **small),
        "swin": lambda: hf.SwinConfig(
            image_size=32, embed_dim=8, depths=[2, 2], num_heads=[1, 2], window_size=4
        ),
        "dinov2": lambda: hf.Dinov2Config(**small),
    }[name]()
    config.num_labels = 3
    return hf.AutoModelForImageClassification.from_config(config)


FAMILIES = {
    "mlp": (mlp, (12,)),
    "conv1d": (lambda: conv_net(1, 3), (3, 128)),
    "lstm": (Recurrent, (40, 5)),
    "conv2d": (lambda: conv_net(2, 3), (3, 24, 40)),
    "conv3d": (lambda: conv_net(3, 2), (2, 8, 10, 12)),
}
for _name in ("resnet", "efficientnet", "convnext", "vit", "swin", "dinov2"):
    if _name != "dinov2":
        _side = 64 if _name == "resnet" else 32
        FAMILIES[f"torchvision {_name}"] = lambda n=_name: _torchvision(n), (3, _side, _side)
    _side = 56 if _name == "dinov2" else 64
    FAMILIES[f"timm {_name}"] = lambda n=_name: _timm(n), (3, _side, _side)
    _side = 64 if _name == "efficientnet" else 32
    FAMILIES[f"hf {_name}"] = lambda n=_name: _hugging_face(n), (3, _side, _side)


def family(name, count=3):
    make, shape = FAMILIES[name]
    return as_if_trained(seeded(make)), images(count, shape) * 2 - 1


def logits(model, inputs):
    output = model(inputs)
    return getattr(output, "logits", output)


def run(model=None, inputs=None, targets=None, **settings):
    """A quick suite, in which a test names only what it is about."""
    import salcheck

    defaults = {"explainers": ["gradient"], "metrics": ["spearman"], "controls": [], "repeats": 3}
    return salcheck.run(
        cnn() if model is None else model,
        images() if inputs is None else inputs,
        targets,
        **defaults | {"progress": False} | settings,
    )


def gradient_of(model, inputs, targets):
    inputs = inputs.clone().requires_grad_()
    chosen = logits(model, inputs.clone()).gather(1, torch.as_tensor(targets)[:, None])
    return torch.autograd.grad(chosen.sum(), inputs)[0]


def assert_same_pairs(first, second, tolerance=1e-6):
    import pandas as pd

    keys = ["explainer", "view", "randomization", "stage", "metric", "repeat", "sample"]
    a, b = (
        result.pairs.astype(dict.fromkeys(keys, str)).set_index(keys)["value"].sort_index()
        for result in (first, second)
    )
    assert len(a)
    pd.testing.assert_series_equal(a, b, atol=tolerance, rtol=0)


class Custom(nn.Module):
    """A model from its forward function and its parts."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            setattr(self, name, part)
        self.eval()

    def forward(self, x, **extras):
        return self.body(self, x, **extras)


def plain_cnn(channels=3, classes=3):
    """Its feature maps are those of module 3. Without the last module, it gives 8 features."""
    return nn.Sequential(
        *(nn.Conv2d(channels, 6, 3, padding=1), nn.ReLU(), nn.Conv2d(6, 8, 3, 2, 1), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, classes)),
    ).eval()


def stages(model, inputs, **settings):
    import salcheck

    return [name for name, _ in salcheck.randomize("cascading", model, inputs, **settings)]


def default_layer(model, inputs):
    import salcheck

    names = []
    salcheck.explain(lambda b: names.append(b.layer_name()) or b.inputs, model, inputs, 1)
    return names[0]


def coarse_cam(model, layer, inputs, arrange=lambda values: values):
    """Grad-CAM for class 0 by a hook, before it is enlarged."""
    kept = []
    with layer.register_forward_hook(lambda *call: kept.append(call[2]) or call[2].clone()):
        score = logits(model, inputs.clone().requires_grad_())[:, 0].sum()
    activation, gradient = arrange(kept[0]), arrange(torch.autograd.grad(score, kept[0])[0])
    weights = gradient.mean(tuple(range(2, gradient.ndim)), keepdim=True)
    return (weights * activation).sum(1, keepdim=True).relu().detach()


def enlarged(maps, size):
    return F.interpolate(maps, size, mode=("linear", "bilinear", "trilinear")[maps.ndim - 3])


def assert_same_maps(found, expected, within=1e-3):
    assert expected.any()
    torch.testing.assert_close(found, expected, rtol=0, atol=within * expected.abs().max().item())
