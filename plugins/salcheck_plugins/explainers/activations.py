"""Captum's rules reach only the activations that are modules, and only once each.

Left alone, a method would silently turn into the plain gradient wherever a model calls
`F.relu`. So every activation of a pass is sent through a module of its own, and a model with
activations that the method has no rule for is refused.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from salcheck import Batch, Intercept, NotApplicable

Rules = dict[str, Callable[..., nn.Module]]
"""For the name of a function, how to make its module from the arguments after the input."""

RELU: Rules = {"relu": lambda inplace=False: nn.ReLU()}
DEEPLIFT: Rules = (
    RELU
    | {
        "elu": lambda alpha=1.0, inplace=False: nn.ELU(alpha),
        "leaky_relu": lambda negative_slope=0.01, inplace=False: nn.LeakyReLU(negative_slope),
        "sigmoid": nn.Sigmoid,
        "tanh": nn.Tanh,
        "softplus": nn.Softplus,
    }
    | {
        f"max_pool{n}d": partial(
            lambda kind, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False, **_: (
                kind(kernel_size, stride or None, padding, dilation, ceil_mode=ceil_mode)
            ),
            kind,
        )
        for n, kind in enumerate((nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d), 1)
    }
)

_RECTIFIERS = {"relu", "relu6", "hardtanh", "leaky_relu", "prelu", "rrelu", "elu", "selu", "celu"}
_RECTIFIERS |= {"gelu", "silu", "mish", "hardswish", "softplus", "glu", "_threshold", "erf"}
_GATES = {"sigmoid", "hardsigmoid", "tanh", "lstm", "gru", "rnn_tanh", "rnn_relu"}
_GATES |= {"clamp", "clip", "clamp_min", "maximum", "abs", "sin", "cos", "exp"}
_GATES |= {"scaled_dot_product_attention", "multi_head_attention_forward"}
_PRODUCT = "products of activations"


class _Router:
    """In the first pass, makes a module for each call; in later ones, calls it."""

    def __init__(self, rules: Rules, points: nn.ModuleList) -> None:
        self.rules, self.points = rules, points
        self.seen: set[str] = set()
        self.names: list[str] = []
        self.position: int | None = None
        self.latest: Tensor | None = None

    def run(self, model: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        try:
            with Intercept(self._route):
                return model(inputs)
        finally:
            # Its graph leads back here through Captum's hooks, in a cycle that is never collected.
            self.latest = None

    def _route(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        called = getattr(func, "__name__", "")
        name = called.removesuffix("_")
        varying = [arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad]
        if self.position is None and varying:
            self.seen.add(_PRODUCT if name.strip("_") == "mul" and len(varying) > 1 else name)
        # In Captum, pooling straight after an activation passes on its plain gradient.
        if name not in self.rules or ("pool" in name and args[0] is self.latest):
            return func(*args, **kwargs)
        if self.position is None:
            self.names.append(name)
            self.points.append(self.rules[name](*args[1:], **kwargs))
            self.latest = func(*args, **kwargs)
            return self.latest
        if self.names[self.position : self.position + 1] != [name]:
            raise NotApplicable("the model's activations differ from one pass to the next.")
        result = self.points[self.position](args[0].clone())
        self.position += 1
        in_place = called != name or kwargs.get("inplace")
        self.latest = args[0].copy_(result) if in_place else result.clone()
        return self.latest


class Routed(nn.Module):
    """A model whose activations are the modules in `points`, and whose others Captum cannot see."""

    def __init__(self, batch: Batch, rules: Rules) -> None:
        super().__init__()
        self.points = nn.ModuleList()
        self.router = _Router(rules, self.points)
        self.function = batch.model.requires_grad_(False).__call__
        self.router.run(self.function, batch.inputs.detach().requires_grad_().clone())

    def forward(self, inputs: Tensor) -> Tensor:
        self.router.position = 0
        return self.router.run(self.function, inputs.clone())


def with_guided_rule(batch: Batch) -> Routed:
    model = Routed(batch, RELU)
    if others := sorted(_RECTIFIERS.intersection(model.router.seen) - {"relu"}):
        raise NotApplicable(
            f"its rule is for ReLU, and the model uses {', '.join(others)}: there it would be the"
            " plain gradient."
        )
    if not model.points:
        raise NotApplicable("the model has no ReLU, so it would be the plain gradient.")
    return model


def with_deeplift_rules(batch: Batch) -> Routed:
    model = Routed(batch, DEEPLIFT)
    seen = model.router.seen
    # Beside ReLUs, a product is a gate of its own. Without any, it is the activation.
    unruled = _RECTIFIERS | _GATES | ({_PRODUCT} if seen.isdisjoint(_RECTIFIERS) else set())
    if others := sorted(unruled & seen - set(DEEPLIFT)):
        raise NotApplicable(
            f"Captum has no DeepLift rule for {', '.join(others)}: there it would be input x"
            " gradient."
        )
    return model


@contextmanager
def quietly() -> Iterator[None]:
    """Captum announces its hooks at every call."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Setting .*hooks|Input Tensor .* did not already require")
        yield
