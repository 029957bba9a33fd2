"""All that experiments on the trained model find out about it."""

from collections.abc import Sequence
from functools import partial

import torch

from salcheck.contracts import Layer
from salcheck.errors import SalcheckError
from salcheck.model.copies import TRAINED, Weights
from salcheck.model.flow import RECURRENT
from salcheck.model.layers import default_layers, named_layers
from salcheck.model.places.cam_layer import Places
from salcheck.model.places.grids import find_channel_axis
from salcheck.model.places.origins import Origins
from salcheck.model.probes.cuts import find_cut
from salcheck.model.probes.ignored import Ignored
from salcheck.model.probes.observation import Observation, Probe
from salcheck.model.probes.outputs import as_probabilities
from salcheck.model.probes.slopes import Slopes
from salcheck.model.redraw import Owner, is_statistic
from salcheck.seeding import seeded
from salcheck.settings import Settings


class Anatomy:
    """It keeps none of the activations of the pass that it is made from."""

    def __init__(
        self,
        seen: Observation,
        samples: Probe,
        owners: list[Owner],
        settings: Settings,
        rows: int,
        features: Sequence[str] | None,
    ) -> None:
        trace, flow, ndim = seen.trace, seen.flow, samples.inputs.ndim
        self.layers = default_layers(trace, flow, owners, seen.blocks)
        self.head = seen.head
        if seen.head.explained == "logits" and _stays_a_probability(seen, self.layers[0]):
            self.head = as_probabilities(seen.head)
        if settings.layers:
            self.layers = named_layers(trace, flow, owners, seen.blocks, settings.layers)
        origins, slopes = Origins(flow), Slopes(seen.classifier, seen.head, rows)
        self.channel_axis = (
            find_channel_axis(flow, origins)
            if settings.channel_axis is None
            else channel_axis_of(settings.channel_axis, ndim)
        )
        # A waveform has two axes too, but some layer moves along it.
        self.is_table = ndim == 2 and not any(
            step.slides or step.name in (*RECURRENT, "stft", "fft_rfft", "fft_fft", "unfold")
            for step in map(flow.steps.__getitem__, flow.path)
        )
        self.places = Places(trace, flow, seen.blocks, origins, self.channel_axis)
        self.cut = find_cut(seen, origins, slopes, samples, features)
        self._flow = flow
        redraw = partial(_redrawn, owners, samples.inputs.device)
        self.ignored = Ignored(seen, slopes, self.cut, self.channel_axis, redraw)
        staged = {name for layer in self.layers for name in layer.tensors}
        unstaged = [o.name for o in owners if staged.isdisjoint(o.tensors.values())]
        self.dead_ends = [] if settings.layers else unstaged

    def check_gradient(self, layer: str | None) -> None:
        """Skip the plugin if the gradient is cut between the output and a layer, or the input."""
        if self.cut is None:
            return
        source = None if layer is None else self.places.tap(layer).source
        if source is None or any(self._flow.feeds(source[0], step) for step in self.cut.steps):
            raise self.cut.refusal


def channel_axis_of(named: int | None, ndim: int) -> int | None:
    if named is None:
        return 1 if ndim > 3 else None
    if ndim < 3 or not -ndim < named < ndim or named == 0:
        raise SalcheckError(f"channel_axis: inputs with {ndim} axes have no channel axis {named}.")
    return named % ndim


def _redrawn(owners: list[Owner], device: torch.device) -> Weights:
    with seeded("probe"):
        return {name: t.to(device) for owner in owners for name, t in owner.draw().items()}


def _stays_a_probability(seen: Observation, top: Layer) -> bool:
    """Logits that happen to lie between 0 and 1 leave that range when the top layer is enlarged."""
    classifier, probe = seen.classifier, seen.probe

    def is_bounded(logits: torch.Tensor) -> bool:
        own = logits[:, -seen.head.width :]
        return not ((own < 0) | (own > 1)).any()

    def enlarged(factor: float) -> torch.Tensor:
        names = (name for name in top.tensors if not is_statistic(name))
        classifier.install({name: factor * (classifier.trained[name] + 0.1) for name in names})
        try:
            with torch.no_grad(), seeded("probe"):
                return seen.head(classifier.model, probe.inputs.clone(), probe.extras)
        finally:
            classifier.install(TRAINED)

    return is_bounded(seen.logits) and all(is_bounded(enlarged(factor)) for factor in (-30, 30))
