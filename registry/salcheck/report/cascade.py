"""The cascade picture, shaped once for the page and the figures."""

import math
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from salcheck.report.curves import retained
from salcheck.report.facts import imported, sample_title
from salcheck.report.tables import RunTables, grouped, records


@dataclass(frozen=True)
class Tile:
    """A map, and for a randomized one its cell under the first metric and its own pair's share."""

    image: NDArray[Any]
    cell: Any = None
    retained: float = math.nan

    @property
    def flat(self) -> bool:
        return bool(self.image.min() == self.image.max())


@dataclass(frozen=True)
class Cascade:
    """One sample under one randomization and view: explainers down, stages across.

    Without a randomization, it has one row: the trained maps, explainers across.
    """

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
    metric, found = next(iter(result.summary["metric"]), ""), []
    where = "explainer", "view", "randomization", "stage"
    cells = grouped(records(result.summary[result.summary["metric"] == metric]), *where)
    pairs = result.pairs
    pairs = pairs[(pairs["repeat"] == 0) & pairs["sample"].isin(result.pictures["sample"])]
    values = grouped(records(pairs[pairs["metric"] == metric]), *where, "sample", "target")
    for (sample, target), pictures in grouped(records(result.pictures), "sample", "target").items():
        kinds = grouped(pictures, "kind")
        region = kinds["region"][0].image if "region" in kinds else None
        own = kinds.get("trained", [])
        trained = grouped(own, "explainer", "view")
        staged = [p for p in pictures if (p.explainer, p.view, p.randomization, p.stage) in cells]
        fixed = [p for p in own if staged and p.explainer in imported(result.run)]
        panels = grouped(staged or own, "randomization", "view")
        for (randomization, view), shown in panels.items():
            columns, rows = [p.explainer for p in shown], {}
            for explainer, row in grouped(shown if staged else (), "explainer").items():
                columns = ["trained", *("twin" if p.kind == "twin" else p.stage for p in row)]
                rows[explainer] = [Tile(trained[explainer, view][0].image)]
                for p in row:
                    place, tile = (explainer, view, randomization, p.stage), Tile(p.image)
                    if p.kind != "twin":
                        cell, pair = cells[place][0], values[*place, sample, target][0]
                        tile = Tile(p.image, cell, retained(cell, pair.value))
                    rows[explainer].append(tile)
            rows = rows or {"trained": [Tile(p.image) for p in shown]}
            controls = {
                label: Tile(max(views, key=lambda p: p.view == view).image)
                for label, views in grouped(kinds.get("control", ()), "explainer").items()
            }
            controls |= {
                f"{p.explainer} (imported)": Tile(p.image) for p in fixed if p.view == view
            }
            names = randomization, view, sample, sample_title(result.run, sample, target), metric
            found.append(Cascade(*names, kinds["input"][0].image, region, controls, columns, rows))
    return found
