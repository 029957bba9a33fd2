"""A model with all that is needed to examine it, and how it is put on a device."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from salcheck.data.samples import Samples
from salcheck.errors import SalcheckError, describe
from salcheck.model.copies import ModelCopy, Weights, tensors_of
from salcheck.model.devices import CPU, choose_device
from salcheck.model.entry import Entry
from salcheck.model.probes.task_choice import Request, prepared
from salcheck.model.rows import is_out_of_memory
from salcheck.seeding import seeded
from salcheck.settings import Settings


class Placed(NamedTuple):
    """`refusal` says why the model is on the CPU, if another device was meant."""

    trained: Weights
    probe: Samples
    request: Request
    refusal: str = ""


@dataclass(frozen=True)
class Subject:
    """A model that `adopt` returned, and all else that any process needs to examine it.

    `shortest` is the text with the most padding on its right, if one has any. `home` is the device
    of the user's own model.
    """

    template: nn.Module
    probe: Samples
    request: Request
    settings: Settings
    features: list[str] | None = None
    shortest: Samples | None = None
    home: torch.device = CPU

    def fresh_copy(self, trained: Weights) -> ModelCopy:
        """With buffers of its own, since a model may write to them."""
        own = {name: trained[name].clone() for name, _ in self.template.named_buffers()}
        return ModelCopy(self.template, {**trained, **own})

    def after_preparing(self, samples: Samples) -> Subject:
        """For a task that must first see the trained model's outputs."""
        trained, probe, request, _ = self.placed()
        samples = samples.to(probe.inputs.device, probe.inputs.dtype)
        task = prepared(request.task, self.fresh_copy(trained), samples, request)
        return replace(self, request=replace(self.request, task=task))

    def placed(self) -> Placed:
        """On the chosen device. By default, a model that works only on the CPU stays there."""
        device = choose_device(self.settings.device, self.home)
        if device == CPU:
            return self._on(CPU)
        try:
            return self._working(self._on(device))
        except Exception as error:
            cause, is_too_large = describe(error), is_out_of_memory(error)
        if is_too_large:
            smaller = 'precision = "bfloat16", or ' * (self.settings.precision == "float32")
            raise SalcheckError(
                f'model: it does not fit on {device}. Set {smaller}device = "cpu". {cause}'
            )
        try:
            on_cpu = self._working(self._on(CPU))
        except Exception:
            return self._on(device)  # The device is not to blame, and the probes say what is.
        refusal = f"works on the CPU, but not on {device}: {cause}"
        if self.settings.device is not None:
            raise SalcheckError(f"device: the model {refusal}")
        return on_cpu._replace(refusal=f"The run is on the CPU. The model {refusal}")

    def _on(self, device: torch.device) -> Placed:
        dtype, halved = next(self.template.parameters()).dtype, set[int]()
        if is_halved := self.settings.precision == "bfloat16":
            if dtype != torch.float32:
                raise SalcheckError(f"precision: a model in {dtype} cannot run in bfloat16.")
            halved = set(map(id, _matrices(self.template)))
        trained = {
            name: tensor.detach().to(device, torch.bfloat16 if id(tensor) in halved else None)
            for name, tensor in tensors_of(self.template).items()
        }
        request = replace(self.request, entry=replace(self.request.entry, halved=is_halved))
        return Placed(trained, self.probe.to(device, dtype), request)

    def _working(self, placed: Placed) -> Placed:
        """With the extra inputs noted that must stay on the CPU, as `lengths` often must."""
        entry, extras = placed.request.entry, placed.probe.extras
        counts = [
            n for n, each in extras.items() if each.ndim == 1 and not each.is_floating_point()
        ]
        model = self.fresh_copy(placed.trained).model
        for names in [(), *((name,) for name in counts), tuple(counts)]:
            for rows in (2, 1):  # Some models take no batch, and some no single sample.
                with suppress(Exception):
                    _call(model, trial := replace(entry, on_cpu=names), placed.probe[:rows])
                    return placed._replace(request=replace(placed.request, entry=trial))
        _call(model, entry, placed.probe[:2])
        return placed


def _call(model: nn.Module, entry: Entry, samples: Samples) -> None:
    with torch.no_grad(), seeded("probe"):
        entry.call(model, samples.inputs.clone(), samples.extras)


def _matrices(model: nn.Module) -> list[Tensor]:
    """They take nearly all the room. Recurrent layers need one type for all their tensors."""
    modules = (module for module in model.modules() if not isinstance(module, nn.RNNBase))
    return [p for module in modules for p in module.parameters(recurse=False) if p.ndim > 1]
