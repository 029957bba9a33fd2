"""The tuned copy of a model: rewritten for cheaper passes, and replaying its unchanged blocks."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from salcheck.model.copies import TRAINED, ModelCopy, Weights
from salcheck.model.fast.folding import find_folds, skip_norm
from salcheck.model.fast.linear import PRODUCTS, faster_product, is_large_product
from salcheck.model.fast.pooling import LateRelus
from salcheck.model.fast.replay import Recorded, Tape
from salcheck.model.fast.rules import intercept
from salcheck.model.fast.sharing import shareable
from salcheck.model.fast.stem import Stem, is_stem
from salcheck.model.intercept import Intercept
from salcheck.model.layers import Blocks, is_within
from salcheck.model.places.taps import Tap
from salcheck.model.trace import Trace


@dataclass
class _Derived:
    """Installed tensors that are computed from a variant's, and kept while those stay."""

    sources: list[str]
    targets: list[str]
    compute: Callable[..., tuple[Tensor, ...]]
    last: tuple[list[Tensor | None], tuple[Tensor, ...]] | None = None

    def values(self, given: list[Tensor | None]) -> dict[str, Tensor]:
        if self.last is None or any(a is not b for a, b in zip(given, self.last[0], strict=True)):
            self.last = given, self.compute(*given)
        return dict(zip(self.targets, self.last[1], strict=True))


def _view_as_reshape(view: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`view` refuses channels-last tensors that `reshape` accepts."""
    if kwargs or isinstance(args[0], torch.dtype):
        return view(tensor, *args, **kwargs)
    return tensor.reshape(*args)


class FastCopy(ModelCopy):
    def __init__(
        self, template: nn.Module, trained: Weights, trace: Trace, blocks: Blocks, rewrite: bool
    ) -> None:
        super().__init__(template, trained)
        self._original = trained
        self._derived: list[_Derived] = []
        self._variant: tuple[Weights, Weights] = TRAINED, TRAINED
        self._replayable: dict[str, set[str]] = {}
        self._session: tuple[Tape, set[str], Counter[str]] | None = None
        self.hidden: set[str] = set()
        self.lenient = False
        self.gains = ["frozen weights"]
        self._relus = LateRelus()
        self._omitted: set[int] = set()
        # A branch that the probe did not take might need what is left out, and so might a hook.
        hooked = any(m._backward_hooks or m._backward_pre_hooks for m in self.modules.values())
        if rewrite and not trace.branches_on_data and not hooked:
            self._omit(trace)
        if rewrite:
            self._rearrange(trace)
        if not trace.is_random:
            self._replay_blocks(trace, blocks)

    def release(self) -> None:
        """Break the cycles that would keep the weights alive until a full collection."""
        for module in self.modules.values():
            vars(module).pop("forward", None)

    def _omit(self, trace: Trace) -> None:
        """Fold norms and move ReLUs."""
        folds = list(find_folds(trace))
        for fold in folds:
            weight, bias = fold.sources[:2]
            self._slots.setdefault(bias, [(self.modules[fold.convolution]._parameters, "bias")])
            self._derived.append(_Derived(fold.sources, [weight, bias], partial(_arranged, fold)))
            skip_norm(self.modules[fold.norm])
            self.hidden.update(fold.hides)
        moved = self._relus.move(trace, self.modules)
        self._omitted = {fold.op for fold in folds} | moved
        self.gains += [f"{len(folds)} norms folded"] * bool(folds)
        self.gains += ["pooling before ReLU"] * bool(moved)

    def _rearrange(self, trace: Trace) -> None:
        folded = {derived.targets[0] for derived in self._derived}
        kernels = [
            f"{name}.weight"
            for name, module in self.modules.items()
            if isinstance(module, nn.Conv2d | nn.Conv3d) and f"{name}.weight" in self.trained
        ]
        for name in set(kernels) - folded:
            self._derived.append(_Derived([name], [name], partial(_arranged, lambda w: (w,))))
        self.gains += ["channels-last"] * bool(kernels)
        for module in filter(is_stem, self.modules.values()) if trace.inputs.is_cpu else ():
            module._conv_forward = Stem(module)
        callers = {op.caller for op in trace.ops if is_large_product(op)}
        for name in callers:
            intercept(self.modules[name], PRODUCTS, faster_product)
        self.gains += ["faster linear layers"] * bool(callers)
        for derived in self._derived:
            self.trained |= derived.values([self._original.get(name) for name in derived.sources])
        self.install(self.trained)
        self.install(TRAINED)

    def _replay_blocks(self, trace: Trace, blocks: Blocks) -> None:
        for name, reads, edited in shareable(trace, blocks, self._omitted):
            self._replayable[name] = reads | {t for t in self._slots if is_within(t, name)}
            module = self.modules[name]
            module.forward = partial(self._call, name, module.forward, edited)
        self.gains += [f"{len(self._replayable)} blocks shared"] * bool(self._replayable)

    def _call(self, name: str, forward: Any, edited: bool, /, *args: Any, **kwargs: Any) -> Any:
        if self._session is None or name not in self._session[1]:
            return forward(*args, **kwargs)
        tape, _, counts = self._session
        counts[name] += 1
        # A ReLU that is back in its place changes what blocks return, and may edit it.
        suspended = self._relus.suspended
        key, edited = (name, counts[name], suspended), edited or bool(suspended)
        leaves, structure = tree_flatten((args, kwargs))
        if tape.recording:
            tape.calls[key] = Recorded(forward, leaves, structure, tape.memory)
            return tape.calls[key].replay(leaves, edited)
        found = tape.calls.get(key)
        if found is not None and found.matches(leaves, structure):
            return found.replay(leaves, edited)
        return forward(*args, **kwargs)

    @contextmanager
    def using(
        self, weights: Weights, tape: Any = None, tapped: Collection[Tap] = ()
    ) -> Iterator[None]:
        if weights and weights is not self._variant[0]:
            installed = dict(weights)
            for derived in self._derived:
                if any(name in weights for name in derived.sources):
                    given = [weights.get(n, self._original.get(n)) for n in derived.sources]
                    installed |= derived.values(given)
            self._variant = weights, installed
        changed = self._variant[1] if weights else TRAINED
        self.install(changed)
        if tape is not None:
            unchanged = {
                name
                for name, tensors in self._replayable.items()
                if tensors.isdisjoint(changed) and not any(tap.needs(name) for tap in tapped)
            }
            self._session = tape, unchanged, Counter()
        self._relus.suspend_for(tapped)
        try:
            with Intercept(_view_as_reshape, ["view"]) if self.lenient else nullcontext():
                yield
        finally:
            self._relus.suspend_for(())
            self._session = None
            if tape is not None:
                tape.recording = False


def _arranged(compute: Callable[..., tuple[Tensor, ...]], *sources: Any) -> tuple[Tensor, ...]:
    weight, *rest = compute(*sources)
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(weight.ndim)
    return weight.to(memory_format=layout or torch.preserve_format), *rest
