"""Divides a model into blocks, in the order in which data flows through them."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from salcheck.contracts import Layer
from salcheck.errors import SalcheckError, suggest
from salcheck.model.flow import Flow
from salcheck.model.redraw import Owner, is_norm
from salcheck.model.trace import Trace

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def is_within(name: str, module: str) -> bool:
    return not module or name == module or name.startswith(module + ".")


def lineage(name: str) -> Iterator[str]:
    """A module or tensor, and the modules that hold it, up to the root."""
    while name:
        yield name
        name = name.rpartition(".")[0]
    yield ""


class Blocks:
    """`names` are the modules at which the descent from the root stops.

    `steps` holds those with weights that lie between the input and the output, and their steps.
    """

    def __init__(self, trace: Trace, flow: Flow) -> None:
        self._trace, self._flow = trace, flow
        self._steps = _steps_by_module(trace, flow)
        self._layers: dict[str, list[str]] = {}
        self._total = len(self.weight_layers(""))
        mergers = {flow.steps[i].caller for i in flow.path if len(flow.inflows(i)) > 1}
        self._merging = {type(trace.modules[name]) for name in mergers}
        # If all layers of one instance lie on a branch, as in a residual sum, the class is a block.
        self._residual = {type(trace.modules[name]) for name in mergers if self._branches(name)}
        self.names = list(self._descend(""))
        self.steps = {name: self._steps[name] for name in self.names if self.weight_layers(name)}
        self.steps = self.steps or {"": flow.path}

    def leave_out(self, idle: set[str]) -> None:
        """These blocks do not move the output. Their tensors join another's stage."""
        kept = {name: steps for name, steps in self.steps.items() if name not in idle}
        self.steps = kept or self.steps

    def weight_layers(self, name: str) -> list[str]:
        """The innermost modules with a matrix or kernel that the input passes on its way."""
        if name not in self._layers:
            module = self._trace.modules[name]
            inner = [] if _is_atomic(module) else self._children(name)
            own = is_parametrized(module) or any(
                parameter.ndim > 1 or hasattr(module, "in_features")
                for parameter in module.parameters(recurse=False)
            )
            counts = own and name in self._steps and not is_norm(module)
            below = [layer for child in inner for layer in self.weight_layers(child)]
            self._layers[name] = below or [name] * counts
        return self._layers[name]

    def steps_of(self, module: str) -> list[int]:
        return self._steps.get(module, [])

    def from_the_output(self) -> list[str]:
        """By the longest chain of blocks between each and the output; then the latest first."""
        depths: dict[str, int] = {}
        for name in sorted(self.steps, key=lambda name: -self.steps[name][0]):
            above = (depths[other] + 1 for other in depths if self.feeds(name, other))
            depths[name] = max(above, default=0)
        return sorted(depths, key=depths.__getitem__)

    def feeds(self, first: str, second: str) -> bool:
        return self._flow.feeds(self.steps[first][0], self.steps[second][-1])

    def _children(self, name: str) -> list[str]:
        keys = (key for key, _ in self._trace.modules[name].named_children())
        names = (f"{name}.{key}".lstrip(".") for key in keys if key != "parametrizations")
        return [child for child in names if child in self._trace.modules]

    def _branches(self, name: str) -> bool:
        own = self.steps_of(name)
        starts = (self._steps[layer][0] for layer in self.weight_layers(name))
        return all(self._flow.is_bypassed(start, own) for start in starts)

    def _descend(self, parent: str) -> Iterator[str]:
        for name in self._children(parent):
            if self._is_block(name, self._trace.modules[parent]):
                yield name
            else:
                yield from self._descend(name)

    def _is_block(self, name: str, parent: nn.Module) -> bool:
        module, count = self._trace.modules[name], len(self.weight_layers(name))
        if _is_atomic(module):
            return True
        if count <= 1:
            return name in self._trace.calls or not isinstance(module, _CONTAINERS)
        dominant = 2 * count > self._total
        if type(module) in self._residual:
            return count < self._total and not (dominant and count > 8)
        # One that begins at the input, or holds most layers, is a wrapped model with a skip in it.
        if type(module) in self._merging and not dominant:
            return not all(
                map(self._flow.precedes_weights, self._flow.steps[self._steps[name][0]].parents)
            )
        holds_list = any(
            isinstance(self._trace.modules[inner], _CONTAINERS) and len(layers) > 1
            for inner, layers in self._layers.items()
            if is_within(inner, name)
        )
        return isinstance(parent, _CONTAINERS) and not holds_list and not dominant


