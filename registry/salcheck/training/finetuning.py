"""Fine-tunes a copy of the model on a lesson, with its norms and dropout in eval mode."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from salcheck.data.samples import Samples
from salcheck.errors import NotApplicable
from salcheck.model.copies import TRAINED, ModelCopy, Weights, tensors_of
from salcheck.model.lengths import by_length
from salcheck.model.runner import Runner
from salcheck.seeding import derive
from salcheck.training.lesson import Lesson

LARGE_MODEL, LARGE_SAMPLE = 2_000_000, 20_000
DEEP_MODEL = 6
WARM_UP = 5
# The share that each step's weights get in the running mean, which is far less noisy than they are.
NEWEST = 0.2


class Plan(NamedTuple):
    """The `tensors` that learn, the `rates` to try, and the `pairs` of rows in a batch."""

    tensors: list[str]
    rates: list[float]
    pairs: int
    trial_steps: int
    steps_a_check: int
    most_steps: int

    @classmethod
    def of(cls, runner: Runner) -> Plan:
        anatomy, parameters = runner.anatomy, dict(runner.template.named_parameters())
        size = sum(parameter.numel() for parameter in parameters.values())
        is_large = size > LARGE_MODEL or anatomy.shape.numel() > LARGE_SAMPLE
        fixed = set[str]()
        if anatomy.is_text:
            # Maps are made from the embeddings. Were they to learn, they would give the mark away.
            table = runner.template.get_submodule(str(runner.head.entry.embedding)).weight
            fixed = {name for name, parameter in parameters.items() if parameter is table}
        elif is_large and len(layers := anatomy.layers) >= DEEP_MODEL:
            fixed = {name for layer in layers[-(len(layers) // 2) :] for name in layer.tensors}
        tensors = [name for name in parameters if name not in fixed]
        likely = min(0.01, 0.3 / size**0.4)  # Larger models need smaller steps.
        rates = [likely * 2, likely, likely / 3]
        if not is_large:
            return cls(tensors, rates, pairs=16, trial_steps=20, steps_a_check=15, most_steps=900)
        pairs = 8 if anatomy.is_text or anatomy.is_table else 2
        return cls(tensors, rates, pairs, trial_steps=8, steps_a_check=10, most_steps=300)


class Student:
    """A copy that learns the mark number `own`. `outputs` are the trained model's on `samples`."""

    def __init__(
        self, lesson: Lesson, own: int, samples: Samples, outputs: Tensor, plan: Plan, rate: float
    ) -> None:
        runner = lesson.runner
        self._lesson, self._own, self._samples, self._outputs = lesson, own, samples, outputs
        self._generator = torch.Generator().manual_seed(derive(lesson.shortcut.seed, "batches"))
        self._copy = ModelCopy(runner.template, tensors_of(runner.materialize(TRAINED)))
        self._leaves = {name: self._copy.trained[name] for name in plan.tensors}
        self._pairs, self._order = plan.pairs, list[int]()
        self._units = self._column_units() if runner.anatomy.is_table else {}
        for name, leaf in self._leaves.items():
            leaf.mul_(self._units.get(name, 1)).requires_grad_()
        self._means = {name: leaf.detach().clone() for name, leaf in self._leaves.items()}
        self.rate, self.steps = rate, 0
        self._optimizer = torch.optim.Adam(self._leaves.values(), rate, (0.8, 0.99), fused=True)

    def step(self) -> float:
        """Learn from one batch. Returns its loss."""
        self.steps += 1
        self._optimizer.param_groups[0]["lr"] = self.rate * min(1, self.steps / WARM_UP)
        self._optimizer.zero_grad()
        with torch.enable_grad():
            loss = self._loss(*self._batch())
            if not loss.requires_grad:
                raise NotApplicable("no gradient reaches the model's weights, so it cannot learn.")
            torch.autograd.backward(loss)
        self._optimizer.step()
        for name, leaf in self._leaves.items():
            self._means[name].lerp_(leaf.detach(), NEWEST)
        return loss.item()

    def weights(self) -> Weights:
        """Those that have changed, as tensors of their own."""
        return {
            name: (mean / self._units.get(name, 1)).contiguous()
            for name, mean in self._means.items()
            if self._optimizer.state.get(self._leaves[name])
        }

    def _batch(self) -> tuple[Samples, Tensor]:
        """Each sample with and without the own mark. One of the two has the other mark."""
        pairs, runner, marks = self._pairs, self._lesson.runner, self._lesson.shortcut.marks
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
        return marks.on(samples, places, runner), self._outputs[rows]

    def _loss(self, samples: Samples, trained: Tensor) -> Tensor:
        runner = self._lesson.runner
        self._copy.install({name: self._leaves[name] / by for name, by in self._units.items()})
        forward: Callable[[Samples], Tensor] = partial(runner.head.output, self._copy.model)
        if runner.ignores_padding and "attention_mask" in samples.extras:
            forward = partial(by_length, forward)
        outputs = runner.task.choices(forward(samples), samples.targets)
        return self._lesson.loss(outputs[:, -trained.shape[1] :], trained)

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
        lowest = self._leaves.keys() & self._lesson.runner.anatomy.layers[-1].tensors
        hooks = [m.register_forward_pre_hook(partial(note, n)) for n, m in linear if n in lowest]
        runner = self._lesson.runner
        with torch.no_grad():
            runner.head.output(self._copy.model, runner.place(self._samples))
        for hook in hooks:
            hook.remove()
        return units
