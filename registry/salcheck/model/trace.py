"""Watches one forward pass: which operations ran, on which tensors, inside which modules.

This needs no symbolic tracing, so it works on any model, and it sees tensors that are used
without their module being called.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import get_unwrapped, is_batchedtensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from salcheck.data.samples import Samples
from salcheck.errors import SalcheckError
from salcheck.model.copies import ModelCopy
from salcheck.model.entry import Entry
from salcheck.model.intercept import operation_name
from salcheck.seeding import generator_states

EXPORTS = {"tolist", "numpy", "__array__"}
_READS = {"__bool__", "__int__", "__float__", "__index__", "item", *EXPORTS}
_READS |= {"equal", "allclose", "is_nonzero", "__contains__", "register_hook"}

Source = tuple[int, int]
"""An operation's index, and which of its outputs. Operation 0 hands the model its input."""


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def memory_of(tensor: Tensor) -> int:
    """The same for all views of a tensor."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def _outside_vmap(tensor: Tensor) -> Tensor:
    """Inside `torch.vmap`, as for the masks of transformers 4, a tensor has no memory."""
    while is_batchedtensor(tensor):
        tensor = get_unwrapped(tensor)
    return tensor


def _autograd_is_ordinary() -> bool:
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):  # Raises in a checkpoint.
            return torch.is_grad_enabled()
    except RuntimeError:
        return False


@dataclass
class Op:
    """One that is not ordinary has its gradient cut off, written by hand, or recomputed.

    `sources`, `makers` and `tracked` describe each input as it was then: which operation returned
    it, which ones wrote its memory, and whether it had a gradient.
    """

    name: str
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    inputs: list[Tensor]
    outputs: list[Tensor]
    caller: str
    is_ordinary: bool
    edits: list[Tensor]
    sources: list[Source | None]
    tracked: list[bool]
    makers: list[set[int]]
    passes_gradient: bool


@dataclass
class Call:
    """One call of a module, which ran the operations from `start` up to `stop`."""

    start: int
    inputs: list[Tensor]
    entry: Source | None
    stop: int = 0
    outputs: list[Tensor] = field(default_factory=list)
    exit: Source | None = None


class Trace(TorchFunctionMode):
    """The record of a pass. It keeps every tensor alive, so their ids stay distinct."""

    def __init__(self, copy: ModelCopy, samples: Samples, entry: Entry) -> None:
        super().__init__()
        self.modules, self.entry, extras = copy.modules, entry, samples.extras
        self.names = {id(tensor): name for name, tensor in copy.trained.items()}
        self.leaf = samples.inputs.detach().requires_grad_(torch.is_grad_enabled())
        self.ops: list[Op] = []
        self.calls: dict[str, list[Call]] = {}
        self.branches_on_data = False
        self._open: list[str] = []
        self._versions: dict[int, int] = {}
        self._sources: dict[int, Source] = {}
        self._allocators: dict[int, int] = {}
        self._editors: dict[int, set[int]] = {}
        attributes = [
            t for m in self.modules.values() for t in vars(m).values() if isinstance(t, Tensor)
        ]
        self._held = [*attributes, *extras.values()]
        self._fixed = {*self.names, *map(id, self._held)}
        self._from_weights = set(self.names)
        before = generator_states()
        with ExitStack() as hooks:
            for name, module in self.modules.items():
                enter, leave = partial(self._enter, name), partial(self._leave, name)
                hooks.enter_context(
                    module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                )
                hooks.enter_context(module.register_forward_hook(leave))
            with self:
                self.inputs = self.leaf.clone()
                self.output = entry.call(copy.model, self.inputs, extras)
        self.is_random = before != generator_states()

    def varies(self, tensor: Tensor) -> bool:
        """Whether a tensor may depend on the explained input."""
        return id(tensor) not in self._fixed

    def source(self, tensor: Tensor) -> Source | None:
        """The latest operation that returned this tensor."""
        return self._sources.get(id(tensor))

    def makers(self, tensor: Tensor) -> set[int]:
        """A tensor with no source may still share memory with one, as a `Variable` does."""
        memory, source = memory_of(tensor), self.source(tensor)
        shares = source is None and memory in self._allocators and self.varies(tensor) and memory
        first = {source[0]} if source else {self._allocators[memory]} if shares else set()
        return first | self._editors.get(memory, set())

    @cached_property
    def uses(self) -> dict[int, list[int]]:
        """For the id of each tensor, the operations that read it."""
        found: dict[int, list[int]] = {}
        for index, op in enumerate(self.ops):
            for tensor in op.inputs:
                found.setdefault(id(tensor), []).append(index)
        return found

    def touching(self, tensors: Iterable[Tensor]) -> set[int]:
        """The operations that read the memory of these tensors, through whichever view."""
        return {index for t in tensors for index in self._readers.get(memory_of(t), ())}

    def ops_of(self, module: str) -> set[int]:
        """The operations that ran during the module's calls."""
        return {op for call in self.calls[module] for op in range(call.start, call.stop)}

    def returning(self, tensor: Tensor, made_at: int = -1) -> list[str]:
        """The modules that returned a tensor, once the operation `made_at` had run."""
        return [
            name
            for name, calls in self.calls.items()
            if any(c.stop > made_at and any(t is tensor for t in c.outputs) for c in calls)
        ]

    @cached_property
    def _readers(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for index, op in enumerate(self.ops):
            for tensor in op.inputs:
                found.setdefault(memory_of(tensor), []).append(index)
        return found

    @cached_property
    def first_use(self) -> dict[str, int]:
        return {name: self.uses[key][0] for key, name in self.names.items() if key in self.uses}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        inputs = list(tensors_in((args, kwargs)))
        tracked = [tensor.requires_grad for tensor in inputs]
        result = func(*args, **(kwargs or {}))
        name = operation_name(func)
        outputs = list(tensors_in(args[0] if name == "__setitem__" else result))
        if mapped := [tensor for tensor in inputs + outputs if is_batchedtensor(tensor)]:
            # Run again outside vmap, a step would act on other axes, and misplace the maps.
            if any(tensor.is_floating_point() or tensor.is_complex() for tensor in mapped):
                raise SalcheckError(
                    "salcheck can follow torch.vmap only over masks and indices. Write that step"
                    " with a batch axis or a loop"
                )
            args, kwargs, inputs, outputs = tree_map_only(
                Tensor, _outside_vmap, (args, kwargs, inputs, outputs)
            )
        if outputs or name in _READS:
            op = Op(
                name, func, (args, kwargs or {}), inputs, outputs,
                self._open[-1] if self._open else "", _autograd_is_ordinary(),
                self._edits(inputs, outputs), list(map(self.source, inputs)), tracked,
                list(map(self.makers, inputs)), any(tensor.requires_grad for tensor in outputs),
            )  # fmt: skip
            self._sources |= {id(t): (len(self.ops), place) for place, t in enumerate(outputs)}
            for tensor in outputs:
                self._allocators.setdefault(memory_of(tensor), len(self.ops))
            for tensor in op.edits:
                self._editors.setdefault(memory_of(tensor), set()).add(len(self.ops))
            self.ops.append(op)
            if not self._from_weights.isdisjoint(map(id, inputs)):
                self.branches_on_data |= name in _READS  # Another variant may take another way.
                self._from_weights.update(map(id, outputs))
            if any(map(self.varies, inputs)):
                self.branches_on_data |= name in _READS
                self._fixed -= {id(t) for t in outputs if id(t) not in self.names}
            else:
                self._fixed.update(map(id, outputs))
        return result

    def _edits(self, inputs: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
        """An operation that works in place returns its input, in a new version."""
        edited = []
        for tensor in outputs:
            memory, version = memory_of(tensor), 0 if tensor.is_inference() else tensor._version
            if version != self._versions.get(memory, 0) and any(tensor is t for t in inputs):
                edited.append(tensor)
            self._versions[memory] = version
        return edited

    def _enter(self, name: str, module: Any, args: Any, kwargs: Any) -> None:
        inputs = list(tensors_in((args, kwargs)))
        entry = self.source(inputs[0]) if inputs else None
        self.calls.setdefault(name, []).append(Call(len(self.ops), inputs, entry))
        self._open.append(name)

    def _leave(self, name: str, module: Any, args: Any, output: Any) -> None:
        call = self.calls[self._open.pop()][-1]
        call.stop, call.outputs = len(self.ops), list(tensors_in(output))
        call.exit = self.source(call.outputs[0]) if call.outputs else None
