"""The built-in trainer: Adam on the task's loss, with a rate that falls over the last fifth."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from salcheck.data.arrays import RowReader
from salcheck.data.columns import Labels
from salcheck.data.dataset import Data
from salcheck.errors import SalcheckError
from salcheck.model.copies import moved, tensors_of, unwrapped
from salcheck.model.devices import CPU, is_about_devices
from salcheck.model.head import Head
from salcheck.model.trace import tensors_in
from salcheck.recipe import Recipe, Training
from salcheck.seeding import derive, seeded
from salcheck.training.quality import labels_for, output_on, quality

MOST_EPOCHS = 400
STEADY_SHARE = 0.8
MEMORIZED = 0.98
TRIAL_SAMPLES, TRIAL_EPOCHS, TRIAL_SEED = (32, 256), 2, 20_240_229

Behaviour = list[float] | None
"""How a short training moved some outputs. None if it gave no numbers."""


def recipe_of(training: Training) -> Recipe:
    return Recipe(**{key: getattr(training, key) for key in Recipe.model_fields})


def train(
    model: nn.Module,
    head: Head,
    data: Data,
    labels: Labels,
    seed: int,
    recipe: Recipe,
    on_epoch: Callable[[int], None] = lambda epoch: None,
) -> int:
    """Train in place and return the number of epochs. The seed fixes order and dropout.

    Without `recipe.epochs`, the rate starts to fall once the labels are memorized.
    """
    loss = head.task.part("loss", "loss to train on")
    optimizer = torch.optim.Adam(model.parameters(), recipe.learning_rate, fused=True)
    order = np.random.default_rng(derive(seed, "order"))
    # Batches of even size, since batch norm cannot train on a last batch of one.
    batches = max(1, round(len(labels) / recipe.batch_size))
    total, epoch = recipe.epochs or MOST_EPOCHS, 0
    while epoch < total:
        rate = min(1.0, (total - epoch) / (total * (1 - STEADY_SHARE)))
        optimizer.param_groups[0]["lr"] = recipe.learning_rate * rate
        model.train()
        with torch.enable_grad(), seeded(seed, "epoch", epoch):
            for indices in np.array_split(order.permutation(len(labels)), batches):
                optimizer.zero_grad()
                output = output_on(model, head, data, indices)
                loss(output, labels_for(model, labels[indices])).backward()
                optimizer.step()
        epoch += 1
        on_epoch(epoch)
        looking = recipe.epochs is None and total == MOST_EPOCHS and epoch % 4 == 0
        if looking and quality(model, head, data, labels).value >= MEMORIZED:
            total = min(total, math.ceil(epoch / STEADY_SHARE))
    model.eval()
    return total


def train_with(
    fit: Callable[..., object], given: nn.Module, data: Data, labels: Labels, seed: int
) -> nn.Module:
    """What a user's `fit` trained: the model that it returned, or else the one it was given."""
    model = _fitted(fit, given, data.inputs.for_user(), labels, seed)
    if odd := tensors_of(model).keys() ^ tensors_of(given).keys():
        raise SalcheckError(f"fit returned another kind of model: {min(odd)} is not in both.")
    return model


def _fitted(
    fit: Callable[..., object], fresh: nn.Module, inputs: Any, labels: Labels, seed: int
) -> nn.Module:
    """All on the model's device. A `fit` that wants its data, or all, on the CPU gets that next."""
    device = next(fresh.parameters()).device
    places = [(device, device)] * isinstance(inputs, Tensor) + [(device, CPU), (CPU, CPU)]
    errors = []
    for of_model, of_data in dict.fromkeys(places):
        model = fresh if device == CPU else moved(moved(fresh, CPU), of_model)
        try:
            own = inputs.to(of_data) if isinstance(inputs, Tensor) else inputs
            taught = torch.tensor(labels) if of_data == CPU else labels_for(model, labels)
            with torch.enable_grad(), seeded(seed, "fit"):
                returned = fit(model.train(), own, taught, seed)
            return unwrapped(returned) if isinstance(returned, nn.Module) else model
        except Exception as error:
            if not is_about_devices(error, device):
                raise
            errors.append(error)
    raise errors[0]


def trial_training(
    fresh: Callable[[], nn.Module],
    head: Head,
    data: Data,
    training: Training,
) -> Behaviour:
    """Train on a few samples, to learn whether the trainer still does what it did.

    A `fit` that fails on so few, or finds no full batch in them, is given more.
    """
    labels, fit, recipe = data.labels, training.fit, recipe_of(training)
    if labels is None:
        return None
    short = recipe.model_copy(update={"epochs": min(recipe.epochs or TRIAL_EPOCHS, TRIAL_EPOCHS)})

    def outputs(model: nn.Module) -> Tensor:
        with torch.no_grad(), seeded("pass"):
            output = output_on(model.eval(), head, data, data.inputs.spread(8, TRIAL_SEED))
        found = next(tensors_in(output))
        return found.reshape(len(found), -1)[:, :16].flatten().cpu().double()

    def attempt(count: int, double: bool) -> Tensor:
        few, taught, model = data, labels, fresh().double() if double else fresh()
        if double or count < len(labels):
            chosen = data.inputs.spread(count, TRIAL_SEED)
            read = data.read(chosen)
            inputs = read.inputs.double() if double and data.text is None else read.inputs
            few = Data.of(RowReader(inputs, floating=False), extra_inputs=read.extras)
            taught = labels[chosen]
        before = outputs(model)
        if fit is None:
            train(model, head, few, taught, TRIAL_SEED, short)
        else:
            model = train_with(fit, model, few, taught, TRIAL_SEED)
        return outputs(model) - before

    change = None
    for count in sorted({min(count, len(labels)) for count in (*TRIAL_SAMPLES, len(labels))}):
        # In single precision, Adam blows up the rounding in a gradient that should be zero, as
        # before a batch norm. Two machines then differ by percents.
        for double in (True, False) if count <= TRIAL_SAMPLES[-1] else (False,):
            with suppress(Exception, SystemExit):  # The real training reports errors.
                change = attempt(count, double)
                break
        else:
            change = None
        if change is not None and change.any():
            break
    return None if change is None or not change.isfinite().all() else change.tolist()


def behaves_alike(then: Behaviour, now: Behaviour, tolerance: float = 1e-4) -> bool:
    if then is None or now is None or len(then) != len(now):
        return False
    return math.dist(then, now) <= tolerance * math.hypot(*then)
