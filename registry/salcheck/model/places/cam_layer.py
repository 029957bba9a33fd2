"""The places at which a class activation map can be read, and the default among them."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Literal

from torch import nn

from salcheck.errors import NotApplicable, OptionError, suggest
from salcheck.model.flow import Flow
from salcheck.model.intercept import RECURRENT
from salcheck.model.layers import Blocks, is_within
from salcheck.model.places.grids import Grid, find_grid
from salcheck.model.places.operations import is_nonlinear
from salcheck.model.places.origins import Origins
from salcheck.model.places.taps import Tap
from salcheck.model.places.tokens import Tokens, find_tokens
from salcheck.model.redraw import is_norm
from salcheck.model.trace import Source, Trace
from salcheck.seeding import seeded

End = Literal["input", "output"]


class Places:
    """Taps by name, and their grids. Nothing is worked out before it is asked for."""

    def __init__(
        self, trace: Trace, flow: Flow, blocks: Blocks, origins: Origins, channel_axis: int | None
    ) -> None:
        self._flow, self._origins, self._channel_axis = flow, origins, channel_axis
        self._modules = trace.modules
        self._counts = {name: len(calls) for name, calls in trace.calls.items()}
        once = {name: calls[0] for name, calls in trace.calls.items() if name and len(calls) == 1}
        self._entries = {name: call.entry for name, call in once.items()}
        self._taps = {name: Tap(name, name, call.exit) for name, call in once.items()}
        top, *lower = order = blocks.from_the_output()
        # A last layer that gives a map for each class is the head, not the features.
        is_head = lower and len(blocks.weight_layers(top)) == 1
        self._blocks = {name: blocks.steps[name] for name in (lower if is_head else order)}
        self._single = {name for name in order if len(blocks.weight_layers(name)) == 1}
        self._weighted = {
            step for name in blocks.weight_layers("") for step in blocks.steps_of(name)
        }
        layers = blocks.weight_layers("")
        self._calls_layers = not layers or not trace.calls.keys().isdisjoint(layers)
        self._grids: dict[Source, Grid] = {}

    def tap(self, name: str) -> Tap:
        if name in self._taps:
            return self._taps[name]
        with suppress(NotApplicable):
            if (last := next(self.candidates())).name == name:
                return last
        if not name or name not in self._modules:
            known = filter(None, self._modules)
            raise OptionError("layer", f"the model has no module {name!r}. {suggest(name, known)}")
        raise OptionError(
            "layer",
            f"the module {name!r} is called {self._counts.get(name, 0)} times in a pass, so it"
            " has no single output. Name one that is called once.",
        )

    def grid(self, name: str, end: End = "output") -> Grid:
        tap = self.tap(name)
        try:
            return self._grid(
                tap.source if end == "output" else self._entries.get(name, tap.source)
            )
        except NotApplicable as cause:
            raise NotApplicable(f"{name!r} cannot be laid over the input: {cause}") from None

    @cached_property
    def tokens(self) -> Tokens:
        return find_tokens(self._flow, self._grid)

    def candidates(self) -> Iterator[Tap]:
        """The last feature maps, then earlier ones: a class token may leave those no gradient."""
        if not self._calls_layers:
            raise NotApplicable(
                "the model does not call its layers as modules, as after torch.export, so none can"
                " be read. Pass the model that it was made from."
            )
        with seeded("places"):
            last, *others = self._last_features()
            first = self._activated(last, others)
        self.grid(first.name)
        yield first
        inner = [n for n in self._taps if n.rpartition(".")[0] == last and self._is_norm(n)]
        below = [n for n in self._blocks if n != last and self._feeds(n, last)][:2]
        for name in (last, *inner[::-1], *below):
            if name in self._taps and self._has_positions(self._taps[name].source):
                yield self._taps[name]

    def _last_features(self) -> list[str]:
        """The blocks of feature maps that feed no other, the latest first."""
        steps, last = self._flow.steps, list[str]()
        if len(steps[0].shapes[0]) > 3 or any(steps[i].convolves for i in self._flow.path):
            for name in self._blocks:
                if not any(self._feeds(name, other) for other in last) and self._has_maps(name):
                    last.append(name)
        if not last:
            raise NotApplicable("the model has no convolutional block or patch tokens to read.")
        last.sort(key=lambda name: -self._blocks[name][-1])
        if self._counts.get(last[0], 0) > 1:
            raise NotApplicable(
                f"its last convolutional block, {last[0]!r}, runs {self._counts[last[0]]} times in"
                " a pass. Name a `layer` that runs once."
            )
        return last

    def _has_maps(self, block: str) -> bool:
        """Neither a recurrent layer nor a one-channel attention gate is a block of feature maps."""
        steps = self._blocks[block]
        is_gate = getattr(self._modules[block], "out_channels", None) == 1 and any(
            self._flow.is_bypassed(index, self._flow.path) for index in steps
        )
        if is_gate or any(self._flow.steps[index].name in RECURRENT for index in steps):
            return False
        if self._convolves(block):
            return True
        # After convolutions, tokens count only in a whole block, and if no axis was pooled away.
        below = (n for n in self._blocks if self._convolves(n) and self._feeds(n, block))
        if (convolution := next(below, None)) is None:
            return self._axes_of(block) > 0
        return block not in self._single and self._axes_of(block) >= max(
            1, self._axes_of(convolution)
        )

    def _convolves(self, block: str) -> bool:
        steps = map(self._flow.steps.__getitem__, self._blocks[block])
        return any(step.convolves and step.shapes[0][2:].numel() > 1 for step in steps)

    def _axes_of(self, block: str) -> int:
        """Along how many of the input's axes the block's output has positions."""
        if not self._has_positions(source := (self._end_of(block), 0)):
            return 0
        grid = self._grid(source)
        return sum(span.cells > 1 for span in (*grid.frames, *grid.spans))

    def _end_of(self, block: str) -> int:
        """The last step with weights and positions or, if that lies on a branch, the very last."""
        steps = self._blocks[block]
        weighted = [index for index in steps[::-1] if index in self._weighted] or steps[::-1]
        if not self._flow.is_bypassed(weighted[0], steps):
            return next((i for i in weighted if self._has_positions((i, 0))), weighted[0])
        source = self._taps[block].source if block in self._taps else None
        return source[0] if source else steps[-1]

    def _activated(self, block: str, parallel: list[str]) -> Tap:
        """The block's output after the activation that follows it, or else after its norm.

        It is followed at least until the outputs of the `parallel` blocks have joined it.
        """
        flow, chain = self._flow, [self._end_of(block)]
        others, bent = list(map(self._end_of, parallel)), self._activates(chain[0])
        end = None if parallel else chain[0]
        for index in [i for i in flow.path if flow.feeds(chain[0], i)][1:]:
            in_norm = self._is_norm(flow.steps[index].caller)
            if (bent and end == chain[-1]) or index in self._weighted:
                break
            if not (in_norm or self._has_positions((index, 0))):
                break
            chain.append(index)
            bent |= self._activates(index)
            complete = all(r <= index for i in chain[:-1] for r in flow.readers.get(i, ()))
            complete &= all(flow.feeds(other, index) for other in others)
            if complete and (end is None or bent or (in_norm and self._returning(index))):
                end = index
        if end is None:
            names = ", ".join(map(repr, [block, *parallel][3::-1]))
            raise NotApplicable(
                f"the model has {1 + len(parallel)} parallel branches, which end in {names}, and no"
                " layer holds the evidence of all. To explain one branch, name its `layer`."
            )
        return self._tap_at(chain[: chain.index(end) + 1], block)

    def _activates(self, index: int) -> bool:
        step = self._flow.steps[index]
        passive = step.slides or index in self._weighted or self._is_norm(step.caller)
        return not passive and bool(step.operands) and is_nonlinear(step)

    def _tap_at(self, chain: list[int], block: str) -> Tap:
        """At the last of these steps, through the latest module that returns one of them."""
        steps = self._flow.steps
        for place in reversed(range(len(chain))):
            if names := self._returning(chain[place]):
                # The widest module that begins no earlier: `layer4`, not `layer4.1`.
                module = min((n for n in names if is_within(names[-1], n)), key=len)
                if place == len(chain) - 1:
                    return self._taps[module]
                then = tuple(steps[index].name for index in chain[place + 1 :])
                key = f"{module.rpartition('.')[2]}+{then[-1].strip('_')}"
                name = f"{steps[chain[-1]].caller}.{key}".lstrip(".")
                callers = tuple(steps[index].caller for index in chain[place + 1 :])
                return self._taps.setdefault(name, Tap(name, module, (chain[-1], 0), then, callers))
        if block not in self._taps:
            raise NotApplicable(f"its last convolutional block, {block!r}, is not called.")
        return self._taps[block]

    def _returning(self, step: int) -> list[str]:
        """The modules that make a step's result and hand it on unread, the innermost last."""
        names = [n for n, tap in self._taps.items() if tap.source == (step, 0) and not tap.then]
        steps = self._flow.steps
        readers = [steps[index].caller for index in self._flow.readers.get(step, ())]
        return [
            name
            for name in names
            if is_within(steps[step].caller, name)
            if not any(is_within(reader, name) for reader in readers)
        ]

    def _feeds(self, first: str, second: str) -> bool:
        return self._flow.feeds(self._blocks[first][0], self._blocks[second][-1])

    def _is_norm(self, name: str) -> bool:
        module: nn.Module = self._modules[name]
        return bool(name) and is_norm(module)

    def _has_positions(self, source: Source | None) -> bool:
        with suppress(NotApplicable):
            return bool(self._grid(source))
        return False

    def _grid(self, source: Source | None) -> Grid:
        if source is None or source[0] not in self._flow.from_input:
            raise NotApplicable("its values do not depend on the input.")
        if source not in self._grids:
            steps = self._flow.steps
            shape = steps[source[0]].shapes[source[1]]
            origin = self._origins.of(source)
            self._grids[source] = find_grid(origin, shape, steps[0].shapes[0], self._channel_axis)
        return self._grids[source]
