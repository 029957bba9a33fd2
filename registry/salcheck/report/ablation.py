"""An ablation's `decision.json` in the terminal, and as a page."""

import json
from typing import Any

from rich.console import Console

from salcheck.privacy import public
from salcheck.report.page import render
from salcheck.report.text import listing, plain, section, table

Decision = dict[str, Any]
Rows = list[list[str]]


def show(decision: Decision, out: Console) -> None:
    plan = decision["plan"]
    out.print(plain(plan["question"], "bold"))
    out.print(listing(_terms(decision) | {"known risks": " ".join(plan["risks"])}))
    for title, (headings, *rows) in _tables(decision).items():
        out.print(*section(title, table(headings, rows)), sep="\n")
    out.print()
    out.print(plain(decision["decision"], "bold"))
    out.print(plain(plan["statement"]))
    for line in (*(f"Deviation: {each}" for each in plan["deviations"]), *_cautions(decision)):
        out.print(plain(line, "dark_orange"))


def as_page(decision: Decision) -> str:
    return render(
        "ablation.html",
        decision=decision,
        terms=_terms(decision),
        tables=_tables(decision),
        cautions=_cautions(decision),
        chart=_chart(decision),
    )


def _terms(decision: Decision) -> dict[str, str]:
    plan, rule, used = decision["plan"], decision["rule"], decision["used"]
    side, budget = "above" if "above" in rule else "below", plan["budget"]
    return {
        "hypothesis": plan["hypothesis"],
        "rule": f"The median paired difference in {decision['outcome']} is {side} {rule[side]:g},"
        f" and at least {rule['agreeing']} of {len(decision['seeds'])} differences are {side} 0.",
        "unit": plan["unit"],
        "budget": f"{used['minutes']:.2f} of {budget['minutes']:g} minutes used, {used['runs']}"
        + (f" of {budget['runs']} runs" if "runs" in budget else " runs"),
    }


def _tables(decision: Decision) -> dict[str, Rows]:
    """Each table by its title, with its headings as the first row."""
    arms, against = decision["arms"], decision["against"]
    described = [["arm", "parameters", *arms["baseline"]["settings"]]]
    for name, arm in arms.items():
        values = (
            "default" if v is None else json.dumps(v) for v in public(arm["settings"]).values()
        )
        described.append([name, f"{arm['parameters']:,}", *values])
    paired = [["seed", *arms, *(f"treatment - {name}" for name in against)]]
    for at, seed in enumerate(decision["seeds"]):
        outcomes = (_number(arm["values"][at]) for arm in arms.values())
        changes = (_number(each["differences"][at], "+") for each in against.values())
        paired.append([str(seed), *outcomes, *changes])
    medians = (_number(each["median"], "+") for each in against.values())
    paired.append(["median", *[""] * len(arms), *medians])
    tables = {"Arms": described, f"Paired runs: {decision['outcome']}": paired}
    if decision["test"]:
        scores = [["split", "accuracy", "95% interval over groups", "samples", "groups"]]
        for split, score in decision["test"].items():
            figures = f"{score['accuracy']:.3f}", f"[{score['ci_low']:.3f}, {score['ci_high']:.3f}]"
            scores.append([split, *figures, str(score["samples"]), str(score["groups"])])
        model = f"{decision['chosen']}, seed {decision['seeds'][0]}"
        tables[f"The chosen model ({model}), scored after the decision"] = scores
    return tables


def _cautions(decision: Decision) -> list[str]:
    lines = []
    if decision["second_look"]:
        lines.append(
            f"This is a second look at the test data (look {decision['look']} in this folder): it"
            " ran again after test scores were seen, so these are no untouched estimate."
        )
    for look in decision["other_looks"]:
        lines.append(f"Look {look['look']}, by another run: {look['decision']}")
    for retry in decision["retries"]:
        end = "which gave a number" if retry["recovered"] else "with NaN again"
        lines.append(
            f"The {retry['arm']} arm gave NaN with seed {retry['seed']}, and was repeated, {end}."
        )
    return [*lines, *decision["remarks"]]


def _chart(decision: Decision) -> dict[str, Any]:
    """The differences from the baseline, zero and the bound, each as a percentage of one axis."""
    bound = decision["rule"].get("above", decision["rule"].get("below"))
    seeds = zip(decision["seeds"], decision["differences"], strict=True)
    values = {f"seed {seed}": value for seed, value in seeds}
    values["median"] = decision["against"]["baseline"]["median"]
    defined = {name: value for name, value in values.items() if value is not None}
    reach = max(map(abs, (bound, *defined.values()))) or 1

    def place(value: float) -> float:
        return round(50 + 46 * value / reach, 2)

    rows = [(name, place(value), _number(value, "+")) for name, value in defined.items()]
    return {"rows": rows, "bound": f"{bound:g}", "bound_at": place(bound)}


def _number(value: float | None, sign: str = "") -> str:
    return "NaN" if value is None else f"{value:{sign}z.4f}"
