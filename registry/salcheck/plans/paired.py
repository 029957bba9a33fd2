"""From the runs of an ablation to its decision."""

from statistics import median
from typing import Any

from salcheck.inputs.plan_tables import Rule
from salcheck.plans.arms import differing, settings_of
from salcheck.plans.checked import CheckedPlan
from salcheck.plans.rule import outcome_words
from salcheck.plans.training import SAME_SIZE
from salcheck.privacy import public

Values = list[float | None]


def compare(rule: Rule, treated: Values, others: Values) -> dict[str, Any]:
    """The paired differences, and whether they meet the rule. One that is undefined never does."""
    # Rounded, or 0.51 - 0.50 would exceed 0.01.
    differences = [
        None if a is None or b is None else round(a - b, 12)
        for a, b in zip(treated, others, strict=True)
    ]
    defined = [each for each in differences if each is not None]
    middle = round(median(defined), 12) if defined == differences else None
    agreeing = sum(rule.beyond(each, 0) for each in defined)
    met = (
        middle is not None and rule.beyond(middle, rule.bound) and agreeing >= (rule.agreeing or 1)
    )
    return {"differences": differences, "median": middle, "agreeing": agreeing, "met": met}


def decide(
    checked: CheckedPlan, parameters: dict[str, int], seeds: list[int], runs: list[dict[str, Any]]
) -> dict[str, Any]:
    """All that `decision.json` says before the test split is read."""
    rule, last = checked.rule, {(run["arm"], run["seed"]): run for run in runs}
    settings = {name: settings_of(file) for name, file in checked.arms.items()}
    varied = [key for own in settings.values() for key in differing(settings["baseline"], own)]
    arms: dict[str, Any] = {
        name: {
            "settings": public({key: own.get(key) for key in varied}),
            "parameters": parameters[name],
            "values": [last[name, seed]["value"] for seed in seeds],
            "accuracies": [last[name, seed]["accuracy"] for seed in seeds],
        }
        for name, own in settings.items()
    }
    against = {
        name: compare(rule, arms["treatment"]["values"], arm["values"])
        for name, arm in arms.items()
        if name != "treatment"
    }
    decided = all(each["median"] is not None for each in against.values())
    accepted = checked.factor is not None and all(each["met"] for each in against.values())
    return {
        "accepted": accepted,
        "chosen": ("treatment" if accepted else "baseline") if decided else None,
        "differences": against["baseline"]["differences"],
        "decision": _sentence(against, accepted, decided, len(seeds)),
        "outcome": f"{outcome_words(rule)} on {rule.split}",
        "rule": rule.model_dump(exclude_defaults=True),
        "factor": checked.factor,
        "seeds": seeds,
        "arms": arms,
        "against": against,
        "retries": [
            {"arm": run["arm"], "seed": run["seed"], "recovered": run["value"] is not None}
            for run in runs
            if run["attempt"] > 1
        ],
        "remarks": _remarks(checked.factor, parameters),
    }


def _sentence(against: dict[str, Any], accepted: bool, decided: bool, seeds: int) -> str:
    if not decided:
        return "No decision: a run gave NaN twice. The test split was not read."
    figures = "; ".join(
        f"against the {name} arm the median difference is {each['median']:+z.4f}, and"
        f" {each['agreeing']} of {seeds} seeds favour the treatment"
        for name, each in against.items()
    )
    return f"{'Accepted' if accepted else 'Not accepted, so the baseline stays'}: {figures}."


def _remarks(factor: str | None, parameters: dict[str, int]) -> list[str]:
    change = parameters["treatment"] / parameters["baseline"] - 1
    if factor is None:
        return ["The arms are identical: any difference is noise, and cannot be accepted."]
    if abs(change) > SAME_SIZE and "matched" not in parameters:
        return [
            f"The treatment changes the number of parameters by {change:+.1%}, so capacity may"
            " explain a difference. A capacity-matched arm, ablation.matched, would tell."
        ]
    return []
