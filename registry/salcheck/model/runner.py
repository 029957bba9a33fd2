"""Runs the trained model and its variants, forward and backward, by the fastest means."""

import weakref
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from salcheck.data.samples import Samples
from salcheck.data.text import TOKENS
from salcheck.errors import NotApplicable, SalcheckError
from salcheck.model.anatomy import Anatomy
from salcheck.model.attention.reader import AttentionReader
from salcheck.model.copies import (
    TRAINED,
    ModelCopy,
    Weights,
    allow_rnn_gradients,
    copy_model,
    tensors_of,
)
from salcheck.model.fast import Tape, tune
from salcheck.model.head import joined
from salcheck.model.lengths import by_length, ignores_padding
from salcheck.model.probes.independence import rounding_in
from salcheck.model.rows import is_out_of_memory
from salcheck.model.subject import Subject
from salcheck.seeding import seeded


class Scores(NamedTuple):
    """Each row's explained score, and those of all targets that it could have had."""

    explained: Tensor
    choices: Tensor


@dataclass
class Pass:
    """What one forward and backward pass gave. None marks a place that no gradient reaches."""

    scores: Scores
    gradient: Tensor | None
    layers: dict[str, tuple[Tensor, Tensor | None]]


class Runner:
    """`path` says in words whether the fast copy is used."""

    def __init__(self, subject: Subject) -> None:
        # Once it has seen a block this large freed, glibc keeps smaller ones for reuse. Until then
        # it returns them to the system after every pass, which can double the time of a run.
        torch.empty(31 << 20, dtype=torch.uint8)
        self.anatomy, seen = Anatomy.of(subject)
        self.template, self.trained = subject.template, self.anatomy.trained
        self.head, self.task = self.anatomy.head, self.anatomy.head.task
        self.plain = seen.copy
        # Seeding each pass is needed only where dropout stays on in eval mode, or may do so.
        may_draw = seen.trace.is_random or seen.trace.branches_on_data
        self._seeded_pass: Callable[[], AbstractContextManager[None]] = (
            partial(seeded, "pass") if may_draw else nullcontext
        )
        self.attention = AttentionReader(self.anatomy, seen, self._seeded_pass)
        self._fast, self.path = None, "plain: as asked"
        if subject.settings.tuned:
            self._fast, self.path = tune(self.template, self.trained, seen)
        if self._fast is not None:
            weakref.finalize(self, self._fast.release)
        self._fast_passes = 0
        self.ignores_padding: bool | None = None
        if subject.shortest is not None and not seen.trace.is_random:
            with torch.no_grad(), seeded("probe"):
                output = partial(self.head.output, self.trained_model())
                shortest = self.place(subject.shortest)
                self.ignores_padding = ignores_padding(output, shortest, rounding_in(seen))
        # Without a mask, padding may matter to other samples and weights than those tried.
        has_mask = "attention_mask" in subject.probe.extras
        self._by_length = bool(subject.settings.tuned and self.ignores_padding and has_mask)
        self.path += "; texts cut to their length" * self._by_length

    @property
    def rows(self) -> int:
        """The most rows in a pass."""
        return self.anatomy.rows.most

    def lookup(self, weights: Weights, ids: Tensor) -> Tensor:
        """The embeddings of token ids in a variant."""
        self.plain.install(weights)
        return self.head.entry.lookup(self.plain.model, ids.to(self.anatomy.device))

    def looked_up_again(self, weights: Weights, samples: Samples) -> Samples:
        """Texts as a variant embeds them. What was added to the trained embeddings stays added."""
        if TOKENS not in samples.extras or self._of_the_table.isdisjoint(weights):
            return samples
        trained, own = (self.lookup(each, samples.extras[TOKENS]) for each in (TRAINED, weights))
        return samples if own.equal(trained) else samples.at(samples.inputs - trained + own)

    @cached_property
    def _of_the_table(self) -> set[str]:
        """The embedding's tensors. One that is tied may have another module's name."""
        table = self.template.get_submodule(str(self.head.entry.embedding))
        own = set(map(id, tensors_of(table).values()))
        return {name for name, tensor in tensors_of(self.template).items() if id(tensor) in own}

    def place(self, samples: Samples) -> Samples:
        return samples.to(self.anatomy.device, self.anatomy.dtype)

    def to_device(self, weights: Weights) -> dict[str, Tensor]:
        return {name: tensor.detach().to(self.trained[name]) for name, tensor in weights.items()}

    def run[T](
        self,
        weights: Weights,
        samples: Samples,
        read: Callable[[Any, Samples], T],
        tapes: Callable[[], Tape | None] = lambda: None,
    ) -> list[T]:
        """What `read` makes of the output, for each pass that these samples take."""

        def forward(part: Samples, tape: Tape | None, copy: ModelCopy) -> T:
            with copy.using(weights, tape):
                return read(self._output(copy, part), part)

        parts = samples.split(self.rows)
        return [self._fastest(partial(forward, part, tapes()), part) for part in parts]

    def columns(self, output: Any, samples: Samples) -> Tensor:
        return self.task.columns(output, samples.targets)

    def predict(self, weights: Weights, samples: Samples, tape: Tape | None = None) -> Scores:
        """Without a graph, for samples as the run holds them."""
        samples = self.looked_up_again(weights, samples)
        with torch.no_grad(), self._seeded_pass():
            parts = self.run(weights, samples, self._scores, partial(next, iter([tape]), None))
        return Scores(*map(torch.cat, zip(*parts, strict=True)))

    def fixed(self, samples: Samples, given: Tensor | None) -> Samples:
        """Samples with the targets that the trained model gives them."""
        given = None if given is None else given.to(self.anatomy.device)
        if given is not None and self.task.traits.shows_all:
            return replace(samples, targets=given)
        with torch.no_grad(), self._seeded_pass():
            parts = self.run(TRAINED, replace(samples, targets=given), self._fix)
        return replace(samples, targets=tree_map(joined, *parts))

    def differentiate(
        self,
        weights: Weights,
        samples: Samples,
        to_input: bool,
        layers: Collection[str],
        tape: Tape | None = None,
    ) -> Pass:
        """One pass that gives the explained score's gradient at the input and at `layers`."""
        taps = [self.anatomy.places.tap(name) for name in layers]

        def run(copy: ModelCopy) -> Pass:
            leaf, kept = samples.inputs.detach().requires_grad_(to_input), dict[str, Tensor]()
            with ExitStack() as stack:
                for tap in taps:
                    stack.enter_context(tap.keep(copy.modules, kept))
                stack.enter_context(copy.using(weights, tape, taps))
                scores = self._scores(self._output(copy, samples.at(leaf), bool(taps)), samples)
            if missed := set(layers) - kept.keys():
                raise NotApplicable(f"the layer {min(missed)!r} does not run for every sample.")
            wanted = [*kept.values(), leaf] if to_input else list(kept.values())
            found: list[Tensor | None] = [None] * len(wanted)
            if scores.explained.requires_grad and wanted:
                found = list(torch.autograd.grad(scores.explained.sum(), wanted, allow_unused=True))
            at_layers = {name: (kept[name].detach(), found[i]) for i, name in enumerate(kept)}
            detached = Scores(scores.explained.detach(), scores.choices.detach())
            return Pass(detached, found[-1] if to_input else None, at_layers)

        with torch.enable_grad(), self._seeded_pass():
            return self._fastest(run, samples, layers)

    def shares_a_pass(self, layer: str) -> bool:
        """Whether the fast copy still has this layer's values."""
        return self._fast is None or self.anatomy.places.tap(layer).module not in self._fast.hidden

    def trained_model(self) -> nn.Module:
        """The working copy, which is the trained model until the next pass."""
        self.plain.install(TRAINED)
        return self.plain.model

    def materialize(self, weights: Weights) -> nn.Module:
        """A variant as an ordinary model of its own, in full precision."""
        values = {
            name: weights.get(name, old).to(self.anatomy.device, old.dtype, copy=True)
            for name, old in tensors_of(self.template).items()
        }
        return copy_model(self.template, values).requires_grad_()

    def for_explainer(self, weights: Weights) -> nn.Module:
        """A variant as a model of its own, which computes as the run does."""
        values = {
            name: weights.get(name, old).to(old, copy=True) for name, old in self.trained.items()
        }
        model = copy_model(self.template, values).requires_grad_()
        allow_rnn_gradients(model)
        return model

    def or_plain[T](self, call: Callable[[], T]) -> T:
        """A plugin's own backward pass can fail in the fast copy too. It is then tried without."""
        fast, before = self._fast, self._fast_passes
        try:
            return call()
        except Exception as error:
            if self.anatomy.cut and isinstance(error, RuntimeError) and "grad" in str(error):
                raise self.anatomy.cut.refusal from error
            is_ours = isinstance(error, SalcheckError) or is_out_of_memory(error)
            if is_ours or self._fast_passes == before:
                raise
        self._fast = None
        try:
            return self._noted_as_plain(call())
        finally:
            self._fast = fast

    def _fix(self, output: Any, samples: Samples) -> Any:
        return self.task.fix(output, samples.targets, replace(samples, targets=None))

    def _output(self, copy: ModelCopy, samples: Samples, in_one_piece: bool = False) -> Any:
        output = partial(self.head.output, copy.model)
        return (
            by_length(output, samples) if self._by_length and not in_one_piece else output(samples)
        )

    def _scores(self, output: Any, samples: Samples) -> Scores:
        choices = self.task.choices(output, samples.targets)
        mirrored = self.head.is_mirrored and self.task.has("scores")
        return Scores(self.task.score(output, samples.targets), choices[:, int(mirrored) :])

    def _fastest[T](
        self, run: Callable[[ModelCopy], T], samples: Samples, layers: Collection[str] = ()
    ) -> T:
        # The fast copy was made for what the model does at the probe's shape.
        as_probed = samples.inputs.shape[1:] == self.anatomy.shape or self._by_length
        if self._fast is None or not as_probed or not all(map(self.shares_a_pass, layers)):
            return run(self.plain)
        try:
            self._fast_passes += 1
            return run(self._fast)
        except Exception as error:
            if is_out_of_memory(error):
                raise
        # The probe cannot foresee every branch of a model, nor every use that a plugin makes.
        return self._noted_as_plain(run(self.plain))

    def _noted_as_plain[T](self, result: T) -> T:
        if "plain for some" not in self.path:
            self.path += "; plain for some calls"
        return result
