"""One watched pass of the trained model, forward and backward, and what follows from it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from salcheck.errors import SalcheckError, describe
from salcheck.model.copies import ModelCopy
from salcheck.model.flow import Flow
from salcheck.model.layers import Blocks
from salcheck.model.probes.outputs import find_head, find_scores
from salcheck.model.trace import Trace
from salcheck.seeding import seeded


@dataclass(frozen=True)
class Probe:
    """Samples to try the model on."""

    inputs: Tensor
    extras: Mapping[str, Tensor]

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: slice | list[int]) -> "Probe":
        return Probe(self.inputs[rows], {name: each[rows] for name, each in self.extras.items()})

    def at(self, inputs: Tensor) -> "Probe":
        return Probe(inputs, self.extras)


def blend(logits: Tensor) -> Tensor:
    """One number a row that hears from every class. A plain sum could cancel."""
    weights = torch.linspace(1, 2 * logits.shape[-1], logits.shape[-1]).to(logits)
    return logits @ weights.sin()


class Observation:
    """`gradient` is that of the first sample's blended logits, at all samples' inputs."""

    def __init__(self, classifier: ModelCopy, probe: Probe, selector: int | str | None) -> None:
        self.classifier, self.probe = classifier, probe
        self.refuses_gradients = ""
        self.trace = trace = self._traced(probe.inputs)
        _refuse_unregistered(trace)
        output, selector = find_scores(trace.output, len(probe), selector)
        self.flow = Flow(trace, lambda: self._traced(probe.inputs.roll(1, [0, -1][len(probe) < 2])))
        self.flow.lead_to(trace, output)
        self.head, self.scores = find_head(trace, self.flow, output, selector)
        self.blocks = Blocks(trace, self.flow)
        self.gradient: Tensor | None = None
        with suppress(RuntimeError), torch.enable_grad():  # The explainers will say what failed.
            self._backward()

    @property
    def logits(self) -> Tensor:
        return self.head.shaped(self.scores.detach())

    def _traced(self, inputs: Tensor) -> Trace:
        """With gradients if the model allows it, since it may then do more."""
        try:
            with torch.enable_grad(), seeded("probe"):
                return Trace(self.classifier, inputs, self.probe.extras)
        except Exception as error:
            self.refuses_gradients = describe(error)
        with model_blamed(self.probe), seeded("probe"):
            return Trace(self.classifier, inputs, self.probe.extras)

    def _backward(self) -> None:
        """Also finds the idle blocks: those whose output is multiplied by zero, or sliced off."""
        ends = {
            name: self.trace.ops[steps[-1]].outputs for name, steps in self.blocks.steps.items()
        }
        tracked = {name: made[0] for name, made in ends.items() if len(made) == 1}
        tracked = {name: tensor for name, tensor in tracked.items() if tensor.requires_grad}
        score, wanted = (
            blend(self.head.shaped(self.scores))[0],
            [self.trace.leaf, *tracked.values()],
        )
        self.gradient, *found = torch.autograd.grad(score, wanted, allow_unused=True)
        if self.gradient is not None and self.gradient.any():
            pairs = zip(tracked, found, strict=True)
            self.blocks.leave_out({n for n, each in pairs if each is not None and not each.any()})


@contextmanager
def model_blamed(probe: Probe) -> Iterator[None]:
    """For a pass over the probe, without gradients."""
    try:
        with torch.no_grad():
            yield
    except (Exception, SystemExit) as error:
        shape = ", ".join(map(str, probe.inputs.shape[1:]))
        extras = f" with {list(probe.extras)}" if probe.extras else ""
        raise SalcheckError(
            f"the model fails on inputs of shape (N, {shape}){extras}: {describe(error)}"
        ) from error


def _refuse_unregistered(trace: Trace) -> None:
    made = {*trace.names, id(trace.leaf)}
    for op in trace.ops:
        for tensor in op.inputs:
            trainable = isinstance(tensor, nn.Parameter) or (
                tensor.is_leaf and tensor.requires_grad
            )
            if trainable and id(tensor) not in made:
                raise SalcheckError(
                    f"model: {op.caller or 'its forward'} uses a trainable tensor of shape"
                    f" {tuple(tensor.shape)} that is not registered, so its trained values"
                    " would survive randomization. Keep layers in an nn.ModuleList, not in a"
                    " list, and tensors in an nn.Parameter."
                )
        made.update(map(id, op.outputs))
