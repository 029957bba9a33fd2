"""The comparison matrix, shaped once for the terminal, the page, the figures and the exports."""

from dataclasses import dataclass
from typing import Any

from salcheck.report import facts
from salcheck.report.tables import RunTables, grouped, records
from salcheck.report.wording import ranged


@dataclass(frozen=True)
class Matrix:
    """One randomization. `rows` has, for an explainer and view, each metric's worst stage.

    `depths` are the numbers of stages that the rows have taken, and `level` is the intervals'.
    """

    randomization: str
    description: str
    stages: list[str]
    depths: set[int]
    repeats: set[int]
    level: str
    has_twin: bool
    metrics: list[str]
    rows: dict[tuple[str, str], list[Any]]

    @property
    def cells(self) -> list[Any]:
        return [cell for row in self.rows.values() for cell in row]

    @property
    def judged(self) -> bool:
        return any(cell.verdict for cell in self.cells)

    @property
    def reference(self) -> str:
        """What the randomized maps are compared with."""
        return "the twin's map" if self.has_twin else "the trained map"

    @property
    def scope(self) -> str:
        scope = [ranged(self.repeats, "repeat")]
        if len(self.stages) > 1:
            stages = ranged(self.depths, "stage")
            scope.insert(0, f"{'worst' if self.judged else 'highest'} of {stages}")
        if self.has_twin:
            scope.append(f"against {self.reference}")
        if not self.judged:
            scope.append("here, higher is more repeatable")
        return f"({', '.join(scope)})"

    @property
    def caption(self) -> str:
        """What follows the randomization's label in a heading."""
        return f"{self.scope} {self.description}".rstrip()


def matrices(result: RunTables) -> list[Matrix]:
    """First comes the one that sums an explainer up: the cascade, else one with verdicts."""
    worst, found = grouped(records(result.worst_stages), "randomization"), []
    for plugin in result.run["suite"]["randomizations"]:
        if cells := worst.get(plugin["label"]):
            stages = [s for s in result.run["stages"] if s["randomization"] == plugin["label"]]
            own = result.summary[result.summary["randomization"] == plugin["label"]]
            depths = own.groupby(["explainer", "view"])["stage"].nunique().to_dict()
            matrix = Matrix(
                plugin["label"],
                plugin["description"],
                [stage["stage"] for stage in stages],
                set(depths.values()),
                set(own["repeats"]),
                facts.level(result.run, plugin["label"]),
                any(fit["model"] == "twin" for stage in stages for fit in stage["training"]),
                list(grouped(cells, "metric")),
                grouped(cells, "explainer", "view"),
            )
            rank = not matrix.judged, plugin["name"] != "cascading", plugin["name"] == "full"
            found.append((rank, matrix))
    return [matrix for _, matrix in sorted(found, key=lambda pair: pair[0])]
