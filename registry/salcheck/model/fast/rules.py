"""Changes single operations inside a module's `forward`, whether they are modules or functions."""

from collections.abc import Collection
from functools import partial
from typing import Any

from torch import nn

from salcheck.model.intercept import Intercept, Rule

_ONE_OPERATION = {nn.ReLU} | {
    getattr(nn, f"{kind}{dims}d") for kind in ("BatchNorm", "MaxPool") for dims in (1, 2, 3)
}


def intercept(module: nn.Module, names: Collection[str], rule: Rule) -> None:
    """From now on the rule holds for the named operations in a module that calls one of them."""
    if type(module) in _ONE_OPERATION and "forward" not in vars(module):
        module.forward = partial(rule, module.forward)
    else:
        module.forward = partial(_call, module.forward, names, rule)


def _call(forward: Any, names: Collection[str], rule: Rule, /, *args: Any, **kwargs: Any) -> Any:
    with Intercept(rule, names):
        return forward(*args, **kwargs)
