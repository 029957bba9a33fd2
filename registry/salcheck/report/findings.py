"""What a result says, in plain sentences. The terminal and the page share them."""

from collections.abc import Iterator
from typing import Any

from salcheck.report import agreement, facts, measures, recommendation
from salcheck.report.matrix import Matrix
from salcheck.report.tables import RunTables, grouped, records
from salcheck.report.wording import OUTCOMES, counted, joined, number
from salcheck.stats.verdicts import FAILING, WORST_FIRST, joint_verdict

CAVEAT = (
    "This check can refute an explainer. It cannot prove one faithful, and what it finds holds"
    " only for this model, these samples and these metrics."
)
UNCHECKED_CAVEAT = (
    "What this run finds holds only for this model and these samples. It does not show that a map"
    " depends on the model: a randomization checks that."
)
PREMISE = "A map that explains a model must change when the model is randomized."
RETAINED = (
    "The numbers are the share of the map that is retained after randomization: 1 if it did not"
    " change, 0 if no more than chance is left. Lower is better."
)
NOTHING = "Nothing was compared: every cell was skipped or failed."
NO_RECOMMENDATION = (
    "The check asks only whether a map changes when the model is randomized. A pass is no"
    " recommendation: noise that is seeded by the model's output passes too."
)
MEANINGS = {
    "passes": "less than {threshold:g} is retained, with {level} confidence (saved as 'sensitive')",
    "fails": "more than {threshold:g} is retained although the model has changed (saved as"
    " 'insensitive'), or in some or all repeats the metric sees no change ('unchanged')",
    "undecided": "the evidence does not decide (saved as 'inconclusive'), or the maps cannot be"
    " compared ('undefined')",
    "mixed": "it fails only in some views, by some metrics or under some randomizations",
    "magnitude": "a view of a map: its absolute values, or where it points",
    "signed": "a view of a map: what counts for the explained score, and what against",
    "metric": "a score of how alike two maps are",
    "stage": "one step of a randomization; the worst one decides",
    "repeat": "one random draw of the randomized model",
    "twin": "a model trained like the randomized one, but on the true labels; its map takes the"
    " place of the trained map",
}
PERFORMANCE = {
    "training_accuracy": ("training accuracy", ".0%"),
    "held_out_accuracy": ("held-out accuracy", ".0%"),
    "training_r2": ("training R²", "z.2f"),
    "held_out_r2": ("held-out R²", "z.2f"),
}
# For one explainer, and for several.
VERBS = {
    "passes": ("passes", "pass"),
    "fails": ("fails", "fail"),
    "mixed": ("is mixed (it fails only in part)", "are mixed (they fail only in part)"),
    "undecided": ("is undecided", "are undecided"),
    "not checked": ("was not checked", "were not checked"),
}


def answer(result: RunTables, matrices: list[Matrix]) -> list[str]:
    """What a report opens with: one sentence, then how to take it."""
    if facts.is_ranking(result.run):
        return recommendation.answer(result)
    if matrices:
        lines = _who_passed(_by_outcome(result, matrices))
    else:
        lines = [without_verdicts(result), *map(_about_best, measures.all_measures(result)[:1])]
    for labels, views in agreement.same_maps(result).items():
        lines.append(
            f"{joined(labels)} give the same {joined(views)} maps on the trained model, by every"
            " metric: count them as one."
        )
    return lines


def without_verdicts(result: RunTables) -> str:
    """What a run that has no matrix is."""
    if facts.is_ranking(result.run):
        return "No explainer of this ranking got as far as the randomization check."
    suite = result.run["suite"]
    lost = {p.plugin for p in records(result.problems) if p.kind == "explainer"}
    own = [plugin["label"] for plugin in suite["explainers"] if plugin["label"] not in lost]
    if not (labels := own + facts.imported(result.run)):
        return NOTHING
    tables = {"measures": result.measures, "compares": result.agreement, "keeps": result.map_files}
    verbs = [verb for verb, table in tables.items() if not table.empty] or ["makes"]
    text = f"This run {joined(verbs)} the maps of {_some(labels)} on the trained model"
    if suite["explainers"] and suite["randomizations"]:
        return f"{text}; its randomization check was skipped or failed."
    return f"{text}, with no randomization."


def caveat(result: RunTables) -> str:
    if facts.is_ranking(result.run):
        return recommendation.CAVEAT
    is_unchecked = result.summary.empty and without_verdicts(result) != NOTHING
    return UNCHECKED_CAVEAT if is_unchecked else CAVEAT


