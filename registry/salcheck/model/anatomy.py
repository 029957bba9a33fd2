"""All that experiments on the trained model find out about it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from salcheck.data.samples import Samples
from salcheck.errors import SalcheckError
from salcheck.model.copies import TRAINED, Weights
from salcheck.model.head import Head
from salcheck.model.intercept import RECURRENT
from salcheck.model.layers import default_layers, named_layers
from salcheck.model.places.cam_layer import Places
from salcheck.model.places.grids import find_channel_axis
from salcheck.model.places.origins import Origins
from salcheck.model.places.taps import Tap
from salcheck.model.probes.cuts import find_cut
from salcheck.model.probes.ignored import Ignored
from salcheck.model.probes.independence import observe
from salcheck.model.probes.observation import Observation
from salcheck.model.probes.outputs import as_probabilities, ends_in_squashes
from salcheck.model.probes.slopes import Slopes
from salcheck.model.redraw import Owner, find_owners, is_statistic
from salcheck.model.rows import MOST_ROWS, Rows, best_rows
from salcheck.model.subject import Placed, Subject
from salcheck.seeding import seeded

_ALONG_AN_AXIS = (*RECURRENT, "stft", "fft_rfft", "fft_fft", "unfold")


class Anatomy:
    """It keeps none of the activations of the pass that it is made from."""

    @staticmethod
    def of(subject: Subject) -> tuple[Anatomy, Observation]:
        placed = subject.placed()
        fresh, most = partial(subject.fresh_copy, placed.trained), subject.settings.batch_size
        seen, notes = observe(fresh, placed.probe, placed.request, most or MOST_ROWS)
        return Anatomy(subject, placed, seen, notes), seen

    def __init__(
        self, subject: Subject, placed: Placed, seen: Observation, notes: list[str]
    ) -> None:
        trained, probe, self._request, self.left_on_cpu = placed
        trace, flow, settings = seen.trace, seen.flow, subject.settings
        self._subject, self._flow, self._probe, self._notes = subject, flow, seen.samples, notes
        self.trained, self.owners, self.choices = (
            trained,
            find_owners(subject.template),
            seen.choices,
        )
        self.device, self.dtype = probe.inputs.device, probe.inputs.dtype
        self.shape, ndim = probe.inputs.shape[1:], probe.inputs.ndim
        self.rows = Rows(1 if seen.head.alone else settings.batch_size or best_rows(trace, trained))
        self.layers = default_layers(trace, flow, self.owners, seen.blocks)
        idle = (o for o in self.owners if trace.first_use.keys().isdisjoint(o.tensors.values()))
        self._unseen = [owner.name for owner in idle if trace.branches_on_data]
        self._top = self.layers[0].tensors
        self.head = _with_kind_of_output(seen, self._top)
        if settings.layers:
            self.layers = named_layers(trace, flow, self.owners, seen.blocks, settings.layers)
        origins, self._slopes = Origins(flow), Slopes(seen.copy, seen.head, self.rows)
        self.is_text = self.head.entry.embedding is not None
        named = 2 if self.is_text else settings.channel_axis
        self.channel_axis = (
            find_channel_axis(flow, origins) if named is None else channel_axis_of(named, ndim)
        )
        # A waveform has two axes too, but some layer moves along it.
        steps = map(flow.steps.__getitem__, flow.path)
        self.is_table = ndim == 2 and not any(s.slides or s.name in _ALONG_AN_AXIS for s in steps)
        self.places = Places(trace, flow, seen.blocks, origins, self.channel_axis)
        self._places = {self.shape: self.places}
        self.cut = find_cut(seen, origins, self._slopes, probe, subject.features)
        redraw = partial(_redrawn, self.owners, trained)
        self.ignored = Ignored(seen, self._slopes, self.cut, self.channel_axis, redraw)

    def findings(self) -> Iterator[str]:
        """What is unusual about the model, in words."""
        yield from self._notes
        staged = {name for layer in self.layers for name in layer.tensors}
        dead = [owner.name for owner in self.owners if staged.isdisjoint(owner.tensors.values())]
        if dead and not self._subject.settings.layers:
            names = _few(dead)
            yield f"These modules do not reach the explained score, and are in no stage: {names}."
        if self._unseen:
            yield (
                "These modules did not run for the first samples, so they are redrawn with a"
                f" neighbour and not in stages of their own: {_few(self._unseen)}."
            )
        if self.cut:
            yield f"A part of the gradient is missing: {self.cut.cause}."

    def check_gradient(self, layer: str | None) -> None:
        """Skip the plugin if the gradient is cut between the output and a layer, or the input."""
        if self.cut is None:
            return
        source = None if layer is None else self.places.tap(layer).source
        if source is None or any(self._flow.feeds(source[0], step) for step in self.cut.steps):
            raise self.cut.refusal

    def places_at(self, samples: Samples) -> Places:
        """A plugin may send inputs of another size, at which the layers lie otherwise."""
        if (shape := samples.inputs.shape[1:]) not in self._places:
            request = replace(self._request, task=self.head.task, guess=False, given=None)
            copy = self._subject.fresh_copy(self.trained)
            seen = Observation(copy, samples[[0] * len(self._probe)], request)
            origins = Origins(seen.flow)
            places = Places(seen.trace, seen.flow, seen.blocks, origins, self.channel_axis)
            self._places[shape] = places
        return self._places[shape]

    def tap(self, name: str | None) -> Tap:
        """None stands for the default layer of Grad-CAM."""
        return self._default_tap if name is None else self.places.tap(name)

    @cached_property
    def _default_tap(self) -> Tap:
        candidates = self.places.candidates()
        taps = [next(candidates)]
        if not self.places.grid(taps[0].name).has_spare_tokens:
            return taps[0]
        taps += candidates
        # An untrained head can be all zeros, which would hide where the gradient flows.
        lively = {
            name: torch.linspace(-1, 2, old.numel()).to(old).reshape(old.shape)
            for name in self._top
            if (old := self.trained[name]).ndim > 1 and not old.any()
        }
        for tap, gradient in zip(taps, self._slopes.at(taps, self._probe, lively), strict=True):
            if gradient is not None and self.places.grid(tap.name).arrange(gradient).any():
                return tap
        return taps[-1]


def channel_axis_of(named: int | None, ndim: int) -> int | None:
    if named is None:
        return 1 if ndim > 3 else None
    if ndim < 3 or not -ndim < named < ndim or named == 0:
        raise SalcheckError(f"channel_axis: inputs with {ndim} axes have no channel axis {named}.")
    return named % ndim


def _few(names: list[str]) -> str:
    return ", ".join(names[:5]) + ", ..." * (len(names) > 5)


def _redrawn(owners: list[Owner], like: Weights) -> Weights:
    with seeded("probe"):
        return {name: t.to(like[name]) for owner in owners for name, t in owner.draw().items()}


def _with_kind_of_output(seen: Observation, top: tuple[str, ...]) -> Head:
    """Logits that happen to lie between 0 and 1 leave that range when the top layer is enlarged."""
    head, copy = seen.head, seen.copy

    def is_bounded(scores: Tensor) -> bool:
        own = scores[:, -1:] if head.is_mirrored and head.task.traits.shows_all else scores
        return not ((own < 0) | (own > 1)).any()

    def enlarged(factor: float) -> Tensor:
        names = (name for name in top if not is_statistic(name))
        copy.install({name: factor * (copy.trained[name] + 0.1) for name in names})
        try:
            with torch.no_grad(), seeded("probe"):
                return head(copy.model, seen.samples)
        finally:
            copy.install(TRAINED)

    if head.explained != "logits":
        return head
    if ends_in_squashes(seen.flow):
        found = as_probabilities(head, "post-processed probabilities")
        return replace(found, is_probability=is_bounded(seen.scores))
    stays = is_bounded(seen.scores) and all(is_bounded(enlarged(factor)) for factor in (-30, 30))
    return as_probabilities(head) if stays and seen.scores.any() else head
