"""What each piece of the fast path gains: a workload's time without it, over its time with it.

python benchmarks/pieces.py [WORKLOAD ...]
"""

import sys
import time
import warnings
from contextlib import nullcontext
from unittest.mock import patch

from workloads import WORKLOADS

COPY = "salcheck.model.fast.copy"
STAND_INS = {
    "replay": (f"{COPY}.shareable", lambda *_: ()),
    "folded norms": (f"{COPY}.find_folds", lambda _: ()),
    "channels-last": (f"{COPY}._arranged", lambda compute, *sources: compute(*sources)),
    "pooling before ReLU": (f"{COPY}.LateRelus.move", lambda *_: set()),
    "first convolution": (f"{COPY}.is_stem", lambda _: False),
    "linear layers": (f"{COPY}.is_large_product", lambda _: False),
    "packed sort": ("salcheck_plugins.metrics.ordering.sort_rows", lambda flat: flat.sort(1)),
}
ROUNDS = 2


def seconds(workload, piece):
    with patch(*STAND_INS[piece]) if piece else nullcontext():
        start = time.perf_counter()
        workload.with_salcheck()
        return time.perf_counter() - start


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| workload |", " | ".join(STAND_INS), "|")
    print("|---" * (len(STAND_INS) + 1) + "|")
    for name in sys.argv[1:] or WORKLOADS:
        workload = WORKLOADS[name](untrained=False).on("cpu")
        workload = workload if name in ("lab", "measures") else workload.but(repeats=1)
        rounds = ROUNDS * (5 if name == "lab" else 1)
        times = [[seconds(workload, piece) for piece in (None, *STAND_INS)] for _ in range(rounds)]
        whole, *without = map(min, zip(*times, strict=True))
        print(f"| {name} |", " | ".join(f"{each / whole:.2f}" for each in without), "|", flush=True)
