"""Finds a model's attention layers, and where the block around each hands on its tokens."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from torch.utils._pytree import tree_unflatten

from salcheck.errors import NotApplicable
from salcheck.model.flow import Flow, Operand, Step
from salcheck.model.places.grids import Grid
from salcheck.model.trace import Source

SDPA, MULTI_HEAD = "scaled_dot_product_attention", "multi_head_attention_forward"
_PRODUCTS = ("matmul", "__matmul__", "bmm", "baddbmm", "einsum")

Mark = tuple[str, int]
"""An operation's name, and which call of it that is since the latest attention layer."""


@dataclass(frozen=True)
class Block:
    """An attention layer, the operation that ends its block, and the grid of what that returns."""

    step: int
    attention: Mark
    end: Mark
    grid: Grid


@dataclass(frozen=True)
class Tokens:
    """Blocks that follow one another, and in which `count` tokens attend to each other.

    `weights` is how many attention weights a sample has in all of them.
    """

    blocks: tuple[Block, ...]
    count: int
    weights: int

    @property
    def grid(self) -> Grid:
        return self.blocks[-1].grid


def find_tokens(flow: Flow, grid_of: Callable[[Source], Grid]) -> Tokens:
    """Or `NotApplicable`, with the reason why attention cannot be laid over the input."""
    layers = [index for index in flow.path if _is_attention(flow, index)]
    if not layers:
        raise NotApplicable("the model has no attention layer.")
    shapes = [_shape_of_weights(flow, index) for index in layers]
    count, narrows = shapes[0][-1], _narrows(flow, layers[0])
    blocks, end = list[Block](), 0
    for index, shape, stop in zip(layers, shapes, [*layers[1:], len(flow.steps)], strict=True):
        grids: dict[int, Grid] = {}
        for step in (step for step in narrows if index < step < stop):
            with suppress(NotApplicable):
                grids[step] = grid_of((step, 0))
        where = _named(flow.steps[index])
        if not grids or not flow.feeds(end, index):
            raise NotApplicable(
                "the model's attention layers form no single chain over the input: data goes"
                f" around the block of {where}, or its tokens have no places in the input."
            )
        if not (ends := [step for step, grid in grids.items() if grid.tokens == shape[-1]]):
            raise NotApplicable(
                f"{where} attends within windows of {shape[-1]} of its"
                f" {next(iter(grids.values())).tokens} tokens, so no matrix relates them all."
            )
        end = ends[-1] if index != layers[-1] else _last_end(flow, index, ends, blocks)
        first = blocks[0].grid if blocks else grids[ends[0]]
        if not all(grids[step].is_like(first) for step in ends if step <= end):
            raise NotApplicable(f"the model merges, drops or moves tokens next to {where}.")
        since = blocks[-1].step if blocks else -1
        blocks.append(Block(index, _mark(flow, since, index), _mark(flow, index, end), grids[end]))
    return Tokens(tuple(blocks), count, sum(map(math.prod, shapes)) // flow.steps[0].shapes[0][0])


def _is_attention(flow: Flow, index: int) -> bool:
    """A fused kernel, or a softmax whose result is multiplied with other values of the input."""
    if flow.steps[index].name != "softmax":
        return flow.steps[index].name in (SDPA, MULTI_HEAD)
    while len(readers := flow.readers.get(index, [])) == 1:
        if len(flow.inflows(index := readers[0])) > 1:
            return flow.steps[index].name in _PRODUCTS
    return False


def _shape_of_weights(flow: Flow, index: int) -> tuple[int, ...]:
    step = flow.steps[index]
    args, kwargs = tree_unflatten(step.leaves, step.structure)
    if step.name == "softmax":
        shape, product = tuple(step.shapes[0]), step
        if kwargs.get("dim", args[-1]) not in (-1, len(shape) - 1):
            raise NotApplicable(f"the softmax of {_named(step)} is not over its last axis.")
        while product.name not in _PRODUCTS and product.operands and product.operands[0].source:
            product = flow.steps[product.operands[0].source[0]]
        both_vary = len(product.operands) > 1
    else:
        query, key = (*args, kwargs.get("query"))[0], kwargs.get("key", (*args, None, None)[1])
        both_vary = isinstance(query, Operand) and isinstance(key, Operand)
        if step.name == SDPA:
            shape = (*query.shape[:-1], key.shape[-2])
        else:
            shape = (*query.shape[1:-1], args[4], query.shape[0], key.shape[0])
    if not both_vary or len(shape) < 2 or shape[-2] != shape[-1]:
        raise NotApplicable(
            f"the queries and keys of {_named(step)} are not the same tokens of the input, as in"
            " cross-attention, attention pooling or attention to pooled keys."
        )
    return shape


def _narrows(flow: Flow, first: int) -> list[int]:
    """The steps through which everything passes that comes from the step `first`."""
    later = [index for index in flow.path if flow.feeds(first, index)]
    found, furthest = [], first
    for index in later:
        if furthest == index and len(flow.steps[index].shapes) == 1:
            found.append(index)
        furthest = max(furthest, *flow.readers.get(index, [index]))
    return found


def _last_end(flow: Flow, layer: int, ends: list[int], earlier: list[Block]) -> int:
    """The last block ends like the one before it, or else in a residual sum. The head follows."""
    alike = [end for end in ends if earlier and _mark(flow, layer, end) == earlier[-1].end]
    sums = [end for end in ends if len(flow.inflows(end)) > 1 and "add" in flow.steps[end].name]
    return (alike or sums or ends[:1])[-1]


def _mark(flow: Flow, since: int, index: int) -> Mark:
    name = flow.steps[index].name
    return name, sum(step.name == name for step in flow.steps[since + 1 : index + 1])


def _named(step: Step) -> str:
    return repr(step.caller) if step.caller else "its attention"
