"""Sees or changes the single operations of a pass, whether they are modules or functions."""

from collections.abc import Callable, Collection
from typing import Any

from torch.overrides import TorchFunctionMode

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")

Rule = Callable[..., Any]
"""Called in an operation's place, with the operation and its arguments."""


def operation_name(function: Any) -> str:
    """`conv2d`, also where an exported model calls it `conv2d.default`."""
    return str(getattr(function, "__name__", "")).partition(".")[0]


class Intercept(TorchFunctionMode):
    """Within `with`, calls `rule(function, *args, **kwargs)` in the place of torch's functions.

    It holds for those with these `names`, or for all. The rule's own calls are left alone.
    """

    def __init__(self, rule: Rule, names: Collection[str] | None = None) -> None:
        super().__init__()
        self._rule, self._names = rule, names

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if self._names is None or operation_name(func) in self._names:
            return self._rule(func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))
