"""Asks each randomization for its stages, and turns them into variants."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import Any

from salcheck import values
from salcheck.contracts import Retraining, Stage
from salcheck.digest import Numbering, digest
from salcheck.engine.setup import Setup
from salcheck.errors import NotApplicable, SalcheckError, located
from salcheck.model.redraw import is_statistic
from salcheck.model.variants import Transform, Variant
from salcheck.registry.plugin import Plugin
from salcheck.seeding import seeded
from salcheck.sources import code_of
from salcheck.training.retraining import Retrainer


@dataclass(frozen=True, eq=False)
class PlannedStage:
    """One stage of one randomization, in the end with a variant for each repeat.

    If it `is_auto`, those are the most that it may come to.
    """

    randomization: Plugin
    stage: Stage
    repeats: int
    tensors: tuple[str, ...]
    only_flips_sign: bool = False
    is_auto: bool = False
    variants: tuple[Variant, ...] = ()
    twins: tuple[Variant, ...] = ()
    training: tuple[dict[str, Any], ...] = ()
    fitted: bool = True

    @property
    def judged(self) -> bool:
        return self.stage.retrain is None or self.stage.retrain.relabel is not None

    @property
    def least_repeats(self) -> int:
        return values.LOOKS[0] if self.is_auto else self.repeats

    def summary(self) -> values.Stage:
        names, keys = (self.randomization.label, self.stage.name), (v.key for v in self.variants)
        facts = self.judged, self.fitted, bool(self.tensors), self.only_flips_sign, self.is_auto
        return values.Stage(*names, self.variants[0].reference, tuple(keys), *facts)

    def record(self) -> dict[str, Any]:
        statistics = self.variants[0].statistics if self.variants else None
        kept = statistics == "keep"
        return {
            "randomization": self.randomization.label,
            "stage": self.stage.name,
            "repeats": self.least_repeats,
            "auto": self.is_auto,
            "tensors": [name for name in self.tensors if not (kept and is_statistic(name))],
            "statistics": statistics if any(map(is_statistic, self.tensors)) else None,
            "rescaled": statistics == "rescale",
            "training": list(self.training),
        }


class StagePlanner:
    """`retrainer` is called only if a stage asks for training, as it reads the training data.

    For saved work, a stage is known `by_content`: by the weights and targets that it makes.
    """

    def __init__(
        self, setup: Setup, retrainer: Callable[[], Retrainer] | None, by_content: bool = False
    ) -> None:
        self._setup, self._maker, self._settings = setup, setup.maker, setup.experiment.settings
        self._retrainer, self._by_content = retrainer and cache(retrainer), by_content
        self._numbering = Numbering()
        self._draw_hashes: dict[tuple[str, Transform], str] = {}
        self._faded: dict[tuple[frozenset[str], Transform], bool] = {}

    def stages(self, randomization: Plugin) -> list[PlannedStage]:
        """Checked, but as yet without variants. This is quick."""
        with seeded(self._settings.seed, "stages"):
            stages = list(randomization.bound(list(self._maker.runner.anatomy.layers)))
        if not stages:
            raise NotApplicable("it declared no stage for this model.")
        if not all(isinstance(stage, Stage) for stage in stages):
            raise TypeError("it should yield salcheck.Stage objects")
        if len({stage.name for stage in stages}) < len(stages):
            raise ValueError("two of its stages have the same name")
        return [self._planned(randomization, stage) for stage in stages]

    def with_variants(self, planned: PlannedStage, only: int | None = None) -> PlannedStage:
        """They are trained now, if the stage asks for that."""
        stage, repeats = planned.stage, range(planned.repeats) if only is None else [only]
        if stage.retrain is not None:
            return self._retrained(planned, stage.retrain, repeats)
        first = Variant("", 0, planned.tensors, stage.transform, retarget=stage.retarget)
        recipe, statistics = self._recipe(first), self._statistics(planned)
        variants = (
            replace(first, key=f"{recipe} {statistics} {n}", repeat=n, statistics=statistics)
            for n in repeats
        )
        return replace(planned, variants=tuple(variants))

    def _planned(self, randomization: Plugin, stage: Stage) -> PlannedStage:
        if bool(stage.reinitialize) + bool(stage.retrain) + bool(stage.retarget) != 1:
            raise ValueError(
                f"stage {stage.name!r} must set one of reinitialize, retrain, retarget"
            )
        runner, tensors = self._maker.runner, self._maker.everything
        if stage.reinitialize != "all":
            chosen = {name for layer in stage.reinitialize for name in layer.tensors}
            if unknown := chosen.difference(tensors):
                raise ValueError(f"the model has no trained tensor {min(unknown)!r}")
            tensors = tuple(name for name in tensors if name in chosen)
        if stage.retarget and runner.anatomy.choices < 2:
            raise NotApplicable(f"the task {runner.task.plugin.label!r} has no other target here.")
        asked = randomization.traits.repeats or self._settings.repeats
        is_auto = asked == "auto" and not randomization.repeats and stage.retrain is None
        usual = values.LOOKS[-1 if is_auto else 0] if asked == "auto" else asked
        repeats = randomization.repeats or usual
        if stage.retrain is not None:
            with located(randomization.where, (NotApplicable,)):
                if self._retrainer is None:
                    raise SalcheckError(
                        f"{randomization.name!r} trains the model again, so it needs training data:"
                        " pass training=salcheck.Training(...), or add a [training] table."
                    )
                repeats = self._retrainer().repeats(stage.retrain, randomization.repeats, usual)
        flips = stage.retarget is not None and runner.head.is_mirrored
        return PlannedStage(randomization, stage, repeats, tensors, flips, is_auto)

    def _retrained(
        self, planned: PlannedStage, request: Retraining, repeats: Iterable[int]
    ) -> PlannedStage:
        assert self._retrainer is not None
        models = self._retrainer().variants(request, list(repeats))
        twins = [model.twin for model in models[:1] if model.twin]
        return replace(
            planned,
            variants=tuple(model.variant for model in models),
            twins=tuple(twin.variant for twin in twins),
            training=tuple(model.facts for model in (*twins, *models)),
            fitted=all(model.fitted for model in models),
        )

    def _statistics(self, planned: PlannedStage) -> str:
        """Settled on the first draw for all repeats, so that a cell holds one kind of model."""
        stage, has_statistics = planned.stage, any(map(is_statistic, planned.tensors))
        if stage.statistics != "auto":
            return stage.statistics if has_statistics else "reset"
        revivable = has_statistics or (bool(planned.tensors) and stage.transform is None)
        if revivable and self._has_faded(planned.tensors, stage.transform):
            return "reestimate" if has_statistics else "rescale"
        return "reset"

    def _recipe(self, first: Variant) -> str:
        """A stage's key: a hash of what its first repeat makes, and of the code that makes it."""
        hashes, transform, setup = self._draw_hashes, first.transform, self._setup
        if any((name, transform) not in hashes for name in first.tensors):
            for name, tensor in self._maker.weights(first).items():
                if (name, transform) not in hashes:
                    hashes[name, transform] = digest(tensor) if self._by_content else ""
        drawn, chosen = [(name, hashes[name, transform]) for name in first.tensors], []
        if first.retarget and self._by_content:
            chosen = self._maker.other_targets(
                first, setup.targets.tolist(), setup.indices.tolist()
            )
        code = transform, first.retarget
        return self._numbering.key(digest(drawn, chosen, code, other=code_of), code)

    def _has_faded(self, tensors: tuple[str, ...], transform: Transform) -> bool:
        """Whether the plain draw, with reset statistics, gives scores that ignore the input."""
        maker, key = self._maker, (frozenset(tensors), transform)
        if key not in self._faded:
            tops = accumulate(layer.tensors for layer in maker.runner.anatomy.layers)
            is_partial = len(tensors) < len(maker.everything)
            # The input fades with each redrawn layer, so what outlasts all outlasts the top ones.
            is_top = is_partial and key[0] in map(frozenset, tops)
            self._faded[key] = (
                not is_top or self._has_faded(maker.everything, transform)
            ) and maker.reviver.has_faded(maker.draw(tensors, 0, transform), is_partial)
        return self._faded[key]
