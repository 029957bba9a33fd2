"""Fresh values for every trained tensor, from its layer's own initializer where there is one."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from salcheck.errors import SalcheckError, describe
from salcheck.model.copies import tensors_of

STATISTICS = {"running_mean": 0, "running_var": 1, "num_batches_tracked": 0}
_SCALE = re.compile("gamma|scale|lambda|temperature|gain|alpha|^g$")
_TOKEN = re.compile("token|pos|embed|bias|cls|table")
# Weight norm, spectral norm and pruning, new style and old: the tensor's name, then the part.
_PARTS = re.compile(r"parametrizations\.(\w+)\.(?:original\d*|\d+\._[uv])$|(\w+)_(?:orig|[guv])$")


def is_norm(module: nn.Module) -> bool:
    if "running_mean" in module._buffers or hasattr(module, "normalized_shape"):
        return True
    # The name alone would take a cosine head, `NormedLinear`, for one.
    only_vectors = all(p.numel() == max(p.shape, default=1) for p in module.parameters())
    return "norm" in type(module).__name__.lower() and not module._modules and only_vectors


def is_statistic(name: str) -> bool:
    return name.rpartition(".")[2] in STATISTICS


@dataclass
class Owner:
    """A module, and the trained tensors that are its own: their local and model-wide names."""

    name: str
    module: nn.Module
    tensors: dict[str, str]
    trained: dict[str, Tensor]
    _scratch: Any = None
    _trusted: bool = False

    def draw(self, transform: Callable[[Tensor], Tensor] | None = None) -> dict[str, Tensor]:
        """New values from the global generator. Running statistics come back reset."""
        values = {
            key: torch.full_like(old, STATISTICS[key])
            for key, old in self.trained.items()
            if key in STATISTICS
        }
        fresh = self._initialized() if transform is None else self._transformed(transform)
        for name, (_, parts) in self._logical.items():
            values |= {key: _part(key, fresh[name], self.trained[key]) for key in parts}
        return {self.tensors[key]: value for key, value in values.items()}

    @cached_property
    def _logical(self) -> dict[str, tuple[Tensor, list[str]]]:
        """For each tensor that the layer computes with: the largest stored part, and all parts."""
        groups: dict[str, list[str]] = {}
        for key in self.trained:
            if key not in STATISTICS:
                groups.setdefault(_whole_of(self.module, key) or key, []).append(key)
        return {
            name: (max((self.trained[key] for key in parts), key=torch.numel), parts)
            for name, parts in groups.items()
        }

    def _transformed(self, transform: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        fresh = {}
        for name, (old, parts) in self._logical.items():
            fresh[name] = torch.as_tensor(transform(old.clone())).detach().to(old.dtype)
            if fresh[name].shape != old.shape or not fresh[name].isfinite().all():
                raise ValueError(
                    f"the new values of {self.tensors[parts[0]]} are not finite numbers of shape"
                    f" {tuple(old.shape)}"
                )
        return fresh

    def _make_scratch(self) -> Any:
        scratch = _hollow(self.module)
        for name, (_, parts) in self._logical.items():
            vars(scratch).pop(name, None)
            for key in parts:
                scratch._parameters.pop(key, None)
        return scratch

    def _initialized(self) -> dict[str, Tensor]:
        """Run the initializer on tensors of NaN, so that whatever it misses shows."""
        scratch = self._make_scratch() if self._scratch is None else self._scratch
        # A parent's initializer may fill its children too, and those values are not worth keeping.
        self._scratch = None if scratch._modules else scratch
        for name, (old, _) in self._logical.items():
            scratch._parameters[name] = torch.empty(old.shape, dtype=old.dtype)
            if not self._trusted:
                scratch._parameters[name].fill_(math.nan)
        reset = getattr(scratch, "reset_parameters", None) or getattr(
            scratch, "_reset_parameters", None
        )
        try:
            if reset is not None:
                with torch.no_grad():
                    reset()
        except Exception as error:
            raise SalcheckError(
                f"the initializer of {self.name or 'the model'} failed: {describe(error)}"
            ) from error
        fresh = {name: scratch._parameters.pop(name).detach() for name in self._logical}
        missed = [] if self._trusted else [k for k, t in fresh.items() if not self._usable(k, t)]
        # One of torch's own initializers that filled everything once will do so again.
        self._trusted = not missed and getattr(reset, "__module__", "").startswith("torch.nn.")
        return fresh | {name: self._by_rule(name, fresh[name]) for name in missed}

    def _usable(self, name: str, tensor: Tensor) -> bool:
        if not tensor.numel():
            return True
        values = tensor.numpy()
        low, high = float(values.min()), float(values.max())
        # A zero head or a vanishing layer scale would cut the input off from the logits.
        dead = low == high and abs(low) < 1e-3 and "bias" not in name and not is_norm(self.module)
        return math.isfinite(low + high) and not dead

    def _by_rule(self, name: str, tensor: Tensor) -> Tensor:
        name, fresh = name.lower(), torch.empty_like(tensor)
        vector = sum(size > 1 for size in tensor.shape) <= 1
        if _SCALE.search(name) or (name == "weight" and vector):
            return fresh.fill_(1) if is_norm(self.module) else fresh.uniform_(0.5, 1.5)
        if is_norm(self.module) and vector:
            return fresh.zero_()
        if vector or _TOKEN.search(name):
            return fresh.normal_(0, 0.02)
        bound = tensor[0].numel() ** -0.5
        return fresh.uniform_(-bound, bound)


def find_owners(model: nn.Module) -> list[Owner]:
    """Every parameter, running statistic and frozen norm, each under exactly one owner."""
    unclaimed = {id(tensor): name for name, tensor in tensors_of(model).items()}
    owners = []
    for name, module in model.named_modules():
        trained = {key: tensor for key, tensor in _learned(module) if id(tensor) in unclaimed}
        tensors = {k: unclaimed.pop(id(t)) for k, t in trained.items() if id(t) in unclaimed}
        if tensors:
            owners.append(Owner(name, module, tensors, {k: trained[k].detach() for k in tensors}))
    return owners


def _learned(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(recurse=False)
    frozen_norm = "running_mean" in module._buffers
    for key, buffer in module.named_buffers(recurse=False):
        if (
            key in STATISTICS
            or (frozen_norm and key in ("weight", "bias"))
            or _whole_of(module, key)
        ):
            yield key, buffer
    if is_parametrized(module):
        for key, tensor in tensors_of(module.get_submodule("parametrizations")).items():
            if _PARTS.match(f"parametrizations.{key}"):
                yield f"parametrizations.{key}", tensor


def _whole_of(module: nn.Module, key: str) -> str | None:
    """The name of the computed tensor that `key` is a part of, if it is one."""
    match = _PARTS.match(key)
    if match and (match[1] or isinstance(vars(module).get(match[2]), Tensor)):
        return match[1] or match[2]
    return None


def _part(key: str, whole: Tensor, old: Tensor) -> Tensor:
    """What to store under `key` so that the layer computes with `whole`."""
    if old.shape == whole.shape:
        return whole
    if not key.endswith(("_u", "_v")):  # The length in weight norm.
        axes = [a for a in range(whole.ndim) if old.ndim < whole.ndim or old.shape[a] == 1]
        return whole.square().sum(axes, keepdim=True).sqrt().reshape(old.shape)
    side = len(old) if key.endswith("_u") else whole.numel() // len(old)
    matrix = whole.movedim(0 if len(whole) == side else 1, 0).flatten(1)
    right = torch.ones_like(matrix[0])
    for _ in range(15):
        left = nn.functional.normalize(matrix @ right, dim=0)
        right = nn.functional.normalize(left @ matrix, dim=0)
    return left if key.endswith("_u") else right


def _hollow(module: nn.Module) -> Any:
    """A module's likeness that its initializer may write to, down to its children."""
    shell: Any = object.__new__(type_before_parametrizations(module))
    vars(shell).update(vars(module))
    for table in ("_parameters", "_buffers"):
        vars(shell)[table] = {
            key: None if old is None else torch.empty_like(old)
            for key, old in getattr(module, table).items()
        }
    if is_parametrized(module):
        for key in module.get_submodule("parametrizations")._modules:
            shell._parameters[key] = torch.empty_like(getattr(module, key))
    vars(shell)["_modules"] = {
        key: None if child is None else _hollow(child)
        for key, child in module._modules.items()
        if key != "parametrizations"
    }
    return shell
