"""The cascade picture, shaped once for the page and the figures."""

import math
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from salcheck.report import facts
from salcheck.report.curves import retained
from salcheck.report.passage import Passage
from salcheck.report.tables import RunTables, grouped, records
from salcheck.report.wording import printable

CUT = "The text was cut: the model did not see the rest."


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

    A row has None at a stage that was not run for it. `unchecked` has the trained maps of the
    explainers that ran at no stage. Without a randomization, there is one row: the trained maps.
    """

    randomization: str
    view: str
    sample: int
    title: str
    metric: str
    input: Any
    region: NDArray[Any] | None
    controls: dict[str, Tile]
    columns: list[str]
    rows: dict[str, list[Tile | None]]
    unchecked: dict[str, Tile]

    @property
    def size(self) -> int:
        return sum(map(len, [self.controls, self.unchecked, *self.rows.values()]))

    @property
    def heading(self) -> str:
        return f"{self.randomization or 'trained'}, {self.view} maps of {self.title}"

    @property
    def numbers_note(self) -> str:
        note = f"Numbers: the share retained by {self.metric} in this map (and over all samples)."
        return printable(note) * bool(self.randomization)

    @property
    def others(self) -> str:
        has_imported = any(label.endswith("(imported)") for label in self.controls)
        return "controls, made without the model" + ", and imported maps" * has_imported

    @property
    def stacks(self) -> dict[str, list[tuple[str, Tile]]]:
        """For text, whose maps go one below the other: each explainer's named maps."""
        return {
            label: [(name, tile) for name, tile in zip(self.columns, row, strict=True) if tile]
            for label, row in self.rows.items()
        }

    def passage(self, most_words: int) -> Passage:
        stacks = self.stacks.values()
        trained = [t.image for s in stacks for _, t in (s[:1] if self.randomization else s)]
        whole: Passage = self.input
        return whole.excerpt(most_words, trained)


def all_cascades(result: RunTables) -> list[Cascade]:
    metric, found = next(iter(result.summary["metric"]), ""), []
    where = "explainer", "view", "randomization", "stage"
    cells = grouped(records(result.summary[result.summary["metric"] == metric]), *where)
    pairs, imported = result.pairs, facts.imported(result.run)
    pairs = pairs[(pairs["repeat"] == 0) & pairs["sample"].isin(result.pictures["sample"])]
    values = grouped(records(pairs[pairs["metric"] == metric]), *where, "sample", "target")

    def staged_tile(p: Any) -> Tile:
        if p.kind == "twin":
            return Tile(p.image)
        place = p.explainer, p.view, p.randomization, p.stage
        cell, pair = cells[place][0], values[*place, p.sample, p.target][0]
        return Tile(p.image, cell, retained(cell, pair.value))

    for (sample, target), pictures in grouped(records(result.pictures), "sample", "target").items():
        kinds = grouped(pictures, "kind")
        given = (
            _input(result, sample, kinds),
            kinds["region"][0].image if "region" in kinds else None,
        )
        own = kinds.get("trained", [])
        staged = [p for p in pictures if (p.explainer, p.view, p.randomization, p.stage) in cells]
        for (randomization, view), shown in grouped(staged or own, "randomization", "view").items():
            trained = {p.explainer: Tile(p.image) for p in own if p.view == view}
            controls = {
                label: Tile(max(views, key=lambda p: p.view == view).image)
                for label, views in grouped(kinds.get("control", ()), "explainer").items()
            }
            rows: dict[str, list[Tile | None]] = {"trained": [*trained.values()]}
            columns, unchecked = list(trained), {}
            if staged:
                order = facts.stage_names(result.run, randomization)
                places = sorted(grouped(shown, "stage", "kind"), key=lambda k: order.index(k[0]))
                columns = ["trained", *(kind if kind == "twin" else at for at, kind in places)]
                rows = {}
                for label, row in grouped(shown, "explainer").items():
                    tiles = {(p.stage, p.kind): staged_tile(p) for p in row}
                    rows[label] = [trained[label], *map(tiles.get, places)]
                controls |= {f"{k} (imported)": t for k, t in trained.items() if k in imported}
                unchecked = {k: t for k, t in trained.items() if k not in {*rows, *imported}}
            title = facts.sample_title(result.run, sample, target)
            names = randomization, view, sample, title, metric
            found.append(Cascade(*names, *given, controls, columns, rows, unchecked))
    return found


def _input(result: RunTables, sample: int, kinds: dict[str, list[Any]]) -> Any:
    """An array, or a `Passage`."""
    if "text" not in kinds:
        return kinds["input"][0].image
    is_cut = sample in result.run["data"]["text"]["truncated"]
    return Passage.of(kinds["text"][0].image, kinds["words"][0].image, CUT * is_cut)
