"""Notes what a plugin is handed, and tells afterwards what it has changed."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from salcheck.errors import NotApplicable
from salcheck.kit.faults import Fault
from salcheck.model.copies import tensors_of
from salcheck.process import HOOKS, ProcessState

_VALUES = ("inputs", "targets", "masks", "valid", "region", "model", "forward")
_METHODS = ("gradient", "layer", "attention", "noise", "uniform", "background", "shared")


class Watch:
    """Begins before a call; `end` undoes what the call did to the whole process."""

    def __init__(self) -> None:
        self._tensors: dict[int, tuple[str, Tensor, Tensor]] = {}
        self._models: dict[int, tuple[str, nn.Module, dict[str, Any], set[str]]] = {}
        self._process = ProcessState()

    def note(self, name: str, value: Any) -> Any:
        if isinstance(value, nn.Module) and id(value) not in self._models:
            self._models[id(value)] = name, value, _state(value), _hooked(value)
        for leaf in tree_leaves(value):
            if isinstance(leaf, Tensor) and id(leaf) not in self._tensors:
                self._tensors[id(leaf)] = name, leaf, leaf.detach().clone()
        return value

    def end(self) -> list[Fault]:
        return [*self._restore_process(), *self._changes()]

    def _restore_process(self) -> Iterator[Fault]:
        dtype, hooks = self._process.restore()
        if dtype:
            yield Fault("globals", f"it set torch's default dtype to {dtype}")
        if hooks:
            yield Fault("hooks", "it left a global hook, which acts on every module")

    def _changes(self) -> Iterator[Fault]:
        for name, tensor, before in self._tensors.values():
            if not _same(tensor, before):
                yield Fault("changed", f"it changed {name} in place")
        for name, model, state, hooked in self._models.values():
            now = _state(model)
            if parts := [key for key in state | now if not _same(state.get(key), now.get(key))]:
                yield Fault("changed", f"it changed {parts[0]} of {name}")
            if left := _hooked(model) - hooked:
                yield Fault("hooks", f"it left a hook on {min(left)} of {name}")


class Watched:
    """A batch that tells a `Watch` of everything that it hands out."""

    def __init__(self, batch: Any, watch: Watch) -> None:
        self._batch, self._watch = batch, watch

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._batch)  # For isinstance(batch, salcheck.Batch).

    def __len__(self) -> int:
        return len(self._batch)

    def __getattr__(self, name: str) -> Any:
        if name == "model":
            with suppress(NotApplicable):
                self._batch.layer_name()  # It may add a module, which is not the plugin's doing.
        member, note = getattr(self._batch, name), self._watch.note
        if name in _METHODS:
            return lambda *args, **keys: note(f"batch.{name}()", member(*args, **keys))
        return note(f"batch.{name}", member) if name in _VALUES else member

    def at(self, inputs: Tensor) -> Watched:
        return Watched(self._batch.at(inputs), self._watch)

    def split(self, size: int) -> Iterator[Watched]:
        return (Watched(part, self._watch) for part in self._batch.split(size))


def _state(model: nn.Module) -> dict[str, Any]:
    """What decides the logits. Gradients and `requires_grad` do not."""
    state: dict[str, Any] = {}
    for name, module in model.named_modules():
        state[f"the module {name!r}"] = id(module), vars(module).get("forward")
        state[f"the mode of {name!r}" if name else "the mode"] = module.training
    return state | {name: tensor.detach().clone() for name, tensor in tensors_of(model).items()}


def _hooked(model: nn.Module) -> set[str]:
    modules = {
        f"the module {name!r}" if name else "the root"
        for name, module in model.named_modules()
        if any(getattr(module, f"_{kind}") for kind in HOOKS)
    }
    return modules | {name for name, tensor in model.named_parameters() if tensor._backward_hooks}


def _same(a: Any, b: Any) -> bool:
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return type(a) is type(b) and bool(a == b)
    return (a.shape, a.dtype) == (b.shape, b.dtype) and torch.allclose(a, b, 0, 0, equal_nan=True)
