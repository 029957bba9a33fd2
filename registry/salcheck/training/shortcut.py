"""The shortcut test: two copies of the model, each of which has learned to use one of two marks."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from salcheck.data.columns import Indices
from salcheck.data.samples import Samples
from salcheck.digest import digest
from salcheck.errors import NotApplicable, SalcheckError, describe
from salcheck.model.copies import TRAINED, Weights
from salcheck.model.runner import Runner
from salcheck.model.variants import Variant, VariantMaker
from salcheck.seeding import derive, seeded
from salcheck.training.finetuning import Plan, Student
from salcheck.training.lesson import Lesson, Likeness
from salcheck.training.marks import make_marks
from salcheck.training.workshop import Facts, OnStep, Trained, Workshop

MOST_SAMPLES, MOST_BYTES = 512, 256 << 20
CHECKED_SAMPLES = 64
# The shares of the samples on which a copy stops training, and which both copies must keep.
LEARNED, LEAST_SHARE, LEAST_KEPT = 0.8, 0.5, 3
KEPT = "<kept>"


@dataclass(frozen=True, eq=False)
class _Material:
    """The samples to fine-tune on, and the trained model's outputs for them. All on the CPU."""

    samples: Samples
    outputs: Tensor
    plan: Plan


@dataclass
class Planter:
    """`at_rows` reads up to `chunk_rows` of the run's `count` rows."""

    workshop: Workshop
    at_rows: Callable[[Indices], Samples]
    count: int
    chunk_rows: int
    seed: int
    _saved: dict[int, Trained | None] = field(default_factory=dict)
    _copies: dict[int, list[Callable[[], tuple[Weights, int]]]] = field(default_factory=dict)

    def begin(self, repeats: Iterable[int]) -> None:
        """Let workers fine-tune side by side what `plant` is going to be asked for."""
        lessons = {each: self._lesson(each) for each in repeats if each not in self._saved}
        shelf = self.workshop.shelf
        saved = {n: shelf.saved_model(self._key(each), _unchanging) for n, each in lessons.items()}
        missing = [repeat for repeat in lessons if not saved[repeat]]
        calls = [
            partial(_teach, _packed(lessons[n]), own, self._rate, f"shortcut {n + 1}{'AB'[own]}")
            for n in missing
            for own in (0, 1)
        ]
        copies = iter(self.workshop.start(self._material, calls))
        self._copies |= {repeat: [next(copies), next(copies)] for repeat in missing}
        self._saved |= saved

    def plant(self, repeat: int) -> tuple[Variant, Variant, Facts]:
        """Both copies and facts about them. It raises NotApplicable if their premise fails."""
        self.begin([repeat])
        lesson = self._lesson(repeat)
        shortcut, what = lesson.shortcut, self._what(lesson)
        if not (pair := self._saved.pop(repeat)):
            pair = self._pair(lesson, repeat)
            self.workshop.shelf.save_model(self._key(lesson), _unchanging, pair)
        saved, facts = pair
        if "failure" in facts:
            raise NotApplicable(facts["failure"])

        def variant(own: int) -> Variant:
            prefix = f"{own}:"
            weights = {n[2:]: saved[n] for n in sorted(saved) if n.startswith(prefix)}
            planted = replace(shortcut, own=own, kept=saved[KEPT])
            key = digest(what, own, saved[KEPT], weights)
            return Variant(key, repeat, stored=weights, planted=planted)

        return variant(0), variant(1), facts

    def _what(self, lesson: Lesson) -> tuple[Any, ...]:
        shortcut = lesson.shortcut
        return "shortcut", shortcut.seed, vars(shortcut.marks), shortcut.target, self.count

    def _key(self, lesson: Lesson) -> str:
        return digest(self._what(lesson), self._taught.inputs, self._taught.extras)

    def _pair(self, lesson: Lesson, repeat: int) -> tuple[Weights, Facts]:
        saved: dict[str, Tensor] = {}
        facts: Facts = {"repeat": repeat, "rise": lesson.rise, "steps": []}
        works, likenesses = [], []
        for own, copy in enumerate(self._copies.pop(repeat)):
            weights, steps = copy()
            with _fine_tuning():
                indices, worked, likeness = self._examined(lesson, own, weights)
            works.append(worked)
            likenesses.append(likeness)
            kept = torch.ones(int(indices.max()) + 1, dtype=torch.bool)
            kept[indices[~torch.stack(works).all(0)]] = False
            facts["steps"].append(steps)
            if failure := _failure(kept, likeness, steps):
                return {KEPT: kept}, {"failure": failure}
            saved |= {f"{own}:{name}": tensor for name, tensor in weights.items()}
        facts |= {"rate": self._rate, "samples": len(kept), "kept": int(kept.sum())}
        facts["clean_r2"] = min(each.r2 for each in likenesses)
        if lesson.has_classes:
            facts["clean_agreement"] = min(each.agreement or 0 for each in likenesses)
        return saved | {KEPT: kept}, facts

    def _examined(
        self, lesson: Lesson, own: int, weights: Weights
    ) -> tuple[Tensor, Tensor, Likeness]:
        """For all rows: their samples, and whether the shortcut works. And the clean behaviour."""
        runner, indices, works = lesson.runner, [], []
        weights = runner.to_device(weights)
        for samples in self._chunks(np.arange(self.count)):
            indices.append(samples.indices)
            works.append(lesson.works(weights, own, runner.place(samples)))
        likeness = lesson.likeness(self._outputs_of(weights), self._outputs)
        return torch.cat(indices), torch.cat(works), likeness

    @cached_property
    def _material(self) -> _Material:
        return _Material(self._taught, self._outputs.cpu(), Plan.of(self.workshop.maker.runner))

    @cached_property
    def _rate(self) -> float:
        """The one with the lowest loss in a short trial."""
        lesson, rates = _packed(self._lesson(0)), self._material.plan.rates
        trials = [partial(_trial, lesson, self.seed, rate) for rate in rates]
        return rates[np.argmin([loss() for loss in self.workshop.start(self._material, trials)])]

    def _lesson(self, repeat: int) -> Lesson:
        runner, seed = self.workshop.maker.runner, derive(self.seed, "shortcut", repeat)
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
        runner = self.workshop.maker.runner
        return runner.predict(weights, runner.place(self._taught)).choices

    def _chunks(self, rows: Indices) -> Iterator[Samples]:
        return map(self.at_rows, np.split(rows, range(self.chunk_rows, len(rows), self.chunk_rows)))


