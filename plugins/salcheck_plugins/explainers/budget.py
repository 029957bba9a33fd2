"""How many units and passes an explainer takes that removes random parts of the input."""

import math

from salcheck import Batch, OptionError
from salcheck_plugins.limits import MOST_PASSES
from salcheck_plugins.removal.units import Patch, Units, units_of

USUAL_SAMPLES = 1024
USUAL_PER_UNIT, LEAST_PER_UNIT = 10, 6


def coarse_units(batch: Batch, patch: Patch, segments: int | None = None) -> Units:
    """By default about 64 patches, since every unit costs passes."""
    return units_of(batch, patch, segments, per_side=8 if batch.valid.ndim < 4 else 4)


def samples_for(units: int, samples: int | None, enough: float = math.inf) -> int:
    """The passes for one input. `enough` of them are never too few."""
    least = min(LEAST_PER_UNIT * units, enough)
    if samples is None:
        samples = min(max(USUAL_SAMPLES, USUAL_PER_UNIT * units), MOST_PASSES)
    if samples < least:
        raise OptionError(
            "samples",
            f"{samples} are too few for an input of {units} units, which needs {least}."
            " Give more, or make fewer units with a larger `patch`.",
        )
    return samples
