"""The comparison matrix, shaped once for the terminal, the page, the figures and the exports."""

from dataclasses import dataclass
from typing import Any

from salcheck.report.tables import RunTables, grouped, records
from salcheck.report.wording import counted
from salcheck.stats.overview import worst_stages


@dataclass(frozen=True)
class Matrix:
    """One randomization. `rows` has, for an explainer and view, each metric's worst stage."""

    randomization: str
    description: str
    stages: list[str]
    repeats: int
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
        scope = [counted(self.repeats, "repeat")]
        if len(self.stages) > 1:
            scope.insert(0, f"{'worst' if self.judged else 'highest'} of {len(self.stages)} stages")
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
    worst, found = grouped(records(worst_stages(result.summary)), "randomization"), []
    for plugin in result.run["suite"]["randomizations"]:
        if cells := worst.get(plugin["label"]):
            stages = [s for s in result.run["stages"] if s["randomization"] == plugin["label"]]
            matrix = Matrix(
                plugin["label"],
                plugin["description"],
                [stage["stage"] for stage in stages],
                stages[0]["repeats"],
                any(fit["model"] == "twin" for stage in stages for fit in stage["training"]),
                list(grouped(cells, "metric")),
                grouped(cells, "explainer", "view"),
            )
            rank = not matrix.judged, plugin["name"] != "cascading", plugin["name"] == "full"
            found.append((rank, matrix))
    return [matrix for _, matrix in sorted(found, key=lambda pair: pair[0])]
