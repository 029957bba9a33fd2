import pytest
import torch


@pytest.fixture
def gpu():
    """The stand-in if it is loaded, or else a real one."""
    for name in ("sim", "cuda", "mps"):
        if hasattr(torch, name) and getattr(torch, name).is_available():
            return torch.empty(0, device=name).device
    pytest.skip("needs a GPU")
