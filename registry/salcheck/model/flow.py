"""How data flows through a traced pass, from the input to the explained output.

A flow holds no activations. Each of its steps can be run again on other values, which is how
salcheck learns what an operation does without knowing it by name.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from salcheck.model.trace import EXPORTS, Op, Source, Trace, tensors_in
from salcheck.seeding import seeded

SLIDING = ("conv", "pool", "interpolate", "upsample")


@dataclass(frozen=True, eq=False)
class Operand:
    """In a step's arguments, the place of real or complex values that depend on the input."""

    source: Source | None
    shape: torch.Size
    is_complex: bool
    has_gradient: bool
    device: torch.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def noise(self, seed: int = 0) -> Tensor:
        """Uniform between -1 and 1."""
        dtype = torch.complex64 if self.is_complex else torch.float32
        generator = torch.Generator().manual_seed(seed)
        return (
            torch.empty(self.shape, dtype=dtype)
            .uniform_(-1, 1, generator=generator)
            .to(self.device)
        )


@dataclass(eq=False)
class Step:
    """One operation. `parents` are the steps whose values it reads."""

    name: str
    caller: str
    function: Callable[..., Any]
    leaves: list[Any]
    structure: Any
    shapes: list[torch.Size]
    dtype: torch.dtype | None
    weights: list[str]
    parents: set[int]
    reads_indices: bool
    is_ordinary: bool
    passes_gradient: bool

    @cached_property
    def operands(self) -> list[Operand]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Operand)]

    @property
    def slides(self) -> bool:
        """Whether it is one of torch's operations that move a window over positions."""
        return any(word in self.name for word in SLIDING)

    @property
    def convolves(self) -> bool:
        return "conv" in self.name

    @property
    def is_discrete(self) -> bool:
        """Whether it gives booleans or whole numbers."""
        return self.dtype is None or not (self.dtype.is_floating_point or self.dtype.is_complex)

    def run(
        self, values: list[Tensor], constant: Callable[[Tensor], Tensor] | None = None
    ) -> list[Tensor]:
        """The outputs for these operands. `constant` replaces each other real tensor."""
        given = iter(values)

        def filled(leaf: Any) -> Any:
            if isinstance(leaf, Operand):
                return next(given).clone()
            if not isinstance(leaf, Tensor):
                return leaf
            if not leaf.is_floating_point():
                return leaf.clone()
            return constant(leaf) if constant else leaf.to(torch.float32, copy=True)

        args, kwargs = tree_unflatten([filled(leaf) for leaf in self.leaves], self.structure)
        with torch.no_grad():
            result = self.function(*args, **kwargs)
        return list(tensors_in(args[0] if self.name == "__setitem__" else result))


