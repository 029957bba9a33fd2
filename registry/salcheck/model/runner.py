"""The model as the runner sees it: logits and gradients of any variant, by the fastest means."""

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from salcheck.errors import NotApplicable, SalcheckError
from salcheck.model.anatomy import Anatomy
from salcheck.model.copies import (
    ModelCopy,
    Weights,
    allow_rnn_gradients,
    copy_model,
    tensors_of,
)
from salcheck.model.fast import Tape, tune
from salcheck.model.places.cam_layer import Places
from salcheck.model.places.origins import Origins
from salcheck.model.places.taps import Tap
from salcheck.model.probes.independence import observe
from salcheck.model.probes.observation import Observation, Probe
from salcheck.model.redraw import find_owners
from salcheck.seeding import seeded
from salcheck.settings import Settings

T = TypeVar("T")
Extras = Mapping[str, Tensor]

# The widest activation of a pass: small enough for the cache, large enough to outweigh the weights.
CPU_WIDEST_BYTES = 14 << 20, 28 << 20
CPU_PASS_BYTES = 2 << 30
MOST_ROWS = 4096


@dataclass
class Pass:
    """What one forward and backward pass gave. None marks a place that no gradient reaches."""

    logits: Tensor
    gradient: Tensor | None
    layers: dict[str, tuple[Tensor, Tensor | None]]


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    )


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise SalcheckError(f"device: {name!r} cannot be used here: {cause}") from error


