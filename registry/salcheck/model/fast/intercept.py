"""Changes single operations inside a module's `forward`, whether they are modules or functions."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

Rule = Callable[..., Any]
"""Called in an operation's place, with the operation and its arguments."""

_ONE_OPERATION = {nn.ReLU} | {
    getattr(nn, f"{kind}{dims}d") for kind in ("BatchNorm", "MaxPool") for dims in (1, 2, 3)
}


class Intercept(TorchFunctionMode):
    def __init__(self, names: Collection[str], rule: Rule) -> None:
        super().__init__()
        self._names, self._rule = names, rule

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") in self._names:
            return self._rule(func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def intercept(module: nn.Module, names: Collection[str], rule: Rule) -> None:
    """From now on the rule holds for the named operations in a module that calls one of them."""
    if type(module) in _ONE_OPERATION and "forward" not in vars(module):
        module.forward = partial(rule, module.forward)
    else:
        module.forward = partial(_call, module.forward, names, rule)


def _call(forward: Any, names: Collection[str], rule: Rule, /, *args: Any, **kwargs: Any) -> Any:
    with Intercept(names, rule):
        return forward(*args, **kwargs)
