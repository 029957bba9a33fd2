"""The [plan] and [ablation] tables of a suite file."""

from typing import Annotated, Any, Literal, Self
from unicodedata import normalize

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from salcheck.inputs.data_table import Count, Name
from salcheck.inputs.names import fold
from salcheck.schema import Table, listed
from salcheck.settings import Verdict, View


def _prose(text: str) -> str:
    """One spelling, so that wrapping a sentence anew is no change of plan."""
    if not text.strip():
        raise ValueError("it is empty. Fill it in.")
    return " ".join(normalize("NFC", text).split())


Text = Annotated[str, AfterValidator(_prose)]
Number = Annotated[float, Field(strict=True)]
Split = Annotated[Name, BeforeValidator(fold)]

SHARED_OUTCOMES = ("mean", "ci_low", "ci_high")
CELL_OUTCOMES = ("verdict", "retained", "retained_low", "retained_high", *SHARED_OUTCOMES)
MEASURE_OUTCOMES = (*SHARED_OUTCOMES, "difference", "difference_low", "difference_high")


class Budget(Table):
    minutes: Annotated[Number, Field(gt=0)]
    runs: Count | None = None


class Rule(Table):
    """An outcome and its bound. In an ablation the bound is on the median paired difference."""

    outcome: Annotated[str, BeforeValidator(fold)]
    split: Split | None = None
    explainer: str | None = None
    view: View = "magnitude"
    randomization: str | None = None
    stage: Name | None = None
    metric: str | None = None
    measure: str | None = None
    above: Number | None = None
    below: Number | None = None
    equals: Annotated[Verdict, BeforeValidator(fold)] | None = None
    agreeing: Count | None = None

    @model_validator(mode="after")
    def _is_decidable(self) -> Self:
        of_maps = {"explainer", "view", "randomization", "stage", "metric", "measure"}
        known = MEASURE_OUTCOMES if self.measure else CELL_OUTCOMES
        if self.outcome == "accuracy":
            if stray := of_maps & self.model_fields_set:
                raise ValueError(f"accuracy does not depend on `{min(stray)}`. Remove it.")
        elif self.outcome not in known:
            raise ValueError(
                f"{self.outcome!r} is no outcome{' of a measure' if self.measure else ''}."
                f" Choose from: {', '.join(known if self.measure else ('accuracy', *known))}."
            )
        elif self.measure and self.metric:
            raise ValueError("give a `metric` or a `measure`, not both.")
        elif self.measure and not self.randomization and (self.stage or "diff" in self.outcome):
            raise ValueError("name the `randomization` after which the measure is read.")
        bounds = [key for key in ("above", "below", "equals") if getattr(self, key) is not None]
        if self.outcome == "verdict" and bounds != ["equals"]:
            raise ValueError('a verdict needs only `equals`, such as equals = "sensitive".')
        if self.outcome != "verdict" and bounds not in (["above"], ["below"]):
            raise ValueError("give one bound, `above` or `below`, such as above = 0.01.")
        return self

    @property
    def side(self) -> Literal["above", "below"]:
        return "below" if self.above is None else "above"

    @property
    def bound(self) -> float:
        return float(getattr(self, self.side))

    def beyond(self, value: float, bound: float) -> bool:
        return value > bound if self.side == "above" else value < bound


class Plan(Table):
    question: Text
    hypothesis: Text
    unit: Text
    rule: Rule
    budget: Budget
    risks: Annotated[list[Text], BeforeValidator(listed)]

    @model_validator(mode="after")
    def _names_a_risk(self) -> Self:
        if not self.risks:
            raise ValueError("`risks` is empty. Name one thing that could mislead.")
        return self

    @model_validator(mode="before")
    @classmethod
    def _has_a_budget(cls, given: Any) -> Any:
        # Beside an unknown key, which may be the misspelt budget, that key is the better hint.
        keys = {str(key).lower() for key in given} if isinstance(given, dict) else {"budget"}
        if "budget" not in keys and keys <= cls.model_fields.keys():
            raise ValueError("the compute budget is missing. Add budget = { minutes = 10 }.")
        return given


class ArmTable(Table):
    """What an arm changes in the suite's [model] and [training]."""

    model: dict[str, Any] = {}
    training: dict[str, Any] = {}


class Ablation(Table):
    baseline: ArmTable = ArmTable()
    treatment: ArmTable
    matched: ArmTable | None = None
    seeds: Annotated[Count, Field(ge=2)] = 5
    test: Split = "test"
    corrupted: Split | None = None

    @property
    def arms(self) -> dict[str, ArmTable]:
        named = {"baseline": self.baseline, "treatment": self.treatment, "matched": self.matched}
        return {name: arm for name, arm in named.items() if arm is not None}

    @property
    def held_out(self) -> list[str]:
        return [self.test, self.corrupted] if self.corrupted else [self.test]
