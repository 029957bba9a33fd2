"""What a control is handed: samples, and no model. Its tensors are the plugin's own copies."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from salcheck.data.samples import Samples
from salcheck.data.text import TOKENS, WORDS
from salcheck.engine.caches import CallState, ChunkContext, PassCache
from salcheck.errors import NotApplicable
from salcheck.model.copies import TRAINED
from salcheck.seeding import derive, keyed_uniform

KEPT_NOISE_BYTES = 256 << 20


class ControlBatch:
    """Samples without a model."""

    def __init__(
        self,
        samples: Samples,
        context: ChunkContext,
        cache: PassCache,
        call: CallState | None = None,
        whole: bool = True,
    ) -> None:
        self._samples, self._context, self._cache = samples, context, cache
        self._call, self._whole = call or CallState(), whole

    def __len__(self) -> int:
        return len(self._samples)

    @cached_property
    def inputs(self) -> Tensor:
        return self._samples.inputs.clone()

    @cached_property
    def targets(self) -> Tensor:
        """Which column of `forward` to explain for each sample: its class, or else 0."""
        if (runner := self._context.runner) is None:
            return torch.zeros_like(self._samples.indices)
        return runner.task.column(self._samples).clone()

    @cached_property
    def region(self) -> Tensor:
        """What the task explains, such as a segment or a box, as booleans shaped like the maps."""
        if self._samples.region is None:
            raise NotApplicable("the task explains no region of the input.")
        return self._samples.region.clone()

    @cached_property
    def masks(self) -> Tensor:
        """The user's masks as booleans, shaped like the maps."""
        if self._samples.masks is None:
            raise NotApplicable("it needs masks, and none were given.")
        return self._samples.masks.clone()

    @cached_property
    def valid(self) -> Tensor:
        """The positions that count, as booleans shaped like the maps."""
        if self.is_text and self._call.plugin and self._call.plugin.kind == "explainer":
            return self.words >= 0  # Its map is merged into words afterwards.
        if self._samples.valid is not None:
            return self._samples.valid.clone()
        inputs, axis = self._samples.inputs, self.channel_axis
        return torch.ones_like(inputs if axis is None else inputs.select(axis, 0), dtype=torch.bool)

    @property
    def channel_axis(self) -> int | None:
        """The axis of `inputs` that maps are summed over, if there is one."""
        return self._context.channel_axis

    @property
    def is_table(self) -> bool:
        """Whether the positions are a table's columns, whose order means nothing."""
        runner = self._context.runner
        return self._samples.inputs.ndim == 2 if runner is None else runner.anatomy.is_table

    @property
    def is_text(self) -> bool:
        """Whether the inputs are the embeddings of tokens, `[N, tokens, width]`."""
        return TOKENS in self._samples.extras

    @cached_property
    def tokens(self) -> Tensor:
        """The ids of the tokens, `[N, tokens]`."""
        return self._of_text(TOKENS)

    @cached_property
    def words(self) -> Tensor:
        """Each token's word, from 0, or -1 if it does not count. By default a word is a token."""
        return self._of_text(WORDS)

    @property
    def seeds(self) -> list[int]:
        """A seed for each sample, the same at every stage, repeat and batch size."""
        return [
            derive(self._cache.seed, "sample", sample) for sample in self._samples.indices.tolist()
        ]

    def noise(self, draw: int = 0) -> Tensor:
        """Standard normal noise shaped like the inputs, keyed by seed, sample and draw."""
        inputs, kept = self._samples.inputs, self._context.noise
        key = self._cache.seed, draw, inputs.shape, *self._samples.indices.tolist()
        if key in kept:
            return kept[key].clone()
        indices, size = self._samples.indices.tolist(), inputs[0].numel()
        if self.is_text:  # A stream for each sample, so that the length of its padding moves none.
            streams = (keyed_uniform([0], size, seed, "noise", draw) for seed in self.seeds)
            uniform = np.concatenate(list(streams))
        else:
            uniform = keyed_uniform(indices, size, self._cache.seed, "noise", draw)
        noise: Tensor = torch.special.ndtri(torch.from_numpy(uniform)).view(inputs.shape).to(inputs)
        if (len(kept) + 1) * noise.nbytes <= KEPT_NOISE_BYTES:
            kept[key] = noise.clone()
        return noise

    def uniform(self, count: int) -> Tensor:
        """`count` numbers between 0 and 1 for each sample, in double precision on the CPU."""
        return torch.from_numpy(
            keyed_uniform(self._samples.indices.tolist(), count, self._cache.seed, "uniform")
        )

    def background(self, size: int) -> Tensor:
        """Up to `size` of all the run's inputs: a seeded choice, the same in every batch."""
        pool, part = self._context.pool, self._context.part
        found = self._as_inputs(
            pool.substitutes.donors[:size] if self.is_text else pool.take(size).inputs
        )
        return found if part is None else part.boxed(found, self.channel_axis)

    def once[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """`compute()`, run once for these samples. Every plugin that asks gets the same object.

        It serves every map and every randomized model, so it must not depend on them.
        """
        if (known := self._context.once) is None:
            return compute()
        key = key, self._cache.seed, self._samples.start, len(self)
        if key not in known:
            known[key] = compute()
        found: T = known[key]
        return found

    def at(self, inputs: Tensor) -> Self:
        """The same samples and model, with other values as inputs."""
        moved = self._with(replace(self._samples, inputs=inputs.detach()))
        moved._context = replace(self._context, once=None)
        return moved

    def split(self, size: int) -> Iterator[Self]:
        """The batch in pieces of at most `size` samples."""
        for start in range(0, len(self), max(1, size)):
            yield self._with(self._samples[start : start + max(1, size)])

    def _of_text(self, key: str) -> Tensor:
        if not self.is_text:
            raise NotApplicable("it is for text.")
        values, part = self._samples.extras[key], self._context.part
        return values.clone() if part is None else part.boxed(values).clone()

    def _as_inputs(self, values: Tensor) -> Tensor:
        """Token ids are looked up in this batch's model."""
        if (runner := self._context.runner) is not None and self.is_text:
            return runner.lookup(self._cache.weights or TRAINED, values)
        return values.to(self._samples.inputs, copy=True)

    def _with(self, samples: Samples) -> Self:
        cache = PassCache(self._cache.seed, self._cache.weights)
        return type(self)(samples, self._context, cache, self._call, whole=False)
