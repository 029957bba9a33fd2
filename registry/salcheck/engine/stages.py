"""Asks each randomization for its stages, and turns them into variants."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import accumulate
from typing import Any

import torch

from salcheck.contracts import Stage
from salcheck.digest import Numbering, digest
from salcheck.errors import NotApplicable, SalcheckError, located
from salcheck.model.redraw import is_statistic
from salcheck.model.variants import Transform, Variant, VariantMaker
from salcheck.registry.plugin import Plugin
from salcheck.seeding import seeded
from salcheck.sources import code_of
from salcheck.training.retraining import Retrainer


@dataclass(eq=False)
class PlannedStage:
    """One stage of one randomization, with a variant for each repeat."""

    randomization: Plugin
    stage: Stage
    repeats: int
    tensors: tuple[str, ...]
    variants: list[Variant] = field(default_factory=list)
    twins: list[Variant] = field(default_factory=list)
    training: list[dict[str, Any]] = field(default_factory=list)
    fitted: bool = True

    @property
    def judged(self) -> bool:
        return self.stage.retrain is None or self.stage.retrain.relabel is not None

    def record(self) -> dict[str, Any]:
        first = self.variants[0] if self.variants else None
        has_statistics = first is not None and any(map(is_statistic, self.tensors))
        kept = has_statistics and first is not None and first.statistics == "keep"
        return {
            "randomization": self.randomization.label,
            "stage": self.stage.name,
            "repeats": self.repeats,
            "tensors": [name for name in self.tensors if not (kept and is_statistic(name))],
            "statistics": first.statistics if first and has_statistics else None,
            "rescaled": first is not None and first.statistics == "rescale",
            "training": self.training,
        }


class StagePlanner:
    """`retrainer` is called only if a stage asks for training, as it reads the training data.

    A stage that picks other classes is known by what it makes of `targets`.
    """

    def __init__(
        self,
        maker: VariantMaker,
        retrainer: Callable[[], Retrainer] | None,
        repeats: int,
        seed: int,
        targets: Sequence[int] = (),
    ) -> None:
        self._maker, self._retrainer = maker, retrainer and cache(retrainer)
        self._repeats, self._seed, self._targets = repeats, seed, targets
        self._numbering = Numbering()
        self._draw_hashes: dict[tuple[str, Transform], str] = {}
        self._collapsed: dict[tuple[frozenset[str], Transform], bool] = {}

    def trials(self, randomization: Plugin) -> list[PlannedStage]:
        """The stages, checked but not yet made. This is quick."""
        with seeded(self._seed, "stages"):
            stages = list(randomization.bound(list(self._maker.network.layers)))
        if not stages:
            raise NotApplicable("it declared no stage for this model.")
        if not all(isinstance(stage, Stage) for stage in stages):
            raise TypeError("it should yield salcheck.Stage objects")
        if len({stage.name for stage in stages}) < len(stages):
            raise ValueError("two of its stages have the same name")
        return [self._trial(randomization, stage) for stage in stages]

    def fill(self, trial: PlannedStage, only: int | None = None) -> None:
        """Give a trial its variants, training them if it asks for that."""
        trial.variants = list(
            self._variants(trial, range(trial.repeats) if only is None else [only])
        )

    def _trial(self, randomization: Plugin, stage: Stage) -> PlannedStage:
        if bool(stage.reinitialize) + bool(stage.retrain) + bool(stage.retarget) != 1:
            raise ValueError(
                f"stage {stage.name!r} must set one of reinitialize, retrain, retarget"
            )
        everything = self._maker.everything
        if stage.reinitialize == "all":
            tensors = everything
        else:
            chosen = {name for layer in stage.reinitialize for name in layer.tensors}
            if unknown := chosen.difference(everything):
                raise ValueError(f"the model has no trained tensor {min(unknown)!r}")
            tensors = tuple(name for name in everything if name in chosen)
        default = randomization.traits.repeats or self._repeats
        if stage.retrain is None:
            return PlannedStage(randomization, stage, randomization.repeats or default, tensors)
        with located(randomization.where):
            if self._retrainer is None:
                raise SalcheckError(
                    f"{randomization.name!r} trains the model again, so it needs training data:"
                    " pass training=salcheck.Training(...), or add a [training] table."
                )
            repeats = self._retrainer().repeats(stage.retrain, randomization.repeats, default)
        return PlannedStage(randomization, stage, repeats, tensors)

    def _variants(self, trial: PlannedStage, repeats: Iterable[int]) -> Iterator[Variant]:
        stage = trial.stage
        if stage.retrain is not None:
            assert self._retrainer is not None
            for repeat in repeats:
                retrained = self._retrainer().variant(stage.retrain, repeat)
                if retrained.twin and not trial.twins:
                    trial.twins.append(retrained.twin.variant)
                    trial.training.append(retrained.twin.facts)
                trial.training.append(retrained.facts)
                trial.fitted &= retrained.fitted
                yield retrained.variant
            return
        first = Variant("", 0, trial.tensors, stage.transform, retarget=stage.retarget)
        recipe = self._recipe(first)
        has_statistics = any(map(is_statistic, trial.tensors))
        statistics: str = stage.statistics if has_statistics else "reset"
        revivable = has_statistics or (bool(trial.tensors) and stage.transform is None)
        if stage.statistics == "auto" and revivable:
            # Settled on the first draw for all repeats, so that a cell holds one kind of model.
            revival = "reestimate" if has_statistics else "rescale"
            statistics = revival if self._collapses(trial.tensors, stage.transform) else "reset"
        for repeat in repeats:
            yield replace(
                first, key=f"{recipe} {statistics} {repeat}", repeat=repeat, statistics=statistics
            )

    def _recipe(self, first: Variant) -> str:
        """A stage's key: a hash of what its first repeat makes, and of the code that makes it."""
        hashes, transform = self._draw_hashes, first.transform
        if any((name, transform) not in hashes for name in first.tensors):
            for name, tensor in self._maker.weights(first).items():
                if (name, transform) not in hashes:
                    hashes[name, transform] = digest(tensor)
        drawn = [(name, hashes[name, transform]) for name in first.tensors]
        given = torch.tensor(self._targets if first.retarget else (), dtype=torch.long)
        chosen = self._maker.targets(first, given, list(range(len(given))))
        code = transform, first.retarget
        return self._numbering.key(digest(drawn, chosen, code, other=code_of), code)

    def _collapses(self, tensors: tuple[str, ...], transform: Transform) -> bool:
        """Whether the plain draw, with reset statistics, gives logits that ignore the input."""
        maker, key = self._maker, (frozenset(tensors), transform)
        if key not in self._collapsed:
            tops = accumulate(layer.tensors for layer in maker.network.layers)
            # The input fades with each redrawn layer, so what outlasts all outlasts the top ones.
            is_top = len(tensors) < len(maker.everything) and key[0] in map(frozenset, tops)
            self._collapsed[key] = (
                not is_top or self._collapses(maker.everything, transform)
            ) and maker.ignores_input(maker.draw(tensors, 0, transform))
        return self._collapsed[key]
