"""The probe that a tuned copy must pass before it is used."""

import torch
from torch import Tensor, nn

from salcheck.errors import describe
from salcheck.model.copies import TRAINED, Weights
from salcheck.model.fast.copy import FastCopy
from salcheck.model.fast.replay import Tape
from salcheck.model.probes.observation import Observation, blend
from salcheck.seeding import seeded

# Rounding can flip a ReLU or a maximum, which moves a gradient far more than a logit.
TOLERANCES, IN_BFLOAT16 = (1e-4, 2e-2), (3e-2, 0.5)


def tune(template: nn.Module, trained: Weights, seen: Observation) -> tuple[FastCopy | None, str]:
    """The fastest copy that gives the traced scores and gradient, and a line that names it."""
    if seen.head.keeps_state:
        return None, "plain: the model keeps state"
    cause = ""
    for rewrite, lenient in ((True, False), (True, True), (False, False)):
        try:
            if not lenient:
                tuned = FastCopy(template, trained, seen.trace, seen.blocks, rewrite)
            tuned.lenient = lenient
            _try(tuned, seen)
        except Exception as error:
            cause = describe(error)
        else:
            return tuned, f"tuned: {', '.join(tuned.gains)}"
    return None, f"plain: the tuned copy failed its probe ({cause})"


def _try(tuned: FastCopy, seen: Observation) -> None:
    tape, leaf = Tape(), seen.samples.inputs.detach().requires_grad_(seen.gradient is not None)
    of_logits, of_gradient = IN_BFLOAT16 if seen.head.entry.halved else TOLERANCES
    with torch.enable_grad():
        for _ in ("record", "replay"):
            with seeded("probe"), tuned.using(TRAINED, tape):
                logits = seen.head(tuned.model, seen.samples.at(leaf))
            _compare("scores were", logits.detach(), seen.scores, of_logits)
        if seen.gradient is not None:
            gradient = torch.autograd.grad(blend(logits)[0], leaf)[0]
            _compare("gradient was", gradient, seen.gradient, of_gradient)


def _compare(what: str, found: Tensor, wanted: Tensor, tolerance: float) -> None:
    gap, size = (
        float(each.cpu().double().nan_to_num().norm()) for each in (found - wanted, wanted)
    )
    if not gap <= tolerance * size or not found.isnan().equal(wanted.isnan()):
        raise ValueError(f"its {what} off by {gap:.2g}")