def _is_atomic(module: nn.Module) -> bool:
    return (
        is_parametrized(module) or isinstance(module, nn.MultiheadAttention) or not module._modules
    )


def _steps_by_module(trace: Trace, flow: Flow) -> dict[str, list[int]]:
    """The steps on the path that ran in each module, or used its tensors without calling it."""
    found: dict[str, set[int]] = {}
    for index in flow.path[1:]:
        for name in lineage(flow.steps[index].caller):
            found.setdefault(name, set()).add(index)
    for tensor, index in flow.meetings.items():
        holders = list(lineage(tensor))[1:]
        # What a module computes without the input, such as a text's embedding, is a constant.
        reader = flow.steps[trace.first_use[tensor]].caller
        if holders[0] not in trace.calls and (reader in found or not reader):
            for name in holders:
                found.setdefault(name, set()).add(index)
    return {name: sorted(steps) for name, steps in found.items()}


def default_layers(
    trace: Trace, flow: Flow, owners: Sequence[Owner], blocks: Blocks
) -> list[Layer]:
    """Layers from the output down. Each other tensor joins the block that feeds its first use."""
    order = blocks.from_the_output()
    home_of = {step: name for name in order for step in blocks.steps[name]}
    by_time = sorted(home_of)

    def nearest(step: int) -> str:
        below = (each for each in reversed(by_time) if flow.feeds(each, step))
        above = (each for each in by_time if flow.feeds(step, each))
        found = next(below, None) or next(above, None)
        return home_of[found] if found else order[-1]

    members: dict[str, list[str]] = {name: [] for name in order}
    home = order[-1]
    for owner in owners:
        block = next((name for name in lineage(owner.name) if name in members), None)
        used = [flow.meetings[name] for name in owner.tensors.values() if name in flow.meetings]
        for tensor in owner.tensors.values():
            if block is not None:
                home = block
            elif used:
                home = nearest(flow.meetings.get(tensor, min(used)))
            elif _is_dead_end(owner, trace):
                continue
            # Otherwise it never ran, and stays with the tensor that is declared before it.
            members[home].append(tensor)
    return [Layer(name or "model", tuple(members[name])) for name in order if members[name]]


def named_layers(
    trace: Trace, flow: Flow, owners: Sequence[Owner], blocks: Blocks, named: Sequence[str]
) -> list[Layer]:
    """Layers from the output down. Each lasts from one of `named` until the next begins."""
    for index, name in enumerate(named):
        if not name or name not in trace.modules:
            raise SalcheckError(
                f"layers[{index}]: the model has no module {name!r}."
                f" {suggest(name, filter(None, trace.modules))}"
            )
    starts = _start_times(trace, named)
    order, times = list(starts), list(starts.values())
    from_the_first = times[:1] <= [min(steps[0] for steps in blocks.steps.values())]
    members: dict[str | None, list[str]] = {}
    home: str | None = order[0] if from_the_first and order else None
    for owner in owners:
        around = [name for name in order if is_within(owner.name, name)]
        used = [trace.first_use[name] for name in owner.tensors.values() if name in trace.first_use]
        if flow.meetings.keys().isdisjoint(owner.tensors.values()) and _is_dead_end(owner, trace):
            continue
        for tensor in owner.tensors.values():
            time = trace.first_use.get(tensor, min(used, default=None))
            if around and time is None:
                home = max(around, key=len)
            elif time is not None:
                index = bisect_right(times, time) - 1
                home = order[max(index, 0)] if index >= 0 or from_the_first else None
            members.setdefault(home, []).append(tensor)
    for index, name in enumerate(named):
        if flow.meetings.keys().isdisjoint(members.get(name, ())):
            cause = "has no weights that reach the output" if name in starts else "never runs"
            raise SalcheckError(f"layers[{index}]: the module {name!r} {cause}.")
    return [Layer(name, tuple(members[name])) for name in order[::-1]]


def _is_dead_end(owner: Owner, trace: Trace) -> bool:
    """For tensors that did not reach the output: whether they ran, and no other input differs."""
    ran = not trace.first_use.keys().isdisjoint(owner.tensors.values())
    return ran and not trace.branches_on_data


def _start_times(trace: Trace, modules: Sequence[str]) -> dict[str, int]:
    """When each module begins, in that order. Modules that did not run are left out."""
    times = {}
    for module in modules:
        moments = [
            calls[0].start for name, calls in trace.calls.items() if is_within(name, module)
        ] or [time for name, time in trace.first_use.items() if is_within(name, module)]
        if moments:
            times[module] = min(moments)
    return dict(sorted(times.items(), key=lambda item: (item[1], len(item[0]))))