class Flow:
    """The `live` steps reach the output. Those on the `path` also depend on the input.

    `again` traces other inputs. It is called only if values leave torch, as for NumPy.
    """

    def __init__(self, trace: Trace, output: Tensor, again: Callable[[], Trace]) -> None:
        self.steps: list[Step] = []
        self.from_input: set[int] = set()
        # The steps that read values which came back from outside torch.
        self.reentries: set[int] = set()
        self._upstream: list[int] = []
        self._learned = {name for name, _ in trace.modules[""].named_parameters()}
        exported = any(op.name in EXPORTS and trace.varies(op.inputs[0]) for op in trace.ops)
        others = again().ops if exported else []
        with seeded("flow"):
            for index, op in enumerate(trace.ops):
                self._add(index, op, trace, others[index] if index < len(others) else op)
        ends = trace.makers(output) or range(len(self.steps))
        self.live = {index for end in ends for index in self.leading_to(end)}
        self.path = sorted(self.live & self.from_input)

    def leading_to(self, step: int) -> Iterator[int]:
        return (index for index in range(step + 1) if self.feeds(index, step))

    def feeds(self, first: int, second: int) -> bool:
        """Whether one step is the other, or lies upstream of it."""
        return bool(self._upstream[second] >> first & 1)

    @cached_property
    def readers(self) -> dict[int, list[int]]:
        """For each step, the later ones that read it on the way to the output."""
        found: dict[int, list[int]] = {}
        for index in sorted(self.live):
            for parent in self.steps[index].parents:
                found.setdefault(parent, []).append(index)
        return found

    @cached_property
    def meetings(self) -> dict[str, int]:
        """For each model tensor that reaches the output, the step where it meets the input."""
        meets: dict[int, int] = {}
        found: dict[str, int] = {}
        for index in sorted(self.live, reverse=True):
            later = (meets[reader] for reader in self.readers.get(index, ()))
            last = self.path[-1] if self.path else index
            meets[index] = index if index in self.from_input else min(later, default=last)
            for name in self.steps[index].weights:
                found[name] = min(meets[index], found.get(name, meets[index]))
        return found

    @cached_property
    def drops_gradients(self) -> list[int]:
        """The steps on the path that take real values with a gradient, and give them without."""
        return [
            index
            for index in self.path
            if not (self.steps[index].is_discrete or self.steps[index].passes_gradient)
            if any(operand.has_gradient for operand in self.steps[index].operands)
        ]

    def inflows(self, step: int) -> set[Source | None]:
        """The different tensors that a step reads and that depend on the input."""
        return {operand.source for operand in self.steps[step].operands}

    @cached_property
    def weighted(self) -> set[int]:
        """The steps on the path at which learned parameters come in."""
        direct = {i for i in self.path if not self._learned.isdisjoint(self.steps[i].weights)}
        return direct | {step for name, step in self.meetings.items() if name in self._learned}

    def precedes_weights(self, step: int) -> bool:
        """Whether a step's result is the same in every randomized model."""
        return not any(self.feeds(other, step) for other in self.weighted)

    def is_bypassed(self, step: int, among: Collection[int]) -> bool:
        """Whether one of these later steps reads data that went around the step."""
        return any(
            parent < step < reader and parent in self.from_input
            for reader in among
            for parent in self.steps[reader].parents
        )

    def _add(self, index: int, op: Op, trace: Trace, other: Op) -> None:
        parents, varying = set[int](), []
        twins = other.inputs if other.name == op.name else op.inputs
        for place, (tensor, makers) in enumerate(zip(op.inputs, op.makers, strict=True)):
            twin = twins[place] if place < len(twins) else tensor
            differs = twin is not tensor and not twin.equal(tensor)
            is_traced = not self.from_input.isdisjoint(makers)
            varying.append(is_traced or index == 0 or op.tracked[place] or differs)
            # What was made out of sight may come from any earlier step.
            parents |= self.from_input if varying[-1] and not is_traced else makers
            is_whole = op.tracked[place] or (is_traced and op.sources[place] is not None)
            if index and varying[-1] and not is_whole:
                self.reentries.add(index)
        step = _step(op, varying, parents, trace)
        if any(varying) and (index == 0 or _heeds_values(step)):
            self.from_input.add(index)
        else:
            step.parents -= self.from_input
        self.steps.append(step)
        upstream = 1 << index
        for parent in step.parents:
            upstream |= self._upstream[parent]
        self._upstream.append(upstream)


def _step(op: Op, varying: list[bool], parents: set[int], trace: Trace) -> Step:
    described: dict[int, Any] = {}
    for tensor, source, varies, tracked in zip(
        op.inputs, op.sources, varying, op.tracked, strict=True
    ):
        if varies and (tensor.is_floating_point() or tensor.is_complex()):
            described[id(tensor)] = (
                source,
                tensor.shape,
                tensor.is_complex(),
                tracked,
                tensor.device,
            )

    def without_activations(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return Operand(*described[id(leaf)]) if id(leaf) in described else leaf.detach()

    leaves, structure = tree_flatten(op.arguments) if any(varying) else ([], None)
    return Step(
        op.name, op.caller, op.function, list(map(without_activations, leaves)), structure,
        [tensor.shape for tensor in op.outputs], op.outputs[0].dtype if op.outputs else None,
        [trace.names[id(tensor)] for tensor in op.inputs if id(tensor) in trace.names], parents,
        any(v and id(t) not in described for t, v in zip(op.inputs, varying, strict=True)),
        op.is_ordinary, op.passes_gradient,
    )  # fmt: skip


def _heeds_values(step: Step) -> bool:
    """False for what takes only a shape or a type from the input, as `zeros_like` does."""
    if step.passes_gradient or step.reads_indices or step.dtype in (None, torch.bool):
        return True
    values = [1e3 * operand.noise() for operand in step.operands]
    try:
        first, second = step.run(values), step.run([-2 * value for value in values])
    except Exception:
        return True
    return len(first) != len(second) or not all(map(torch.equal, first, second, strict=True))
