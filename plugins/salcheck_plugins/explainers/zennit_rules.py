"""zennit's rules reach only modules, once each. Everything else silently gets the plain gradient.

So each operation of a pass runs in a module of its own, under the rule that the composite has for
its kind. The model itself is never touched. If relevance reaches an operation that has no rule,
the model is refused.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from zennit.core import RemovableHandleList

from salcheck import NotApplicable


def _each_size(*names: str) -> list[str]:
    return [f"{name}{size}d" for name in names for size in (1, 2, 3)]


_WEIGHTED = {"linear": nn.Linear} | dict.fromkeys(_each_size("conv", "conv_transpose"), nn.Conv2d)
_AVERAGES = ["mean", "sum", "interpolate", *_each_size("avg_pool", "adaptive_avg_pool")]
_ACTIVATIONS = ["relu", "relu6", "hardtanh", "leaky_relu", "prelu", "elu", "selu", "celu", "gelu"]
_ACTIVATIONS += ["silu", "mish", "hardswish", "softplus", "sigmoid", "hardsigmoid", "tanh"]
_KINDS = (
    dict.fromkeys(_AVERAGES, nn.AvgPool2d)
    | dict.fromkeys(_ACTIVATIONS, nn.ReLU)
    | dict.fromkeys(["batch_norm", "mul", "div", "neg"], nn.BatchNorm2d)
)
# Their gradient moves relevance as it is. That holds for `add` and `sub` with a constant.
_MOVES = {"view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"}
_MOVES |= {"permute", "transpose", "movedim", "t", "get", "flip", "roll", "pad", "pixel_shuffle"}
_MOVES |= {"getitem", "gather", "select", "index_select", "narrow", "split", "chunk", "unbind"}
_MOVES |= {"cat", "concat", "stack", "clone", "contiguous", "to", "float", "type_as", "add"}
_MOVES |= {"relu", "max", "amax", "dropout", "sub", "masked_fill"}
_MOVES |= set(_each_size("dropout", "max_pool", "adaptive_max_pool"))
_JOINS = {"cat", "concat", "stack", "view_as", "type_as"}


class _Call(nn.Module):
    """One operation as a module. zennit calls it again with other inputs and weights."""

    def __init__(self, function: Callable[..., Tensor], **weights: Tensor | None) -> None:
        super().__init__()
        self.function = function
        for name, value in weights.items():
            own = None if value is None else nn.Parameter(_widened(value), False)
            self.register_parameter(name, own)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.function(inputs.clone(), *(getattr(self, name) for name in self._parameters))


@dataclass(frozen=True)
class _Layer:
    """A call of a convolution or linear layer, which a batch norm may be folded into."""

    name: str
    function: Callable[..., Tensor]
    inputs: Tensor
    weight: Tensor
    bias: Tensor | None
    rule: Any


class Rules(TorchFunctionMode):
    """Applies a composite to the passes made inside it. Remove the `handles` after the backward."""

    def __init__(self, composite: Any) -> None:
        super().__init__()
        self.handles = RemovableHandleList()
        self._composite, self._context = composite, dict[str, Any]()
        self._calls: list[_Call] = []  # zennit holds its hooks only weakly.
        self._layers: dict[Any, _Layer] = {}
        self._seen: set[Any] = {None}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if not torch.is_grad_enabled():
            return func(*args, **(kwargs or {}))
        called, kwargs = getattr(func, "__name__", ""), kwargs or {}
        name, varying = called.strip("_"), _varying((args, kwargs))
        for each in varying:
            if each.grad_fn not in self._seen:  # From a script, or with a backward of its own.
                _refuse(each, each.grad_fn.name())  # type: ignore[union-attr]
        result = self._ruled(name, func, varying, args, kwargs) if varying else None
        if result is None:
            result = func(*args, **kwargs)
            alone = len(varying) == 1 and (name != "sub" or varying[0] is args[0])
            if varying and not (name in _MOVES and (alone or name in _JOINS)):
                for each in _varying(result):
                    _refuse(each, name if alone else f"{name} of activations")
        elif called == f"{name}_" or kwargs.get("inplace"):
            result = args[0].copy_(result)
        self._seen.update(each.grad_fn for each in _varying(result))
        return result

    def _ruled(
        self, name: str, func: Any, varying: list[Tensor], args: Any, kwargs: dict[str, Any]
    ) -> Tensor | None:
        """The operation's result under its rule, or None if it has none."""
        if name == "add" and len(varying) == len(args) == 2 and not kwargs:
            terms = torch.stack(torch.broadcast_tensors(*args), -1)
            return self._apply(self._rule(nn.AvgPool2d), _Call(lambda x: x.sum(-1)), terms)
        if name == "mul" and len(args) == 2 and varying[0] is args[1]:
            func, args = torch.mul, args[::-1]
        if len(varying) > 1 or not args or varying[0] is not args[0] or kwargs.get("training"):
            return None
        if name in _WEIGHTED:
            return self._weighted(self._layer(name, func, *args, **kwargs))
        if name == "matmul":
            return self._apply(self._rule(nn.Linear), _Call(func, weight=args[1]), args[0])
        if name == "batch_norm" and (layer := self._layers.get(args[0].grad_fn)):
            return self._weighted(_folded(layer, *args[1:], **kwargs))
        if name not in _KINDS:
            return None
        call = _Call(lambda x: func(x, *args[1:], **kwargs))
        return self._apply(self._rule(_KINDS[name]), call, args[0])

    def _layer(
        self,
        name: str,
        func: Any,
        x: Tensor,
        weight: Tensor,
        bias: Any = None,
        *rest: Any,
        **more: Any,
    ) -> _Layer:
        def function(*first: Any) -> Any:
            return func(*first, *rest, **more)

        return _Layer(name, function, x.clone(), weight, bias, self._rule(_WEIGHTED[name]))

    def _weighted(self, layer: _Layer) -> Tensor | None:
        call = _Call(layer.function, weight=layer.weight, bias=layer.bias)
        result = self._apply(layer.rule, call, layer.inputs)
        if result is not None and _channels(layer) == result.shape[1]:
            self._layers[result.grad_fn] = layer
        return result

    def _rule(self, kind: Any) -> Any:
        """Asked in the order of the pass, so that the first layer's rule goes to the first."""
        return self._composite.module_map(self._context, "", kind.__new__(kind))

    def _apply(self, rule: Any, call: _Call, inputs: Tensor) -> Tensor | None:
        if rule is None:
            return None
        self._calls.append(call)
        self.handles.append(rule.copy().register(call))
        # The rule calls it again in the backward pass, where no autocast reaches.
        with torch.autocast(inputs.device.type, enabled=False):
            result: Tensor = call(_widened(inputs))
        return result.clone()  # The model may edit it in place.


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _channels(layer: _Layer) -> int | None:
    """How many weights a norm has to scale, if they lie along the output's second axis."""
    if layer.name == "linear" and layer.inputs.ndim > 2:
        return None
    return layer.weight.shape["transpose" in layer.name]


def _folded(layer: _Layer, mean: Tensor, variance: Tensor, **norm: Any) -> _Layer:
    weight, bias = fuse_conv_bn_weights(
        *(layer.weight, layer.bias, mean, variance, norm["eps"], norm["weight"], norm["bias"]),
        transpose="transpose" in layer.name,
    )
    return replace(layer, weight=weight, bias=bias)


def _varying(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.requires_grad]


def _refuse(result: Tensor, operation: str) -> None:
    def reached(_: Tensor) -> None:
        raise NotApplicable(
            f"the composite has no rule for {operation}: there it would be the plain gradient."
        )

    result.register_hook(reached)
