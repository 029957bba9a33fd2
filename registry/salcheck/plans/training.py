"""Trains the arms of an ablation in pairs, and reads each one's outcome."""

import copy
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from salcheck.data.dataset import Data
from salcheck.errors import SalcheckError, describe, located
from salcheck.inputs.checkpoints import read_weights
from salcheck.inputs.models import load_model
from salcheck.inputs.plan_tables import Rule
from salcheck.inputs.suite_file import SuiteFile
from salcheck.pipeline import execute
from salcheck.plans.checked import CheckedPlan
from salcheck.plans.meter import Meter
from salcheck.plans.rule import cell_of, check_cell, narrowed, outcome_in
from salcheck.plans.snapshot import load_samples
from salcheck.plans.trainers import plain_setup, repeatable_trial
from salcheck.seeding import seeded
from salcheck.stats.intervals import estimate
from salcheck.training.quality import check_labels, errors
from salcheck.training.trainer import Behaviour, recipe_of, train, train_with
from salcheck.values import Values

# A change of size above this share calls for a capacity-matched arm.
SAME_SIZE = 0.01


class Arm:
    """Creating one tries its model, data and cell, so that a fault shows before any training."""

    def __init__(self, file: SuiteFile, rule: Rule, baseline: Arm | None = None) -> None:
        self.file, self._rule, self._baseline = file, rule, baseline
        self._training = given = file.training()
        # A hub model brings its own preprocessing.
        if baseline and baseline.file.keys.model.hub == file.keys.model.hub:
            self._train: Data = baseline._train
            self._validation: Data = baseline._validation
        else:
            self._validation = load_samples(file, limit=None)
            if self._validation.text is not None:
                raise SalcheckError("data: an ablation cannot train on texts or token ids.")
            self._train = Data.of(given.inputs, given.labels, None, None, given.extra_inputs)
        if self._train.labels is None:
            raise SalcheckError("data.labels: training needs them, and there are none.")
        self._labels = self._train.labels
        self._runner = runner = plain_setup(file, self._validation).runner
        if runner.task.traits.continuous or not runner.task.has("errors"):
            label = runner.task.plugin.label
            raise SalcheckError(f"task: an ablation scores accuracy, and {label!r} has none.")
        check_labels(runner, self._train, self._labels, "training labels")
        self.parameters = sum(tensor.numel() for tensor in file.model.model.parameters())
        one, other = (_by_place(self.build(seed)) for seed in (0, 1))
        self._places = set(one)
        self._drawn = {place for place in one if not one[place].equal(other[place])}
        if rule.outcome != "accuracy":
            self._suite = narrowed(file.suite(), rule)
            check_cell(self._suite, rule)

    def build(self, seed: int) -> nn.Module:
        with seeded(seed, "arm"):
            return copy.deepcopy(load_model(self.file.keys.model, self.file.base).model)

    def loaded(self, weights: Path, seed: int) -> nn.Module:
        model = self.build(seed)
        model.load_state_dict(read_weights(weights, model))
        return model.to(self._runner.anatomy.device)

    def initial(self, seed: int) -> nn.Module:
        """The model before training, with the baseline's random draws in the layers they share.

        Arms with the same layers draw alike by the seed, unless the factor is how they draw.
        """
        model, baseline = self.build(seed), self._baseline
        if baseline and baseline._places != self._places:
            own, theirs = _by_place(model), _by_place(baseline.build(seed))
            for place in self._drawn & baseline._drawn:
                own[place].copy_(theirs[place])
        return model

    def trained(self, seed: int, meter: Meter) -> nn.Module:
        model, given = self.initial(seed).to(self._runner.anatomy.device), self._training
        try:
            if given.fit is None:
                head = self._runner.head
                train(
                    model,
                    head,
                    self._train,
                    self._labels,
                    seed,
                    recipe_of(given),
                    lambda _: meter.check(),
                )
                return model
            return train_with(given.fit, model, self._train, self._labels, seed)
        except SalcheckError:
            raise
        except (Exception, SystemExit) as error:
            raise SalcheckError(f"training failed: {describe(error)}") from error

    def trainer(self) -> Behaviour:
        """What a short training of this arm gives."""
        device = self._runner.anatomy.device
        return repeatable_trial(
            lambda: self.initial(0).to(device), self._runner.head, self._train, self._training
        )

    def judge(self, model: nn.Module, seed: int, meter: Meter) -> dict[str, float | None]:
        """The rule's outcome and the validation accuracy. None stands for NaN."""
        right = self._right(model, self._validation)
        if np.isnan(right).any():
            return {"value": None, "accuracy": None}
        accuracy = float(right.mean())
        if self._rule.outcome == "accuracy":
            return {"value": accuracy, "accuracy": accuracy}
        settings = self._suite.settings.model_copy(update={"seed": seed})
        with warnings.catch_warnings(action="ignore"):  # Of low accuracy, which is recorded.
            suite = replace(self._suite, model=model, settings=settings)
            result = execute(suite, progress=False, deadline=lambda: meter.deadline)
        for problem in result.problems.itertuples():
            if problem.status == "failed" and problem.plugin in cell_of(self._rule).values():
                raise SalcheckError(f"{problem.plugin} failed: {problem.reason}")
        return {"value": outcome_in(result, self._rule), "accuracy": accuracy}

    def _right(self, model: nn.Module, data: Data) -> Values:
        if data.labels is None:
            raise SalcheckError("data.labels: scoring needs them, and there are none.")
        everyone, runner = np.arange(len(data.labels)), self._runner
        return 1 - errors(model, runner.head, data, data.labels, everyone, runner.rows)

    def score(self, model: nn.Module, split: str) -> dict[str, Any]:
        """Accuracy on a whole split, with a 95% interval over its groups."""
        data = load_samples(self.file, split=split, limit=None)
        found = np.nan_to_num(self._right(model.to(self._runner.anatomy.device), data))
        right = estimate(found, data.groups)
        bounds = (right.low, right.high) if right.groups > 1 else (0.0, 1.0)
        return {
            "accuracy": right.mean,
            "ci_low": bounds[0],
            "ci_high": bounds[1],
            "samples": len(found),
            "groups": right.groups,
        }


def prepare_arms(checked: CheckedPlan) -> dict[str, Arm]:
    arms: dict[str, Arm] = {}
    for name, file in checked.arms.items():
        with located(f"ablation.{name}"):
            arms[name] = Arm(file, checked.rule, arms.get("baseline"))
    wanted = arms["treatment"].parameters
    if "matched" in arms and abs(arms["matched"].parameters / wanted - 1) > SAME_SIZE:
        raise SalcheckError(
            f"ablation.matched: it has {arms['matched'].parameters:,} parameters and the treatment"
            f" has {wanted:,}. Bring it within {SAME_SIZE:.0%}."
        )
    return arms


def _by_place(model: nn.Module) -> dict[tuple[Any, ...], Tensor]:
    """Parameters by name, kind and shape. Numbers in names shift when a layer is inserted."""
    found: dict[tuple[Any, ...], Tensor] = {}
    seen: Counter[tuple[Any, ...]] = Counter()
    for name, module in model.named_modules():
        own = dict(module.named_parameters(recurse=False))
        path = tuple(part for part in name.split(".") if not part.isdigit())
        kind = path, type(module).__name__, *(tuple(tensor.shape) for tensor in own.values())
        seen[kind] += 1
        found |= {(*kind, seen[kind], key): tensor.detach() for key, tensor in own.items()}
    return found
