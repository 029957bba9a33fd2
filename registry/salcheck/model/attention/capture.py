"""One forward pass that keeps its attention weights, and what can be learned from its graph."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from salcheck.data.samples import Samples
from salcheck.errors import NotApplicable
from salcheck.model.attention.head import RecordedHead
from salcheck.model.attention.kernels import UNFUSED, tracked
from salcheck.model.head import Head
from salcheck.model.intercept import Intercept, operation_name
from salcheck.model.places.tokens import Tokens
from salcheck.model.probes.observation import blend


class Roles(NamedTuple):
    """For each token, its share in what the head reads, and whether it is no padding."""

    readout: Tensor
    real: Tensor


class Capture:
    def __init__(self, tokens: Tokens, head: Head, model: nn.Module, samples: Samples) -> None:
        self._tokens, self._rows, self._entry = tokens, len(samples), head.entry
        self._calls: Counter[str] = Counter()
        self._weights: list[Tensor] = []
        self._outputs: list[Tensor] = []
        self._recorded: RecordedHead | None = None
        # Torch's modules take their native fast paths only while nothing intercepts functions.
        with Intercept(self._call):
            output = head.output(model, samples)
            self._score = head.task.score(output, samples.targets)
            self.choices = head.task.choices(output, samples.targets)
        if self._recorded is None or len(self._outputs) != len(self._weights):
            raise NotApplicable("the model's attention layers differ from one pass to the next.")
        self._head: RecordedHead = self._recorded

    def weights(self) -> list[Tensor]:
        return [self._by_head(each.detach()) for each in self._weights]

    def gradients(self) -> list[Tensor]:
        return [self._by_head(each) for each in _gradients(self._score, self._weights)]

    def block_gradients(self, real: Tensor) -> list[Tensor]:
        """At each layer, that of the score which the head gives to its own block's mean token."""
        if len({output.shape[1] for output in self._outputs}) > 1:
            raise NotApplicable("the model's blocks differ in width, so its head cannot read all.")
        scores = (self._from(self._all_alike(out, real), self._score) for out in self._outputs)
        pairs = zip(scores, self._weights, strict=True)
        return [self._by_head(_gradients(score, [weights])[0]) for score, weights in pairs]

    def roles(self) -> Roles:
        read = self._shares(self._head.tokens)
        if not read.any():
            raise NotApplicable("the trained model's score has no gradient at any of its tokens.")
        # Padding is what neither the head nor, through any others, a token that it reads can see.
        sees = torch.stack([weights.amax(1) > 0 for weights in self.weights()]).any(0)
        real = read > 0
        while not (wider := real | (sees & real[..., None]).any(1)).equal(real):
            real = wider
        # A norm before a mean makes the tokens' gradients unequal, unless the tokens are equal.
        even = self._shares(self._all_alike(self._outputs[-1], real))
        return Roles(even.where(((even > 0) == (read > 0)).all(1, keepdim=True), read), real)

    def _from(self, tokens: Tensor, result: Tensor) -> Tensor:
        with self._entry.precision(tokens.device):
            return self._head(tokens, result)

    def _shares(self, tokens: Tensor) -> Tensor:
        """Each token's share in the gradient that the head gives them, whichever the target."""
        leaf = tokens.detach().requires_grad_()
        (gradient,) = _gradients(blend(self._from(leaf, self.choices)), [leaf])
        sizes = self._tokens.grid.unfold(gradient).flatten(2).abs().sum(1)
        return (sizes / sizes.sum(1, keepdim=True)).nan_to_num()

    def _all_alike(self, output: Tensor, real: Tensor) -> Tensor:
        """The mean of a block's real tokens in every place: however a head pools, it gets that."""
        mean = output.where(real[:, None], 0).sum(2) / real.sum(1, keepdim=True).clamp_min(1)
        tokens = self._head.tokens.new_zeros(self._head.tokens.shape)
        view = self._tokens.grid.unfold(tokens)
        view.copy_(mean.view(*mean.shape, *[1] * (view.ndim - 2)))
        return tokens

    def _by_head(self, values: Tensor) -> Tensor:
        return values.reshape(self._rows, -1, self._tokens.count, self._tokens.count)

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._recorded is not None:
            return self._recorded.record(function, *args, **kwargs)
        name, blocks, layers = operation_name(function), self._tokens.blocks, len(self._weights)
        self._calls[name] += 1
        mark = name, self._calls[name]
        if layers < len(blocks) and mark == blocks[layers].attention:
            if name in UNFUSED:
                result, weights = UNFUSED[name](*args, **kwargs)
            else:
                weights = tracked(function(*args, **kwargs))
                result = weights.view_as(weights)
            self._weights.append(weights)
            self._calls.clear()
            return result
        result = function(*args, **kwargs)
        if layers and mark == blocks[layers - 1].end:
            self._outputs.append(blocks[layers - 1].grid.unfold(result).flatten(2).clone())
            self._recorded = RecordedHead(result) if layers == len(blocks) else None
        return result


def _gradients(scores: Tensor, at: list[Tensor]) -> tuple[Tensor, ...]:
    if not scores.requires_grad:
        raise NotApplicable("no gradient leads from the score back to the model's tokens.")
    return torch.autograd.grad(scores.sum(), at, retain_graph=True, materialize_grads=True)
