"""The fast path: a copy of the model that gives the same logits with less work."""

from salcheck.model.fast.probe import tune
from salcheck.model.fast.replay import Tape, Tapes

__all__ = ["Tape", "Tapes", "tune"]
