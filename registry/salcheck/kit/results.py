"""The checks of plugins that give a result for each sample: all but randomizations and suites."""

from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor

from salcheck.errors import NotApplicable
from salcheck.kit.calls import Calls, sent
from salcheck.kit.cases import MAGNITUDES, SAMPLES, Case
from salcheck.kit.faults import Fault
from salcheck.registry.plugin import Plugin

EVERYONE = list(range(SAMPLES))
# Shares of a result's size. Another batch means other kernels, which round differently.
SAME_CALL, OTHER_BATCH = 1e-6, 1e-3


def check_results(plugin: Plugin, case: Case, notes: set[str]) -> Iterator[Fault]:
    calls = Calls(plugin, case)
    try:
        result = calls.on(EVERYONE)
        yield from _values(plugin, result)
        if _differ(result, calls.on(EVERYONE), SAME_CALL):
            yield Fault("seed", "two calls with the same seed gave different results")
        elif calls.drew_from_globals or _differ(result, calls.on(EVERYONE, seed=1), SAME_CALL):
            notes.add("It draws from the global generators, so batch and position are not checked.")
        else:
            yield from _independence(calls, result)
        if plugin.kind == "metric":
            yield from _ranking(calls)
        Calls(sent(plugin, plugin), case).on(EVERYONE)
    except Fault as fault:
        yield fault
    yield from calls.side_effects


def _values(plugin: Plugin, result: Tensor) -> Iterator[Fault]:
    # A metric or measure may be undefined on signed maps, as a divergence is.
    defined = result[MAGNITUDES] if result.ndim == 1 else result
    if bad := int((~defined.isfinite()).sum()):
        yield Fault("finite", f"{bad} of {defined.numel()} values are NaN or infinite")
    if not plugin.traits.signed and (result < 0).any():
        yield Fault("signed", f"it is declared never negative, but returned {result.min():.3g}")


def _independence(calls: Calls, result: Tensor) -> Iterator[Fault]:
    rotated = [*EVERYONE[1:], 0]
    if _differ(result[rotated], calls.on(rotated), OTHER_BATCH):
        yield Fault("position", "a sample's result changes with its place in the batch")
        return
    with suppress(NotApplicable):
        for samples in ([0], EVERYONE[-2:]):
            try:
                apart = calls.on(samples)
            except Fault as fault:
                raise Fault("batch", f"in a batch of {len(samples)}: {fault}") from fault
            if _differ(result[samples], apart, OTHER_BATCH):
                yield Fault("batch", "a sample's result changes with the others in its batch")


def _ranking(calls: Calls) -> Iterator[Fault]:
    maps, unrelated = calls.case.maps, calls.case.other_maps
    others = unrelated, maps + unrelated, 2 * maps, maps / 2
    itself = calls.compare(maps, maps)
    values = torch.stack([calls.compare(maps, other) for other in others])
    margin = OTHER_BATCH * values.nan_to_num(0, 0, 0).abs().amax(0)
    higher, lower = (values > itself + margin).any(), (values < itself - margin).any()
    distance = calls.plugin.traits.distance
    closer, farther = (lower, higher) if distance else (higher, lower)
    if itself[MAGNITUDES].isnan().any():
        yield Fault("finite", "a map compared with itself gives NaN")
    elif closer and not farther:
        scores = "higher" if distance else "lower"
        declared = "declared" if distance else "not declared"
        yield Fault("distance", f"like maps score {scores}, but it is {declared} a distance")
    elif closer:
        yield Fault("closest", "it ranks another map closer to a map than the map itself")
    elif not farther and values.isfinite().any():
        yield Fault("closest", "it scores unrelated maps as it scores a map against itself")


def _differ(a: Tensor, b: Tensor, tolerance: float) -> bool:
    if a.shape != b.shape or not torch.equal(a.isfinite(), b.isfinite()):
        return True
    a, b = (values.nan_to_num(0, 0, 0).reshape(len(values), -1) for values in (a, b))
    # A score near zero is a difference of larger numbers, and carries their rounding.
    size = a.abs().amax(1, keepdim=True) if a.shape[1] > 1 else a.abs().max()
    return bool(((a - b).abs() > tolerance * size).any())
