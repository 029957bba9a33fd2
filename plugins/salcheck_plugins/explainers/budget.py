"""How many units and passes an explainer takes that removes random parts of the input."""

import math

from salcheck import Batch, NotApplicable, OptionError
from salcheck_plugins.removal.units import Patch, Units, units_of

USUAL_SAMPLES = 1024
USUAL_PER_UNIT, LEAST_PER_UNIT = 10, 6
# The draws take the square of this number in memory.
MOST_UNITS = 2048


def coarse_units(batch: Batch, patch: Patch, segments: int | None = None) -> Units:
    """By default about 64 patches, since every unit costs passes."""
    return units_of(batch, patch, segments, per_side=8 if batch.valid.ndim < 4 else 4)


def samples_for(units: int, samples: int | None, enough: float = math.inf) -> int:
    """The passes for one input. `enough` of them are never too few."""
    if units > MOST_UNITS:
        raise NotApplicable(
            f"an input has {units} units, and it takes at most {MOST_UNITS}. Use a larger `patch`."
        )
    samples = samples or max(USUAL_SAMPLES, USUAL_PER_UNIT * units)
    if samples < (least := min(LEAST_PER_UNIT * units, enough)):
        raise OptionError(
            "samples",
            f"{samples} are too few for an input of {units} units, which needs {least}."
            " Give more, or make fewer units with a larger `patch`.",
        )
    return samples
