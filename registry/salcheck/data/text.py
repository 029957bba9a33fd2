"""What is known of samples that are token ids."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

# These travel among a sample's extra inputs, and never reach the model.
TOKENS, REAL, WORDS = "<tokens>", "<real>", "<words>"
"""The ids, once the inputs are their embeddings. What is no padding. Each token's word, or -1."""


@dataclass(frozen=True)
class Text:
    """`words` numbers each sample's words from 0. Padding and special tokens have -1.

    Where ids were given, each token is a word, and without an attention mask `real` is None.
    `pieces` is the text that each token stands for, and `specials` has the ids of "mask",
    "unknown" and "padding". With `shifts`, the padding is moved from the left to the right.
    Without `real`, that padding is known by the id `padding`.
    `read` turns other texts into data of the same kind. `truncated` is None if ids were given.
    """

    words: Tensor
    real: Tensor | None
    read: Callable[..., Any]
    pieces: list[list[str]] | None = None
    specials: dict[str, int] = field(default_factory=dict)
    name_of: Callable[[int], str] = str
    truncated: tuple[int, ...] | None = None
    shifts: Tensor | None = None
    padding: int | None = None


def rolled(values: Tensor, shifts: Tensor) -> Tensor:
    """Each row `[tokens, ...]` moved to the right by its own shift."""
    places = (torch.arange(values.shape[1]) - shifts[:, None]) % values.shape[1]
    return values[torch.arange(len(values))[:, None], places]


def first_tokens(words: Tensor) -> Tensor:
    """For each token, the place of its word's first token. Others keep their own."""
    places = torch.arange(words.shape[1], device=words.device).expand_as(words)
    continues = (words >= 0) & (words == words.roll(1, 1)) & (places > 0)
    return places.where(~continues, 0).cummax(1).values


def by_word(values: Tensor, words: Tensor) -> Tensor:
    """Each word's sum at its first token, and zeros at its others."""
    return torch.zeros_like(values).scatter_add_(1, first_tokens(words), values)
