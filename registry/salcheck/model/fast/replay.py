"""Blocks that a variant leaves trained are not run again: their outputs are replayed.

A call is replayed only if its block has the trained tensors and its arguments equal the recorded
ones, so control flow and long skips need no special care. Each recorded call keeps its own small
graph, through which gradients flow back to the new arguments.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

_PLAIN = (Tensor, int, float, str, type(None))


TAPE_BYTES = 768 << 20


@dataclass
class Memory:
    """The storage that recorded calls keep alive."""

    size: int = 0
    _seen: set[int] = field(default_factory=set)

    def keep(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._seen:
            self._seen.add(storage.data_ptr())
            self.size += storage.nbytes()
        return tensor.detach()


@dataclass
class Tape:
    """The calls of one forward pass of the trained model."""

    memory: Memory = field(default_factory=Memory)
    recording: bool = True
    calls: dict[Hashable, Recorded] = field(default_factory=dict)


class Tapes:
    """The tapes of one chunk of samples. Once they fill their share of memory, no more are made."""

    def __init__(self) -> None:
        self._memory = Memory()
        self._tapes: dict[Hashable, Tape] = {}

    def get(self, key: Hashable, trained: bool) -> Tape | None:
        if key not in self._tapes and trained and self._memory.size < TAPE_BYTES:
            self._tapes[key] = Tape(self._memory)
        return self._tapes.get(key)


class Recorded:
    """One call of a block."""

    def __init__(
        self, forward: Callable[..., Any], leaves: list[Any], structure: Any, memory: Memory
    ) -> None:
        self.forward, self.structure = forward, structure
        self.leaves = [
            leaf.detach().requires_grad_(_needs_grad(leaf)) if isinstance(leaf, Tensor) else leaf
            for leaf in leaves
        ]
        with torch.autograd.graph.saved_tensors_hooks(memory.keep, lambda tensor: tensor):
            self.outputs, self.output_structure = self.run(self.leaves)
        tree_map_only(Tensor, memory.keep, [self.leaves, self.outputs])
        self.versions = self._versions()

    def run(self, leaves: list[Any]) -> tuple[list[Any], Any]:
        args, kwargs = tree_unflatten(leaves, self.structure)
        return tree_flatten(self.forward(*args, **kwargs))

    def matches(self, leaves: list[Any], structure: Any) -> bool:
        return (
            structure == self.structure
            and self.versions == self._versions()
            and all(isinstance(output, _PLAIN) for output in self.outputs)
            and all(map(_same, leaves, self.leaves, strict=True))
        )

    def replay(self, leaves: list[Any], copy: bool) -> Any:
        outputs = _Bridge.apply(self, *leaves) if any(map(_needs_grad, leaves)) else self.outputs
        if copy:
            outputs = [out.clone() if isinstance(out, Tensor) else out for out in outputs]
        return tree_unflatten(list(outputs), self.output_structure)

    def _versions(self) -> list[int]:
        return [t._version for t in (*self.leaves, *self.outputs) if isinstance(t, Tensor)]


class _Bridge(torch.autograd.Function):
    """Joins a recorded call's graph to the graph of the current pass."""

    @staticmethod
    def forward(ctx: Any, recorded: Recorded, *leaves: Any) -> tuple[Any, ...]:
        ctx.recorded, ctx.leaves = recorded, leaves
        ctx.set_materialize_grads(False)
        outputs = [out.detach() if isinstance(out, Tensor) else out for out in recorded.outputs]
        ctx.mark_non_differentiable(
            *(
                new
                for new, old in zip(outputs, recorded.outputs, strict=True)
                if isinstance(old, Tensor) and not old.requires_grad
            )
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        leaves, outputs = ctx.recorded.leaves, ctx.recorded.outputs
        if higher_order := torch.is_grad_enabled():
            leaves = list(ctx.leaves)
            outputs, _ = ctx.recorded.run(leaves)
        pairs = [
            (out, grad) for out, grad in zip(outputs, incoming, strict=True) if grad is not None
        ]
        wanted = ctx.needs_input_grad[1:]
        if not pairs:
            return (None,) * (1 + len(leaves))
        with torch.enable_grad():
            root = _Root.apply([grad for _, grad in pairs], *(out for out, _ in pairs))
        found = iter(
            torch.autograd.grad(
                root,
                [leaf for leaf, needed in zip(leaves, wanted, strict=True) if needed],
                retain_graph=True,
                create_graph=higher_order,
                allow_unused=True,
            )
        )
        return None, *(next(found) if needed else None for needed in wanted)


class _Root(torch.autograd.Function):
    """Hands gradients to outputs. As `grad_outputs`, they make torch spend 0.5 s on an import."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *outputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return outputs[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.gradients


def _needs_grad(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.requires_grad and torch.is_grad_enabled()


def _same(new: Any, old: Any) -> bool:
    if not isinstance(old, Tensor):
        return isinstance(old, _PLAIN) and type(new) is type(old) and new == old
    if not isinstance(new, Tensor) or (new.shape, new.dtype) != (old.shape, old.dtype):
        return False
    if _needs_grad(new) != old.requires_grad:
        return False
    return (new.data_ptr(), new.stride()) == (old.data_ptr(), old.stride()) or torch.equal(new, old)
