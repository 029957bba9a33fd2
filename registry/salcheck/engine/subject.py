"""What is needed to examine an experiment's model: a copy of it, a task, and a few samples."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from salcheck.data.dataset import Data
from salcheck.data.samples import Samples
from salcheck.errors import SalcheckError
from salcheck.experiment import Experiment
from salcheck.model.copies import adopt, moved
from salcheck.model.devices import CPU, choose_device, is_about_devices
from salcheck.model.entry import Entry
from salcheck.model.probes.embedding import examine_text
from salcheck.model.probes.task_choice import Request
from salcheck.model.subject import Subject
from salcheck.model.task import Task
from salcheck.settings import Settings

PREPARING_SAMPLES = 64
PROBE_SAMPLES, PROBE_BYTES = 8, 16 << 20


def subject_of(experiment: Experiment) -> tuple[Subject, Data]:
    """Texts come back with their padding on the side that suits the model."""
    data, settings, targets = experiment.data, experiment.settings, experiment.targets
    model, entry = adopt(experiment.model), Entry(settings.explained)
    home = next(experiment.model.parameters()).device
    if data.text is not None:
        entry, data = _examined(model, data, settings, home)
    usual = "generation" if entry.last_token else "classification"
    task = Task.of(experiment.task or experiment.resolver.one("task", usual))
    entry = replace(entry, last_token=entry.last_token and task.traits.last_token)
    given = torch.from_numpy(targets) if isinstance(targets, np.ndarray) else None
    guess = experiment.task is None and not entry.last_token
    request = Request(task, guess, settings.output, entry, data.labels, given)
    probe = _probe(data, model, entry)
    subject = Subject(model, probe, request, settings, data.names.features, _shortest(data), home)
    if task.has("prepare"):
        chosen = np.sort(data.inputs.spread(PREPARING_SAMPLES, settings.seed))
        subject = subject.after_preparing(data.read(chosen))
    return subject, data


def _examined(
    model: nn.Module, data: Data, settings: Settings, home: torch.device
) -> tuple[Entry, Data]:
    """On the CPU, unless the model names another device in its code."""
    try:
        return examine_text(model, data, settings.explained)
    except SalcheckError as error:
        device = choose_device(settings.device, home)
        if device == CPU or not is_about_devices(error, device):
            raise
    return examine_text(moved(model, device), data, settings.explained)


def _probe(data: Data, model: nn.Module, entry: Entry) -> Samples:
    """The first few samples, of which the first two differ. A lone one gets a mirrored twin."""
    count = max(2, min(PROBE_SAMPLES, PROBE_BYTES // data.inputs.row_bytes))
    probe = entry.embedded(model, data.read(np.arange(min(count, len(data.inputs)))))
    inputs = probe.inputs
    if others := [row for row in range(len(probe)) if not inputs[row].equal(inputs[0])]:
        return probe[[0, *others]]
    # A table's columns keep their places, since some may be categories.
    twin = inputs[0] * 0.9 if inputs.ndim == 2 else inputs[0].flip(list(range(inputs.ndim - 1)))
    return probe[[0, 0]].at(torch.stack([inputs[0], twin]))


def _shortest(data: Data) -> Samples | None:
    if data.text is None or data.text.real is None:
        return None
    real = data.aligned(data.text.real, np.arange(len(data.inputs)))
    trailing = real.flip(1).int().argmax(1)
    return data.read(trailing.argmax()[None].numpy()) if trailing.any() else None
