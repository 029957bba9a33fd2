"""How inputs enter a model. Token ids enter an embedding, whose output is what is explained."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from salcheck.data.samples import Samples
from salcheck.data.text import REAL, TOKENS, WORDS
from salcheck.model.intercept import RECURRENT, Intercept


@dataclass(frozen=True)
class Entry:
    """`argument` is the keyword of `forward` that takes the inputs, if it is not the first.

    Ids enter the module `embedding`, `transposed` or not. `padding` is the id by which the model
    knows padding, and `specials` has the ids of tokens by name. A language model is read at the
    `last_token`, and its `output_layer` is run on that one alone. The extra inputs `on_cpu` stay
    there. A `halved` model runs under autocast to bfloat16. The embedding may also look up other
    things, as GPT-2's does token types: `earlier_lookups` of them come before the ids.
    """

    argument: str | None = None
    embedding: str | None = None
    transposed: bool = False
    padding: int | None = None
    specials: Mapping[str, int] = field(default_factory=dict)
    last_token: bool = False
    output_layer: str | None = None
    on_cpu: tuple[str, ...] = ()
    halved: bool = False
    earlier_lookups: int = 0

    def call(
        self,
        model: nn.Module,
        inputs: Tensor,
        extras: Mapping[str, Tensor],
        forward: Callable[..., Any] | None = None,
    ) -> Any:
        """For text, `inputs` are ids or, with the ids among the extras, their embeddings."""
        function = model if forward is None else forward
        if self.embedding is None:
            return self._plainly(function, inputs, extras)
        given = dict(extras)
        ids, real, words = (given.pop(key, None) for key in (TOKENS, REAL, WORDS))
        with ExitStack() as hooks:
            if ids is None:
                ids = inputs
            else:
                table, replaced = model.get_submodule(self.embedding), self._replacer(inputs, words)
                hooks.enter_context(table.register_forward_hook(replaced, prepend=True))
            if real is not None and self.padding is not None and "attention_mask" in given:
                ids = ids.where(real, self.padding)
            if not self.last_token:
                return self._plainly(function, ids, given)
            pick = _last_of(self.real(ids, real))
            if self.output_layer is not None:
                layer = model.get_submodule(self.output_layer)
                hooks.enter_context(
                    layer.register_forward_pre_hook(lambda _, a: pick(a[0])[:, None])
                )
            return tree_map_only(Tensor, pick, self._plainly(function, ids, given))

    def real(self, ids: Tensor, known: Tensor | None) -> Tensor:
        """Which tokens are no padding."""
        if known is not None:
            return known
        return ids != self.padding if self.padding is not None else torch.ones_like(ids).bool()

    def lookup(self, model: nn.Module, ids: Tensor) -> Tensor:
        with torch.no_grad():
            found: Tensor = model.get_submodule(str(self.embedding))(ids)
        return found.float() if self.halved else found

    @contextmanager
    def precision(self, device: torch.device) -> Iterator[None]:
        """For whatever runs the model's modules."""
        with ExitStack() as modes:
            if self.halved:
                modes.enter_context(
                    torch.autocast(device.type, torch.bfloat16, cache_enabled=False)
                )
                modes.enter_context(Intercept(_in_float32, RECURRENT))
            yield

    def embedded(self, model: nn.Module, samples: Samples) -> Samples:
        """Samples of ids, with their embeddings as inputs. Others stay as they are."""
        if self.embedding is None:
            return samples
        extras = samples.extras | {TOKENS: samples.inputs}
        return replace(samples, inputs=self.lookup(model, samples.inputs), extras=extras)

    def _plainly(self, function: Any, inputs: Tensor, extras: Mapping[str, Tensor]) -> Any:
        extras = {name: t.cpu() if name in self.on_cpu else t for name, t in extras.items()}
        with self.precision(inputs.device):
            if self.argument is None:
                return function(inputs, **extras)
            return function(**{self.argument: inputs}, **extras)

    def _replacer(self, point: Tensor, words: Tensor | None) -> Callable[..., Tensor]:
        """No plugin can move padding or a special token. The table stays in the traced flow."""
        lookups = count()

        def replaced(module: nn.Module, args: Any, own: Tensor) -> Tensor:
            if next(lookups) != self.earlier_lookups:
                return own
            own = own.transpose(0, 1) if self.transposed else own
            mixed = point + 0 * own if words is None else point.where(words[..., None] >= 0, own)
            return mixed.transpose(0, 1) if self.transposed else mixed

        return replaced


def widened(values: Tensor) -> Tensor:
    """After autocast."""
    return values.float() if values.is_floating_point() and values.element_size() < 4 else values


def _in_float32(layer: Callable[..., Any], inputs: Tensor, *rest: Any) -> Any:
    """Many CPUs have no recurrent kernel for bfloat16, and its rounding would add up over time."""
    given = tree_map_only(Tensor, widened, (inputs, *rest))
    with torch.autocast(inputs.device.type, enabled=False):
        return layer(*given)


def _last_of(real: Tensor) -> Callable[[Tensor], Tensor]:
    """Takes the last real token out of values `[N, tokens, ...]`, and leaves other values be."""
    last = (real * torch.arange(real.shape[1], device=real.device)).argmax(1)

    def pick(values: Tensor) -> Tensor:
        if values.ndim < 3 or values.shape[:2] not in (real.shape, (len(real), 1)):
            return values
        return values[torch.arange(len(last)), last] if values.shape[1] > 1 else values[:, 0]

    return pick
