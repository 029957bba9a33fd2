import torch
from torch import Tensor


def in_double(values: Tensor) -> Tensor:
    """A copy in double precision: on the same device, or on the CPU for Apple's, which has none."""
    try:
        return values.to(torch.float64, copy=True)
    except TypeError:
        return values.cpu().double()
