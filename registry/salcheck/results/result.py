"""What a run gives back."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import pandas as pd

from salcheck.contracts import KINDS
from salcheck.errors import SalcheckError, suggest
from salcheck.privacy import public, secrets_in
from salcheck.report import findings, markup, page, terminal
from salcheck.report.matrix import Matrix, matrices
from salcheck.report.tables import RunTables, chosen
from salcheck.stats import overview

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import Tensor


@dataclass(repr=False, eq=False)
class Result(RunTables):
    """The tables of a run. `run` is what `run.json` holds; `folder` is where it is saved."""

    def maps(
        self,
        explainer: str,
        view: str = "magnitude",
        randomization: str | None = None,
        stage: str | None = None,
        repeat: int = 0,
        rows: Any = None,
    ) -> Tensor:
        """Maps `[N, ...]` that the run kept: the trained model's, unless a stage is named.

        A randomization alone means its last stage. `rows`, a list or slice, reads only some.
        """
        from salcheck.results.maps import chosen_files, read_maps

        where = {"randomization": randomization, "stage": stage, "repeat": repeat}
        files = chosen_files(self.map_files, explainer=explainer, view=view, **where)
        return read_maps(
            files, self.maps_folder, rows, self.run["data"].get("text", {}).get("shifts")
        )

    def matrix(self, values: str = "retained", by_stage: bool = False) -> pd.DataFrame:
        """Explainers down; randomizations and metrics across, each at its worst stage.

        `values` is any column of the summary. With `by_stage`, every stage has a column.
        """
        if values not in self.summary:
            raise SalcheckError(
                f"the summary has no column {values!r}. {suggest(values, self.summary.columns)}"
            )
        cells = self.summary if by_stage else self.worst_stages
        down = ["explainer", "view", *["metric"] * by_stage]
        across = ["randomization", "stage" if by_stage else "metric"]
        rows, columns = (
            pd.MultiIndex.from_frame(cells[k].drop_duplicates()) for k in (down, across)
        )
        table = cells.assign(_value=cells[values]).pivot(
            index=down, columns=across, values="_value"
        )
        return table.reindex(index=rows, columns=columns)

    @property
    def verdicts(self) -> pd.DataFrame:
        """A verdict for each explainer, view and randomization, over its stages and metrics."""
        return overview.verdicts(self.worst_stages)

    @property
    def ok(self) -> bool:
        """Whether no plugin failed and every requirement is met."""
        return not self.unmet and not (self.problems["status"] == "failed").any()

    def plot_matrix(self, randomization: str | None = None) -> Figure:
        """The comparison matrix of one randomization; by default, of the cascade."""
        from salcheck.report.figures import plot_matrix

        return plot_matrix(self, randomization)

    def plot_cascade(
        self, randomization: str | None = None, view: str | None = None, sample: int | None = None
    ) -> Figure:
        """One sample's maps: explainers down, stages across. `pictures` lists the samples.

        Without a randomization in the run, the trained maps side by side.
        """
        from salcheck.report.figures import plot_cascade

        return plot_cascade(self, randomization, view, sample)

    def plot_curves(
        self, randomization: str | None = None, view: str | None = None, metric: str | None = None
    ) -> Figure:
        """`retained` against stage: explainers down; every metric across, unless one is named."""
        from salcheck.report.figures import plot_curves

        return plot_curves(self, randomization, view, metric)

    def to_markdown(self, randomization: str | None = None) -> str:
        """The matrices and measures, with intervals: of each randomization, or the one named.

        A ranking gives its scorecard, unless a randomization is named.
        """
        if randomization is None and not self.scorecard.empty:
            return markup.scorecard_as_markdown(self)
        return markup.as_markdown(self, self._matrices(randomization))

    def to_latex(self, randomization: str | None = None) -> str:
        """As `to_markdown`, in LaTeX. It needs the packages booktabs and graphicx."""
        if randomization is None and not self.scorecard.empty:
            return markup.scorecard_as_latex(self)
        return markup.as_latex(self, self._matrices(randomization))

    def _matrices(self, randomization: str | None) -> list[Matrix]:
        found = matrices(self)
        if randomization is not None and not found:
            raise SalcheckError(f"there is no matrix. {findings.without_verdicts(self)}")
        return found if randomization is None else chosen(found, "randomization", randomization)

    def _repr_html_(self) -> str:
        return page.as_fragment(self)

    def __repr__(self) -> str:
        return terminal.as_text(self)


def made_public(result: Result) -> Result:
    """Without secrets and absolute paths, since results are passed around."""
    run, secrets = deepcopy(result.run), secrets_in([result.run["suite"], result.run.get("task")])
    suite = run["suite"]
    plugins = [plugin for kind in KINDS for plugin in suite.get(f"{kind}s", ())]
    for table, key in (
        *((suite, key) for key in ("model", "data", "training", "task")),
        *((plugin, "options") for plugin in plugins),
        (run, "task"),
        (run["data"], "sample_names"),
        (run.get("plan", {}), "deviations"),
        (run.get("ranking", {}), "no_shortcut"),
    ):
        if key in table:
            table[key] = public(table[key], secrets)
    reasons = result.problems["reason"].map(lambda reason: public(reason, secrets))
    return replace(result, run=run, problems=result.problems.assign(reason=reasons))
