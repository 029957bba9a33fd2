"""Moves a ReLU behind the max pooling that follows it, where it has far fewer values to touch.

Values and gradients stay exactly the same. Operations are told apart by the module that calls them
and by the shape of a sample in their input.
"""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from salcheck.model.fast.rules import intercept
from salcheck.model.places.taps import Tap
from salcheck.model.trace import Op, Trace

RELUS = ("relu", "relu_")
POOLS = tuple(f"{kind}max_pool{dims}d" for kind in ("", "adaptive_") for dims in (1, 2, 3))

Shape = tuple[int, ...]


class LateRelus:
    def __init__(self) -> None:
        self.suspended: frozenset[Shape] = frozenset()
        self._shapes: dict[int, Shape] = {}
        self._hides: dict[str, set[Shape]] = {}

    def move(self, trace: Trace, modules: Mapping[str, nn.Module]) -> set[int]:
        """Rewrite a copy of the traced modules. Gives the operations that no longer run."""
        pool_of, moved = dict(_pairs(trace)), set()
        skipping: dict[str, set[Shape]] = {}
        rectifying: dict[str, set[Shape]] = {}
        for shape in {_shape(trace.ops[relu]) for relu in pool_of}:
            pools, relus = (_find(trace, names, shape) for names in (POOLS, RELUS))
            if not pools <= set(pool_of.values()):
                continue
            for caller in {trace.ops[relu].caller for relu in relus}:
                if (own := trace.ops_of(caller) & relus) <= pool_of.keys():
                    moved |= own
                    skipping.setdefault(caller, set()).add(shape)
                    for relu in own:
                        rectifying.setdefault(trace.ops[pool_of[relu]].caller, set()).add(shape)
        for caller, shapes in skipping.items():
            intercept(modules[caller], RELUS, partial(self._relu, shapes))
        for caller, shapes in rectifying.items():
            intercept(modules[caller], POOLS, partial(self._pool, shapes))
        for relu in pool_of:
            self._shapes[relu] = _shape(trace.ops[relu])
            for name in trace.returning(trace.ops[relu].outputs[0], made_at=relu):
                self._hides.setdefault(name, set()).add(_shape(trace.ops[relu]))
        return moved

    def suspend_for(self, tapped: Collection[Tap]) -> None:
        """Leave in place the ReLUs whose output is to be read."""
        shapes = {shape for tap in tapped for shape in self._hides.get(tap.module, ())}
        steps = (tap.source[0] for tap in tapped if tap.source)
        self.suspended = frozenset(shapes | {self._shapes[i] for i in steps if i in self._shapes})

    def _relu(self, shapes: set[Shape], relu: Any, input: Tensor, **options: Any) -> Any:
        return input if input.shape[1:] in shapes - self.suspended else relu(input, **options)

    def _pool(
        self, shapes: set[Shape], pool: Any, input: Tensor, *args: Any, **options: Any
    ) -> Any:
        pooled = pool(input, *args, **options)
        if input.shape[1:] not in shapes - self.suspended:
            return pooled
        # A ReLU by another name, which an enclosing module's rule cannot mistake for its own.
        return torch.threshold(pooled, 0, 0)


def _pairs(trace: Trace) -> Iterator[tuple[int, int]]:
    """Each ReLU whose input and output are from then on read by one max pooling alone."""
    for index, op in enumerate(trace.ops):
        if op.name in RELUS and op.is_ordinary and trace.varies(op.inputs[0]):
            later = [other for other in trace.touching(op.inputs + op.outputs) if other > index]
            pool = trace.ops[later[0]] if len(later) == 1 else op
            only_pools = pool.name in POOLS and pool.is_ordinary and len(pool.outputs) == 1
            if only_pools and pool.inputs[0] is op.outputs[0]:
                yield index, later[0]


def _find(trace: Trace, names: tuple[str, ...], shape: Shape) -> set[int]:
    return {index for index, op in enumerate(trace.ops) if op.name in names and _shape(op) == shape}


def _shape(op: Op) -> Shape:
    return op.inputs[0].shape[1:]
