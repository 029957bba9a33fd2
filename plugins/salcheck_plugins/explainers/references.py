"""The samples that an input is set against."""

from torch import Tensor

from salcheck import Batch, NotApplicable, OptionError


def background_for(batch: Batch, background: float | Tensor) -> Tensor:
    """Given samples, or that many drawn from the inputs."""
    shape = batch.inputs.shape[1:]
    if not isinstance(background, Tensor):
        if background < 1 or background % 1:
            raise OptionError("background", f"expected a count or samples, not {background}.")
        drawn = batch.background(int(background))
        if len(drawn) == 1 < background:
            raise NotApplicable("a single input cannot be its own background: give `background`.")
        return drawn
    if background.shape == shape or background.shape[1:] == (1, *shape):
        background = background.reshape(-1, *shape)
    if background.shape[1:] != shape or not len(background):
        raise OptionError(
            "background",
            f"its shape is {tuple(background.shape)}; expected (n, {', '.join(map(str, shape))}).",
        )
    return background.to(batch.inputs, copy=True)
