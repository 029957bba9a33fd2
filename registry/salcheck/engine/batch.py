"""What an explainer, a control or a measure is handed. All tensors in it are its own copies."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any, Literal, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from salcheck.data.pool import Pool
from salcheck.engine.job import Rows
from salcheck.engine.maps import checked_attributions
from salcheck.engine.regions import Region, regions_of
from salcheck.errors import NotApplicable
from salcheck.model.copies import TRAINED, Weights
from salcheck.model.fast import Tape, Tapes
from salcheck.model.places.grids import Grid, stretched
from salcheck.model.runner import Pass, Runner
from salcheck.registry.plugin import Plugin
from salcheck.seeding import derive, keyed_uniform

T = TypeVar("T")

KEPT_NOISE_BYTES = 256 << 20
INPUT = None
"""Among the places where a gradient is wanted, the input; layers go by their names."""


@dataclass
class ChunkContext:
    """What stays the same for a chunk of samples, whichever variant is explained."""

    pool: Pool
    channel_axis: int | None
    network: Runner | None = None
    tapes: Tapes | None = None
    noise: dict[Hashable, Tensor] = field(default_factory=dict)
    region: Region | None = None


@dataclass
class PassCache:
    """One variant on one chunk. Its explainers share what is computed for any of them."""

    seed: int
    weights: Weights = field(default_factory=dict)
    wants: set[str | None] = field(default_factory=set)
    passes: list[Pass] = field(default_factory=list)
    shared: dict[Hashable, Any] = field(default_factory=dict)


@dataclass
class CallState:
    """One call of one plugin: what it has asked for so far."""

    key: str = ""
    wants: set[str | None] = field(default_factory=set)
    calls: Iterator[int] = field(default_factory=count)
    grids: list[Grid] = field(default_factory=list)
    # The latest copy of the model, with the extra inputs that it is bound to.
    model: tuple[object, nn.Module] | None = None


class ControlBatch:
    """Samples without a model."""

    def __init__(
        self,
        rows: Rows,
        setting: ChunkContext,
        turn: PassCache,
        caller: CallState,
        whole: bool = True,
    ) -> None:
        self._rows, self._setting, self._turn, self._caller = rows, setting, turn, caller
        self._whole = whole

    def __len__(self) -> int:
        return len(self._rows)

    @cached_property
    def inputs(self) -> Tensor:
        return self._rows.inputs.clone()

    @cached_property
    def targets(self) -> Tensor:
        """The class to explain for each sample."""
        return self._rows.targets.clone()

    @cached_property
    def masks(self) -> Tensor:
        """The user's masks as booleans, shaped like the maps."""
        if self._rows.masks is None:
            raise NotApplicable("it needs masks, and none were given.")
        return self._rows.masks.clone()

    @cached_property
    def valid(self) -> Tensor:
        """The positions that count, as booleans shaped like the maps."""
        if self._rows.valid is not None:
            return self._rows.valid.clone()
        inputs, axis = self._rows.inputs, self.channel_axis
        return torch.ones_like(inputs if axis is None else inputs.select(axis, 0), dtype=torch.bool)

    @property
    def channel_axis(self) -> int | None:
        """The axis of `inputs` that maps are summed over, if there is one."""
        return self._setting.channel_axis

    @property
    def seeds(self) -> list[int]:
        """A seed for each sample, the same at every stage, repeat and batch size."""
        return [derive(self._turn.seed, "sample", sample) for sample in self._rows.samples]

    def noise(self, draw: int = 0) -> Tensor:
        """Standard normal noise shaped like the inputs, keyed by seed, sample and draw."""
        inputs, kept = self._rows.inputs, self._setting.noise
        key = self._turn.seed, draw, inputs.shape, *self._rows.samples
        if key in kept:
            return kept[key].clone()
        uniform = keyed_uniform(
            self._rows.samples, inputs[0].numel(), self._turn.seed, "noise", draw
        )
        noise: Tensor = torch.special.ndtri(torch.from_numpy(uniform)).view(inputs.shape).to(inputs)
        if (len(kept) + 1) * noise.nbytes <= KEPT_NOISE_BYTES:
            kept[key] = noise.clone()
        return noise

    def uniform(self, count: int) -> Tensor:
        """`count` numbers between 0 and 1 for each sample, in double precision on the CPU."""
        return torch.from_numpy(
            keyed_uniform(self._rows.samples, count, self._turn.seed, "uniform")
        )

    def background(self, size: int) -> Tensor:
        """Up to `size` of all the run's inputs: a seeded choice, the same in every batch."""
        found = self._setting.pool.take(size)[0].to(self._rows.inputs, copy=True)
        region = self._setting.region
        return found if region is None else region.boxed(found, self.channel_axis)

    def at(self, inputs: Tensor) -> Self:
        """The same samples and model, with other values as inputs."""
        return self._with(replace(self._rows, inputs=inputs.detach()))

    def split(self, size: int) -> Iterator[Self]:
        """The batch in pieces of at most `size` samples."""
        for start in range(0, len(self), max(1, size)):
            yield self._with(self._rows[start : start + max(1, size)])

    def _with(self, rows: Rows) -> Self:
        turn = PassCache(self._turn.seed, self._turn.weights)
        return type(self)(rows, self._setting, turn, self._caller, whole=False)


