"""Changes single operations inside a module's `forward`, whether they are modules or functions."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

Rules = Mapping[str, Callable[..., Any]]
"""For an operation's name, what is called instead, with the operation and its arguments."""


class Intercept(TorchFunctionMode):
    def __init__(self, rules: Rules) -> None:
        super().__init__()
        self._rules = rules

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if rule := self._rules.get(getattr(func, "__name__", "")):
            return rule(func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def intercept(module: nn.Module, rules: Rules) -> None:
    """From now on the rules hold in this module and in all that it calls."""
    module.forward = partial(_call, module.forward, rules)


def _call(forward: Callable[..., Any], rules: Rules, /, *args: Any, **kwargs: Any) -> Any:
    with Intercept(rules):
        return forward(*args, **kwargs)