def _unchanging() -> list[float]:
    """This trainer's behaviour. It changes only with salcheck's version."""
    return [1.0]


def _packed(lesson: Lesson) -> Callable[[Runner], Lesson]:
    """A lesson that can travel, and be taken up by another process's runner."""
    return partial(_lesson_for, vars(lesson) | {"runner": None, "spread": lesson.spread.cpu()})


def _lesson_for(parts: dict[str, Any], runner: Runner) -> Lesson:
    lesson = Lesson(**parts)
    return replace(lesson, runner=runner, spread=lesson.spread.to(runner.anatomy.device))


@contextmanager
def _fine_tuning() -> Iterator[None]:
    try:
        yield
    except SalcheckError:
        raise
    except Exception as error:
        raise NotApplicable(f"the model cannot be fine-tuned: {describe(error)}") from error


def _trial(
    packed: Callable[[Runner], Lesson],
    seed: int,
    rate: float,
    material: _Material,
    maker: VariantMaker,
    on_step: OnStep,
) -> float:
    """The loss in the second half of a few steps."""
    plan, outputs = material.plan, material.outputs.to(maker.runner.anatomy.device)
    with _fine_tuning(), seeded(seed, "trial"):
        student = Student(packed(maker.runner), 0, material.samples, outputs, plan, rate)
        losses = _losses(student, plan.trial_steps, partial(on_step, "shortcut: finding a rate"))
    return float(np.nan_to_num(fmean(losses[len(losses) // 2 :]), nan=np.inf))


def _teach(
    packed: Callable[[Runner], Lesson],
    own: int,
    rate: float,
    what: str,
    material: _Material,
    maker: VariantMaker,
    on_step: OnStep,
) -> tuple[Weights, int]:
    """A copy and its steps. It stops as soon as the premise holds on some of the samples."""
    runner, lesson, plan = maker.runner, packed(maker.runner), material.plan
    trained = material.outputs.to(runner.anatomy.device)
    with _fine_tuning(), seeded(lesson.shortcut.seed, "fine-tuning"):
        checked = runner.place(material.samples[:CHECKED_SAMPLES])
        student = Student(lesson, own, material.samples, trained, plan, rate)
        while student.steps < plan.most_steps:
            losses = _losses(student, plan.steps_a_check, partial(on_step, what))
            if not math.isfinite(losses[-1]):
                break
            if fmean(losses) > lesson.untaught_loss / 2:
                continue
            weights = student.weights()
            if lesson.works(weights, own, checked).float().mean() < LEARNED:
                continue
            outputs = runner.predict(weights, checked).choices
            if lesson.likeness(outputs, trained[: len(checked)]).is_enough:
                break
            # The mark is learned, and smaller steps bring the rest back.
            student.rate = max(student.rate * 0.7, rate / 5)
    return {name: tensor.cpu() for name, tensor in student.weights().items()}, student.steps


def _losses(student: Student, steps: int, on_step: Callable[[], None]) -> list[float]:
    losses = []
    for _ in range(steps):
        on_step()
        losses.append(student.step())
    return losses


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
