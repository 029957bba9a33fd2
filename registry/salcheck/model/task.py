"""A task's plugin as the host uses it: the one place that turns outputs into explained scores."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from salcheck.contracts import Traits
from salcheck.data.samples import Samples
from salcheck.errors import NotApplicable, SalcheckError
from salcheck.registry.plugin import Plugin, Resolver
from salcheck.signatures import parameters_of


@dataclass(frozen=True)
class Task:
    """`parts` is the plugin's function or object, once it has been prepared."""

    plugin: Plugin
    parts: Any

    @classmethod
    def of(cls, spec: Any) -> Task:
        plugin = spec if isinstance(spec, Plugin) else Resolver().one("task", spec)
        return cls(plugin, plugin.bound)

    @property
    def traits(self) -> Traits:
        return self.plugin.traits

    def has(self, part: str) -> bool:
        return hasattr(self.parts, part)

    def part(self, name: str, what: str) -> Callable[..., Any]:
        """An optional part. Whatever needs one that is missing is skipped."""
        if not self.has(name):
            raise NotApplicable(f"the task {self.plugin.label!r} has no {what}.")
        found: Callable[..., Any] = getattr(self.parts, name)
        return found

    def fix(self, output: Any, given: Tensor | None, samples: Samples) -> Any:
        """The targets, from the trained model's output."""
        if not self.has("targets"):
            if given is not None and given.any():
                raise SalcheckError(f"targets: {self.plugin.label!r} has none to choose from.")
            return None
        offered = {"samples": samples.ids, "masks": samples.masks}
        wanted = offered.keys() & parameters_of(self.parts.targets)
        targets = self.parts.targets(output, given, **{name: offered[name] for name in wanted})
        if targets is None:
            return None
        for leaf in tree_leaves(targets):
            if not isinstance(leaf, Tensor) or leaf.shape[:1] != (len(samples),):
                raise ValueError("its targets should be tensors with a row for each sample")
        return tree_map(lambda leaf: leaf.detach().to(samples.inputs.device), targets)

    def score(self, output: Any, targets: Any) -> Tensor:
        """The explained number of each row."""
        score = self.parts.score(output, targets) if self.has("score") else self.parts(output)
        if not isinstance(score, Tensor) or not score.is_floating_point():
            raise TypeError(f"its score should be a tensor of real numbers, not {score!r:.60}")
        return score[:, 0] if score.shape[1:] == (1,) else score

    def columns(self, output: Any, targets: Any) -> Tensor:
        """What plugins are shown: the score of every class, or the one score as `[rows, 1]`."""
        if self.traits.shows_all:
            return self.choices(output, targets)
        return self.score(output, targets)[:, None]

    def column(self, samples: Samples) -> Tensor:
        """Where each sample's explained score is among `columns`."""
        if self.traits.shows_all:
            return self.numbers(samples)
        return torch.zeros(len(samples), dtype=torch.long, device=samples.inputs.device)

    def choices(self, output: Any, targets: Any) -> Tensor:
        """The score that each possible target would have."""
        if not self.has("scores"):
            return self.score(output, targets)[:, None]
        scores: Tensor = self.parts.scores(output, targets)
        return scores

    def numbers(self, samples: Samples) -> Tensor:
        """Each sample's class, label, output or reference. Zeros where targets have no number."""
        targets = samples.targets
        found = targets.get("target") if isinstance(targets, Mapping) else targets
        if isinstance(found, Tensor) and found.ndim == 1 and found.dtype == torch.long:
            return found
        return torch.zeros(len(samples), dtype=torch.long, device=samples.inputs.device)

    def renumbered(self, targets: Any, numbers: Tensor) -> Any:
        """The same region or box, for other numbers."""
        return {**targets, "target": numbers} if isinstance(targets, Mapping) else numbers
