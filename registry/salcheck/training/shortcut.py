"""The shortcut test: two copies of the model, each of which has learned to use one of two marks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from salcheck.data.columns import Indices
from salcheck.data.samples import Samples
from salcheck.digest import digest
from salcheck.errors import NotApplicable, SalcheckError, describe
from salcheck.model.copies import TRAINED, Weights
from salcheck.model.variants import Variant, VariantMaker
from salcheck.seeding import derive, seeded
from salcheck.training.finetuning import Plan, Student
from salcheck.training.lesson import Lesson, Likeness
from salcheck.training.marks import make_marks
from salcheck.training.retraining import Facts, Keeper

MOST_SAMPLES, MOST_BYTES = 512, 256 << 20
CHECKED_SAMPLES = 64
# The shares of the samples on which a copy stops training, and which both copies must keep.
LEARNED, LEAST_SHARE, LEAST_KEPT = 0.8, 0.5, 3
KEPT = "<kept>"


@dataclass
class Planter:
    """`at_rows` reads up to `chunk_rows` of the run's `count` rows."""

    maker: VariantMaker
    at_rows: Callable[[Indices], Samples]
    count: int
    chunk_rows: int
    seed: int
    keep: Keeper = lambda key, make, behaviour: make()
    on_step: Callable[[str], None] = lambda what: None

    def plant(self, repeat: int) -> tuple[Variant, Variant, Facts]:
        """Both copies and facts about them. It raises NotApplicable if their premise fails."""
        lesson = self._lesson(repeat)
        shortcut = lesson.shortcut
        what = "shortcut", shortcut.seed, vars(shortcut.marks), shortcut.target, self.count
        key = digest(what, self._taught.inputs, self._taught.extras)
        saved, facts = self.keep(key, lambda: self._pair(lesson, repeat), lambda: [1.0])
        if "failure" in facts:
            raise NotApplicable(facts["failure"])

        def variant(own: int) -> Variant:
            prefix = f"{own}:"
            weights = {n[2:]: saved[n] for n in sorted(saved) if n.startswith(prefix)}
            planted = replace(shortcut, own=own, kept=saved[KEPT])
            key = digest(what, own, saved[KEPT], weights)
            return Variant(key, repeat, stored=weights, planted=planted)

        return variant(0), variant(1), facts

    def _pair(self, lesson: Lesson, repeat: int) -> tuple[Weights, Facts]:
        saved: dict[str, Tensor] = {}
        facts: Facts = {"repeat": repeat, "rise": lesson.rise, "steps": []}
        works, likenesses = [], []
        for own in (0, 1):
            try:
                weights, steps = self._taught_copy(lesson, own, f"shortcut {repeat + 1}{'AB'[own]}")
                indices, worked, likeness = self._examined(lesson, own, weights)
            except SalcheckError:
                raise
            except Exception as error:
                raise NotApplicable(f"the model cannot be fine-tuned: {describe(error)}") from error
            works.append(worked)
            likenesses.append(likeness)
            kept = torch.ones(int(indices.max()) + 1, dtype=torch.bool)
            kept[indices[~torch.stack(works).all(0)]] = False
            facts["steps"].append(steps)
            if failure := _failure(kept, likeness, steps):
                return {KEPT: kept}, {"failure": failure}
            saved |= {f"{own}:{name}": tensor.cpu() for name, tensor in weights.items()}
        facts |= {"rate": self._rate, "samples": len(kept), "kept": int(kept.sum())}
        facts["clean_r2"] = min(each.r2 for each in likenesses)
        if lesson.has_classes:
            facts["clean_agreement"] = min(each.agreement or 0 for each in likenesses)
        return saved | {KEPT: kept}, facts

    def _taught_copy(self, lesson: Lesson, own: int, what: str) -> tuple[Weights, int]:
        """It stops as soon as the premise holds on some of the samples."""
        runner, plan = self.maker.runner, self._plan
        checked = runner.place(self._taught[:CHECKED_SAMPLES])
        with seeded(lesson.shortcut.seed, "fine-tuning"):
            student = Student(lesson, own, self._taught, self._outputs, plan, self._rate)
            while student.steps < plan.most_steps:
                losses = self._losses(student, plan.steps_a_check, what)
                if not math.isfinite(losses[-1]):
                    break
                if fmean(losses) > lesson.untaught_loss / 2:
                    continue
                weights = student.weights()
                if lesson.works(weights, own, checked).float().mean() < LEARNED:
                    continue
                outputs = runner.predict(weights, checked).choices
                if lesson.likeness(outputs, self._outputs[: len(checked)]).is_enough:
                    break
                # The mark is learned, and smaller steps bring the rest back.
                student.rate = max(student.rate * 0.7, self._rate / 5)
        return student.weights(), student.steps

    def _losses(self, student: Student, steps: int, what: str) -> list[float]:
        losses = []
        for _ in range(steps):
            self.on_step(what)
            losses.append(student.step())
        return losses

    def _examined(
        self, lesson: Lesson, own: int, weights: Weights
    ) -> tuple[Tensor, Tensor, Likeness]:
        """For all rows: their samples, and whether the shortcut works. And the clean behaviour."""
        runner, indices, works = self.maker.runner, [], []
        for samples in self._chunks(np.arange(self.count)):
            indices.append(samples.indices)
            works.append(lesson.works(weights, own, runner.place(samples)))
        likeness = lesson.likeness(self._outputs_of(weights), self._outputs)
        return torch.cat(indices), torch.cat(works), likeness

    @cached_property
    def _plan(self) -> Plan:
        return Plan.of(self.maker.runner)

    @cached_property
    def _rate(self) -> float:
        """The one with the lowest loss in the second half of a short trial."""
        lesson, plan = self._lesson(0), self._plan

        def loss(rate: float) -> float:
            with seeded(self.seed, "trial"):
                student = Student(lesson, 0, self._taught, self._outputs, plan, rate)
                losses = self._losses(student, plan.trial_steps, "shortcut: finding a rate")
            return float(np.nan_to_num(fmean(losses[len(losses) // 2 :]), nan=np.inf))

        return min(plan.rates, key=loss)

    def _lesson(self, repeat: int) -> Lesson:
        runner, seed = self.maker.runner, derive(self.seed, "shortcut", repeat)
        generator = torch.Generator().manual_seed(seed)
        marks = make_marks(self._taught, runner, generator)
        return Lesson.of(runner, marks, self._outputs, seed, generator)

    @cached_property
    def _taught(self) -> Samples:
        """The samples to fine-tune on, in a seeded order."""
        most = max(2, min(MOST_SAMPLES, MOST_BYTES // self.at_rows(np.arange(1)).inputs.nbytes))
        rows = np.random.default_rng(derive(self.seed, "taught")).permutation(self.count)[:most]
        return _joined(list(self._chunks(rows)))

    @cached_property
    def _outputs(self) -> Tensor:
        return self._outputs_of(TRAINED)

    def _outputs_of(self, weights: Weights) -> Tensor:
        runner = self.maker.runner
        return runner.predict(weights, runner.place(self._taught)).choices

    def _chunks(self, rows: Indices) -> Iterator[Samples]:
        return map(self.at_rows, np.split(rows, range(self.chunk_rows, len(rows), self.chunk_rows)))


def _joined(chunks: list[Samples]) -> Samples:
    """A chunk in which all positions are valid may not say so."""
    if known := [chunk.valid for chunk in chunks if chunk.valid is not None]:
        everywhere = torch.ones_like(known[0][:1])
        chunks = [
            replace(c, valid=everywhere.repeat_interleave(len(c), 0)) if c.valid is None else c
            for c in chunks
        ]
    parts = (vars(replace(chunk, masks=None, maps={})) for chunk in chunks)
    return Samples(
        **tree_map(
            lambda *rows: torch.cat(rows) if isinstance(rows[0], Tensor) else rows[0], *parts
        )
    )


def _failure(kept: Tensor, likeness: Likeness, steps: int) -> str | None:
    needed = max(LEAST_KEPT, math.ceil(LEAST_SHARE * len(kept)))
    if kept.sum() < needed:
        return (
            f"the fine-tuned copies did not learn the shortcut: after {steps} steps it worked on"
            f" {int(kept.sum())} of {len(kept)} samples, and {needed} are needed."
        )
    if likeness.is_enough:
        return None
    same = "" if likeness.agreement is None else f", and {likeness.agreement:.0%} keep their class"
    return (
        "a fine-tuned copy lost the model's behaviour on samples without marks: its outputs match"
        f" with an R² of {likeness.r2:.2f}{same}."
    )
