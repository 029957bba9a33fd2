"""What a report is made from: a run's tables, and their rows as plain records."""

from collections import Counter, namedtuple
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

import pandas as pd

from salcheck.errors import SalcheckError, suggest
from salcheck.stats import overview
from salcheck.stats.measures import DIFFERENCES, SAMPLE_MEASURES
from salcheck.stats.scorecard import SCORECARD
from salcheck.values import MAP_FILES


@dataclass(repr=False, eq=False)
class RunTables:
    summary: pd.DataFrame
    pairs: pd.DataFrame
    problems: pd.DataFrame
    agreement: pd.DataFrame
    measures: pd.DataFrame
    pictures: pd.DataFrame
    run: dict[str, Any]
    folder: Path | None = None
    sample_measures: pd.DataFrame = field(
        default_factory=lambda: pd.DataFrame(columns=SAMPLE_MEASURES)
    )
    differences: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=DIFFERENCES))
    map_files: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=MAP_FILES))
    maps_folder: Path = Path()
    scorecard: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=SCORECARD))

    @property
    def recommended(self) -> list[tuple[str, str]]:
        """The explainers and views of `rank`'s first tier, the best first."""
        first = self.scorecard[self.scorecard["tier"].eq(1).fillna(False)]
        return list(zip(first["explainer"], first["view"], strict=True))

    @property
    def worst_stages(self) -> pd.DataFrame:
        """The summary's row at the worst stage, for each explainer, view and metric."""
        stages = Counter(stage["randomization"] for stage in self.run["stages"])
        return overview.worst_stages(self.summary, stages if "ranking" in self.run else None)

    @property
    def metric_agreement(self) -> pd.DataFrame:
        """How far each two metrics agree on the explainers' ranking."""
        return overview.metric_agreement(self.summary)

    @property
    def unmet(self) -> list[str]:
        """The cells that fall short of the suite's requirements."""
        return list(self.run["unmet"])


def records(table: pd.DataFrame) -> list[Any]:
    """Named tuples, which are quicker to group than a DataFrame. Missing words are empty."""
    columns = {name: column.tolist() for name, column in table.items()}
    for name in columns.keys() & {"verdict", "reason", "versus_control"}:
        columns[name] = [word if isinstance(word, str) else "" for word in columns[name]]
    return list(map(_record_type(*columns)._make, zip(*columns.values(), strict=True)))


@cache
def _record_type(*names: str) -> Any:
    """Making the class takes longer than filling it."""
    return namedtuple("Record", names, rename=True)


def grouped(rows: Iterable[Any], *fields: str) -> dict[Any, list[Any]]:
    """Rows by the value of one field, or the tuple of several, in the order they first appear."""
    key, groups = attrgetter(*fields), dict[Any, list[Any]]()
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def chosen(rows: Iterable[Any], field: str, value: object) -> list[Any]:
    """The rows with this value in a field. None asks for the first value that there is."""
    groups = grouped(rows, field)
    if value is not None and value not in groups:
        raise SalcheckError(f"there is no {field} {value!r}. {suggest(value, map(str, groups))}")
    return next(iter(groups.values())) if value is None else groups[value]
