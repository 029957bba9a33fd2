"""ROAD's fill (Rong et al. 2022): each value in a gap is a weighted mean of its neighbours."""

from torch import Tensor

TOLERANCE = 1e-6


def inpainted(inputs: Tensor, gaps: Tensor, valid: Tensor, axes: list[int]) -> Tensor:
    """Solves that linear system by conjugate gradients, for each sample and channel at once.

    Where no value is left, the gap gets the channel's mean.
    """
    gaps, valid = gaps.to(inputs), valid.to(inputs)
    weights = _with_neighbours(valid, axes)

    def excess(values: Tensor) -> Tensor:
        return (weights * values).sub_(_with_neighbours(values, axes)).mul_(gaps)

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(axes, keepdim=True)

    mean = dot(inputs, valid) / dot(valid, valid)
    values = (inputs - mean) * (valid - gaps)
    residual = -excess(values)
    direction, size = residual.clone(), dot(residual, residual)
    enough = TOLERANCE**2 * size
    for _ in range(int(dot(gaps, gaps).max())):
        if not (is_open := size > enough).any():
            break
        change = excess(direction)
        step = (size / dot(direction, change)).where(is_open, 0)
        values.addcmul_(step, direction)
        residual.addcmul_(step, change, value=-1)
        size, before = dot(residual, residual), size
        direction = residual.addcmul((size / before).where(is_open, 0), direction)
    return (values + mean).where(gaps > 0, inputs)


def _with_neighbours(values: Tensor, axes: list[int]) -> Tensor:
    """Weights 1, 2, 1 along each axis: a direct neighbour counts twice a diagonal one."""
    for axis in axes:
        length, total = values.shape[axis] - 1, 2 * values
        total.narrow(axis, 1, length).add_(values.narrow(axis, 0, length))
        total.narrow(axis, 0, length).add_(values.narrow(axis, 1, length))
        values = total
    return values