class Runner:
    """Built from a model that `adopt` returned, and a few samples to try it on."""

    def __init__(
        self,
        template: nn.Module,
        samples: Probe,
        features: Sequence[str] | None,
        settings: Settings,
    ) -> None:
        # Once it has seen a block this large freed, glibc keeps smaller ones for reuse. Until then
        # it returns them to the system after every pass, which can double the time of a run.
        torch.empty(31 << 20, dtype=torch.uint8)
        self.template = template
        self.device = choose_device(settings.device)
        self.dtype = next(template.parameters()).dtype
        self.trained = self.to_device(tensors_of(template))
        self.owners = find_owners(template)
        extras = {name: self.place(rows) for name, rows in samples.extras.items()}
        samples = Probe(self.place(samples.inputs), extras)
        most = settings.batch_size or MOST_ROWS
        seen, self.notes = observe(self._fresh_copy, samples, settings.output, most)
        self.plain, self._probe, trace = seen.classifier, seen.probe, seen.trace
        # Seeding each pass is needed only where dropout stays on in eval mode, or may do so.
        self._seeded_pass: Callable[[], AbstractContextManager[None]] = (
            partial(seeded, "pass") if trace.is_random or trace.branches_on_data else nullcontext
        )
        self.rows = 1 if seen.head.alone else settings.batch_size or self._best_rows(seen)
        self.tuned, self.path = (
            tune(template, self.trained, seen) if settings.tuned else (None, "plain: as asked")
        )
        if self.tuned is not None:
            weakref.finalize(self, self.tuned.release)
        self._tuned_passes = 0
        self.anatomy = Anatomy(seen, samples, self.owners, settings, self.rows, features)
        self.head, self.layers = self.anatomy.head, self.anatomy.layers
        self.channel_axis = self.anatomy.channel_axis
        self._places = {samples.inputs.shape[1:]: self.anatomy.places}

    def _fresh_copy(self) -> ModelCopy:
        """With buffers of its own, since a model may write to them."""
        own = {name: self.trained[name].clone() for name, _ in self.template.named_buffers()}
        return ModelCopy(self.template, self.trained | own)

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)

    def to_device(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor.detach().to(self.device) for name, tensor in tensors.items()}

    def logits(
        self, weights: Weights, inputs: Tensor, extras: Extras, tape: Tape | None = None
    ) -> Tensor:
        def forward(classifier: ModelCopy) -> Tensor:
            with classifier.using(weights, tape):
                # A copy, since models may edit their input in place.
                return self.head(classifier.model, inputs.to(self.dtype, copy=True), extras)

        return self.guarded(self._fastest(forward, inputs), inputs)

    def guarded(self, logits: Tensor, inputs: Tensor) -> Tensor:
        cut = self.anatomy.cut
        return logits if cut is None else cut.guard(logits, inputs)

    def predict(
        self, weights: Weights, inputs: Tensor, extras: Extras, tape: Tape | None = None
    ) -> Tensor:
        """Logits without a graph, for any number of rows."""
        with torch.no_grad(), self._seeded_pass():
            parts = [
                self.logits(
                    weights,
                    self.place(inputs[start : start + self.rows]),
                    {k: self.place(v[start : start + self.rows]) for k, v in extras.items()},
                    tape if start == 0 else None,
                )
                for start in range(0, len(inputs), self.rows)
            ]
        return torch.cat(parts)

    def differentiate(
        self,
        weights: Weights,
        inputs: Tensor,
        extras: Extras,
        targets: Tensor,
        to_input: bool,
        layers: Collection[str],
        tape: Tape | None = None,
    ) -> Pass:
        """One pass that gives the target logit's gradient at the input and at `layers`."""

        def run(classifier: ModelCopy) -> Pass:
            leaf = inputs.detach().requires_grad_(to_input)
            taps: dict[str, Tensor] = {}
            with ExitStack() as stack:
                for name in layers:
                    tap = self.anatomy.places.tap(name)
                    stack.enter_context(tap.attach(classifier.modules, partial(_keep, taps, name)))
                stack.enter_context(classifier.using(weights, tape, list(map(self.tap, layers))))
                logits = self.head(classifier.model, leaf.clone(), extras)
            wanted = [*taps.values(), leaf] if to_input else list(taps.values())
            score = logits.gather(1, targets[:, None]).sum()
            found: list[Tensor | None] = [None] * len(wanted)
            if score.requires_grad and wanted:
                found = list(torch.autograd.grad(score, wanted, allow_unused=True))
            if missed := set(layers) - taps.keys():
                raise NotApplicable(f"the layer {min(missed)!r} does not run for every sample.")
            at_layers = {name: (taps[name].detach(), found[i]) for i, name in enumerate(taps)}
            return Pass(logits.detach(), found[-1] if to_input else None, at_layers)

        with torch.enable_grad(), self._seeded_pass():
            return self._fastest(run, inputs, layers)

    def valid(self, inputs: Tensor, extras: Extras) -> Tensor | None:
        """The positions that the model does not ignore, on the CPU. None if that is all."""
        probe = Probe(self.place(inputs), {name: self.place(rows) for name, rows in extras.items()})
        found = self.anatomy.ignored.valid(probe)
        return None if found is None else found.cpu()

    def shares_a_pass(self, layer: str) -> bool:
        """Whether the fast copy still has this layer's values."""
        return self.tuned is None or self.tap(layer).module not in self.tuned.hidden

    def materialize(self, weights: Weights) -> nn.Module:
        """A variant as an ordinary model of its own."""
        values = {name: weights.get(name, old).clone() for name, old in self.trained.items()}
        model = copy_model(self.template, values).requires_grad_()
        allow_rnn_gradients(model)
        return model

    def places(self, inputs: Tensor, extras: Extras) -> Places:
        """A plugin may send inputs of another size, at which the layers lie otherwise."""
        if (shape := inputs.shape[1:]) not in self._places:
            probe = Probe(inputs, extras)[[0] * len(self._probe)]
            seen = Observation(self._fresh_copy(), probe, self.head.selector)
            origins = Origins(seen.flow)
            self._places[shape] = Places(
                seen.trace, seen.flow, seen.blocks, origins, self.channel_axis
            )
        return self._places[shape]

    def tap(self, name: str | None) -> Tap:
        """None stands for the default layer of Grad-CAM."""
        return self.anatomy.places.tap(name) if name is not None else self._default_tap

    @cached_property
    def _default_tap(self) -> Tap:
        places = self.anatomy.places
        candidates = places.candidates()
        taps = [next(candidates)]
        if not places.grid(taps[0].name).has_spare_tokens:
            return taps[0]
        taps += candidates
        inputs, extras = self._probe.inputs, self._probe.extras
        targets = torch.zeros(len(inputs), dtype=torch.long, device=self.device)
        # An untrained head can be all zeros, which would hide where the gradient flows.
        lively = {
            name: torch.linspace(-1, 2, old.numel()).to(old).reshape(old.shape)
            for name, old in self.trained.items()
            if name in self.layers[0].tensors and old.ndim > 1 and not old.any()
        }
        names = list(dict.fromkeys(tap.name for tap in taps))
        found = self.differentiate(lively, inputs, extras, targets, False, names).layers
        for tap in taps:
            gradient = found[tap.name][1]
            if gradient is not None and places.grid(tap.name).arrange(gradient).any():
                return tap
        return taps[-1]

    def or_plain(self, call: Callable[[], T]) -> T:
        """A plugin's own backward pass can fail in the tuned copy too. It is then tried without."""
        tuned, before = self.tuned, self._tuned_passes
        try:
            return call()
        except Exception as error:
            if self.anatomy.cut and isinstance(error, RuntimeError) and "grad" in str(error):
                raise self.anatomy.cut.refusal from error
            is_ours = isinstance(error, SalcheckError) or is_out_of_memory(error)
            if is_ours or self._tuned_passes == before:
                raise
        self.tuned = None
        try:
            return self._noted_as_plain(call())
        finally:
            self.tuned = tuned

    def _fastest(
        self, run: Callable[[ModelCopy], T], inputs: Tensor, layers: Collection[str] = ()
    ) -> T:
        # The tuned copy was made for what the model does at the probe's shape.
        as_probed = inputs.shape[1:] == self._probe.inputs.shape[1:]
        if self.tuned is None or not as_probed or not all(map(self.shares_a_pass, layers)):
            return run(self.plain)
        try:
            self._tuned_passes += 1
            return run(self.tuned)
        except Exception as error:
            if is_out_of_memory(error):
                raise
        # The probe cannot foresee every branch of a model, nor every use that a plugin makes.
        return self._noted_as_plain(run(self.plain))

    def _noted_as_plain(self, result: T) -> T:
        if "plain for some" not in self.path:
            self.path += "; plain for some calls"
        return result

    def _best_rows(self, seen: Observation) -> int:
        """As many rows as keep a CPU's cache warm, or fill a part of a GPU."""
        trace, count = seen.trace, len(seen.probe)
        sizes = {t.data_ptr(): t.nbytes for op in trace.ops for t in op.outputs if trace.varies(t)}
        row_bytes, widest = max(1, sum(sizes.values()) // count), max(sizes.values()) // count
        if self.device.type == "cuda":
            rows = torch.cuda.get_device_properties(self.device).total_memory // 8 // row_bytes
        else:
            low, high = CPU_WIDEST_BYTES
            weights = sum(tensor.nbytes for tensor in self.trained.values())
            rows = min(max(low, min(weights, high)) // widest, CPU_PASS_BYTES // row_bytes)
        return int(min(1 << (max(1, rows).bit_length() - 1), MOST_ROWS))


def _keep(taps: dict[str, Tensor], name: str, tensor: Tensor) -> Tensor:
    taps[name] = tensor if tensor.requires_grad else tensor.detach().requires_grad_()
    # The model goes on with a copy, which it is free to edit in place.
    return taps[name].clone()
