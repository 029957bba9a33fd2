"""The rest of a pass after the last block, as a function that takes other tokens."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from salcheck.model.intercept import operation_name
from salcheck.model.trace import tensors_in


class RecordedHead:
    """Notes the operations that depend on `tokens`, so it needs to know no module by name."""

    def __init__(self, tokens: Tensor) -> None:
        self.tokens, self._start = tokens.detach().clone(), id(tokens)
        self._dependent = {id(tokens): tokens}  # They stay alive, so their ids stay distinct.
        self._calls: list[tuple[Callable[..., Any], Any, list[Tensor]]] = []

    def record(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._dependent.keys().isdisjoint(map(id, tensors_in((args, kwargs)))):
            return function(*args, **kwargs)
        noted = args
        if _edits(function) and id(args[0]) not in self._dependent:
            noted = args[0].clone(), *args[1:]
        result = function(*args, **kwargs)
        if made := _made(function, args, result):
            self._dependent |= {id(tensor): tensor for tensor in made}
            self._calls.append((function, (noted, kwargs), made))
        return result

    def __call__(self, tokens: Tensor, result: Tensor) -> Tensor:
        """What the recorded pass's `result` would be, had the last block returned these tokens."""
        now = {self._start: tokens.clone()}
        for function, noted, made in self._calls:
            args, kwargs = tree_map_only(Tensor, lambda old: now.get(id(old), old), noted)
            if _edits(function) and args[0] is noted[0][0]:
                args = args[0].clone(), *args[1:]
            again = _made(function, args, function(*args, **kwargs))
            now.update(zip(map(id, made), again, strict=True))
        return now.get(id(result), result.detach())


def _edits(function: Callable[..., Any]) -> bool:
    """Whether it writes into its first argument."""
    name = operation_name(function)
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _made(function: Callable[..., Any], args: Any, result: Any) -> list[Tensor]:
    return list(tensors_in(args[0] if _edits(function) else result))
