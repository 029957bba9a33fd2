"""A text's cascade as a figure: its coloured words, trained above randomized."""

from collections.abc import Iterator
from itertools import groupby

from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from salcheck.report.cascade import Cascade
from salcheck.report.colours import TEXT_KEY
from salcheck.report.passage import Passage, Word
from salcheck.report.wording import number, shortened

# In points. A word is an artist of its own, and a few thousand of them draw in seconds.
LABELS, WIDTH, LINE, SIZE, SPACE = 170, 400, 12, 8, 3
WORDS, WORD_LENGTH = 3000, 40

Placed = tuple[Word, str, float]


def draw(figure: Figure, cascade: Cascade, fonts: list[str]) -> None:
    passage = cascade.passage(WORDS // cascade.size)
    lines = list(_lines(passage, FontProperties(family=fonts, size=SIZE)))
    axes = figure.add_axes((0, 0, 1, 1), frame_on=False, xticks=[], yticks=[])
    boxes, fills, y = [], [], 0.0
    axes.text(-LABELS, y, shortened(cascade.heading, 90), size=10)
    for heading, stack in (cascade.stacks | {cascade.others: [*cascade.controls.items()]}).items():
        if stack:
            y += 1.6 * LINE
            axes.text(-LABELS, y, shortened(heading, 90), size=9, weight="bold")
        for name, tile in stack:
            y += 2
            axes.text(-LABELS, y + LINE, shortened(name, 22 if tile.cell else 34), size=SIZE)
            if tile.cell:
                figures = f"{number(tile.retained)} ({number(tile.cell.retained)})"
                axes.text(-8, y + LINE, figures, size=7, ha="right")
            for line in lines:
                y += LINE
                for word, text, left, right in line:
                    fill = word.colour(tile.image)
                    axes.text(left, y, text, size=SIZE, color="black" if fill else "grey")
                    if fill:
                        top, bottom, left, right = y - 8.5, y + 2.5, left - 0.5, right + 0.5
                        boxes.append([(left, top), (right, top), (right, bottom), (left, bottom)])
                        fills.append(fill)
    axes.add_collection(PolyCollection(boxes, facecolors=fills, linewidths=0))
    notes = "\n".join(filter(None, [passage.note, cascade.numbers_note, TEXT_KEY]))
    axes.text(-LABELS, y + LINE, notes, size=7, va="top")
    axes.set(xlim=(-LABELS - 8, WIDTH + 8), ylim=(y + 4 * LINE, -18))
    figure.set_size_inches((LABELS + WIDTH + 16) / 72, (y + 4 * LINE + 18) / 72)


def _lines(
    passage: Passage, font: FontProperties
) -> Iterator[list[tuple[Word, str, float, float]]]:
    """Each line's words, with their text and their left and right ends."""
    lines, used = [list[Placed]()], 0.0
    for word in passage.words:
        text = shortened(word.text, WORD_LENGTH) if len(word.text) > WORD_LENGTH else word.text
        width = text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]
        if lines[-1] and used + SPACE + width > WIDTH:
            lines.append([])
            used = 0
        lines[-1].append((word, text, width))
        used += width + (SPACE if word.is_spaced else 1)
    for line in lines:
        yield list(_placed(line, passage.direction))


def _placed(line: list[Placed], direction: str) -> Iterator[tuple[Word, str, float, float]]:
    """Words that run against the text's direction turn round together, as in a browser."""
    x, other = 0.0, "ltr" if direction == "rtl" else "rtl"
    runs = groupby(line, lambda each: each[0].place is not None and each[0].direction == other)
    for turns, run in runs:
        spans = []
        for word, text, width in run:
            x += (SPACE if word.is_spaced else 1) * (x > 0)
            spans.append((word, text, x, x + width))
            x += width
        for word, text, start, end in spans:
            if turns:
                start, end = spans[0][2] + x - end, spans[0][2] + x - start
            yield word, text, *((WIDTH - end, WIDTH - start) if other == "ltr" else (start, end))
