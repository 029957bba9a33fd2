"""A ranking's answer in plain sentences, which claim only what its numbers support."""

from collections.abc import Iterator
from typing import Any

from salcheck.report import measures, scorecard
from salcheck.report.scorecard import key
from salcheck.report.tables import RunTables, grouped, records
from salcheck.report.wording import counted, joined
from salcheck.stats.verdicts import FAILING

CAVEAT = (
    "A ranking compares the explainers that were tried, on this model and these samples. It cannot"
    " prove that a map shows how the model reasons."
)
MOST_NAMES = 3
# Why a row that scores as well as the best is out, for one explainer and for several.
FAULTS = {
    "unchanged": ("ignores the upper layers", "ignore the upper layers"),
    "sanity": (
        "keeps too much of its map when the weights are redrawn",
        "keep too much of their maps when the weights are redrawn",
    ),
    "shortcut": ("is not shown to find the shortcut", "are not shown to find the shortcut"),
    "imported": (
        "was made elsewhere, and cannot be tested",
        "were made elsewhere, and cannot be tested",
    ),
}


def answer(result: RunTables) -> list[str]:
    """The first line says what to use; the others qualify it."""
    rows = [row for row in records(result.scorecard) if row.kind != "control"]
    if not (first := [row for row in rows if row.eligible and row.tier == 1]):
        return [*_nobody(result, rows), *scorecard.no_shortcut(result)]
    best, lines = first[0], []
    if others := [row for row in first[1:] if (row.same_as, row.view) != key(best)]:
        lines.append(
            "Also in tier 1, since these samples cannot tell their faithfulness apart:"
            f" {_some(result, others)}. Within a tier, the shortcut and then the cost set the"
            " order."
        )
    lines += [*scorecard.same_maps(first), *_doubts(result, best), *_fills(result, rows)]
    if best.shortcut_low > 0:
        lines.append(
            "The shortcut is a local, known signal in a fine-tuned copy of the model; the model's"
            " own reasons may be harder to find."
        )
    opening = " ".join([_use(result, rows, first), *_rivals(result, rows, best)])
    return [opening, *lines, *scorecard.no_shortcut(result)]


def _use(result: RunTables, rows: list[Any], first: list[Any]) -> str:
    best = first[0]
    is_alone = all((row.same_as, row.view) == key(best) for row in first[1:])
    is_topped = any(_is_above(row, best) for row in rows if not row.eligible)
    merits = [f"is {'' if is_alone else 'among '}the most faithful{' of the eligible' * is_topped}"]
    merits += ["finds a planted shortcut"] * (best.shortcut_low > 0)
    merits += ["depends on the weights"] * (best.sanity == "sensitive")
    return f"Use {scorecard.names(result, [best])[0]}: it {joined(merits)}."


def _rivals(result: RunTables, rows: list[Any], best: Any) -> Iterator[str]:
    """The rows that faithfulness alone would not have put behind the best."""
    label = next(m["label"] for m in result.run["suite"]["measures"] if m["name"] == "faithfulness")
    tests = records(result.differences[result.differences["measure"] == label])
    beaten, by_fault = measures.beaten_by(key(best), tests), dict[str, list[Any]]()
    for row in rows:
        if row.failed in FAULTS and key(row) not in beaten:
            is_blind = row.failed == "sanity" and row.sanity == "unchanged"
            by_fault.setdefault("unchanged" if is_blind else row.failed, []).append(row)
    for fault, own in by_fault.items():
        several = len(grouped(own, "explainer")) > 1
        verb = "score" if several else "scores"
        how = "higher" if all(_is_above(row, best) for row in own) else "as well"
        yield f"{_some(result, own)} {verb} {how}, but {FAULTS[fault][several]}."


def _is_above(row: Any, best: Any) -> bool:
    """By more than rounding, which parts two ways to the same map."""
    return bool(row.faithfulness - best.faithfulness > 1e-4 * abs(best.faithfulness))


def _doubts(result: RunTables, best: Any) -> Iterator[str]:
    name = scorecard.names(result, [best])[0]
    if best.sanity != "sensitive":
        cell = scorecard.worst_cells(result)[key(best)]
        yield (
            f"Whether {name} depends on the weights is still undecided. No stage refutes"
            f" it, but at stage {cell.stage}, by {cell.metric}, {cell.reason}."
        )
    failing = (c for c in records(result.summary) if key(c) == key(best) and c.verdict in FAILING)
    if under := grouped(failing, "randomization"):
        yield f"{name} fails under {joined(under)}, which the ranking does not count."


def _fills(result: RunTables, rows: list[Any]) -> Iterator[str]:
    by_key = {key(row): row for row in rows}
    won = {fill: by_key[*names] for fill, names in result.run["ranking"]["fill_winners"].items()}
    if len({(row.same_as or row.explainer, row.view) for row in won.values()}) > 1:
        choices = (
            f"{scorecard.names(result, [row])[0]} with '{fill}'" for fill, row in won.items()
        )
        yield (
            "The most faithful depends on the fill, which replaces the removed parts of an input:"
            f" it is {joined(choices)}."
        )


def _nobody(result: RunTables, rows: list[Any]) -> Iterator[str]:
    if not rows:
        yield "No explainer can be recommended: each was skipped or failed."
        return
    tried, nearest = counted(len(grouped(rows, "explainer")), "explainer"), rows[0]
    yield f"No explainer can be recommended: of {tried} tried, none is eligible."
    yield f"The most faithful is {scorecard.names(result, [nearest])[0]}, but {nearest.reason}"
    if result.run["ranking"]["more_samples_may_help"]:
        yield "More samples may help: at least one is out only for lack of evidence."
    else:
        yield "More samples are unlikely to help: narrower intervals would let none in."


def _some(result: RunTables, rows: list[Any]) -> str:
    names = scorecard.names(result, rows)
    if len(names) > MOST_NAMES + 1:
        names[MOST_NAMES:] = [counted(len(names) - MOST_NAMES, "other")]
    return joined(names)
