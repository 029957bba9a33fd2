"""Hands plugins the attention of a model's variants, a few samples at a time."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from salcheck.data.samples import Samples
from salcheck.errors import NotApplicable
from salcheck.model.anatomy import Anatomy
from salcheck.model.attention.capture import Capture, Roles
from salcheck.model.copies import TRAINED, Weights
from salcheck.model.head import joined
from salcheck.model.probes.observation import Observation

# A pass holds about five tensors of this size: weights and two kinds of gradients, with copies.
WEIGHTS_BYTES = 64 << 20
# Shares of the size of scores and of weights: another kernel or batch rounds differently.
SAME, IN_BFLOAT16 = (1e-3, 2e-2), (5e-2, 0.2)


class Attention(NamedTuple):
    """Each list has a tensor `[N, heads, queries, keys]` for each layer, from the input up.

    `readout` `[N, tokens]` is each token's share in what the trained model's head reads. `real`
    `[N, tokens]` is false for padding, whose rows and columns are zero in every matrix.
    """

    weights: list[Tensor]
    readout: Tensor
    real: Tensor
    gradients_or_reason: list[Tensor] | str
    block_gradients_or_reason: list[Tensor] | str

    @property
    def gradients(self) -> list[Tensor]:
        """Of the explained score, at the weights."""
        return _or_skip(self.gradients_or_reason)

    @property
    def block_gradients(self) -> list[Tensor]:
        """At each layer's weights, of the score that the head gives to its block's mean token."""
        return _or_skip(self.block_gradients_or_reason)


class AttentionReader:
    """It runs the plain copy: the fast one replays blocks, whose attention then stays unseen."""

    def __init__(
        self,
        anatomy: Anatomy,
        seen: Observation,
        seeded: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._anatomy, self._seeded = anatomy, seeded
        self._copy, self._flow, self._probe = seen.copy, seen.flow, seen.samples
        self._size = seen.size

    def read[T](
        self,
        weights: Weights,
        samples: Samples,
        summary: Callable[[Attention], T],
        roles: dict[int, Roles],
    ) -> T:
        """`summary` of each piece, joined. `roles` keeps what all variants share for a piece."""
        tokens = self._anatomy.places_at(samples).tokens
        fitting = WEIGHTS_BYTES // (tokens.weights * samples.inputs.element_size())
        rows = max(1, min(self._anatomy.rows.most, fitting))
        with torch.enable_grad():
            if self._fault:
                raise NotApplicable(self._fault)
            parts = [
                summary(self._attention(weights, samples[at : at + rows], roles, at))
                for at in range(0, len(samples), rows)
            ]
        whole: T = parts[0] if len(parts) == 1 else tree_map(joined, *parts)
        return whole

    def _attention(
        self, weights: Weights, samples: Samples, roles: dict[int, Roles], at: int
    ) -> Attention:
        if weights and at not in roles:
            roles[at] = self._capture(TRAINED, samples).roles()
        capture = self._capture(weights, samples)
        if at not in roles:
            roles[at] = capture.roles()
        readout, real = (each.clone() for each in roles[at])
        counts = real[:, None, :, None] & real[:, None, None, :]

        def cleaned(matrices: list[Tensor]) -> list[Tensor]:
            return [each.where(counts, 0).to(samples.inputs.dtype) for each in matrices]

        def attempt(gradients: Callable[[], list[Tensor]]) -> list[Tensor] | str:
            try:
                return self._no_gradients or cleaned(gradients())
            except NotApplicable as reason:
                return str(reason)

        found = attempt(capture.gradients), attempt(partial(capture.block_gradients, real))
        return Attention(cleaned(capture.weights()), readout.to(samples.inputs.dtype), real, *found)

    def _capture(self, weights: Weights, samples: Samples) -> Capture:
        tokens = self._anatomy.places_at(samples).tokens
        with self._copy.using(weights or TRAINED), self._seeded():
            return Capture(tokens, self._anatomy.head, self._copy.model, samples)

    @cached_property
    def _no_gradients(self) -> str:
        steps, cut = [block.step for block in self._anatomy.places.tokens.blocks], self._anatomy.cut
        if cut and any(self._flow.feeds(steps[0], step) for step in cut.steps):
            return str(cut.refusal)
        if not all(self._flow.steps[step].is_ordinary for step in steps):
            return (
                "the model's attention runs without a graph, as under no_grad or in a checkpoint."
            )
        return ""

    @cached_property
    def _fault(self) -> str:
        """Tries on the first samples that capturing changes no score and mixes up no samples."""
        head, probe = self._anatomy.head, self._probe[: min(2, self._anatomy.rows.most)]
        capture = self._capture(TRAINED, probe)
        choices, weights = capture.choices.detach(), [each[:1] for each in capture.weights()]
        del capture
        with torch.no_grad(), self._seeded():
            usual = head.task.choices(head.output(self._copy.model, probe), probe.targets)
        same_scores, same_weights = IN_BFLOAT16 if head.entry.halved else SAME
        if (choices - usual).abs().max() > same_scores * usual.abs().max().clamp_min(self._size):
            return "the model's scores change when its attention weights are computed in the open."
        pairs = zip(weights, self._capture(TRAINED, probe[:1]).weights(), strict=True)
        if any((first - alone).abs().max() > same_weights * alone.max() for first, alone in pairs):
            return "the model's attention weights are not laid out sample by sample."
        return ""


def _or_skip(found: list[Tensor] | str) -> list[Tensor]:
    if isinstance(found, str):
        raise NotApplicable(found)
    return found
