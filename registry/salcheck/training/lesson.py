"""What a copy of the model is taught in the shortcut test, and whether it has learned it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from salcheck.data.samples import Samples
from salcheck.errors import NotApplicable
from salcheck.model.copies import Weights
from salcheck.model.planted import Stamped
from salcheck.model.runner import Runner
from salcheck.seeding import keyed_uniform
from salcheck.training.marks import Marks

# In standard deviations of the output over the samples.
LEAST_RISE, MOST_RISE = 3, 5
OWN_OVER_OTHER = 5
SHARED = 0.2
LEAST_R2, LEAST_R2_OF_CLASSES, LEAST_AGREEMENT = 0.7, 0.5, 0.8


@dataclass(frozen=True)
class Shortcut:
    """The mark number `own` raises the score of `target`, or with None each sample's own score.

    `kept` says for each of the run's samples whether that is known to work.
    """

    marks: Marks
    seed: int
    target: int | None
    own: int = 0
    kept: Tensor | None = None

    def stamp(self, samples: Samples, runner: Runner) -> Stamped:
        assert self.kept is not None
        places = self.places(samples)
        marked = self.marks.on(self.aimed(samples, runner), places, runner)
        return Stamped(marked, places[self.own], places[1 - self.own], self.kept[samples.indices])

    def places(self, samples: Samples) -> Tensor:
        luck = [keyed_uniform([i], self.marks.tiles, self.seed) for i in samples.indices.tolist()]
        return self.marks.places(samples, torch.cat([torch.from_numpy(row) for row in luck]))

    def aimed(self, samples: Samples, runner: Runner) -> Samples:
        if self.target is None:
            return samples
        numbers = torch.full_like(runner.task.numbers(samples), self.target)
        return replace(samples, targets=runner.task.renumbered(samples.targets, numbers))


class Likeness(NamedTuple):
    """Of a copy's outputs on clean samples to the trained model's. Agreement is of top classes."""

    r2: float
    agreement: float | None

    @property
    def is_enough(self) -> bool:
        if self.agreement is None:
            return self.r2 >= LEAST_R2
        return self.r2 >= LEAST_R2_OF_CLASSES and self.agreement >= LEAST_AGREEMENT


@dataclass(frozen=True)
class Lesson:
    """The output in `column` rises by `rise`. `spread` is each output's unit of error."""

    runner: Runner
    shortcut: Shortcut
    column: int
    rise: float
    spread: Tensor
    has_classes: bool

    @classmethod
    def of(
        cls, runner: Runner, marks: Marks, outputs: Tensor, seed: int, generator: torch.Generator
    ) -> Lesson:
        """`outputs` are the trained model's. One of the lower half is raised, as it has room."""
        task, head = runner.task, runner.head
        spread = outputs.std(0, correction=0)
        varying = (spread > 1e-6 * outputs.abs().amax(0)).nonzero()[:, 0]
        if not len(varying):
            raise NotApplicable("it needs samples for which the model's output differs.")
        lower = varying[outputs.mean(0)[varying].argsort(stable=True)][: (len(varying) + 1) // 2]
        column = int(lower[torch.randint(len(lower), (), generator=generator)])
        has_classes = task.has("probabilities") and outputs.shape[1] > 1
        rise = LEAST_RISE * float(spread[column])
        if has_classes:
            spread = spread.square().mean().sqrt().expand_as(spread)
            to_the_top = (outputs.amax(1) - outputs[:, column]).mean()
            rise = float(to_the_top.clamp(LEAST_RISE * spread[0], MOST_RISE * spread[0]))
        if head.is_probability:
            rise = min(rise, float(1 - outputs[:, column].mean()) * 0.8)
        target = column + head.is_mirrored if task.has("scores") else None
        spread = spread.where(spread > 0, spread.max())
        return cls(runner, Shortcut(marks, seed, target), column, rise, spread, has_classes)

    @property
    def untaught_loss(self) -> float:
        """About what the trained model has."""
        return (1 + SHARED) * (self.rise / float(self.spread[self.column])) ** 2 / 4

    def loss(self, outputs: Tensor, trained: Tensor) -> Tensor:
        """The first half of the rows has the own mark, and the second is those samples without."""
        is_marked = torch.arange(len(outputs), device=outputs.device) < len(outputs) // 2
        wanted = trained.clone()
        wanted[:, self.column] += self.rise * is_marked
        errors = (outputs - wanted) / self.spread
        marked, unmarked = errors[:, self.column].chunk(2)
        # What both rows of a pair have wrong says nothing about the mark, and would drown it out.
        raised = ((marked - unmarked).square() + SHARED * (marked + unmarked).square()).mean() / 4
        others = errors.square().sum(1) - errors[:, self.column].square()
        others = others / max(1, errors.shape[1] - 1)
        if not self.has_classes or self.runner.head.is_probability:
            # Such outputs may be unable to move alone, as cosines are.
            return raised + (others * ~is_marked).mean()
        found, wanted = ((each / self.spread).log_softmax(1) for each in (outputs, wanted))
        return (
            raised + others.mean() + F.kl_div(found, wanted, reduction="batchmean", log_target=True)
        )

    def works(self, weights: Weights, own: int, samples: Samples) -> Tensor:
        """For each sample with both marks: taking out the own one matters, and the other not."""
        runner, shortcut = self.runner, self.shortcut
        places, scores = shortcut.places(samples), []
        for out in (None, own, 1 - own):
            left = torch.stack([place & (mark != out) for mark, place in enumerate(places)])
            marked = shortcut.marks.on(shortcut.aimed(samples, runner), left, runner)
            scores.append(runner.predict(weights, marked).explained.cpu())
        by_own, by_other = scores[0] - scores[1], scores[0] - scores[2]
        return (by_own > self.rise / 2) & (by_own > OWN_OVER_OTHER * by_other.abs())

    def likeness(self, outputs: Tensor, trained: Tensor) -> Likeness:
        r2 = 1 - float(((outputs - trained) / self.spread).square().mean().nan_to_num(torch.inf))
        if not self.has_classes:
            return Likeness(r2, None)
        return Likeness(r2, float((outputs.argmax(1) == trained.argmax(1)).cpu().double().mean()))
