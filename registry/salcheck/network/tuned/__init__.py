"""The fast path: a copy of the model that gives the same logits with less work."""

from salcheck.network.tuned.probe import tune
from salcheck.network.tuned.replay import Tape, Tapes

__all__ = ["Tape", "Tapes", "tune"]