def plan(run: dict[str, Any]) -> dict[str, list[str]]:
    """The parts of the run's plan, if it had one, each as its lines."""
    written = run.get("plan") or {}
    names = "question", "hypothesis", "risks", "statement", "deviations", "decision"
    parts = {name.capitalize(): written[name] for name in names if written.get(name)}
    return {name: [part] if isinstance(part, str) else part for name, part in parts.items()}


def rule(run: dict[str, Any]) -> str:
    return (
        f"A map passes if its whole interval lies below {run['suite']['threshold']:g} at every"
        " stage, and fails if it lies above at any, or if the map is unchanged. With too little"
        " evidence, as from few repeats or a model that hardly changed, it is undecided."
    )


def glossary(result: RunTables, matrices: list[Matrix]) -> dict[str, str]:
    """The terms that occur in this result's findings."""
    used = {OUTCOMES[cell.verdict] for cell in records(result.summary)}
    used |= {*result.summary["view"], *result.measures["view"], *result.agreement["view"]}
    used |= {*_by_outcome(result, matrices)}
    for matrix in matrices:
        used |= {"metric", "repeat", "stage" * (len(matrix.stages) > 1), "twin" * matrix.has_twin}
    if facts.is_ranking(result.run):  # The scorecard has explained the views.
        used -= {"magnitude", "signed"}
    suite = result.run["suite"] | {"level": facts.levels(result.run)}
    terms = {word: text.format_map(suite) for word, text in MEANINGS.items() if word in used}
    return {m.randomization: m.description for m in matrices if m.description} | terms


def evidence(matrices: list[Matrix]) -> dict[str, Any]:
    """For each explainer, the cell to look at first: its first failure, or else its worst."""
    cells = grouped((cell for matrix in matrices for cell in matrix.cells), "explainer")
    order = [*WORST_FIRST, ""]
    found = {}
    for label, own in cells.items():
        first = next((cell for cell in own if cell.verdict in FAILING), own[0])
        alike = (cell for cell in own if cell.randomization == first.randomization)
        found[label] = min(alike, key=lambda cell: (order.index(cell.verdict), -cell.retained))
    return found


def title(result: RunTables, matrices: list[Matrix]) -> str:
    if facts.is_ranking(result.run):
        return "The evidence on sanity"
    judged = matrices and matrices[0].judged
    return f"Findings under {matrices[0].randomization}" if judged else "Findings"


def by_explainer(result: RunTables, matrices: list[Matrix]) -> dict[str, list[str]]:
    """For every explainer of the suite, or each that a ranking checked: outcome, then evidence."""
    cells = grouped((cell for matrix in matrices for cell in matrix.cells), "explainer")
    excuses = {
        p.plugin: {"failed": "it failed to run", "skipped": "it was skipped"}[p.status]
        for p in records(result.problems)
        if p.kind == "explainer"
    }
    findings, is_ranking = {}, facts.is_ranking(result.run)
    for plugin in result.run["suite"]["explainers"]:
        label = plugin["label"]
        if judged := [cell for cell in cells.get(label, ()) if cell.verdict]:
            findings[label] = list(_sentences(judged, matrices[0].randomization))
            if is_ranking:
                findings[label][0] = _outcome_by_view(judged)
            if plugin.get("ignores_target"):
                findings[label].append(_about_ignored_target(result, label))
        elif label in cells:
            findings[label] = ["No verdict: only its repeatability was measured."]
        else:
            excuse = excuses.get(label, "no view, metric or randomization applied")
            findings[label] = [f"Not checked: {excuse}."]
    for label in facts.imported(result.run):
        findings[label] = ["No verdict: maps made elsewhere cannot follow a randomized model."]
    return {label: lines for label, lines in findings.items() if label in cells or not is_ranking}


def not_computed(result: RunTables) -> tuple[list[Any], list[str]]:
    """The problems to list, and lines that sum up the many explainers that a ranking left out."""
    problems = records(result.problems)
    left_out = [p for p in problems if (p.kind, p.status) == ("explainer", "skipped")]
    if not facts.is_ranking(result.run) or len(left_out) <= recommendation.MOST_NAMES:
        return problems, []
    costly = [p.plugin for p in left_out if "passes for a map" in p.reason]
    groups = {
        "Too costly to try unless named in `explainers`": costly,
        "Not applicable here (`result.problems` says why)": [
            p.plugin for p in left_out if p.plugin not in costly
        ],
    }
    lines = [f"{why}: {', '.join(labels)}." for why, labels in groups.items() if labels]
    return [p for p in problems if p not in left_out], lines


