"""The probe that a tuned copy must pass before it is used."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from salcheck.errors import describe
from salcheck.network.classifier import TRAINED, Weights
from salcheck.network.layers import Blocks
from salcheck.network.logits import Head
from salcheck.network.trace import Trace
from salcheck.network.tuned.classifier import TunedClassifier
from salcheck.network.tuned.replay import Tape
from salcheck.seeding import seeded

TOLERANCE = 1e-4


def tune(
    template: nn.Module,
    trained: Weights,
    trace: Trace,
    blocks: Blocks,
    head: Head,
    probe: tuple[Tensor, Mapping[str, Tensor]],
) -> tuple[TunedClassifier | None, str]:
    """The fastest copy whose logits match the traced ones, and a line that says which it is."""
    expected = head.read(trace.output, trace.logits).detach()
    cause = ""
    for rewrite, lenient in ((True, False), (True, True), (False, False)):
        if not lenient:
            tuned = TunedClassifier(template, trained, trace, blocks, rewrite)
        tuned.lenient = lenient
        tape = Tape()
        try:
            for _ in ("record", "replay"):
                with torch.no_grad(), seeded("probe"), tuned.using(TRAINED, tape):
                    logits = head(tuned.model, probe[0].clone(), probe[1])
                gap = float((logits - expected).abs().max())
                if not gap <= TOLERANCE * float(expected.abs().max()):
                    raise ValueError(f"its logits were off by {gap:.2g}")
        except Exception as error:
            cause = describe(error)
        else:
            return tuned, f"tuned: {', '.join(tuned.gains)}"
    return None, f"plain: the tuned copy failed its probe ({cause})"
