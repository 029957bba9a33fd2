"""A private copy of the user's model, whose tensors can be swapped without copying it again."""

import copy
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from salcheck.errors import SalcheckError, describe

Weights = Mapping[str, Tensor]
"""The tensors in which a variant differs from the trained model, by name."""

TRAINED: Weights = {}
_DEVICE_NAME = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")
_TORCHS = vars(nn.Module()).keys()


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers in declaration order. A tied tensor has one name."""
    found: dict[int, tuple[str, Tensor]] = {}
    for name, _, _, tensor in _slots(model):
        found.setdefault(id(tensor), (name, tensor))
    return dict(found.values())


def _slots(model: nn.Module) -> Iterator[tuple[str, dict[str, Tensor], str, Tensor]]:
    for prefix, module in model.named_modules():
        for table in (module._parameters, module._buffers):
            for key, tensor in table.items():
                if tensor is not None:
                    yield f"{prefix}.{key}".lstrip("."), table, key, tensor


def copy_model(model: nn.Module, values: Weights) -> nn.Module:
    """A deep copy whose tensors are `values`, which names them all. They are not copied.

    Tensors and devices that are plain attributes follow them to their device.
    """
    memo: dict[int, object] = {}
    device = next(iter(values.values())).device
    for name, old in tensors_of(model).items():
        new = values[name].detach()
        is_parameter = isinstance(old, nn.Parameter)
        memo[id(old)] = nn.Parameter(new, requires_grad=False) if is_parameter else new
    for module in model.modules():
        for value in _attribute_tensors(module):
            # Old-style weight norm, and models that keep an activation, hold tensors with a graph.
            if id(value) not in memo and (value.device != device or not value.is_leaf):
                placed = value.detach().to(device, copy=True)
                memo[id(value)] = placed.requires_grad_(value.is_leaf and value.requires_grad)
    try:
        copied = copy.deepcopy(model, memo)
    except Exception as error:
        raise SalcheckError(
            f"model: it cannot be copied, and the original must stay untouched: {describe(error)}"
        ) from error
    for module in copied.modules():
        for key, value in vars(module).items():
            if isinstance(value, FunctionType) and value.__closure__:
                vars(module)[key] = _rebound(value, memo)
            elif isinstance(value, torch.device):
                vars(module)[key] = device
            elif key == "device" and isinstance(value, str) and _DEVICE_NAME.fullmatch(value):
                vars(module)[key] = str(device)
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
    return copied


def _attribute_tensors(module: nn.Module) -> Iterator[Tensor]:
    """Not the parameters in a plain list, for which a model is refused."""
    own = [value for key, value in vars(module).items() if key not in _TORCHS]
    for leaf in tree_leaves(own):
        if isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter):
            yield leaf


def moved(model: nn.Module, device: torch.device) -> nn.Module:
    """A copy that can be trained, unless the model is on that device already."""
    if next(model.parameters()).device == device:
        return model
    values = {name: tensor.to(device) for name, tensor in tensors_of(model).items()}
    return copy_model(model, values).requires_grad_()


def _rebound(function: FunctionType, copies: dict[int, object]) -> FunctionType:
    """A lambda or patched `forward` that uses the copy's modules, as deepcopy leaves it be."""

    def own(cell: CellType) -> CellType:
        value = cell.cell_contents
        if isinstance(value, MethodType) and id(value.__self__) in copies:
            return CellType(MethodType(value.__func__, copies[id(value.__self__)]))
        return CellType(copies[id(value)]) if id(value) in copies else cell

    cells = tuple(map(own, function.__closure__ or ()))
    rebound = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, cells
    )
    rebound.__kwdefaults__ = function.__kwdefaults__
    return rebound


def unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers of `DataParallel` and `torch.compile`."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model.get_submodule("_orig_mod")) if "_orig_mod" in model._modules else model


def adopt(model: nn.Module) -> nn.Module:
    """The user's model as a frozen CPU copy in eval mode, in at least single precision."""
    if not isinstance(model, nn.Module):
        raise SalcheckError(f"model: expected a torch.nn.Module, not {type(model).__name__}.")
    model = unwrapped(model)
    for name, module in model.named_modules():
        where = f"its module {name!r}" if name else "it"
        if isinstance(module, torch.jit.ScriptModule):
            raise SalcheckError(
                f"model: {where} is TorchScript, whose layers have no initializers. Pass the"
                " torch.nn.Module that it was made from."
            )
        if ".quantized" in type(module).__module__:
            raise SalcheckError(
                f"model: {where} is quantized, so its trained weights could not be redrawn. Pass"
                " the floating-point model."
            )
    values = {}
    for name, tensor in tensors_of(model).items():
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise SalcheckError(f"model: {name} has no values yet. Load the trained weights.")
        if isinstance(tensor, nn.Parameter) and not tensor.is_floating_point():
            raise SalcheckError(
                f"model: {name} is {tensor.dtype} and cannot be redrawn, so its trained values"
                " would survive. Pass the floating-point model, with constants as buffers."
            )
        halved = tensor.is_floating_point() and tensor.element_size() < 4
        values[name] = tensor.detach().to("cpu", torch.float32 if halved else None, copy=True)
    if not any(True for _ in model.parameters()):
        raise SalcheckError("model: it has no parameters, so there is nothing to randomize.")
    adopted = copy_model(model, values)
    adopted.eval()
    for module in adopted.modules():
        if isinstance(module, nn.TransformerEncoder):
            # That shortcut zeroes padded positions, but only in passes without gradients.
            module.use_nested_tensor = False
    return adopted


def allow_rnn_gradients(model: nn.Module) -> None:
    """cuDNN gives no gradients in eval mode. Without dropout, train mode computes the same."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase) and next(module.parameters()).is_cuda:
            module.dropout = 0.0
            module.register_forward_pre_hook(_in_train_mode)


def _in_train_mode(module: nn.Module, args: Any) -> None:
    """At every call, since explainers call `eval()` on the model that they get."""
    module.training = True


class ModelCopy:
    """One working copy of a model, which stands for the trained model and for every variant."""

    def __init__(self, template: nn.Module, trained: Weights) -> None:
        self.model = copy_model(template, trained)
        allow_rnn_gradients(self.model)
        self.modules = dict(self.model.named_modules())
        self.trained = tensors_of(self.model)
        names = {id(tensor): name for name, tensor in self.trained.items()}
        self._slots: dict[str, list[tuple[dict[str, Tensor], str]]] = {}
        for _, table, key, tensor in _slots(self.model):
            self._slots.setdefault(names[id(tensor)], []).append((table, key))
        self._installed: Weights = TRAINED
        # Some modules cache a function of their weights until train() is called.
        self._caching = [m for m in self.modules.values() if type(m).train is not nn.Module.train]
        self._drop_caches()

    def install(self, weights: Weights) -> None:
        if weights is self._installed:
            return
        for name in {*self._installed, *weights}:
            for table, key in self._slots[name]:
                table[key] = weights[name] if name in weights else self.trained[name]
        self._installed = weights
        self._drop_caches()

    def _drop_caches(self) -> None:
        for module in self._caching:
            module.train(True)
            module.train(False)

    @contextmanager
    def using(
        self, weights: Weights, tape: Any = None, tapped: Collection[Any] = ()
    ) -> Iterator[None]:
        """Within this block, `model` is the variant. Only a tuned copy heeds the other two."""
        self.install(weights)
        yield