def remarks(result: RunTables, matrices: list[Matrix]) -> list[str]:
    """What a reader must know beside the verdicts."""
    names = {r["label"]: r["name"] for r in result.run["suite"]["randomizations"]}
    main = matrices[0].randomization if matrices else ""
    lines = list(result.run["model"].get("findings", ()))
    staged = any(len(m.stages) > 1 or names[m.randomization] == "cascading" for m in matrices)
    if not staged and any(names[matrix.randomization] == "full" for matrix in matrices):
        lines.append(
            "Randomizing all layers at once (full) is weak evidence alone: Guided Backprop passes"
            " it and still ignores the upper layers. Add cascading."
        )
    is_even = matrices and len(matrices[0].depths) == 1  # Else the worst stages are not alike.
    ranked = (
        [r for r in records(result.metric_agreement) if r.randomization == main] if is_even else []
    )
    for view, pairs in grouped((r for r in ranked if r.explainers > 2), "view").items():
        least = min(pairs, key=lambda pair: pair.tau)
        lines.append(
            f"All metrics rank the explainers' {view} maps in the same order."
            if least.tau > 0.999
            else f"The metrics rank the explainers' {view} maps differently. {least.metric} and"
            f" {least.other} agree least: Kendall's tau is {least.tau:z.2f}, where 1 is the same"
            " order."
        )
    stages = result.run["stages"] if result.run["suite"]["explainers"] else []
    for stage in stages:
        fits = [m for m in stage["training"] if "training_accuracy" in m or "training_r2" in m]
        for who, is_twin in (("the twin", True), ("the retrained models", False)):
            if reached := _performance([m for m in fits if (m["model"] == "twin") == is_twin]):
                lines.append(f"Under {stage['randomization']}, {who} reached {joined(reached)}.")
    if again := [s["stage"] for s in stages if s["statistics"] == "reestimate"]:
        lines.append(
            f"Batch-norm statistics were estimated again at {joined(dict.fromkeys(again))}."
        )
    if rescaled := [stage["stage"] for stage in stages if stage.get("rescaled")]:
        lines.append(
            f"At {joined(dict.fromkeys(rescaled))}, the redrawn layers were scaled up so that the"
            " input still reaches the output."
        )
    return lines


def _by_outcome(result: RunTables, matrices: list[Matrix]) -> dict[str, list[str]]:
    found = dict[str, list[str]]()
    for label, (outcome, *_) in by_explainer(result, matrices).items():
        found.setdefault(outcome.partition(":")[0].rstrip(".").lower(), []).append(label)
    return found


def _who_passed(outcomes: dict[str, list[str]]) -> list[str]:
    if outcomes.keys() <= {"no verdict", "not checked"}:
        return ["No explainer gets a verdict: this run measures only how repeatable the maps are."]
    clauses = ["No explainer passes"] * ("passes" not in outcomes)
    for outcome, verbs in VERBS.items():
        if labels := outcomes.get(outcome):
            names = joined(labels) if outcome == "passes" else _some(labels)
            clauses.append(f"{names} {verbs[len(labels) > 1]}")
    clauses[0] += " the randomization check"
    return [f"{'; '.join(clauses)}.", NO_RECOMMENDATION]


def _some(labels: list[str]) -> str:
    return joined(labels) if len(labels) < 5 else counted(len(labels), "explainer")


def _about_best(measure: measures.Measure) -> str:
    if (best := measure.best) is None:
        return f"No explainer's map has a value by {measure.label}."
    marks = measure.marks
    value = number(best.mean, measure.places)
    text = f"The best mean by {measure.label} is {value}, for {best.explainer} ({best.view})"
    if ties := list(marks.values()).count(measures.TIED):
        text += f"; {counted(ties, 'other row')} cannot be told from it"
    if rivals := {label: 0 for (label, _), mark in marks.items() if mark == measures.RIVAL}:
        text += f"; it is not shown to beat {joined(rivals)}, made without the model"
    return f"{text}."


