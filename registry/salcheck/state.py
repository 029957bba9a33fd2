"""What a model remembers from one call to the next."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

_MACHINERY = vars(nn.Module()).keys()


@contextmanager
def state_kept(model: nn.Module) -> Iterator[None]:
    """Inside, the model works on copies of its attributes and buffers, which are then dropped."""
    tables: list[dict[str, Any]] = [vars(module) for module in model.modules()]
    tables += [module._buffers for module in model.modules() if not module.training]
    saved = [dict(table) for table in tables]
    for table in tables:
        for key in table.keys() - _MACHINERY:
            table[key] = tree_map_only(Tensor, _copy, table[key])
    try:
        yield
    finally:
        for table, before in zip(tables, saved, strict=True):
            table.clear()
            table.update(before)


def _copy(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, nn.Parameter) else tensor.clone()


def loose_tensors(model: nn.Module) -> dict[str, list[Tensor]]:
    """Copies of the tensors in each attribute that is neither a parameter nor a buffer."""
    return {
        f"{name}.{key}".lstrip("."): [
            leaf.detach().clone()
            for leaf in tree_leaves(vars(module)[key])
            if isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter)
        ]
        for name, module in model.named_modules()
        for key in vars(module).keys() - _MACHINERY
    }
