"""`rank` with its defaults on trained models, against the time that it should take on two cores."""

import torch

import models
import salcheck
from salcheck_suites import cancer
from timing import measured


def table():
    data = cancer.dataset()
    return cancer.trained_mlp(), data["inputs"][data["metadata"]["split"] == "test"]


def digits():
    model, images = models.with_digits(untrained=False)
    return model, images[::155][:32]


def photos():
    model, inputs = models.with_photos(models.RESNET, untrained=False)
    return model, torch.cat([inputs[:6], inputs[:6].flip(3)])


MOST_SECONDS = {table: 30, digits: 120, photos: 480}


def defaults():
    print("| rank | samples | seconds | goal | peak GB | recommended |\n" + "|---" * 6 + "|")
    for make, goal in MOST_SECONDS.items():
        model, inputs = make()
        with measured() as taken:
            result = salcheck.rank(model, inputs, progress=False)
        assert result.ok, result.problems
        cells = make.__name__, len(inputs), f"{taken.seconds:.1f}", goal, f"{taken.gigabytes:.2f}"
        print("|", *(f"{cell} |" for cell in (*cells, result.recommended[:1])), flush=True)
