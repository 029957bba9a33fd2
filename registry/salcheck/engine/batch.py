"""What an explainer or a measure is handed. All tensors in it are its own copies."""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from salcheck.data.samples import Samples
from salcheck.engine.attributions import checked_attributions
from salcheck.engine.caches import INPUT, CallState, ChunkContext, Cost, Meter, PassCache, Places
from salcheck.engine.control_batch import ControlBatch
from salcheck.engine.valid import valid_parts
from salcheck.errors import NotApplicable
from salcheck.model.attention.reader import Attention
from salcheck.model.copies import TRAINED
from salcheck.model.fast import Tape
from salcheck.model.places.grids import stretched
from salcheck.model.runner import Pass, Runner
from salcheck.registry.plugin import Plugin
from salcheck.seeding import seeded


class Batch(ControlBatch):
    """Samples and one model: the trained one or a randomized one."""

    @property
    def classes(self) -> int:
        """How many columns `forward` and `model` return."""
        return self._runner.anatomy.choices if self._runner.task.traits.shows_all else 1

    @property
    def max_rows(self) -> int:
        """How many rows to send through the model at once. The batch itself has no more."""
        return self._runner.rows

    @cached_property
    def model(self) -> nn.Module:
        """A private copy in eval mode with the user's module names. It returns as `forward`."""
        runner, latest = self._runner, self._call.model
        bound_to = None if self._bound.targets is None and not self._bound.extras else self._bound
        if latest is not None and latest[0] is bound_to:
            return latest[1]
        self._call.model = latest = None
        model = runner.for_explainer(self._cache.weights)
        runner.head.attach(model, self._bound)
        if cut := runner.anatomy.cut:
            model.register_forward_hook(lambda _, args, scores: cut.guard(scores, args[0]))
        if (meter := self._call.meter).limit < math.inf:
            model.register_forward_pre_hook(
                lambda _, args: meter.spend(len(args[0]) if args else 0)
            )
        self._call.model = bound_to, model
        return model

    @property
    def forward(self) -> nn.Module:
        """A classifier's logits, or else the score as `[rows, 1]`, by the fastest means.

        Its rows cycle through the batch's samples.
        """
        return _Forward(
            lambda inputs: self._run(self._bound.at(inputs), self._runner.columns),
            self._samples.inputs,
        )

    def score(self, inputs: Tensor) -> Tensor:
        """The explained number of each row. The rows cycle through the batch's samples."""
        task = self._runner.task
        return self._run(self._samples.at(inputs), lambda out, rows: task.score(out, rows.targets))

    def probabilities(self, inputs: Tensor) -> Tensor:
        """The probability of each row's target. The rows cycle through the batch's samples."""
        if self._runner.head.is_probability:
            return self.score(inputs)
        of = self._runner.task.part("probabilities", "probabilities")
        return self._run(self._samples.at(inputs), lambda output, rows: of(output, rows.targets))

    def score_and_probability(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Both from one pass. The second is None if the task has no probabilities."""
        task = self._runner.task
        if self._runner.head.is_probability or not task.has("probabilities"):
            scores = self.score(inputs)
            return scores, scores if self._runner.head.is_probability else None

        def read(output: Any, rows: Samples) -> Tensor:
            both = task.score(output, rows.targets), task.parts.probabilities(output, rows.targets)
            return torch.stack(both, 1)

        found = self._run(self._samples.at(inputs), read)
        return found[:, 0], found[:, 1]

    def mean(self) -> Tensor:
        """The mean of all the run's samples, shaped like the inputs. For text, of their tokens."""
        found = self._as_inputs(self._context.pool.substitutes.mean)
        return (found.mean(0) if self.is_text else found).expand_as(self._samples.inputs).clone()

    def other(self) -> Tensor:
        """For each sample, another of the run's samples: a seeded choice."""
        samples, substitutes = self._samples, self._context.pool.substitutes
        return self._as_inputs(substitutes.others(samples.indices, self._cache.seed))

    @property
    def special_tokens(self) -> list[str]:
        """Which of "mask", "unknown" and "padding" are known for this model."""
        return list(self._runner.head.entry.specials)

    def special(self, name: str) -> Tensor:
        """That token's embedding in this model, at every position of the inputs."""
        if name not in self.special_tokens:
            raise NotApplicable(f"it needs the {name} token, and no tokenizer has named one.")
        number = torch.tensor([[self._runner.head.entry.specials[name]]])
        return self._as_inputs(number).expand_as(self._samples.inputs).clone()

    def explain_again(self, inputs: Tensor) -> Tensor:
        """For a measure: the maps of the same explainer, view and weights at other inputs."""
        if self._call.again is None:
            raise NotApplicable("it explains other inputs, so it needs an explainer, not maps.")
        own = self._samples.inputs
        if len(inputs) % len(own) or inputs.shape[1:] != own.shape[1:]:
            raise ValueError(
                f"explain_again got shape {tuple(inputs.shape)} for inputs of {tuple(own.shape)}"
            )
        sets = inputs.detach().to(own).split(len(own))
        return torch.cat([self._call.again(self._samples.at(each)) for each in sets])

    def gradient(self) -> Tensor:
        """The gradient of each sample's score at the input."""
        self._runner.anatomy.check_gradient(INPUT)
        gradient = self._pass(INPUT).gradient
        if gradient is None:
            raise NotApplicable("no gradient reaches the input.")
        return gradient.clone(memory_format=torch.contiguous_format)

    def layer(self, name: str | None = None) -> tuple[Tensor, Tensor]:
        """A layer's activation and gradient as `[N, channels, *positions]`, in the input's order.

        Without a name: the last convolutional block, or the last patch tokens with a gradient.
        Where the model folds frames into the batch, each frame is a row. A layer without
        positions comes as `[N, channels]`.
        """
        name = self._runner.anatomy.tap(name).name
        self._runner.anatomy.check_gradient(name)
        activation, gradient = self._pass(name).layers[name]
        if gradient is None:
            raise NotApplicable(f"no gradient reaches the layer {name!r}.")
        pair = [each.to(self._samples.inputs.dtype, copy=True) for each in (activation, gradient)]
        if activation.ndim > 2 or len(activation) != len(self):
            pair = [self.arrange(each, name, "output") for each in pair]
        return pair[0], pair[1]

    def layer_name(self, name: str | None = None) -> str:
        """The name, checked; without one, that of the module in `model` which `layer()` reads."""
        tap = self._runner.anatomy.tap(name)
        if tap.then:
            tap.give_module(self.model)
        return tap.name

    def arrange(self, values: Tensor, layer: str, end: Literal["input", "output"]) -> Tensor:
        """Values shaped like a layer's input or output, as `[N, channels, *positions]`."""
        grid = self._runner.anatomy.places_at(self._samples).grid(layer, end)
        self._call.grids.append(grid)
        return grid.arrange(values)

    def resize(self, maps: Tensor) -> Tensor:
        """Maps `[N, 1, *positions]`, interpolated linearly to attributions with one channel.

        Maps of a layer that was read before are laid where that layer's positions come from.
        """
        inputs, axis = self._samples.inputs, self.channel_axis
        for grid in reversed(self._call.grids):
            if maps.shape[1:] == (1, *grid.cells):
                return grid.enlarge(maps, inputs.shape)
        axis = axis or (1 if maps.ndim == inputs.ndim else None)
        maps = stretched(maps, [size for a, size in enumerate(inputs.shape) if a not in (0, axis)])
        return maps[:, 0] if axis is None else maps.movedim(1, axis)

    def attention(self, summary: Callable[[Attention], Any] = Attention._make) -> Any:
        """The `Attention` of every layer, computed once for all explainers.

        It is large. A `summary` gets it for a few samples at a time, and only its results are kept.
        """
        read = partial(self._runner.attention.read, self._cache.weights, self._samples, summary)
        self._call.meter.spend(len(self))
        return self.shared((Attention, summary), lambda: read(self.once(Attention, dict)))

    def over_tokens(self, values: Tensor) -> Tensor:
        """A value for each token of `attention()`, as attributions with one channel."""
        grid = self._runner.anatomy.places_at(self._samples).tokens.grid
        return grid.over_input(values, self._samples.inputs.shape)

    def explain(self, explainer: Plugin) -> Tensor:
        """The attributions of another explainer, named in an option of type `InnerExplainer`."""
        return _call(explainer, self)

    def shared[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """`compute()`, run once for all the explainers that ask with this key."""
        if key not in self._cache.shared:
            known, before = len(self._call.grids), self._call.meter.cost
            self._cache.shared[key] = compute(), self._call.grids[known:]
            self._call.meter.note(self._cache, key, before)
        self._call.meter.borrow(self._cache, key)
        value, grids = self._cache.shared[key]
        self._call.grids += grids
        copy: T = tree_map_only(Tensor, Tensor.clone, value)
        return copy

    @property
    def _runner(self) -> Runner:
        assert self._context.runner is not None
        return self._context.runner

    @cached_property
    def _bound(self) -> Samples:
        """What a row of `forward` depends on besides its input."""
        shows_all = self._runner.task.traits.shows_all
        return replace(self._samples, targets=None) if shows_all else self._samples

    def _tape(self, key: Hashable = None) -> Tape | None:
        if self._context.tapes is None:
            return None
        key = key or (self._call.plugin, next(self._call.calls))
        return self._context.tapes.get(key, trained=not self._cache.weights)

    def _run(self, samples: Samples, read: Callable[[Any, Samples], Tensor]) -> Tensor:
        samples = replace(samples, inputs=samples.inputs.to(self._samples.inputs))
        self._call.meter.spend(len(samples))
        parts = self._runner.run(self._cache.weights or TRAINED, samples, read, self._tape)
        scores, cut = parts[0] if len(parts) == 1 else torch.cat(parts), self._runner.anatomy.cut
        return scores if cut is None else cut.guard(scores, samples.inputs)

    def _pass(self, place: str | None) -> Pass:
        """A pass that covers `place`, and whatever the other explainers are known to read."""
        runner, cache = self._runner, self._cache
        if self._whole or place is not INPUT:
            self._call.places.add(place)
        for done in cache.passes:
            if place in done.layers or (place is INPUT and done.gradient is not None):
                self._call.meter.borrow(cache, id(done))
                return done
        before, places = self._call.meter.cost, {place}
        self._call.meter.spend(len(self))
        if place is INPUT or runner.shares_a_pass(place):
            places |= {each for each in cache.places if each is INPUT or runner.shares_a_pass(each)}
        layers = sorted(name for name in places if name is not INPUT)
        tape, weights = self._tape(frozenset(places) if self._whole else None), cache.weights
        done = runner.differentiate(
            weights or TRAINED, self._samples, INPUT in places, layers, tape
        )
        cache.passes.append(done)
        self._call.meter.note(cache, id(done), before)
        cache.scores = cache.scores or done.scores
        return done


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


def attributions(
    plugin: Plugin,
    samples: Samples,
    context: ChunkContext,
    cache: PassCache,
    most_passes: float = math.inf,
) -> tuple[Tensor, Places, Cost]:
    """One seeded call of an explainer or control, where it read gradients, and what it cost."""

    def call() -> tuple[Tensor, Places, Cost]:
        state = CallState(plugin, meter=Meter(most_passes * len(samples)))
        with seeded(cache.seed, "explain", samples.start):
            found = _call(plugin, Batch(samples, context, cache, state))
        return found, frozenset(state.places), state.meter.cost

    if context.runner is None:
        return call()
    samples = context.runner.looked_up_again(cache.weights, samples)
    return context.runner.or_plain(call)


def _call(plugin: Plugin, batch: Batch) -> Tensor:
    samples = batch._samples
    given: ControlBatch = batch
    if plugin.kind == "control":
        if samples.valid is not None and batch._context.part is None:
            return _within_valid_parts(plugin, batch)
        given = ControlBatch(samples, batch._context, batch._cache, batch._call)
    elif len(batch) > 1 and not (plugin.traits.rows_cycle or batch._bound.are_interchangeable):
        # Nothing else tells which sample's extra inputs and target belong to a row.
        return torch.cat([_call(plugin, sample) for sample in batch.split(1)])
    with torch.enable_grad():
        returned = plugin.bound(given)
    return checked_attributions(returned, samples.inputs, batch.channel_axis)


def _within_valid_parts(plugin: Plugin, batch: Batch) -> Tensor:
    """A control sees inputs without their padding, so that it finds no edge where that begins."""
    axis, maps = batch.channel_axis, torch.zeros_like(batch._samples.inputs)
    for part in valid_parts(batch.words >= 0 if batch.is_text else batch._samples.valid):
        own = batch._samples[part.rows.tolist()]
        shaped_like_maps = {name: getattr(own, name) for name in ("masks", "valid", "region")}
        boxed: Any = {name: part.boxed(m) for name, m in shaped_like_maps.items() if m is not None}
        cut = replace(own, inputs=part.boxed(own.inputs, axis), **boxed)
        context = replace(batch._context, part=part, once=None)
        found = _call(plugin, Batch(cut, context, batch._cache))
        found = part.unboxed(found, own.inputs, axis).to(maps)
        maps = maps if axis is None else maps.narrow(axis, 0, found.shape[axis])
        maps[part.rows] = found
    return maps
