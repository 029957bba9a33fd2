"""Passes that spend no time on padding: texts of like length go together, cut to their longest."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from salcheck.data.samples import Samples
from salcheck.data.text import REAL
from salcheck.model.head import joined

# A group ends where the texts get this much shorter, once it is large enough for a matrix product.
SHORTER, LEAST_TOKENS = 0.85, 192

Output = Callable[[Samples], Any]


def by_length(output: Output, samples: Samples) -> Any:
    """What `output(samples)` gives."""
    lengths = _lengths(samples.extras[REAL])
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    groups: list[list[int]] = [[]]
    for row in order:
        longest = lengths[groups[-1][0]] if groups[-1] else 0
        if lengths[row] < SHORTER * longest and len(groups[-1]) * longest >= LEAST_TOKENS:
            groups.append([])
        groups[-1].append(row)
    parts = [output(_cut(samples, rows, lengths[rows[0]])) for rows in groups]
    back = torch.tensor(order).argsort()

    def in_order(*rows: Any) -> Any:
        whole = joined(*rows)
        return whole[back] if isinstance(whole, Tensor) and whole.ndim else whole

    return tree_map(in_order, *parts)


def ignores_padding(output: Output, sample: Samples, tolerance: float) -> bool | None:
    """By experiment on a padded sample. None if the model needs its full length."""
    try:
        whole, short = tree_leaves(output(sample)), tree_leaves(by_length(output, sample))
        pairs = [(a, b) for a, b in zip(whole, short, strict=True) if isinstance(a, Tensor)]
        if all(a.shape == b.shape for a, b in pairs):
            return all(bool((a - b).abs().max() <= tolerance * a.abs().max()) for a, b in pairs)
    except Exception:
        return None
    return None


def _lengths(real: Tensor) -> list[int]:
    return (real * torch.arange(1, real.shape[1] + 1, device=real.device)).amax(1).tolist()


def _cut(samples: Samples, rows: list[int], length: int) -> Samples:
    tokens = samples.inputs.shape[1]
    extras = {
        name: values[rows, :length] if values.shape[1:2] == (tokens,) else values[rows]
        for name, values in samples.extras.items()
    }
    bare = Samples(samples.inputs[rows, :length], samples.indices[rows], samples.ids[rows])
    return replace(bare, extras=extras)
