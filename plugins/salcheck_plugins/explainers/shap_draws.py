"""The random numbers of SHAP's GradientExplainer. They depend on its seed, and on no model."""

from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor, nn


@lru_cache(maxsize=1 << 14)
def shap_draws(seed: int, references: int, samples: int) -> tuple[Tensor, Tensor]:
    """Which background sample SHAP takes for each draw, and how far it goes from there.

    Asking SHAP takes milliseconds, which is far more than a table's row takes in a model.
    """
    draw = _predicted if _are_predictable(references, samples) else _observed
    return draw(seed, references, samples)


@cache
def _are_predictable(references: int, samples: int) -> bool:
    """SHAP does not promise the order of its draws, so the installed version is tried."""
    ours, its = (draw(1, references, samples) for draw in (_predicted, _observed))
    return all(map(torch.equal, ours, its, strict=True))


def _predicted(seed: int, references: int, samples: int) -> tuple[Tensor, Tensor]:
    stream = np.random.RandomState(seed)
    draws = [(stream.randint(references), stream.random_sample()) for _ in range(samples)]
    picks, fractions = zip(*draws, strict=True)
    return torch.tensor(picks), torch.tensor(fractions, dtype=torch.float32)


def _observed(seed: int, references: int, samples: int) -> tuple[Tensor, Tensor]:
    """SHAP explains the point (1, 0, 0) against the background (0, 1, 0), (0, 1, 1), (0, 1, 2) and
    so on, so that its draws can be read off the points that it visits.
    """
    from shap import GradientExplainer

    watcher, codes = _Watcher(), torch.tensor([[0.0, 1, k] for k in range(references)])
    method = GradientExplainer(watcher, codes, batch_size=samples)
    state = np.random.get_state()  # SHAP seeds it, and only the first call comes this far.
    method.shap_values(torch.tensor([[1.0, 0, 0]]), samples, rseed=seed)
    np.random.set_state(state)
    fractions, rests, picks = watcher.points.T
    return (picks / rests).round().long(), fractions


class _Watcher(nn.Module):
    """A model that keeps the points at which it was last called."""

    def forward(self, points: Tensor) -> Tensor:
        self.points = points.detach()
        return points.sum(1, keepdim=True)
