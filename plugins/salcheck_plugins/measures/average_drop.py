import torch
from torch import Tensor

from salcheck import Batch, measure
from salcheck_plugins.removal.fills import Fill, baseline_for, like_inputs, or_usual
from salcheck_plugins.removal.units import units_of


@measure(lower_is_better=True)
@torch.no_grad()
def average_drop(maps: Tensor, batch: Batch, *, baseline: Fill = None) -> Tensor:
    """The share of the target's probability that is lost when the map dims the input.

    The map's positive part is scaled from 0 to 1 (Chattopadhay et al. 2018). In a task without
    probabilities, the value is how far the score moves.
    """
    mass, valid = maps.flatten(1).relu(), batch.valid.flatten(1)
    mass = mass - mass.where(valid, torch.inf).amin(1, keepdim=True)
    peak = mass.where(valid, 0).amax(1, keepdim=True)
    shares = (mass / peak).nan_to_num().view_as(maps)
    if batch.is_text:  # A word's value stands at its first token, and dims all of them.
        words = units_of(batch)
        shares = words.spread(words.sums(shares.where(batch.valid, 0)))
    shares = like_inputs(batch, shares).to(batch.inputs)
    dimmed = baseline_for(batch, or_usual(batch, baseline)).lerp(batch.inputs, shares)
    score, probability = batch.once("intact", lambda: batch.score_and_probability(batch.inputs))
    new_score, new_probability = batch.score_and_probability(dimmed)
    if probability is None or new_probability is None:
        drop = (new_score - score).abs()
    else:
        drop = (1 - new_probability / probability).relu()
    return drop.where(peak[:, 0] > 0, torch.nan)
