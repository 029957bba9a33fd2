"""How many rows go through a model at once, and fewer when memory runs out."""

import gc
import re
from collections.abc import Callable

import torch

from salcheck.model.copies import Weights
from salcheck.model.trace import Trace

# The widest activation of a pass: small enough for the cache, large enough to outweigh the weights.
CPU_WIDEST_BYTES = 14 << 20, 28 << 20
CPU_PASS_BYTES = 2 << 30
MOST_ROWS = 4096
# In turn: CUDA and MPS, Linux, Windows, cuBLAS and cuDNN, C++, and one large tensor on MPS.
_NO_MEMORY = re.compile(
    "out of memory|can't allocate memory|not enough memory|_ALLOC(ATION)?_FAILED"
    "|bad.alloc|Invalid buffer size"
)


class Rows:
    """`most` is the limit for one pass. All that run a model share one of these."""

    def __init__(self, most: int) -> None:
        self.most = self._at_first = most

    def halve(self) -> None:
        """One step at a time: the error may have come from a passing lack, or one large call."""
        if self.most == 1:
            raise MemoryError("there is not enough memory for even one sample")
        self.most //= 2
        gc.collect()
        torch.cuda.empty_cache()

    def restore(self) -> None:
        self.most = self._at_first

    def fitting[T](self, call: Callable[[], T]) -> T:
        """`call()`, made again with fewer rows until it has enough memory."""
        while True:
            try:
                return call()
            except Exception as error:
                if not is_out_of_memory(error) or self.most == 1:
                    raise
            self.halve()  # Only here has the error let go of the failed call's tensors.


def best_rows(trace: Trace, trained: Weights) -> int:
    """As many rows as keep a CPU's cache warm, or fill a part of a GPU's free memory."""
    count, device = len(trace.inputs), trace.inputs.device
    made = (t for op in trace.ops for t in op.outputs if trace.varies(t) and not t.is_sparse)
    sizes = {tensor.data_ptr(): tensor.nbytes for tensor in made}
    row_bytes, widest = max(1, sum(sizes.values()) // count), max(sizes.values()) // count
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        rows = (torch.cuda.mem_get_info(device)[0] + idle) // 8 // row_bytes
    else:
        low, high = CPU_WIDEST_BYTES
        weights = sum(t.numel() * t.element_size() for t in trained.values())
        rows = min(max(low, min(weights, high)) // widest, CPU_PASS_BYTES // row_bytes)
    return int(min(1 << (max(1, rows).bit_length() - 1), MOST_ROWS))


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also where another error was raised from it."""
    return error is not None and (
        isinstance(error, torch.OutOfMemoryError | MemoryError)
        or (isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error))))
        or is_out_of_memory(error.__cause__)
    )
