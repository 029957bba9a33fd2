"""Checkpoints, read without running code and fitted strictly to a model."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from salcheck.errors import SalcheckError, located, suggest
from salcheck.inputs.paths import find_entry, reading

_EXPORT = "Export the weights where you trained: torch.save(model.state_dict(), 'weights.pt')."
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|averaged?)(?![a-z])", re.IGNORECASE)
# What training frameworks store beside the network.
_TRAINING_ONLY = re.compile(r"[^.]*(loss|criterion|metric)", re.IGNORECASE)


def read_weights(path: str | Path, model: nn.Module) -> dict[str, Tensor]:
    """A state dict on the CPU that fits `model` strictly. `best.pt:ema` reads the entry `ema`."""
    file, entry = find_entry(path, Path())
    with located(file.name):
        return fit_state_dict(read_checkpoint(file), model, entry)


def fit_state_dict(state: Any, model: nn.Module, entry: str | None = None) -> dict[str, Tensor]:
    """The tensors of `state` under the names that `model` has for them, however nested."""
    stored = state_dicts(state)
    if not any(isinstance(value, Tensor) for each in stored.values() for value in each.values()):
        raise SalcheckError(f"this {type(state).__name__} holds no named tensors. {_EXPORT}")
    wanted = model.state_dict(keep_vars=True)
    fits = [
        _fit(each, wanted, nest, *place)
        for nest, each in stored.items()
        for place in _places(each, wanted)
    ]
    copies = [fit for fit in fits if not fit.missing]
    for fit in copies:
        # A second whole copy, such as an average of the weights, is not a stray part of this one.
        beside = tuple(other.prefix for other in copies if not fit.prefix.startswith(other.prefix))
        fit.unexpected = [key for key in fit.unexpected if not key.startswith(beside)]
    if entry:
        names = sorted({fit.name for fit in fits if fit.name})
        if not (fits := [fit for fit in fits if f".{entry}." in f".{fit.name}."]):
            raise SalcheckError(f"there are no weights under {entry!r}. {suggest(entry, names)}")
    exact = [fit for fit in fits if not fit.faults()]
    if not exact:
        nearest = max(fits, key=lambda fit: (len(fit.state), -len(fit.unexpected)))
        raise SalcheckError(
            f"the weights do not fit the model. {' '.join(nearest.faults())} Check that the model "
            "is built as it was for training, with the same `arguments`."
        )
    chosen, *others = [fit for fit in exact if not _AVERAGED.search(fit.name)] or exact
    if not all(_same(chosen.state, other.state) for other in others):
        raise SalcheckError(
            f"several sets of weights fit the model: {_some(fit.name for fit in exact)}. "
            f"Name one after the file, as in 'checkpoint.pt:{chosen.name}'."
        )
    tensors = {key: value for key, value in chosen.state.items() if isinstance(value, Tensor)}
    if broken := [key for key, value in tensors.items() if value.isnan().any()]:
        raise SalcheckError(f"there is NaN in {_some(broken)}. Use a checkpoint from before that.")
    return chosen.state | {key: value.detach().cpu() for key, value in tensors.items()}


def read_checkpoint(file: Path) -> Any:
    with reading(file), file.open("rb") as stream:
        start = stream.read(40)
    if start.startswith(b"version https://git-lfs"):
        raise SalcheckError("this is a Git LFS pointer. Fetch the weights with `git lfs pull`.")
    try:
        if file.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            return load_file(file)
        return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        # torch's own message is left out: it advises switching the safety off.
        if code := re.search(r"GLOBAL ([\w.]+)", str(error)):
            cause = f"it holds a pickled {code[1]}, and salcheck never unpickles code"
        elif "TorchScript" in str(error):
            cause = "it is a TorchScript archive, which holds code"
        else:
            cause = "it is damaged, or not a state dict from torch.save or safetensors"
        raise SalcheckError(f"cannot be read: {cause}. {_EXPORT}") from error


def state_dicts(state: Any, nest: str = "") -> dict[str, dict[str, Any]]:
    """Each dict of tensors under plain names, by the keys that lead to it, as "outer.inner."."""
    if not isinstance(state, Mapping):
        return {}
    own: dict[str, Any] = {}
    nested: dict[str, dict[str, Any]] = {}
    for key, value in state.items():
        if isinstance(value, Tensor) or str(key).endswith("_extra_state"):
            own[str(key)] = value
        elif nest.count(".") < 8:
            nested |= state_dicts(value, f"{nest}{key}.")
    return ({nest: {n: own[key] for n, key in _plain_names(own).items()}} if own else {}) | nested


@dataclass
class _Fit:
    """How well the stored tensors under one prefix match the model."""

    prefix: str
    state: dict[str, Any]
    missing: list[str]
    unexpected: list[str]
    misshapen: list[str]

    @property
    def name(self) -> str:
        return self.prefix.rstrip(".")

    def faults(self) -> list[str]:
        kinds = {
            "Missing from the checkpoint": self.missing,
            "Not in the model": self.unexpected,
            "Of another shape": self.misshapen,
        }
        return [f"{kind}: {_some(keys)}." for kind, keys in kinds.items() if keys]


def _plain_names(keys: Iterable[str]) -> dict[str, str]:
    """Keys by their names without DataParallel's and torch.compile's parts, where none collide."""
    keys = list(keys)
    plain = {_WRAPPERS.sub("", key): key for key in keys}
    return plain if len(plain) == len(keys) else {key: key for key in keys}


def _places(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Where the model may be: a prefix of the stored keys, and one of the model's own."""
    names = list(_plain_names(wanted))
    owner = names[0].partition(".")[0] + "." if names else ""
    wraps = all(name.startswith(owner) and name.count(".") > 1 for name in names)
    for own in ("", owner) if wraps else ("",):
        ends = [name.removeprefix(own) for name in names[:1] + names[-1:]]
        found = {k.removesuffix(end) for k in stored for end in ends if f".{k}".endswith(f".{end}")}
        for prefix in sorted(found | {""}):
            yield prefix, own


def _fit(
    stored: Mapping[str, Any], wanted: Mapping[str, Any], nest: str, prefix: str, own: str
) -> _Fit:
    left = dict(stored)
    state = {}
    for name, key in _plain_names(wanted).items():
        if (stored_name := prefix + name.removeprefix(own)) in left:
            state[key] = left.pop(stored_name)
    # safetensors keeps one name of each tied tensor; old checkpoints lack batch norm's counter.
    tied = {id(wanted[key]): value for key, value in state.items()}
    for key, tensor in wanted.items():
        if key not in state and id(tensor) in tied:
            state[key] = tied[id(tensor)]
        elif key not in state and key.endswith("num_batches_tracked"):
            state[key] = torch.zeros_like(tensor)
    misshapen = [
        f"{key} ({list(value.shape)} stored, {list(wanted[key].shape)} in the model)"
        for key, value in state.items()
        if isinstance(value, Tensor)
        and not nn.parameter.is_lazy(wanted[key])
        and value.shape != wanted[key].shape
    ]
    unexpected = [
        nest + name
        for name in left
        if name.startswith(prefix) or not _TRAINING_ONLY.match(name)
        if name != "n_averaged"
    ]
    missing = [key for key in wanted if key not in state]
    return _Fit(nest + prefix, state, missing, unexpected, misshapen)


def _same(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    return all(torch.equal(value, b[key]) for key, value in a.items() if isinstance(value, Tensor))


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:5]) + (f" and {len(listed) - 5} more" if len(listed) > 5 else "")
