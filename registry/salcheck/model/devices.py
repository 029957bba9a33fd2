"""Which device a model runs on, and what that device can do."""

import torch
from torch import Tensor

from salcheck.errors import SalcheckError
from salcheck.seeding import watch

CPU = torch.device("cpu")


def choose_device(name: str | None, home: torch.device = CPU) -> torch.device:
    """By default the model's `home`, where the user keeps it. One on the CPU moves to CUDA."""
    usual = "cuda" if home == CPU and torch.cuda.is_available() else home
    try:
        device = torch.empty(0, device=name or usual).device
    except (AssertionError, RuntimeError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise SalcheckError(
            f"device: {name or str(usual)!r} cannot be used here: {cause}"
        ) from error
    if device.type == "meta":
        raise SalcheckError("device: 'meta' cannot be used, as it holds no values.")
    watch(device)
    return device


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Doubles become single on Apple's GPUs, which have no float64."""
    try:
        return values.to(device)
    except TypeError:
        return values.float().to(device)


def is_about_devices(error: BaseException, device: torch.device) -> bool:
    return any(word in str(error).lower() for word in ("device", device.type))
