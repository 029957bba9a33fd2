"""Faster linear layers on a CPU: a better kernel, and no work for rows without a gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.backends import cpu, mkldnn

from salcheck.model.intercept import operation_name
from salcheck.model.trace import Op

PRODUCTS = ("linear", "addmm")
# A smaller product is over before the detour has paid for itself.
LEAST_WEIGHTS, LEAST_ROWS, LEAST_PRODUCTS = 1 << 12, 8, 1 << 22
# Torch uses MKL, which on AMD's processors with AVX-512 has half the speed of oneDNN.
BY_ONEDNN = mkldnn.is_available() and cpu.get_cpu_capability() == "AVX512"


def is_large_product(op: Op) -> bool:
    if not (op.name in PRODUCTS and op.is_ordinary and op.outputs[0].is_cpu):
        return False
    return op.inputs[1 if op.name == "linear" else -1].numel() >= LEAST_WEIGHTS


def faster_product(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A rule for `PRODUCTS`. Any unusual call goes to torch's own function."""
    if kwargs or len(args) != 3:
        return function(*args, **kwargs)
    if operation_name(function) == "linear":
        inputs, weight, bias = args
    else:
        bias, inputs, weight = args[0], args[1], args[2].T
    constants = [weight] if bias is None else [weight, bias]
    is_usual = (
        all(t.dtype == torch.float32 and t.layout == torch.strided for t in (inputs, *constants))
        and not any(each.requires_grad for each in constants)
        and weight.ndim == 2
        and (weight.is_contiguous() or weight.T.is_contiguous())
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
        and not torch.is_autocast_enabled("cpu")
    )
    return _product(inputs, weight, bias) if is_usual else function(*args)


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = inputs.shape[:-1].numel()
    if rows < LEAST_ROWS or rows * weight.numel() < LEAST_PRODUCTS:
        return torch.nn.functional.linear(inputs, weight, bias)
    output: Tensor = _Product.apply(inputs, weight, bias)
    return output


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        if BY_ONEDNN:
            kernel = torch.ops.mkldnn._linear_pointwise
            output: Tensor = kernel(inputs.contiguous(), weight, bias, "none", [], "")
        else:
            output = torch.nn.functional.linear(inputs, weight, bias)
        # Detached from the kernel's own view, so that the model may edit it in place.
        return output.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradient, back, first = gradients[0], ctx.weight.T, gradients[0][..., 0]
        # A head that reads one token leaves the others of the last block without a gradient.
        if not gradient.requires_grad and 4 * first.count_nonzero() < first.numel():
            reached, found = gradient.any(-1), gradient.new_zeros(*gradient.shape[:-1], len(back))
            found[reached] = _product(gradient[reached], back, None)
            return found, None, None
        return _product(gradient, back, None), None, None
