"""The types of options that multiply the work, with limits that catch a slip of the finger."""

from typing import Annotated

from pydantic import Field

MOST_PASSES = 100_000
# Finding the points of a quadrature takes the square of their number in memory.
MOST_STEPS = 5_000

Draws = Annotated[int, Field(gt=0, le=MOST_PASSES)]
Steps = Annotated[int, Field(gt=0, le=MOST_STEPS)]
