"""Torch's fused attention, computed through the matrix of weights that it never forms.

Each function takes the arguments of its namesake, and also gives the weights.
"""

import inspect
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from salcheck.errors import NotApplicable

_MULTI_HEAD = inspect.signature(F.multi_head_attention_forward)


def tracked(weights: Tensor) -> Tensor:
    """The model is frozen, so the graph begins at the first layer's weights."""
    return weights if weights.requires_grad else weights.detach().requires_grad_()


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Tensor, Tensor]:
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        later = scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(later, -math.inf)
    if attn_mask is None:
        weights = scores.softmax(-1)
    else:
        scores = scores + (_added(~attn_mask) if attn_mask.dtype == torch.bool else attn_mask)
        blind = scores.isneginf().all(-1, keepdim=True)  # Torch gives such a query zeros.
        weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    weights = tracked(weights.to(value.dtype))
    return F.dropout(weights, dropout_p) @ value, weights


def multi_head_attention_forward(*args: Any, **kwargs: Any) -> tuple[Any, Tensor]:
    bound = _MULTI_HEAD.bind(*args, **kwargs)
    bound.apply_defaults()
    given = SimpleNamespace(**bound.arguments)
    if given.add_zero_attn or given.bias_k is not None or given.static_k is not None:
        raise NotApplicable("the model's attention has keys that belong to no token.")
    matrices = given.q_proj_weight, given.k_proj_weight, given.v_proj_weight
    matrices = matrices if given.use_separate_proj_weight else given.in_proj_weight.chunk(3)
    biases = [None] * 3 if given.in_proj_bias is None else given.in_proj_bias.chunk(3)
    query, key, value = (
        F.linear(*each).unflatten(-1, (given.num_heads, -1)).movedim(0, -2)
        for each in zip((given.query, given.key, given.value), matrices, biases, strict=True)
    )
    mask = None if given.attn_mask is None else _added(given.attn_mask)
    if mask is not None and mask.ndim == 3:
        mask = mask.unflatten(0, query.shape[:-2])
    if given.key_padding_mask is not None:
        mask = _added(given.key_padding_mask)[..., None, None, :] + (0 if mask is None else mask)
    dropout = given.dropout_p if given.training else 0.0
    mixed, weights = scaled_dot_product_attention(query, key, value, mask, dropout)
    output = F.linear(mixed.movedim(-2, 0).flatten(-2), given.out_proj_weight, given.out_proj_bias)
    shown = weights.mean(-3) if given.average_attn_weights else weights
    return (output, shown if given.need_weights else None), weights


def _added(mask: Tensor) -> Tensor:
    """A mask that is true where attention is forbidden, as numbers to add to the scores."""
    return torch.where(mask, -math.inf, 0.0) if mask.dtype == torch.bool else mask


UNFUSED: dict[str, Callable[..., tuple[Any, Tensor]]] = {
    function.__name__: function
    for function in (scaled_dot_product_attention, multi_head_attention_forward)
}
