"""One watched pass of the trained model, forward and backward, and what follows from it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from salcheck.data.samples import Samples
from salcheck.errors import SalcheckError, describe
from salcheck.model.copies import ModelCopy
from salcheck.model.flow import Flow
from salcheck.model.head import joined
from salcheck.model.layers import Blocks
from salcheck.model.probes.outputs import find_head
from salcheck.model.probes.task_choice import Request, read
from salcheck.model.trace import Trace
from salcheck.seeding import seeded


def blend(scores: Tensor) -> Tensor:
    """One number a row that hears from every column. A plain sum could cancel."""
    weights = torch.linspace(1, 2 * scores.shape[-1], scores.shape[-1]).to(scores)
    return scores @ weights.sin()


class Observation:
    """`gradient` is that of the first sample's blended scores, at all samples' inputs."""

    def __init__(self, copy: ModelCopy, samples: Samples, request: Request) -> None:
        self.copy, self.samples, self._request = copy, samples, request
        self.refuses_gradients = ""
        self.trace = trace = self._traced(samples)
        _refuse_unregistered(trace)
        found = read(trace, samples, request)
        self.head, self.choices = found.head, found.choices
        self.samples = replace(samples, targets=found.targets)
        with torch.enable_grad(), trace:
            scores = self.head.task.columns(self.head.shaped(found.output), found.targets)
        self.scores = scores.detach()
        # A score near zero may be a mean of larger numbers, and carries their rounding.
        self.size = float(found.output.detach().abs().max()) if self.head.shape else 0.0
        others = samples.inputs.roll(1, 0 if len(samples) > 1 else -1)
        self.flow = Flow(trace, scores, lambda: self._traced(samples.at(others)))
        self.blocks = Blocks(trace, self.flow)
        self.gradient: Tensor | None = None
        self.gradient_crosses = False
        with (
            suppress(RuntimeError, SalcheckError),
            torch.enable_grad(),
        ):  # The explainers will say what failed.
            self._backward(scores)

    def _traced(self, samples: Samples) -> Trace:
        """With gradients if the model allows it, since it may then do more."""
        try:
            with torch.enable_grad(), seeded("probe"):
                return Trace(self.copy, samples, self._request.entry)
        except Exception as error:
            self.refuses_gradients = describe(error)
        with model_blamed(samples), seeded("probe"):
            return Trace(self.copy, samples, self._request.entry)

    def with_targets(self, samples: Samples) -> Samples:
        """Other samples of the probe, with their targets."""
        task, given = self.head.task, self._request.targets_of(samples, self.choices)
        if task.traits.shows_all:  # Its columns do not depend on them.
            return replace(
                samples, targets=torch.zeros_like(samples.indices).to(self.scores.device)
            )
        rows = 1 if self.head.alone else len(self.samples)
        with model_blamed(samples), seeded("probe"):
            parts = [samples[at : at + rows] for at in range(0, len(samples), rows)]
            output = tree_map(joined, *(self.head.output(self.copy.model, part) for part in parts))
            return replace(samples, targets=task.fix(output, given, samples))

    def _backward(self, scores: Tensor) -> None:
        leaf, blends = self.trace.leaf, blend(scores)
        if self.trace.is_random and len(leaf) > 1:  # No value can show that it mixes samples.
            back = torch.autograd.grad(blends[1], leaf, retain_graph=True, allow_unused=True)[0]
            self.gradient_crosses = back is not None and bool(back[0].nan_to_num().any())
        self.gradient, idle = self._idle_blocks(self.trace, blends[0], set(self.blocks.steps))
        if self.gradient is not None:
            self.gradient_crosses |= bool(self.gradient[1:].nan_to_num().any())
        # Where a mask or an index chooses, a block may be idle for these samples alone.
        given, steps = self._request.given, map(self.flow.steps.__getitem__, self.flow.path)
        chooses = self.samples.extras or self.trace.branches_on_data
        chooses = chooses or any(step.is_discrete for step in steps)
        if given is not None and not self.head.task.traits.shows_all:
            chooses = chooses or len(given.unique()) > 1
        if idle and not chooses:
            again = self._traced(self.samples.at(jittered(self.samples.inputs)))
            output = find_head(again, self.head.task, self.head.selector)[1]
            score = blend(self.head.task.columns(self.head.shaped(output), self.samples.targets))
            self.blocks.leave_out(self._idle_blocks(again, score.sum(), idle)[1])

    def _idle_blocks(
        self, trace: Trace, score: Tensor, names: set[str]
    ) -> tuple[Tensor | None, set[str]]:
        """The gradient at the input, and the blocks that are multiplied by zero or sliced off."""
        steps = {name: self.blocks.steps[name][-1] for name in names}
        ends = {name: trace.ops[at].outputs for name, at in steps.items() if at < len(trace.ops)}
        tracked = {name: made[0] for name, made in ends.items() if len(made) == 1}
        tracked = {name: tensor for name, tensor in tracked.items() if tensor.requires_grad}
        wanted = [trace.leaf, *tracked.values()]
        gradient, *found = torch.autograd.grad(score, wanted, allow_unused=True)
        if gradient is None or not gradient.any():
            return gradient, set()
        pairs = zip(tracked, found, strict=True)
        return gradient, {name for name, each in pairs if each is not None and not each.any()}


def jittered(inputs: Tensor) -> Tensor:
    """Nearby inputs, in which no value is exactly zero and no switch exactly off."""
    noise = torch.rand(inputs.shape, generator=torch.Generator().manual_seed(0)).to(inputs)
    return inputs + 0.1 * (inputs.mean() - inputs) * (noise + 0.1)


@contextmanager
def model_blamed(samples: Samples) -> Iterator[None]:
    """For a pass without gradients."""
    try:
        with torch.no_grad():
            yield
    except (Exception, SystemExit) as error:
        shape = ", ".join(map(str, samples.inputs.shape[1:]))
        names = [name for name in samples.extras if name.isidentifier()]
        extras = f" with {names}" if names else ""
        clash = isinstance(error, TypeError) and " argument" in str(error)
        advice = ". `explained` names the argument that takes the inputs." if clash else ""
        raise SalcheckError(
            f"the model fails on inputs of shape (N, {shape}){extras}: {describe(error)}{advice}"
        ) from error


def _refuse_unregistered(trace: Trace) -> None:
    made = {*trace.names, id(trace.leaf)}
    for op in trace.ops:
        for tensor in op.inputs:
            trains = isinstance(tensor, nn.Parameter) or (tensor.is_leaf and tensor.requires_grad)
            if trains and id(tensor) not in made:
                raise SalcheckError(
                    f"model: {op.caller or 'its forward'} uses a trainable tensor of shape"
                    f" {tuple(tensor.shape)} that is not registered, so its trained values"
                    " would survive randomization. Keep layers in an nn.ModuleList, not in a"
                    " list, and tensors in an nn.Parameter."
                )
        made.update(map(id, op.outputs))
