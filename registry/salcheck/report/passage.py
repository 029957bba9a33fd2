"""A text and its maps as coloured words, shaped once for the page, the notebook and the figures."""

import unicodedata
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from salcheck.report.colours import BEHIND_TEXT, ramp

LEAST_WORDS = 30
# They are invisible, and part of the spelling in Persian, Indic scripts and emoji.
JOINERS = "\u200c\u200d"
SHADES = ["#" + rgb.tobytes().hex() for rgb in ramp(range(-127, 128), (-127, 0, 127), BEHIND_TEXT)]


@dataclass(frozen=True)
class Word:
    """`place` is where a map holds its value: None for a token that counts for nothing."""

    text: str
    is_spaced: bool = True
    place: int | None = None

    @property
    def direction(self) -> str:
        """That of its first letter, if it has one."""
        kinds = map(unicodedata.bidirectional, self.text)
        return next(("ltr" if k == "L" else "rtl" for k in kinds if k in ("L", "R", "AL")), "")

    def colour(self, image: NDArray[Any]) -> str:
        return "" if self.place is None else SHADES[int(image[self.place]) + 127]


@dataclass(frozen=True)
class Passage:
    words: list[Word]
    note: str = ""

    @classmethod
    def of(cls, pieces: NDArray[Any], numbers: NDArray[Any], note: str = "") -> Passage:
        """From what each token stands for, and its word's number or -1."""
        words, was_spaced = [], False
        for key, tokens in groupby(
            range(len(pieces)), lambda i: max(int(numbers[i]), -1) + 1 or -i
        ):
            places = list(tokens)
            text = "".join(pieces[places])
            if key > 0 or text:
                is_spaced = was_spaced or text.startswith(" ")
                words.append(Word(_visible(text), is_spaced, places[0] if key > 0 else None))
                was_spaced = text.endswith(" ")
        return cls(words, note)

    @cached_property
    def direction(self) -> str:
        """That of most words. A browser would follow the first, which may be [CLS]."""
        own = [word.direction for word in self.words if word.place is not None]
        return "rtl" if own.count("rtl") > own.count("ltr") else "ltr"

    def is_flat(self, image: NDArray[Any]) -> bool:
        return len({image[word.place] for word in self.words if word.place is not None}) < 2

    def excerpt(self, most: int, maps: list[NDArray[Any]]) -> Passage:
        """The stretch of at most this many words on which these maps weigh most."""
        most, total = max(most, LEAST_WORDS), len(self.words)
        if total <= most:
            return self
        sizes = np.abs(np.stack(maps).astype(float)).sum(0)
        weights = [0 if word.place is None else sizes[word.place] for word in self.words]
        start = int(np.convolve(weights, np.ones(most), "valid").argmax())
        before, after = [Word("…")] * (start > 0), [Word("…")] * (start + most < total)
        note = f"Shown are the {most} of its {total} words on which the trained maps weigh most."
        words = [*before, *self.words[start : start + most], *after]
        return Passage(words, f"{self.note} {note}".lstrip())


def _visible(text: str) -> str:
    """On one line, and with a sign for a token that shows nothing: it has a value too."""
    shown = (c if c.isprintable() or c in JOINERS else " " for c in text.replace("\n", "↵"))
    return " ".join("".join(shown).split()) or "␣"
