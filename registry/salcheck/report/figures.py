"""Matplotlib figures. They belong to no pyplot state and change no rcParams."""

import io
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names
from matplotlib.text import Text
from PIL import Image

from salcheck.errors import SalcheckError
from salcheck.report import colours, curves, facts, passage_figure
from salcheck.report.cascade import Cascade, all_cascades
from salcheck.report.findings import CAVEAT, without_verdicts
from salcheck.report.matrix import Matrix, matrices
from salcheck.report.tables import RunTables, chosen
from salcheck.report.tiles import Painter
from salcheck.report.wording import OUTCOMES, interval, number, printable, ranged, shortened

# Tried, where installed, for the characters that the user's font lacks.
WIDE_FONTS = "Noto Sans CJK JP", "Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic"


class NotebookFigure(Figure):
    """Shows itself in a notebook, even where pyplot has never been used."""

    def _repr_png_(self) -> bytes:
        png = io.BytesIO()
        self.savefig(png, format="png", bbox_inches="tight")
        return png.getvalue()


def plot_matrix(result: RunTables, randomization: str | None) -> Figure:
    matrix = _under(result, randomization)
    rows, threshold = list(matrix.rows.values()), result.run["suite"]["threshold"]
    names = [f"{shortened(explainer, 36)}, {view}" for explainer, view in matrix.rows]
    size = 1.5 * len(matrix.metrics) + 0.075 * max(map(len, names)) + 0.5, 0.42 * len(rows) + 1.2
    figure = NotebookFigure((max(size[0], 5.5), size[1]), layout="constrained")
    axes = figure.subplots()
    fills = [[to_rgb(colours.of_cell(cell, threshold)) for cell in row] for row in rows]
    axes.pcolormesh(np.array(fills), edgecolors="white", linewidth=1.5)
    for y, row in enumerate(rows):
        for x, cell in enumerate(row):
            figures = f"{number(cell.retained)} {interval(cell.retained_low, cell.retained_high)}"
            text = f"{figures}\n{OUTCOMES[cell.verdict]}".strip()
            axes.text(x + 0.5, y + 0.5, text, ha="center", va="center", size=8, color="black")
    axes.set_xticks(np.arange(len(rows[0])) + 0.5, [shortened(m, 20) for m in matrix.metrics])
    axes.set_yticks(np.arange(len(rows)) + 0.5, names)
    axes.tick_params(length=0, labelsize=9, labeltop=True, labelbottom=False)
    axes.set(frame_on=False, ylim=(len(rows), 0))
    scope = f", worst of {ranged(matrix.depths, 'stage')}" if len(matrix.stages) > 1 else ""
    title = (
        f"Share of {matrix.reference} retained under {shortened(matrix.randomization, 24)}{scope}"
    )
    figure.suptitle(title, size=10)
    figure.supxlabel(CAVEAT.replace(", and ", ",\nand "), size=7)
    return _literal(figure)


