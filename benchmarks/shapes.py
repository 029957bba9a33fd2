"""Small and large inputs that the workloads do not cover. Suite files call the factories below.

The models are light and untrained, so that salcheck's own share of the time shows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import nn

import models
from salcheck_suites.digits import DigitCNN


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(18, 32, batch_first=True), nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.lstm(x)[0].mean(1))


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.classes, self.boxes = features(2, 3), nn.Linear(32, 4), nn.Linear(32, 4)

    def forward(self, x):
        slots = self.body(x).flatten(2).mT
        return {"logits": self.classes(slots), "boxes": self.boxes(slots).sigmoid()}


def features(dims, channels):
    conv, norm = getattr(nn, f"Conv{dims}d"), getattr(nn, f"BatchNorm{dims}d")
    layers = [
        layer
        for before, after in pairwise([channels, 8, 16, 32])
        for layer in (conv(before, after, 3, 2, 1, bias=False), norm(after), nn.ReLU())
    ]
    return nn.Sequential(*layers)


def convolutions(dims, channels):
    pool = getattr(nn, f"AdaptiveAvgPool{dims}d")
    return nn.Sequential(*features(dims, channels), pool(1), nn.Flatten(), nn.Linear(32, 4))


def segmenter():
    enlarge = nn.Upsample(scale_factor=8, mode="bilinear")
    return nn.Sequential(*features(2, 3), nn.Conv2d(32, 3, 1, bias=False), enlarge)


def vit():
    import timm

    return timm.create_model("vit_tiny_patch16_224", depth=2, num_classes=10)


def mlp():
    return nn.Sequential(
        nn.Linear(50, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 4)
    )


def bert():
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    config = DistilBertConfig(vocab_size=2000, dim=64, hidden_dim=256, n_layers=2, n_heads=2)
    return DistilBertForSequenceClassification(config)


def gpt():
    from transformers import GPT2Config, GPT2LMHeadModel

    ends = {"bos_token_id": 2, "eos_token_id": 3}
    return GPT2LMHeadModel(GPT2Config(vocab_size=2000, n_embd=64, n_layer=2, n_head=2, **ends))


@dataclass
class Shape:
    """`size` is one sample's. For a text, it is the number of tokens."""

    model: Callable[[], nn.Module]
    count: int
    size: tuple[int, ...] | int
    task: str = "classification"

    @property
    def is_text(self):
        return isinstance(self.size, int)


SHAPES = {
    "digits": Shape(DigitCNN, 32, (1, 28, 28)),
    "vit": Shape(vit, 2, (3, 224, 224)),
    "table-200": Shape(mlp, 200, (50,)),
    "table-5000": Shape(mlp, 5000, (50,)),
    "text-24": Shape(bert, 16, 24),
    "text-512": Shape(bert, 6, 512),
    "prompts-24": Shape(gpt, 16, 24, "generation"),
    "prompts-512": Shape(gpt, 6, 512, "generation"),
    "segments-32": Shape(segmenter, 16, (3, 32, 32), "segmentation"),
    "segments-512": Shape(segmenter, 2, (3, 512, 512), "segmentation"),
    "boxes-64": Shape(Detector, 16, (3, 64, 64), "detection"),
    "boxes-512": Shape(Detector, 2, (3, 512, 512), "detection"),
    "video": Shape(lambda: convolutions(3, 3), 2, (3, 16, 112, 112)),
    "signal": Shape(lambda: convolutions(1, 18), 4, (18, 20_000)),
    "lstm": Shape(Recurrent, 2, (20_000, 18)),
    "volume": Shape(lambda: convolutions(3, 1), 2, (1, 64, 64, 64)),
}
tokenizer = models.word_tokenizer


def model(name):
    torch.manual_seed(0)
    return SHAPES[name].model().eval()


def data(name, count=0):
    shape, random = SHAPES[name], np.random.default_rng(0)
    count = count or shape.count
    if shape.is_text:
        words = [word for word in " ".join(models.sentences()).split() if word.isalpha()]
        texts = [" ".join(random.choice(words, shape.size - 2)) for _ in range(count)]
        return {"inputs": texts, "masks": [[[0, len(text) // 4]] for text in texts]}
    inputs = torch.from_numpy(random.standard_normal((count, *shape.size), np.float32))
    return {"inputs": inputs, "masks": (inputs[:, 0] if inputs.ndim > 3 else inputs) > 0}


def training(name):
    inputs = data(name, 2 * SHAPES[name].count)["inputs"]
    return {"inputs": inputs, "labels": torch.arange(len(inputs)) // 2 % 2}
