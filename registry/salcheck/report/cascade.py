"""The cascade picture, shaped once for the page and the figures."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from salcheck.report.facts import sample_title
from salcheck.report.tables import RunTables, grouped, records


@dataclass(frozen=True)
class Tile:
    """A map, and for a randomized one its cell under the first metric."""

    image: NDArray[Any]
    cell: Any = None

    @property
    def flat(self) -> bool:
        return bool(self.image.min() == self.image.max())


@dataclass(frozen=True)
class Cascade:
    """One sample under one randomization and view: explainers down, stages across."""

    randomization: str
    view: str
    sample: int
    title: str
    metric: str
    input: NDArray[Any]
    region: NDArray[Any] | None
    controls: dict[str, Tile]
    columns: list[str]
    rows: dict[str, list[Tile]]


def all_cascades(result: RunTables) -> list[Cascade]:
    if result.summary.empty:
        return []
    metric, found = result.summary["metric"].iloc[0], []
    where = "explainer", "view", "randomization", "stage"
    cells = grouped(records(result.summary[result.summary["metric"] == metric]), *where)
    for (sample, target), pictures in grouped(records(result.pictures), "sample", "target").items():
        kinds = grouped(pictures, "kind")
        region = kinds["region"][0].image if "region" in kinds else None
        trained = grouped(kinds.get("trained", ()), "explainer", "view")
        staged = [p for p in pictures if (p.explainer, p.view, p.randomization, p.stage) in cells]
        for (randomization, view), shown in grouped(staged, "randomization", "view").items():
            rows = {}
            for explainer, row in grouped(shown, "explainer").items():
                columns = ["trained", *("twin" if p.kind == "twin" else p.stage for p in row)]
                rows[explainer] = [Tile(trained[explainer, view][0].image)]
                for p in row:
                    cell = cells[explainer, view, randomization, p.stage][0]
                    rows[explainer].append(Tile(p.image, None if p.kind == "twin" else cell))
            controls = {
                label: Tile(max(views, key=lambda p: p.view == view).image)
                for label, views in grouped(kinds.get("control", ()), "explainer").items()
            }
            names = randomization, view, sample, sample_title(result.run, sample, target), metric
            found.append(Cascade(*names, kinds["input"][0].image, region, controls, columns, rows))
    return found