def plot_curves(
    result: RunTables, randomization: str | None, view: str | None, metric: str | None
) -> Figure:
    matrix = _under(result, randomization)
    label = matrix.randomization
    panels = chosen(chosen(curves.all_curves(result), "randomization", label), "view", view)
    panels = panels if metric is None else chosen(panels, "metric", metric)
    first, legend = panels[0], curves.legend(result)
    if not matrix.judged:
        del legend["threshold"]
    width = max(2.4, 0.17 * len(first.stages)) * len(panels) + 0.6
    size = max(width, 5.5), 1.5 * len(first.by_explainer) + 1.6
    figure = NotebookFigure(size, layout="constrained")
    grid = figure.subplots(len(first.by_explainer), len(panels), squeeze=False)
    for column, panel in zip(grid.T, panels, strict=True):
        for axes, (explainer, curve) in zip(column, panel.by_explainer.items(), strict=True):
            _draw_curve(axes, curve, legend, matrix.level)
            axes.set_title(shortened(explainer, 34), size=9, loc="left")
            axes.set_ylabel(shortened(panel.metric, 20), size=8)
            axes.set_ylim(panel.limits)
        labels = [shortened(stage, 24) for stage in panel.stages]
        column[-1].tick_params("x", labelbottom=True)
        slant = {"rotation": 55, "ha": "right", "rotation_mode": "anchor"}
        column[-1].set_xticks(range(len(labels)), labels, **slant)
    entries = grid[0, 0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside lower center", ncols=2, fontsize=7, frameon=False)
    title = f"Share of {matrix.reference} retained under {shortened(label, 24)}, {first.view}"
    figure.suptitle(title, size=10)
    return _literal(figure)


def plot_cascade(
    result: RunTables, randomization: str | None, view: str | None, sample: int | None
) -> Figure:
    is_plain = randomization is None and result.summary.empty
    is_plain &= result.pictures.empty or bool(all_cascades(result))
    label = "" if is_plain else _under(result, randomization).randomization
    if result.pictures.empty:
        raise SalcheckError("this result holds no pictures. Run it with `pictures` of 1 or more.")
    cascades = chosen(chosen(all_cascades(result), "randomization", label), "view", view)
    cascade = chosen(cascades, "sample", sample)[0]
    if not facts.is_text(result.run):
        return _literal(_draw_cascade(cascade, Painter(result.run["data"])))
    figure = NotebookFigure()
    figure.set_layout_engine("none")
    passage_figure.draw(figure, cascade, [*rcParams["font.family"], *_fallbacks()])
    return _literal(figure)


def _draw_cascade(cascade: Cascade, painter: Painter) -> Figure:
    """All tiles lie in one Axes whose unit is an inch: hundreds of Axes would be slow."""
    width = 1.1 if painter.features or painter.aspect > 1.5 else 0.8
    height = width / painter.aspect
    across, down = width + 0.05, height + 0.22
    slanted = max(map(len, [*cascade.columns, *cascade.controls])) > 13 * width
    gap = 0.85 if slanted else 0.2
    names = [shortened(name, 30) for name in cascade.rows]
    features = [shortened(name, 18) for name in painter.features]
    indent = 0.06 * max(map(len, features), default=0) + 0.08
    left = indent + 0.075 * max(map(len, names)) + 0.1
    right = max(across * max(len(cascade.columns), len(cascade.controls) + 1), 4.6 - left)
    region_note = painter.region_note(cascade.region)
    right += 0.5 * slanted
    bottom = 2 * gap + down * (len(names) + 1) + (0.32 if region_note else 0.2)
    figure = NotebookFigure((left + right, bottom + 0.3))
    figure.set_layout_engine("none")
    axes = figure.add_axes((0, 0, 1, 1), frame_on=False, xticks=[], yticks=[])

    def head(column: int, y: float, heading: str) -> None:
        slant: dict[str, Any] = {"rotation": 40} if slanted else {"ha": "center"}
        at = column * across + width * (0.2 if slanted else 0.5)
        axes.text(at, y - 0.04, shortened(heading, 20), va="bottom", size=8, **slant)

    def tile(image: Image.Image, column: int, y: float, heading: str = "") -> None:
        x, pixels = column * across, np.asarray(image.convert("RGB"))
        extent = x, x + width, y + height, y
        axes.imshow(pixels, extent=extent, origin="upper", aspect="auto", interpolation="none")
        axes.fill_between([x, x + width], y, y + height, fc="none", ec="#c4cad1", lw=0.5)
        if heading:
            head(column, y, heading)
        for index, feature in enumerate(features if column == 0 else ()):
            at = y + height * (index + 0.5) / len(features)
            axes.text(-0.04, at, feature, ha="right", va="center", size=7)

    tile(painter.input(cascade.input, cascade.region), 0, gap, "input")
    for column, (label, control) in enumerate(cascade.controls.items(), 1):
        tile(painter.map(control.image, cascade.view), column, gap, label)
    for index, (name, row) in enumerate(zip(names, cascade.rows.values(), strict=True)):
        y = 2 * gap + down * (index + 1) - 0.1
        axes.text(-indent, y + height / 2, name, ha="right", va="center", size=9)
        for column, shown in enumerate(row):
            if not index:
                head(column, y, cascade.columns[column])
            if shown:
                tile(painter.map(shown.image, cascade.view), column, y)
            if shown and shown.cell:
                at = column * across + width / 2, y + height + 0.03
                figures = f"{number(shown.retained)} ({number(shown.cell.retained)})"
                axes.text(*at, figures, ha="center", va="top", size=7)
    axes.text(0.1 - left, -0.12, shortened(cascade.heading, int(12 * (left + right))), size=10)
    axes.text(0.1 - left, bottom - 0.1, f"{region_note}\n{cascade.numbers_note}".strip(), size=7)
    axes.set(xlim=(-left, right), ylim=(bottom, -0.3))
    return figure


def _draw_curve(axes: Axes, curve: curves.Curve, legend: dict[str, str], confidence: str) -> None:
    xs, label = np.arange(len(curve.retained)), f"retained, with its {confidence} interval"
    axes.fill_between(xs, curve.low, curve.high, color=colours.CURVE, alpha=0.18, lw=0)
    axes.vlines(xs, curve.low, curve.high, color=colours.CURVE, lw=0.6)
    axes.plot(xs, curve.retained, "o-", color=colours.CURVE, ms=3, label=label, zorder=3)
    for level, text in legend.items():
        colour, dashes = colours.LEVELS[level]
        axes.plot(xs, curve.levels[level], color=colour, dashes=dashes, lw=1, label=printable(text))
    axes.set(xticks=xs, xlim=(-0.3, xs[-1] + 0.3))
    axes.yaxis.set_major_formatter("{x:z.3g}")
    axes.tick_params(labelsize=8, labelbottom=False)
    axes.spines[["top", "right"]].set_visible(False)


def _under(result: RunTables, randomization: str | None) -> Matrix:
    if not (found := matrices(result)):
        raise SalcheckError(f"there is nothing to plot. {without_verdicts(result)}")
    matrix: Matrix = chosen(found, "randomization", randomization)[0]
    return matrix


def _fallbacks() -> list[str]:
    return [name for name in WIDE_FONTS if name in get_font_names()]


def _literal(figure: Figure) -> Figure:
    """No label is read as mathematics or TeX, whatever the user's rcParams say."""
    fallbacks = _fallbacks()
    for text in figure.findobj(Text):
        text.set(parse_math=False, usetex=False)
        if not text.get_text().isascii():
            text.set_fontfamily([*text.get_fontfamily(), *fallbacks])
    return figure
