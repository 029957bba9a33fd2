"""What the model answers when units are taken out."""

from collections.abc import Hashable, Iterable, Iterator
from hashlib import sha256
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from salcheck import Batch
from salcheck_plugins.removal.fills import Fill, filled, key_of
from salcheck_plugins.removal.units import Units


class Responses(NamedTuple):
    """`[sets, N]` in double precision on the CPU. Not every task has probabilities."""

    scores: Tensor
    probabilities: Tensor | None


def responses(
    batch: Batch, units: Units, fill: Fill, removals: Iterable[Tensor], option: str = "baseline"
) -> Responses:
    """For each table `[N, size]` of the units to take out."""
    return _joined(_passes(batch, units, fill, iter(removals), option))


def remembered_responses(
    batch: Batch, units: Units, fill: Fill, removals: Iterable[Tensor], option: str = "baseline"
) -> Responses:
    """For measures, whose model is always the trained one: no set of units is tried twice.

    So all maps share the random subsets and the ends of their curves, and so do all measures.
    """
    known: dict[Hashable, Responses] = batch.once("responses", dict)
    way, keys, new = (units.key, key_of(fill)), list[Hashable](), dict[Hashable, None]()

    def unknown() -> Iterator[Tensor]:
        for table in removals:
            bits = np.packbits((table & units.used).numpy())
            keys.append(key := (way, sha256(bits.tobytes()).digest()) if bits.any() else "intact")
            if key not in known and key not in new:
                new[key] = None
                yield table

    found = list(_passes(batch, units, fill, unknown(), option))
    known |= zip(new, found, strict=True)
    return _joined(known[key] for key in keys)


def _passes(
    batch: Batch, units: Units, fill: Fill, removals: Iterator[Tensor], option: str
) -> Iterator[Responses]:
    while tables := list(islice(removals, max(1, batch.max_rows // len(batch)))):
        with torch.no_grad():
            inputs = filled(batch, fill, units.spread(torch.stack(tables)), option)
            both = batch.score_and_probability(inputs)
        scores, probabilities = (
            [None] * len(tables) if each is None else each.cpu().double().split(len(batch))
            for each in both
        )
        yield from map(Responses, scores, probabilities, strict=True)  # type: ignore[arg-type]


def _joined(found: Iterable[Responses]) -> Responses:
    scores, probabilities = zip(*found, strict=True)
    return Responses(
        torch.stack(scores), None if probabilities[0] is None else torch.stack(probabilities)
    )
