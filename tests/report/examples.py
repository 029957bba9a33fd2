"""Small real results, each made once, and a reader for the page."""

import copy
from dataclasses import replace
from functools import cache
from html.parser import HTMLParser

import torch
from torch import nn

import salcheck
from salcheck.report.page import as_page

HOSTILE = [
    "<script>window.hacked = 1</script>",
    '"><img src=x onerror=hacked=1>',
    "$x_1^$ & 100% {#~}",
    "=cmd|' /C calc'!A0",
    "[red]a\\b[/] *c*",
    "勾配 градиент",
]


def seeded(make):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return make()


def run(model, inputs, **settings):
    defaults = {"explainers": ["gradient", "sobel"], "metrics": ["spearman", "topk"]}
    defaults |= {"repeats": 3, "pictures": 2, "progress": False}
    return salcheck.run(model, inputs, **defaults | settings)


def flat_model(size):
    return seeded(
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(size, 16), nn.Tanh(), nn.Linear(16, 3))
    )


def noise(*shape):
    return seeded(lambda: torch.randn(8, *shape))


def broken(batch):
    raise ValueError("<b>no luck</b> [bold]")


def blank(batch):
    return torch.zeros_like(batch.inputs)


@cache
def ordinary():
    """An explainer that passes, one that ignores the model, one without maps, one that raises."""
    return run(
        flat_model(144),
        noise(1, 12, 12),
        explainers=["gradient", "sobel", blank, broken],
        randomizations=["full", "cascading"],
        measures=["entropy"],
    )


@cache
def hostile():
    model = flat_model(144)
    model.add_module("$<i>_^$", seeded(lambda: nn.Linear(3, 3)))
    result = run(
        model,
        noise(1, 12, 12),
        explainers=[*({"name": "gradient", "label": label} for label in HOSTILE), broken],
        randomizations=[{"name": "cascading", "label": "../<b>$\\x$"}],
        metrics=[{"name": "spearman", "label": "$\\rho_$|<u>"}],
        controls=[{"name": "sobel", "label": "$\\edge$<s>"}],
        views=["magnitude"],
    )
    result.run["data"]["class_names"] = dict.fromkeys("012", HOSTILE[1])
    result.run["data"]["sample_names"] = dict.fromkeys("01234567", "$a^$\x1b[2J.png")
    return result


@cache
def nothing():
    return run(flat_model(144), noise(1, 12, 12), explainers=[broken], measures=["entropy"])


@cache
def shaped(*shape, **settings):
    size = torch.Size(shape).numel()
    return run(flat_model(size), noise(*shape), explainers=["gradient"], **settings)


@cache
def retrained(*randomizations):
    inputs = noise(6)
    training = salcheck.Training(inputs, torch.arange(8) % 3, epochs=2)
    settings = {"explainers": ["gradient"], "measures": ["entropy"], "training": training}
    return run(flat_model(6), inputs, randomizations=randomizations, **settings)


@cache
def ranked():
    """A winner, its double, a rival that ignores the weights, a poor one, and four unfit ones."""
    model = flat_model(24)
    trained = copy.deepcopy(model)

    def doubled(batch):
        return 2 * batch.inputs * batch.gradient()

    def frozen(batch):
        with torch.enable_grad():
            inputs = batch.inputs.detach().requires_grad_()
            scores = trained(inputs).gather(1, batch.targets[:, None])
            return batch.inputs * torch.autograd.grad(scores.sum(), inputs)[0]

    def backwards(batch):
        return -batch.inputs * batch.gradient()

    explainers = ["input_x_gradient", doubled, frozen, {"name": backwards, "label": HOSTILE[2]}]
    explainers += ["gradcam", "hirescam", "attention", "rollout"]
    settings = {"metrics": ["spearman"], "views": "signed", "pictures": 1, "progress": False}
    inputs = seeded(lambda: torch.randn(24, 24))
    return salcheck.rank(model, inputs, explainers=explainers, **settings)


@cache
def page(example):
    return as_page(example())


def changed(result, **fields):
    """A copy whose record may be edited."""
    return replace(result, run=copy.deepcopy(result.run), **fields)


class Page(HTMLParser):
    """The text that a reader sees, and every tag with its attributes."""

    def __init__(self, html):
        super().__init__()
        self.tags, self._words = [], []
        self.feed(html.decode() if isinstance(html, bytes) else html)
        self.text = " ".join("".join(self._words).split())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.lasttag not in ("style", "script"):
            self._words.append(data)

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]
