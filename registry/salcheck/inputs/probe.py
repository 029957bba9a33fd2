"""What a model accepts, found by trying it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from salcheck.state import state_kept

# Not 1 or 3: a convolution reads a batch without a channel axis as one sample's channels.
_BATCH = 2


@dataclass
class BlankRuns:
    """Runs a model on blank inputs. Without a model, nothing is accepted.

    With `tokens`, the ids of one sample, it is run on those instead.
    """

    model: nn.Module | None
    extra_inputs: Mapping[str, Tensor]
    explained: str | None = None
    tokens: Tensor | None = None
    _outputs: dict[tuple[int, ...], object] = field(default_factory=dict)

    def accepts(self, shape: tuple[int, ...]) -> bool:
        """Whether the model runs on samples of this shape."""
        return self._output(shape) is not None

    def output_count(self, shape: tuple[int, ...]) -> int | None:
        """How many numbers the model gives a sample, if they are one row of a tensor."""
        logits = self._output(shape)
        if not isinstance(logits, Tensor) or logits.ndim > 2:
            return None
        return logits[0].numel()

    def _output(self, shape: tuple[int, ...]) -> object:
        if self.model is not None and shape not in self._outputs:
            self._outputs[shape] = self._run(self.model, shape)
        return self._outputs.get(shape)

    def _run(self, model: nn.Module, shape: tuple[int, ...]) -> object:
        like = next(model.parameters(), torch.zeros(()))
        extra = {key: rows[[0] * _BATCH].to(like.device) for key, rows in self.extra_inputs.items()}
        modes = {module: module.training for module in model.modules()}
        try:
            with torch.no_grad(), state_kept(model.eval()):
                blank = like.new_zeros(_BATCH, *shape)
                if self.tokens is not None:
                    blank = self.tokens[[0] * _BATCH].to(like.device)
                if self.explained:
                    output = model(**{self.explained: blank}, **extra)
                else:
                    output = model(blank, **extra)
        except Exception, SystemExit:
            return None
        finally:
            for module, training in modes.items():
                module.training = training
        output = output.get("logits", output) if isinstance(output, Mapping) else output
        output = getattr(output, "logits", output)
        return None if isinstance(output, Tensor) and output.shape[:1] != (_BATCH,) else output
