"""A plan with everything checked that can be checked without reading a sample."""

from dataclasses import dataclass, field

from salcheck.errors import SalcheckError
from salcheck.inputs.names import fold
from salcheck.inputs.plan_tables import Ablation, Plan, Rule
from salcheck.inputs.suite_file import SuiteFile
from salcheck.plans.arms import arm_file, factor_of
from salcheck.plans.rule import completed
from salcheck.plans.splits import Splits, looks_like_test


@dataclass
class CheckedPlan:
    """The samples of the `sealed` splits stay unread until there is a decision or a run."""

    file: SuiteFile
    plan: Plan
    rule: Rule
    splits: Splits
    sealed: list[str]
    arms: dict[str, SuiteFile] = field(default_factory=dict)
    factor: str | None = None


def check_plan(file: SuiteFile) -> CheckedPlan:
    plan, data = file.keys.plan, file.keys.data
    if plan is None:
        raise SalcheckError(
            "it has no [plan]. Add one with a question, hypothesis, unit, rule, budget and risks."
        )
    if fold(plan.unit) != fold(data.group or "sample"):
        raise SalcheckError(
            f"plan.unit: it is {plan.unit!r}, but intervals are taken over"
            f' {data.group or "single samples"}. Write unit = "{data.group or "sample"}", or name'
            " the unit's column as `group` in [data]."
        )
    rule, split = completed(plan.rule, file), fold(data.split) if data.split else None
    if ablation := file.keys.ablation:
        return _check_ablation(file, plan, rule, ablation, split)
    for key, given in (
        ("rule.agreeing", rule.agreeing),
        ("rule.outcome", rule.outcome == "accuracy"),
        ("budget.runs", plan.budget.runs),
    ):
        if given:
            raise SalcheckError(
                f"plan.{key}: this is for comparing trained arms. Add an [ablation], or change it."
            )
    _refuse_other_split(rule, split)
    sealed = [split] if split and looks_like_test(split) else []
    return CheckedPlan(file, plan, rule, Splits(data, file.base), sealed)


def _check_ablation(
    file: SuiteFile, plan: Plan, rule: Rule, ablation: Ablation, suite_split: str | None
) -> CheckedPlan:
    training = file.keys.training
    split = rule.split or suite_split or "validation"
    train = fold(training.split) if training and training.split else "train"
    key = "data.split" if suite_split and not rule.split else "plan.rule.split"
    for where, reader, name in ((key, "the rule", split), ("training.split", "training", train)):
        if name in ablation.held_out or looks_like_test(name):
            raise SalcheckError(
                f"{where}: {reader} would read the test split {name!r}, which is kept for the"
                " chosen model. Name another split."
            )
    if len({split, train, *ablation.held_out}) < 2 + len(ablation.held_out):
        raise SalcheckError(
            f"ablation: training ({train!r}), the rule ({split!r}) and the test"
            f" ({', '.join(map(repr, ablation.held_out))}) each need a split of their own."
        )
    _refuse_other_split(rule, suite_split or split)
    _check_paired_rule(rule, ablation.seeds)
    if plan.budget.runs and plan.budget.runs < (runs := ablation.seeds * len(ablation.arms)):
        raise SalcheckError(
            f"plan.budget.runs: it is {plan.budget.runs}, but {len(ablation.arms)} arms with"
            f" {ablation.seeds} seeds take {runs}. Raise it, with room for a retry."
        )
    arms = {name: arm_file(file, name, arm, split) for name, arm in ablation.arms.items()}
    factor, splits = factor_of(arms), Splits(file.keys.data, file.base)
    splits.require("training.split", train)
    splits.require(key, split)
    for where, name in zip(("test", "corrupted"), ablation.held_out, strict=False):
        splits.require(f"ablation.{where}", name)
    splits.refuse_leaks(ablation.held_out)
    rule = rule.model_copy(update={"split": split})
    return CheckedPlan(file, plan, rule, splits, ablation.held_out, arms, factor)


def _refuse_other_split(rule: Rule, split: str | None) -> None:
    if rule.split not in (None, split):
        raise SalcheckError(
            f"plan.rule.split: it is {rule.split!r}, but data.split is"
            f" {repr(split) if split else 'not set'}. Make them the same."
        )


def _check_paired_rule(rule: Rule, seeds: int) -> None:
    if rule.outcome == "verdict":
        raise SalcheckError('plan.rule.outcome: verdicts cannot be subtracted. Use "retained".')
    if rule.beyond(0, rule.bound):
        raise SalcheckError(
            f"plan.rule.{rule.side}: with {rule.bound:g}, no difference at all would pass. The"
            f" bound is on treatment minus baseline: make it 0 or {rule.side}."
        )
    if rule.agreeing is None or rule.agreeing > seeds:
        raise SalcheckError(
            f"plan.rule.agreeing: say how many of the {seeds} seeds must favour the treatment,"
            f" from 1 to {seeds}."
        )