class Batch(ControlBatch):
    """Samples and one model: the trained one or a randomized one."""

    @property
    def classes(self) -> int:
        return self._network.head.classes

    @property
    def max_rows(self) -> int:
        """How many rows to send through the model at once. The batch itself has no more."""
        return self._network.rows

    @cached_property
    def model(self) -> nn.Module:
        """A private copy in eval mode with the user's module names. It returns logits."""
        extras, network, latest = self._rows.extras, self._network, self._caller.model
        if latest is not None and latest[0] is extras:
            return latest[1]
        self._caller.model = latest = None
        model = network.materialize(self._turn.weights)
        if extras or not network.head.plain:
            network.head.attach(model, lambda rows: _tiled(extras, rows))
        if cut := network.anatomy.cut:
            model.register_forward_hook(lambda _, args, logits: cut.guard(logits, args[0]))
        self._caller.model = extras, model
        return model

    @property
    def forward(self) -> nn.Module:
        """The same logits by the fastest means. Its rows cycle through the batch's samples."""
        return _Forward(self._logits, self._rows.inputs)

    def gradient(self) -> Tensor:
        """The gradient of each target's logit at the input."""
        self._network.anatomy.check_gradient(INPUT)
        gradient = self._pass(INPUT).gradient
        if gradient is None:
            raise NotApplicable("no gradient reaches the input.")
        return gradient.clone(memory_format=torch.contiguous_format)

    def probabilities(self, inputs: Tensor) -> Tensor:
        """The probability of each row's target. The rows cycle through the batch's samples."""
        logits, targets = self._logits(inputs), self._rows.targets.repeat(len(inputs) // len(self))
        return self._network.head.probabilities(logits).gather(1, targets[:, None])[:, 0]

    def layer(self, name: str | None = None) -> tuple[Tensor, Tensor]:
        """A layer's activation and gradient as `[N, channels, *positions]`, in the input's order.

        Without a name: the last convolutional block, or the last patch tokens with a gradient.
        Where the model folds frames into the batch, each frame is a row. A layer without
        positions comes as `[N, channels]`.
        """
        name = self._network.tap(name).name
        self._network.anatomy.check_gradient(name)
        activation, gradient = self._pass(name).layers[name]
        if gradient is None:
            raise NotApplicable(f"no gradient reaches the layer {name!r}.")
        pair = [each.to(self._rows.inputs.dtype, copy=True) for each in (activation, gradient)]
        if activation.ndim > 2 or len(activation) != len(self):
            pair = [self.arrange(each, name, "output") for each in pair]
        return pair[0], pair[1]

    def layer_name(self, name: str | None = None) -> str:
        """The name, checked; without one, that of the module in `model` which `layer()` reads."""
        tap = self._network.tap(name)
        if tap.then:
            tap.give_module(self.model)
        return tap.name

    def arrange(self, values: Tensor, layer: str, end: Literal["input", "output"]) -> Tensor:
        """Values shaped like a layer's input or output, as `[N, channels, *positions]`."""
        grid = self._network.places(self._rows.inputs, self._rows.extras).grid(layer, end)
        self._caller.grids.append(grid)
        return grid.arrange(values)

    def resize(self, maps: Tensor) -> Tensor:
        """Maps `[N, 1, *positions]`, interpolated linearly to attributions with one channel.

        Maps of a layer that was read before are laid where that layer's positions come from.
        """
        inputs, axis = self._rows.inputs, self.channel_axis
        for grid in reversed(self._caller.grids):
            if maps.shape[1:] == (1, *grid.cells):
                return grid.enlarge(maps, inputs.shape)
        axis = axis or (1 if maps.ndim == inputs.ndim else None)
        maps = stretched(maps, [size for a, size in enumerate(inputs.shape) if a not in (0, axis)])
        return maps[:, 0] if axis is None else maps.movedim(1, axis)

    def explain(self, explainer: Plugin) -> Tensor:
        """The attributions of another explainer, named in an option of type `InnerExplainer`."""
        return call_explainer(explainer, self)

    def shared(self, key: Hashable, compute: Callable[[], T]) -> T:
        """`compute()`, run once for all the explainers that ask with this key."""
        if key not in self._turn.shared:
            known = len(self._caller.grids)
            self._turn.shared[key] = compute(), self._caller.grids[known:]
        value, grids = self._turn.shared[key]
        self._caller.grids += grids
        copy: T = tree_map_only(Tensor, Tensor.clone, value)
        return copy

    @property
    def _network(self) -> Runner:
        assert self._setting.network is not None
        return self._setting.network

    def _tape(self, key: Hashable = None) -> Tape | None:
        if self._setting.tapes is None:
            return None
        key = key or (self._caller.key, next(self._caller.calls))
        return self._setting.tapes.get(key, trained=not self._turn.weights)

    def _logits(self, inputs: Tensor) -> Tensor:
        extras, most = _tiled(self._rows.extras, len(inputs)), self.max_rows
        parts = [
            self._network.logits(
                self._turn.weights or TRAINED,
                part,
                {name: rows[index * most : (index + 1) * most] for name, rows in extras.items()},
                self._tape(),
            )
            for index, part in enumerate(inputs.split(most) if len(inputs) > most else [inputs])
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _pass(self, place: str | None) -> Pass:
        """A pass that covers `place`, and whatever the other explainers are known to want."""
        network, rows, turn = self._network, self._rows, self._turn
        if self._whole or place is not INPUT:
            self._caller.wants.add(place)
        for done in turn.passes:
            if place in done.layers or (place is INPUT and done.gradient is not None):
                return done
        places = {place}
        if place is INPUT or network.shares_a_pass(place):
            places |= {p for p in turn.wants if p is INPUT or network.shares_a_pass(p)}
        layers = sorted(name for name in places if name is not INPUT)
        tape = self._tape(frozenset(places) if self._whole else None)
        turn.passes.append(
            network.differentiate(
                turn.weights or TRAINED, rows.inputs, rows.extras, rows.targets,
                INPUT in places, layers, tape,
            )
        )  # fmt: skip
        return turn.passes[-1]


class _Forward(nn.Module):
    """A function as a module. The weights stay out of its user's reach."""

    def __init__(self, function: Callable[[Tensor], Tensor], like: Tensor) -> None:
        super().__init__()
        self._function = function
        # Libraries look at the first parameter to learn the device.
        self.anchor = nn.Parameter(like.new_empty(0), requires_grad=False)
        self.training = False

    def forward(self, inputs: Tensor) -> Tensor:
        return self._function(inputs)


def _tiled(extras: dict[str, Tensor], rows: int) -> dict[str, Tensor]:
    for values in extras.values():
        if rows % len(values):
            raise ValueError(
                f"{rows} rows cannot be matched with the extra inputs of {len(values)} samples;"
                " use batch.split(1)"
            )
    return {name: torch.cat([values] * (rows // len(values))) for name, values in extras.items()}


def call_explainer(plugin: Plugin, batch: ControlBatch) -> Tensor:
    """An explainer's or control's attributions, checked."""
    if plugin.kind == "control":
        if batch._rows.valid is not None and batch._setting.region is None:
            return _control_within_regions(plugin, batch)
        batch = ControlBatch(batch._rows, batch._setting, batch._turn, batch._caller)
    elif batch._rows.extras and len(batch) > 1 and not plugin.traits.rows_cycle:
        # Nothing else tells which sample's extra inputs belong to a row.
        return torch.cat([call_explainer(plugin, sample) for sample in batch.split(1)])
    with torch.enable_grad():
        returned = plugin.bound(batch)
    return checked_attributions(returned, batch._rows.inputs, batch.channel_axis)


def _control_within_regions(plugin: Plugin, batch: ControlBatch) -> Tensor:
    """A control sees inputs without their padding, so that it finds no edge where that begins."""
    axis, maps = batch.channel_axis, torch.zeros_like(batch._rows.inputs)
    for region in regions_of(batch._rows.valid):
        rows = batch._rows[region.rows.tolist()]
        masks, valid = (None if m is None else region.boxed(m) for m in (rows.masks, rows.valid))
        cut = replace(rows, inputs=region.boxed(rows.inputs, axis), masks=masks, valid=valid)
        part = ControlBatch(cut, replace(batch._setting, region=region), batch._turn, CallState())
        found = region.unboxed(call_explainer(plugin, part), rows.inputs, axis).to(maps)
        maps = maps if axis is None else maps.narrow(axis, 0, found.shape[axis])
        maps[region.rows] = found
    return maps
