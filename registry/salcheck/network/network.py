"""The model as the runner sees it: logits and gradients of any variant, by the fastest means."""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from salcheck.errors import NotApplicable, OptionError, SalcheckError, describe, suggest
from salcheck.network.cam_layer import cam_candidates
from salcheck.network.classifier import (
    TRAINED,
    Classifier,
    Weights,
    allow_rnn_gradients,
    copy_model,
    tensors_of,
)
from salcheck.network.grids import Layouts
from salcheck.network.layers import Blocks, find_layers
from salcheck.network.logits import find_head
from salcheck.network.redraw import find_owners
from salcheck.network.trace import Trace, tensors_in
from salcheck.network.tuned import Tape, tune
from salcheck.seeding import seeded
from salcheck.suite.settings import Settings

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


class Network:
    """Built from a model that `adopt` returned, and one or two samples to watch it on."""

    def __init__(
        self, template: nn.Module, probe: Tensor, extras: Extras, settings: Settings
    ) -> None:
        # Once it has seen a block this large freed, glibc keeps smaller ones for reuse. Until then
        # it returns them to the system after every pass, which can double the time of a run.
        torch.empty(31 << 20, dtype=torch.uint8)
        self.template = template
        self.device = choose_device(settings.device)
        self.dtype = next(template.parameters()).dtype
        self.trained = self.to_device(tensors_of(template))
        self.plain = Classifier(template, self.trained)
        self._probe = self.place(probe), self.to_device(extras)
        with seeded("probe"):
            trace = self._watch()
        # Seeding each pass is needed only where dropout stays on in eval mode, or may do so.
        self._seeded_pass: Callable[[], AbstractContextManager[None]] = (
            partial(seeded, "pass") if trace.is_random or trace.branches_on_data else nullcontext
        )
        self.head = find_head(trace.output, trace.logits, len(probe), settings.output)
        self.owners = find_owners(template)
        blocks = Blocks(trace)
        self.layers = find_layers(trace, self.owners, blocks, settings.layers)
        self.layouts = Layouts(trace)
        self.channel_axis = self._channel_axis(settings.channel_axis, probe.ndim)
        self._cam_candidates = cam_candidates(trace, blocks, self.layouts)
        self._call_counts = {name: len(calls) for name, calls in trace.calls.items()}
        sizes = {t.data_ptr(): t.nbytes for op in trace.ops for t in op.outputs if trace.varies(t)}
        row_bytes = max(1, sum(sizes.values()) // len(probe))
        widest = max(probe.nbytes, *sizes.values()) // len(probe)
        self.rows = settings.batch_size or self._best_rows(widest, row_bytes)
        self.tuned, self.path = (
            tune(template, self.trained, trace, blocks, self.head, self._probe)
            if settings.tuned
            else (None, "plain: as asked")
        )
        if self.tuned is not None:
            weakref.finalize(self, self.tuned.release)
        else:
            with self._model_blamed():  # No pass has gone without gradients yet.
                self.predict(TRAINED, *self._probe)

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)

    def to_device(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor.detach().to(self.device) for name, tensor in tensors.items()}

    def logits(
        self, weights: Weights, inputs: Tensor, extras: Extras, tape: Tape | None = None
    ) -> Tensor:
        def forward(classifier: Classifier) -> Tensor:
            with classifier.using(weights, tape):
                # A copy, since models may edit their input in place.
                return self.head(classifier.model, inputs.to(self.dtype, copy=True), extras)

        return self._fastest(forward, inputs)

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

        def run(classifier: Classifier) -> Pass:
            leaf = inputs.detach().requires_grad_(to_input)
            taps: dict[str, Tensor] = {}
            with ExitStack() as stack:
                for name in layers:
                    hook = partial(_tap, taps, name)
                    stack.enter_context(classifier.modules[name].register_forward_hook(hook))
                stack.enter_context(classifier.using(weights, tape, layers))
                logits = self.head(classifier.model, leaf.clone(), extras)
            wanted = [*taps.values(), leaf] if to_input else list(taps.values())
            score = logits.gather(1, targets[:, None]).sum()
            found: list[Tensor | None] = [None] * len(wanted)
            if score.requires_grad and wanted:
                found = list(torch.autograd.grad(score, wanted, allow_unused=True))
            at_layers = {name: (taps[name].detach(), found[i]) for i, name in enumerate(taps)}
            return Pass(logits.detach(), found[-1] if to_input else None, at_layers)

        with torch.enable_grad(), self._seeded_pass():
            return self._fastest(run, inputs, layers)

    def shares_a_pass(self, layer: str) -> bool:
        """Whether the fast copy still has this layer's values."""
        return self.tuned is None or layer not in self.tuned.hidden

    def materialize(self, weights: Weights) -> nn.Module:
        """A variant as an ordinary model of its own."""
        values = {name: weights.get(name, old).clone() for name, old in self.trained.items()}
        model = copy_model(self.template, values).requires_grad_()
        allow_rnn_gradients(model)
        return model

    def layer_name(self, name: str | None) -> str:
        """A checked layer name. None stands for the default layer of Grad-CAM."""
        if name is None:
            if self.cam_layer is None:
                raise NotApplicable(
                    "the model has no last convolutional block or patch tokens to read."
                )
            return self.cam_layer
        if not name or name not in self.plain.modules:
            known = filter(None, self.plain.modules)
            raise OptionError("layer", f"the model has no module {name!r}. {suggest(name, known)}")
        if (count := self._call_counts.get(name, 0)) != 1:
            raise OptionError(
                "layer",
                f"the module {name!r} is called {count} times in a pass, so it has no single"
                " output. Name one that is called once.",
            )
        return name

    @cached_property
    def cam_layer(self) -> str | None:
        names = self._cam_candidates
        if len(names) < 2:
            return names[0] if names else None
        inputs, extras = self._probe
        targets = torch.zeros(len(inputs), dtype=torch.long, device=self.device)
        # An untrained head can be all zeros, which would hide where the gradient flows.
        lively = {
            name: torch.linspace(-1, 2, old.numel()).to(old).reshape(old.shape)
            for name in self.layers[0].tensors
            if (old := self.trained[name]).ndim > 1 and not old.any()
        }
        found = self.differentiate(lively, inputs, extras, targets, False, names).layers
        for name in names:
            grid, gradient = self.layouts.ends[name, "output"], found[name][1]
            if grid is not None and gradient is not None and grid(gradient).any():
                return name
        return names[-1]

    def _fastest(
        self, run: Callable[[Classifier], T], inputs: Tensor, layers: Collection[str] = ()
    ) -> T:
        # The tuned copy was made for what the model does at the probe's shape.
        as_probed = inputs.shape[1:] == self._probe[0].shape[1:]
        if self.tuned is None or not as_probed or not all(map(self.shares_a_pass, layers)):
            return run(self.plain)
        try:
            return run(self.tuned)
        except Exception as error:
            if is_out_of_memory(error):
                raise
        # The probe cannot foresee every branch of a model, nor every use that a plugin makes.
        result = run(self.plain)
        if "plain for some" not in self.path:
            self.path += "; plain for some calls"
        return result

    def _watch(self) -> Trace:
        """With gradients if the model allows it, since it may then do more."""
        try:
            with torch.enable_grad():
                trace = Trace(self.plain, *self._probe)
        except Exception:
            with self._model_blamed():
                trace = Trace(self.plain, *self._probe)
        made = set(trace.names)
        for op in trace.ops:
            for tensor in op.inputs:
                if id(tensor) not in made and _is_trainable(tensor):
                    raise SalcheckError(
                        f"model: {op.caller or 'its forward'} uses a trainable tensor of shape"
                        f" {tuple(tensor.shape)} that is not registered, so its trained values"
                        " would survive randomization. Keep layers in an nn.ModuleList, not in a"
                        " list, and tensors in an nn.Parameter."
                    )
            made.update(map(id, op.outputs))
        return trace

    @contextmanager
    def _model_blamed(self) -> Iterator[None]:
        """For a pass over the probe, without gradients."""
        inputs, extras = self._probe
        try:
            with torch.no_grad():
                yield
        except Exception as error:
            raise SalcheckError(
                f"the model fails on inputs of shape (N, {', '.join(map(str, inputs.shape[1:]))})"
                f"{f' with {list(extras)}' if extras else ''}: {describe(error)}"
            ) from error

    def _channel_axis(self, named: int | None, ndim: int) -> int | None:
        if named is None and ndim > 3 and self.layouts.channels_come_last:
            return ndim - 1
        return channel_axis_of(named, ndim)

    def _best_rows(self, widest: int, row_bytes: int) -> int:
        """As many rows as keep a CPU's cache warm, or fill a part of a GPU."""
        if self.device.type == "cuda":
            rows = torch.cuda.get_device_properties(self.device).total_memory // 8 // row_bytes
        else:
            low, high = CPU_WIDEST_BYTES
            weights = sum(tensor.nbytes for tensor in self.trained.values())
            rows = min(max(low, min(weights, high)) // widest, CPU_PASS_BYTES // row_bytes)
        return int(min(1 << (max(1, rows).bit_length() - 1), MOST_ROWS))


def channel_axis_of(named: int | None, ndim: int) -> int | None:
    if named is None:
        return 1 if ndim > 3 else None
    if ndim < 3 or not -ndim < named < ndim or named == 0:
        raise SalcheckError(f"channel_axis: inputs with {ndim} axes have no channel axis {named}.")
    return named % ndim


def _is_trainable(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or (tensor.is_leaf and tensor.requires_grad)


def _tap(taps: dict[str, Tensor], name: str, module: nn.Module, args: Any, output: Any) -> Any:
    tensor = next(tensors_in(output))
    taps[name] = tensor if tensor.requires_grad else tensor.detach().requires_grad_()
    # The model goes on with a copy, which it is free to edit in place.
    passed = taps[name].clone()
    if output is tensor:
        return passed
    return tree_map(lambda leaf: passed if leaf is tensor else leaf, output)
