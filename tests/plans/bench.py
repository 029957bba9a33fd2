"""A tiny study for the tests of plans. The class is the sign of the first feature."""

import numpy as np
import torch
from torch import nn

from salcheck.training.trainer import TRIAL_SEED

SPLITS = ["train"] * 80 + ["validation"] * 40 + ["test"] * 20 + ["test_noisy"] * 20
EVENTS = []
FITS = []

PLAN = """
explainers = ["gradient", "input"]
randomizations = ["cascading"]
metrics = ["spearman"]
measures = ["entropy"]
controls = []
repeats = 3
progress = false

[model]
factory = "plans.bench:Net"

[data]
factory = "plans.bench:samples"
group = "patient"
split = "validation"

[plan]
question = "Does it <b>help</b> [/bold]?"
hypothesis = "It does."
unit = "patient"
risks = ["Few patients."]
budget = { minutes = 5 }
"""
SINGLE = PLAN + 'rule = { outcome = "retained", explainer = "input", below = 0.5 }\n'
ABLATION = (
    PLAN
    + """rule = { outcome = "accuracy", above = 0.01, agreeing = 3 }

[training]
epochs = 4
learning_rate = 0.05

[ablation]
seeds = 3
corrupted = "test_noisy"
baseline = { model.arguments.blind = true }
treatment = { model.arguments.blind = false }
"""
)


def write(folder, text, *edits):
    """The suite file, after each (old, new) replacement."""
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    (folder / "suite.toml").write_bytes(text.encode())
    return folder / "suite.toml"


class Net(nn.Module):
    def __init__(self, blind=False, width=8, deep=False, norm=False, gain=1.0):
        super().__init__()
        self.register_buffer("sees", torch.tensor([float(not blind), 1, 1, 1, 1, 1]))
        self.body = nn.Sequential(
            *([nn.Linear(6, 6)] if deep else []),
            nn.Linear(6, width),
            *([nn.BatchNorm1d(width)] if norm else []),
            nn.Tanh(),
            nn.Linear(width, 2),
        )
        self.body[-1].weight.data *= gain

    def forward(self, rows):
        return self.body(rows * self.sees)


def arrays():
    inputs = np.random.default_rng(0).normal(size=(len(SPLITS), 6)).astype(np.float32)
    inputs[140:] = inputs[120:140] + inputs[140:]
    patients = np.r_[0:140, 120:140] // 2
    return inputs, (inputs[np.r_[0:140, 120:140], 0] > 0).astype(int), patients


class Watched:
    """A data set that notes the split of each item that is read."""

    def __init__(self, inputs):
        self.inputs = inputs

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, row):
        EVENTS.append(SPLITS[row])
        return self.inputs[row]


def samples(leak=False):
    inputs, labels, patients = arrays()
    if leak:
        patients[80] = 0
    metadata = {"patient": patients, "split": SPLITS}
    return {"inputs": Watched(inputs), "labels": labels, "metadata": metadata}


def noting_fit(model, inputs, labels, seed):
    if seed != TRIAL_SEED:
        FITS.append((seed, torch.randperm(9).tolist(), [p.clone() for p in model.parameters()]))


def nan_at_first(model, inputs, labels, seed):
    if seed == TRIAL_SEED:
        return
    FITS.append(seed)
    if len(FITS) == 1:
        nan_always(model, inputs, labels, seed)


def nan_always(model, inputs, labels, seed):
    model.body[0].weight.data.fill_(torch.nan)
