"""Fine-tunes a copy of the model on a lesson, with its norms and dropout in eval mode."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from salcheck.data.samples import Samples
from salcheck.errors import NotApplicable
from salcheck.model.copies import ModelCopy, Weights
from salcheck.model.lengths import by_length
from salcheck.seeding import derive
from salcheck.training.lesson import Lesson

LARGE_MODEL, LARGE_SAMPLE = 2_000_000, 20_000
WARM_UP = 5


class Student:
    """A copy that learns the mark number `own`. `outputs` are the trained model's on `samples`."""

    def __init__(
        self, lesson: Lesson, own: int, samples: Samples, outputs: Tensor, rate: float
    ) -> None:
        runner = lesson.runner
        self._lesson, self._own, self._samples, self._outputs = lesson, own, samples, outputs
        self._generator = torch.Generator().manual_seed(derive(lesson.shortcut.seed, "batches"))
        self._copy = ModelCopy(runner.template, {n: t.clone() for n, t in runner.trained.items()})
        self._leaves = {n: self._copy.trained[n] for n, _ in runner.template.named_parameters()}
        if runner.anatomy.is_text:
            # Maps are made from the embeddings. Were they to learn, they would give the mark away.
            table = self._copy.modules[str(runner.head.entry.embedding)].weight
            self._leaves = {n: leaf for n, leaf in self._leaves.items() if leaf is not table}
        size = sum(leaf.numel() for leaf in self._leaves.values())
        self.is_large = size > LARGE_MODEL or samples.inputs[0].numel() > LARGE_SAMPLE
        self._order: list[int] = []
        self._units = self._column_units() if runner.anatomy.is_table else {}
        for name, leaf in self._leaves.items():
            leaf.mul_(self._units.get(name, 1)).requires_grad_()
        self._rate, self.steps = rate, 0
        self._optimizer = torch.optim.Adam(self._leaves.values(), rate, (0.8, 0.99), fused=True)

    def step(self) -> float:
        """Learn from one batch. Returns its loss."""
        self.steps += 1
        self._optimizer.param_groups[0]["lr"] = self._rate * min(1, self.steps / WARM_UP)
        self._optimizer.zero_grad()
        with torch.enable_grad():
            loss = self._loss(*self._batch())
            if not loss.requires_grad:
                raise NotApplicable("no gradient reaches the model's weights, so it cannot learn.")
            torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(self._leaves.values(), 1)
        self._optimizer.step()
        return loss.item()

    def weights(self) -> Weights:
        """Those that have changed, as tensors of their own."""
        return {
            name: (leaf.detach() / self._units.get(name, 1)).contiguous()
            for name, leaf in self._leaves.items()
            if self._optimizer.state.get(leaf)
        }

    def _batch(self) -> tuple[Samples, Tensor, Tensor]:
        """Samples twice, with and without the own mark, so that this is all that differs."""
        pairs, runner, marks = (
            2 if self.is_large else 16,
            self._lesson.runner,
            self._lesson.shortcut.marks,
        )
        while len(self._order) < pairs:
            self._order += torch.randperm(len(self._samples), generator=self._generator).tolist()
        rows, self._order = self._order[:pairs] * 2, self._order[pairs:]
        samples = runner.place(self._samples[rows])
        luck = torch.rand(2 * pairs, marks.tiles, generator=self._generator)
        places = marks.places(samples, luck)
        numbers = torch.arange(2 * pairs, device=places.device)
        is_marked = numbers < pairs
        places[self._own, ~is_marked] = False
        places[1 - self._own, (numbers + is_marked * (pairs + 1)) % 2 == 0] = False
        return marks.on(samples, places, runner), self._outputs[rows], is_marked

    def _loss(self, samples: Samples, trained: Tensor, is_marked: Tensor) -> Tensor:
        runner = self._lesson.runner
        self._copy.install({name: self._leaves[name] / by for name, by in self._units.items()})
        forward: Callable[[Samples], Tensor] = partial(runner.head.output, self._copy.model)
        if runner.ignores_padding and "attention_mask" in samples.extras:
            forward = partial(by_length, forward)
        outputs = runner.task.choices(forward(samples), samples.targets)
        return self._lesson.loss(outputs[:, -trained.shape[1] :], trained, is_marked)

    def _column_units(self) -> dict[str, Tensor]:
        """The size of each column where a layer reads it. Raw ones need rates of their own."""
        units: dict[str, Tensor] = {}

        def note(name: str, module: nn.Module, args: tuple[Tensor, ...]) -> None:
            sizes = args[0].flatten(0, -2).square().mean(0).sqrt()
            units[name] = sizes.where(sizes > 0, 1)

        linear = (
            (f"{name}.weight".lstrip("."), module)
            for name, module in self._copy.modules.items()
            if isinstance(module, nn.Linear)
        )
        lowest = self._lesson.runner.anatomy.layers[-1].tensors
        hooks = [m.register_forward_pre_hook(partial(note, n)) for n, m in linear if n in lowest]
        runner = self._lesson.runner
        with torch.no_grad():
            runner.head.output(self._copy.model, runner.place(self._samples))
        for hook in hooks:
            hook.remove()
        return units
