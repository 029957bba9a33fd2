"""Every figure of a result, as a file's name and content."""

import io
import re
from collections.abc import Iterator

from matplotlib import rc_context
from matplotlib.figure import Figure

from salcheck.report.cascade import all_cascades
from salcheck.report.figures import plot_cascade, plot_curves, plot_matrix
from salcheck.report.matrix import matrices
from salcheck.report.tables import RunTables


def figure_files(result: RunTables, suffix: str) -> Iterator[tuple[str, bytes]]:
    for name, figure in _figures(result):
        content = io.BytesIO()
        with rc_context({"pdf.fonttype": 42}):  # Many publishers refuse the default, Type 3.
            figure.savefig(content, format=suffix, dpi=200)
        yield f"{name}.{suffix}", content.getvalue()


def _figures(result: RunTables) -> Iterator[tuple[str, Figure]]:
    taken = set[str]()
    for view in dict.fromkeys(c.view for c in all_cascades(result) if not c.randomization):
        yield f"maps-{view}", plot_cascade(result, None, view, sample=None)
    for matrix in matrices(result):
        label = matrix.randomization
        name = re.sub(r"[^a-z0-9]+", "_", label.lower())[:40].strip("_") or "unnamed"
        while name in taken:
            name += "_"
        taken.add(name)
        yield f"matrix-{name}", plot_matrix(result, label)
        for view in dict.fromkeys(view for _, view in matrix.rows):
            yield f"curves-{name}-{view}", plot_curves(result, label, view, metric=None)
            if not result.pictures.empty:
                yield f"cascade-{name}-{view}", plot_cascade(result, label, view, sample=None)
