from torch import Tensor

from salcheck import NotApplicable, metric
from salcheck_plugins.metrics.ordering import ordering

WINDOW = 7
C1, C2 = 0.01**2, 0.03**2


@metric(neighbours=True)
class SSIM:
    """Structural similarity of maps clipped to their 1st and 99th percentiles."""

    def prepare(self, maps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sides = [size for size in maps.shape[1:] if size > 1]
        if min(sides, default=1) < WINDOW:
            raise NotApplicable(
                f"its window needs maps of {WINDOW} or more each way, not {tuple(maps.shape[1:])}."
            )
        x = normalized(maps).contiguous().view(len(maps), *sides)
        mean = _window_means(x)
        return x, mean, _window_means(x * x).addcmul_(mean, mean, value=-1)

    def compare(self, a: tuple[Tensor, ...], b: tuple[Tensor, ...]) -> Tensor:
        (x, mean_x, variance_x), (y, mean_y, variance_y) = a, b
        cells = WINDOW ** (x.ndim - 1)
        c2 = C2 * (cells - 1) / cells  # As if the variances were those of a sample.
        product = mean_x * mean_y
        structure = _window_means(x * y).sub_(product).add_(c2 / 2)
        structure /= (variance_x + variance_y).add_(c2)
        structure *= product.add_(C1 / 2)
        structure /= mean_x.square().addcmul_(mean_y, mean_y).add_(C1)
        fitting = [len(x), *(size - WINDOW + 1 for size in x.shape[1:])]
        inside = structure.as_strided(fitting, (structure.stride(0), *x.stride()[1:]))
        return 4 * inside.flatten(1).mean(1)


def normalized(maps: Tensor) -> Tensor:
    """Scaled to [0, 1] between the percentiles, or between the extremes if those are equal."""
    order = ordering(maps)
    low, high = order.percentile(0.01), order.percentile(0.99)
    low, high = (
        low.where(low < high, order.values[:, :1]),
        high.where(low < high, order.values[:, -1:]),
    )
    return (order.flat - low).div_(high - low).clamp_(0, 1).view(maps.shape)


def _window_means(maps: Tensor) -> Tensor:
    """For each position of the flattened maps, the mean of the window that begins there.

    Windows that wrap around an edge are computed too: long rows are faster than exact ones.
    """
    values = maps.flatten(1)
    for step in maps.stride()[1:]:
        size = values.shape[1] - 6 * step
        twos = values[:, : size + 4 * step] + values[:, step : size + 5 * step]
        sums = twos[:, :size] + twos[:, 2 * step : size + 2 * step]
        values = sums.add_(twos[:, 4 * step :]).add_(values[:, 6 * step :])
    return values.mul_(WINDOW ** (1 - maps.ndim))
