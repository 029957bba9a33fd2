"""A faster input gradient for convolutions with few input channels.

A CPU's kernels work on 8 or 16 channels at once, so the backward pass into 1 or 3 wastes most of
its time. Here each square of neighbouring pixels is treated as the channels of one coarser pixel.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

LEAST_CHANNELS = 12


def is_stem(module: nn.Module) -> bool:
    return (
        type(module) is nn.Conv2d
        and module.in_channels <= 4
        and (module.groups, module.dilation, module.padding_mode) == (1, (1, 1), "zeros")
        and not isinstance(module.padding, str)
        and all(len(set(pair)) == 1 for pair in (module.kernel_size, module.stride, module.padding))
    )


class Stem:
    """Takes the place of a convolution's `_conv_forward`."""

    def __init__(self, module: Any) -> None:
        self.stride, self.padding, size = module.stride[0], module.padding[0], module.kernel_size[0]
        self.step = 1
        while module.in_channels * (self.step * self.stride) ** 2 < LEAST_CHANNELS:
            self.step += 1
        self.side = self.step * self.stride
        # Pixel `side * a + phase` hears from output `step * a + offset` through this kernel tap.
        margin = size + self.side + self.padding
        offsets = torch.arange(-margin, margin + 1)
        taps = torch.arange(self.side)[:, None] + self.padding - self.stride * offsets
        inside = (taps >= 0) & (taps < size)
        used = inside.any(0).nonzero()[:, 0]
        self.taps = taps.where(inside, size)[:, used[0] : used[-1] + 1]
        self.first_offset = int(offsets[used[0]])
        self._kernel: tuple[Tensor, Tensor] | None = None

    def __call__(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if weight.requires_grad or not inputs.requires_grad or inputs.ndim != 4:
            return F.conv2d(inputs, weight, bias, self.stride, self.padding)
        output: Tensor = _Convolution.apply(inputs, weight, bias, self)
        return output

    def input_gradient(self, gradient: Tensor, weight: Tensor, shape: torch.Size) -> Tensor:
        if self._kernel is None or self._kernel[0] is not weight:
            spread = F.pad(weight, (0, 1, 0, 1))[:, :, self.taps][..., self.taps]
            kernel = spread.permute(1, 2, 4, 0, 3, 5).flatten(0, 2)
            self._kernel = weight, kernel.contiguous(memory_format=torch.channels_last)
        reach, before = self.taps.shape[1], -self.first_offset
        after = max(
            self.step * (-(-size // self.side) - 1) + reach - before - outputs
            for size, outputs in zip(shape[2:], gradient.shape[2:], strict=True)
        )
        # Padding is the same on both sides, so what the far side needs is cut off the near one.
        surplus = max(0, -(-(after - before) // self.step), -(before // self.step))
        coarse = F.conv2d(gradient, self._kernel[1], None, self.step, before + surplus * self.step)
        fine = F.pixel_shuffle(coarse[:, :, surplus:, surplus:], self.side)
        return fine[:, :, : shape[2], : shape[3]]


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, stem: Stem
    ) -> Tensor:
        ctx.stem, ctx.weight, ctx.shape = stem, weight, inputs.shape
        return F.conv2d(inputs, weight, bias, stem.stride, stem.padding)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.stem.input_gradient(gradients[0], ctx.weight, ctx.shape), None, None, None
