"""Measures of single maps before and after a randomization, as a table of text."""

import math

from salcheck.report.matrix import Matrix
from salcheck.report.tables import RunTables, grouped, records
from salcheck.report.wording import number, with_interval

HEADINGS = "explainer", "view", "trained", "randomized", "change, 95% interval"


def caption(matrix: Matrix) -> str:
    stage = f" at stage {matrix.stages[-1]}" if len(matrix.stages) > 1 else ""
    return f"Each map's own score, before and after {matrix.randomization}{stage}."


def tables(result: RunTables, matrix: Matrix) -> dict[str, list[list[str]]]:
    """Rows under `HEADINGS`, by the measure's name and direction."""
    lower = {m["label"]: m["lower_is_better"] for m in result.run["suite"]["measures"]}
    where, found = (matrix.randomization, matrix.stages[-1]), dict[str, list[list[str]]]()
    groups = grouped(records(result.measures), "measure", "kind", "explainer", "view")
    for (measure, kind, explainer, view), (own, *others) in groups.items():
        figures = [with_interval(own.mean, own.ci_low, own.ci_high), "", ""]
        for after in (row for row in others if (row.randomization, row.stage) == where):
            if not math.isnan(after.trained) and not math.isclose(after.trained, own.mean):
                figures[0] = f"{number(after.trained)} (twin)"
            figures[1] = number(after.mean)
            figures[2] = with_interval(
                after.difference, after.difference_low, after.difference_high
            )
        name = f"{explainer} (control)" if kind == "control" else explainer
        title = f"{measure} (lower is better)" if lower[measure] else measure
        found.setdefault(title, []).append([name, view, *figures])
    return found