def _about_ignored_target(result: RunTables, label: str) -> str:
    """Which of an explainer's failures follow from its ignoring the target."""
    stages = {(s["randomization"], s["stage"]): s for s in result.run["stages"]}
    cells = records(result.summary[result.summary["explainer"] == label])
    retargeted, above = [], []
    for randomization, row in grouped(cells, "randomization").items():
        by_stage = grouped(row, "stage")
        same = [k for k, at in by_stage.items() if all(c.verdict == "unchanged" for c in at)]
        for name in same:
            stage = stages[randomization, name]
            if not (stage["tensors"] or stage["training"]):
                retargeted.append(randomization)
            # A map that no stage changes has another fault: it reads nothing of the model.
            elif stage["tensors"] and len(same) < len(by_stage):
                above.append(name)
    places = []
    if retargeted:
        places.append(f"under {joined(dict.fromkeys(retargeted))}, which explains another target")
    if above := list(dict.fromkeys(above)):
        word = "stages" if len(above) > 1 else "stage"
        places.append(
            f"at {word} {joined(above)}, where only layers above what it reads are redrawn"
        )
    text = "By design, it gives the same map for every target."
    return f"{text} So it fails {', and '.join(places)}. The verdict stands." if places else text


def _sentences(cells: list[Any], main: str) -> Iterator[str]:
    """About one explainer's worst stages, which begin with those that sum it up."""
    first = cells[0].randomization
    views = grouped((cell for cell in cells if cell.randomization == first), "view")
    failing = grouped((cell for cell in cells if cell.verdict in FAILING), "view")
    elsewhere = {view: row for view, row in failing.items() if row[0].randomization != first}
    yield _outcome(views, bool(elsewhere))
    if first != main:
        yield f"It was not checked under {main}. Under {first}:"
    for view, row in views.items():
        yield _about_view(view, row)
    for view, row in elsewhere.items():
        places = (
            f"by {joined(cell.metric for cell in alike)} under {randomization}"
            for randomization, alike in grouped(row, "randomization").items()
        )
        yield f"The {view} map fails {', and '.join(places)}."


def _outcome(views: dict[str, list[Any]], fails_elsewhere: bool) -> str:
    """A pass needs every view and metric, and no failure under another randomization."""
    verdicts = {joint_verdict(cell.verdict for cell in row) for row in views.values()}
    disputes = {
        "the views": "sensitive" in verdicts and verdicts & {*FAILING, "mixed"},
        "the metrics": "mixed" in verdicts,
        "the randomizations": fails_elsewhere and not verdicts & FAILING,
    }
    if parties := [party for party, disagree in disputes.items() if disagree]:
        return f"Mixed: {', and '.join(f'{party} disagree' for party in parties)}."
    if verdicts & FAILING:
        return "Fails."
    return "Passes." if verdicts == {"sensitive"} else "Undecided."


def _outcome_by_view(cells: list[Any]) -> str:
    """A ranking judges each view alone: one may be recommended while the other fails."""
    views = grouped((c for c in cells if c.randomization == cells[0].randomization), "view")
    outcomes = {view: _outcome({view: row}, False) for view, row in views.items()}
    if len(set(outcomes.values())) == 1:
        return outcomes[cells[0].view]
    return " ".join(f"{view.capitalize()} view: {text.lower()}" for view, text in outcomes.items())


def _about_view(view: str, cells: list[Any]) -> str:
    groups = grouped(sorted(cells, key=lambda c: WORST_FIRST.index(c.verdict)), "verdict")
    clauses = []
    for verdict, alike in groups.items():
        every = len(alike) == len(cells) > 1
        metrics = "every metric" if every else joined(cell.metric for cell in alike)
        clauses.append(f"{VERBS[OUTCOMES[verdict]][0]} by {metrics} ({_evidence(verdict, alike)})")
    return f"The {view} map {joined(clauses)}."


def _evidence(verdict: str, cells: list[Any]) -> str:
    worst = max(cells, key=lambda cell: cell.retained)
    where = "" if worst.stage == worst.randomization else f" at stage {worst.stage}"
    if verdict == "sensitive":
        return f"at most {number(worst.retained)} retained"
    if verdict == "unchanged":
        return f"unchanged{where}"
    if verdict == "undefined":
        return f"{where}, {worst.reason}".lstrip(", ")
    kept = f"{'up to ' * (len(cells) > 1)}{number(worst.retained)} retained{where}"
    return f"{kept}, but {worst.reason}" if worst.reason else kept


def _performance(models: list[dict[str, Any]]) -> list[str]:
    parts = []
    for key, (name, form) in PERFORMANCE.items():
        if values := sorted(model[key] for model in models if model.get(key) is not None):
            ends = dict.fromkeys(format(value, form) for value in (values[0], values[-1]))
            parts.append(f"{' to '.join(ends)} {name}")
    return parts
