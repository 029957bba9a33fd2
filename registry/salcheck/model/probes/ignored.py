"""Finds the positions that a model ignores, such as masked padding or a border that it crops.

A zero gradient only makes a position a suspect, since a ReLU or a max pooling gives one too. It is
ignored if large changes to it leave the scores as they are, with trained and with redrawn weights.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from salcheck.data.samples import Samples
from salcheck.model.copies import TRAINED, Weights
from salcheck.model.probes.cuts import Cut
from salcheck.model.probes.observation import Observation, jittered
from salcheck.model.probes.slopes import Slopes
from salcheck.model.rows import is_out_of_memory

MOST_ROUNDS = 32
# The size of a change, in standard deviations of the sample.
LOUDNESS = 10
KEPT_VALUES = 256 << 20


class Ignored:
    """Each sample is tried if it has extra inputs, a region, or a mask that the model makes."""

    def __init__(
        self,
        seen: Observation,
        slopes: Slopes,
        cut: Cut | None,
        channel_axis: int | None,
        redraw: Callable[[], Weights],
    ) -> None:
        flow = seen.flow
        self._slopes = replace(slopes, uncut=bool(cut and cut.steps))
        self._axis, self._redraw = channel_axis, redraw
        self._categories = None if cut is None else cut.elements
        self._masks_itself = self._categories is None and any(
            flow.steps[index].dtype == torch.bool and flow.precedes_weights(index)
            for index in flow.path
        )
        task = seen.head.task
        has_places = task.has("region") or (task.has("targets") and not task.has("scores"))
        self._differ_by_sample = self._masks_itself or bool(seen.samples.extras) or has_places
        self._always: Tensor | None = None
        self._known: dict[int, Tensor | None] = {}
        if not self._differ_by_sample and (cut or self._has_flat_positions(seen.gradient)):
            # What a sample switches off, as by a factor of 0, is not ignored in all of them.
            first = seen.samples[:1]
            nearby = jittered(first.inputs)
            if self._categories is not None:
                nearby = first.inputs.where(self._categories, nearby)
            self._always = self._search(first.at(nearby))

    def valid(self, samples: Samples, rows: list[int]) -> Tensor | None:
        """The positions that count, shaped like the maps. None if all do. `rows` are the run's."""
        ignored = self._remembered(samples, rows) if self._differ_by_sample else self._always
        return None if ignored is None else ~ignored.expand(len(samples), *ignored.shape[1:])

    def _remembered(self, samples: Samples, rows: list[int]) -> Tensor | None:
        """A search takes several passes, and a run reads its rows more than once."""
        found = {row: self._known[row] for row in rows if row in self._known}
        if new := [place for place, row in enumerate(rows) if row not in found]:
            ignored = self._search(samples[new])
            for at, place in enumerate(new):
                own = ignored[at] if ignored is not None and ignored[at].any() else None
                found[rows[place]] = own
                if len(self._known) * samples.inputs[0].numel() < KEPT_VALUES:
                    self._known[rows[place]] = own
        if (some := next((own for own in found.values() if own is not None), None)) is None:
            return None
        nothing = torch.zeros_like(some)
        return torch.stack([nothing if (own := found[row]) is None else own for row in rows])

    def _has_flat_positions(self, gradient: Tensor | None) -> bool:
        return gradient is not None and bool(self._everywhere(gradient[:1] == 0).any())

    @cached_property
    def _redrawn(self) -> Weights:
        return self._redraw()

    def _search(self, samples: Samples) -> Tensor | None:
        try:
            flat = self._everywhere(self._slopes(samples)[1] == 0)
            if self._categories is not None:
                flat &= ~self._everywhere(self._categories[None])
            padding = self._padding(samples, flat) if self._masks_itself and flat.any() else None
            flat = flat if padding is None else flat & ~padding
            flat = self._confirmed(samples, flat, TRAINED) if flat.any() else flat
            flat = self._confirmed(samples, flat, self._redrawn) if flat.any() else flat
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return None  # It has no gradient, or refuses such values: nothing is proven.
        ignored = flat if padding is None else flat | padding
        ignored[ignored.flatten(1).all(1)] = False
        return ignored if ignored.any() else None

    def _padding(self, samples: Samples, flat: Tensor) -> Tensor:
        """A model that masks a padding value stops doing so when that value is changed."""
        flat = flat & self._everywhere(self._slopes(samples, self._redrawn)[1] == 0)
        for row, sample in enumerate(samples.inputs.split(1)):
            values = sample[self._spread(flat[row : row + 1], sample)]
            if len(values):
                flat[row] &= self._everywhere(sample == values.cpu().mode().values.item())[0]
        return flat

    def _confirmed(self, samples: Samples, suspects: Tensor, weights: Weights) -> Tensor:
        """A suspect that gets a gradient once it is changed is cleared. The rest try again."""
        inputs, rows = samples.inputs, [-1, *[1] * (suspects.ndim - 1)]
        scores, gradient = self._slopes(samples, weights)
        suspects = suspects & self._everywhere(gradient == 0)
        generator = torch.Generator().manual_seed(0)
        spread = inputs.flatten(1).std(1).nan_to_num().view(-1, *[1] * (inputs.ndim - 1))
        change = torch.randn(inputs.shape[1:], generator=generator).to(inputs)
        change = (change + change.sign()) * LOUDNESS * spread.where(spread > 0, 1)
        if self._categories is not None:
            change = change * ~self._categories
        quiet_rounds = torch.zeros(len(inputs), device=inputs.device)
        for _ in range(MOST_ROUNDS):
            if not suspects[quiet_rounds < 2].any():
                break
            change = -change
            changed = inputs + change * self._spread(suspects, inputs)
            found, gradient = self._slopes(samples.at(changed), weights)
            quiet = (found - scores).abs().amax(1) <= 1e-6 * scores.abs().amax(1)
            left = suspects & self._everywhere(gradient == 0)
            is_stuck = ~quiet & (left == suspects).flatten(1).all(1)
            suspects = left & ~is_stuck.view(rows)
            quiet_rounds = (quiet_rounds + 1) * quiet
        return suspects & (quiet_rounds >= 2).view(rows)

    def _everywhere(self, marks: Tensor) -> Tensor:
        """The positions that are marked in every channel."""
        return marks if self._axis is None else marks.all(self._axis)

    def _spread(self, positions: Tensor, inputs: Tensor) -> Tensor:
        return (positions if self._axis is None else positions.unsqueeze(self._axis)).expand_as(
            inputs
        )
