"""The fine-tuned copies that a ranking's shortcut test explains."""

from contextlib import suppress
from dataclasses import dataclass, field

from salcheck.engine.setup import Setup
from salcheck.errors import NotApplicable
from salcheck.model.variants import Variant
from salcheck.training.shortcut import Planter
from salcheck.training.workshop import Facts, Workshop

REPEATS, SPARE_TRIES = 3, 1


@dataclass(frozen=True)
class Shortcuts:
    """Two copies for each repeat, or else the reason why the test has no result."""

    pairs: list[tuple[Variant, Variant]] = field(default_factory=list)
    facts: list[Facts] = field(default_factory=list)
    failure: str = ""

    @classmethod
    def plant(cls, setup: Setup, workshop: Workshop) -> Shortcuts:
        rows, seed = len(setup.indices), setup.experiment.settings.seed
        planter = Planter(workshop, setup.at_rows, rows, setup.chunk_rows, seed)
        with suppress(NotApplicable):  # It comes again below, for the repeat that it is about.
            planter.begin(range(REPEATS))
        found, failures = cls(), 0
        while len(found.pairs) < REPEATS:
            try:
                first, second, facts = planter.plant(len(found.pairs) + failures)
            except NotApplicable as reason:
                if (failures := failures + 1) > SPARE_TRIES:
                    return cls(failure=str(reason))
            else:
                found.pairs.append((first, second))
                found.facts.append(facts)
        return found

    @property
    def variants(self) -> dict[str, Variant]:
        return {variant.key: variant for pair in self.pairs for variant in pair}
