"""Where a model runs, and how many rows go through it at once."""

import torch

from salcheck.errors import SalcheckError
from salcheck.model.copies import Weights
from salcheck.model.trace import Trace

# The widest activation of a pass: small enough for the cache, large enough to outweigh the weights.
CPU_WIDEST_BYTES = 14 << 20, 28 << 20
CPU_PASS_BYTES = 2 << 30
MOST_ROWS = 4096


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise SalcheckError(f"device: {name!r} cannot be used here: {cause}") from error


def best_rows(trace: Trace, trained: Weights) -> int:
    """As many rows as keep a CPU's cache warm, or fill a part of a GPU."""
    count, device = len(trace.inputs), trace.inputs.device
    made = (t for op in trace.ops for t in op.outputs if trace.varies(t) and not t.is_sparse)
    sizes = {tensor.data_ptr(): tensor.nbytes for tensor in made}
    row_bytes, widest = max(1, sum(sizes.values()) // count), max(sizes.values()) // count
    if device.type == "cuda":
        rows = torch.cuda.get_device_properties(device).total_memory // 8 // row_bytes
    else:
        low, high = CPU_WIDEST_BYTES
        weights = sum(t.numel() * t.element_size() for t in trained.values())
        rows = min(max(low, min(weights, high)) // widest, CPU_PASS_BYTES // row_bytes)
    return int(min(1 << (max(1, rows).bit_length() - 1), MOST_ROWS))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    )
