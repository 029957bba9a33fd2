"""Places at which a pass is read: a module's output, or the activation that follows it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.hooks import RemovableHandle

from salcheck.model.intercept import operation_name
from salcheck.model.trace import Source, tensors_in

Visit = Callable[[Tensor], Tensor]
"""Gets the values at a tap, and returns those with which the model goes on."""


@dataclass(frozen=True)
class Tap:
    """The output of `module`, after the operations in `then`: `F.relu` has no module to hook.

    `callers` are the modules that run those operations.
    """

    name: str
    module: str
    source: Source | None
    then: tuple[str, ...] = ()
    callers: tuple[str, ...] = ()

    def needs(self, module: str) -> bool:
        """Whether that module has to run for the tap to see its values."""
        inner = (self.module, *(f"{caller}." for caller in self.callers))
        return any(name.startswith(f"{module}.") for name in inner)

    def attach(self, modules: dict[str, nn.Module], visit: Visit) -> RemovableHandle:
        visit = partial(_Followed.of, self.then, visit) if self.then else visit
        return modules[self.module].register_forward_hook(partial(_on_output, visit))

    def keep(self, modules: dict[str, nn.Module], kept: dict[str, Tensor]) -> RemovableHandle:
        """Put the values into `kept`, ready for a backward pass."""

        def visit(tensor: Tensor) -> Tensor:
            kept[self.name] = tensor if tensor.requires_grad else tensor.detach().requires_grad_()
            return kept[self.name].clone()  # The model is free to edit this copy in place.

        return self.attach(modules, visit)

    def give_module(self, model: nn.Module) -> None:
        """Make `name` a module of a copy of the model, for libraries that hook one."""
        modules = dict(model.named_modules())
        if self.name not in modules:
            parent, _, key = self.name.rpartition(".")
            modules[parent].add_module(key, nn.Identity().eval())
            self.attach(modules, model.get_submodule(self.name))


def _on_output(visit: Visit, module: nn.Module, args: Any, output: Any) -> Any:
    tensor = next(tensors_in(output))
    passed = visit(tensor)
    if output is tensor:
        return passed
    return tree_map(lambda leaf: passed if leaf is tensor else leaf, output)


class _Followed(Tensor):
    """A tensor on its way to a tap, which notices the operations that it goes through."""

    __slots__ = "plain", "then", "visit"  # Torch 2.9 never frees a tensor's other attributes.
    then: tuple[str, ...]
    visit: Visit
    plain: Tensor

    @staticmethod
    def of(then: tuple[str, ...], visit: Visit, plain: Tensor) -> Tensor:
        if not then:
            return visit(plain)
        followed = plain.as_subclass(_Followed)
        followed.then, followed.visit, followed.plain = then, visit, plain
        return followed

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        followed = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _Followed)]
        ahead = min(followed, key=lambda each: len(each.then))
        if ahead.then[:1] != (operation_name(func),):
            args, kwargs = tree_map_only(cls, lambda each: each.plain, (args, kwargs or {}))
            return func(*args, **kwargs)
        # On a copy: an operation that works in place hands its result on through its argument.
        copies = {id(each): each.plain.clone() for each in followed}
        args, kwargs = tree_map_only(cls, lambda each: copies[id(each)], (args, kwargs or {}))
        result = func(*args, **kwargs)
        passed = cls.of(ahead.then[1:], ahead.visit, result)
        for each in followed:
            if result is copies[id(each)]:
                each.then, each.plain = ahead.then[1:], getattr(passed, "plain", passed)
        return passed
