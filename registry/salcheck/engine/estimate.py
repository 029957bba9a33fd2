"""How long a study will take, from a timed sample of its own work."""

import time

from salcheck.engine.job import Unit
from salcheck.engine.schedule import all_comparisons
from salcheck.engine.study import Study
from salcheck.values import (
    TRAINED,
    Comparison,
)

SAMPLED_VARIANTS = 4
ENOUGH_SECONDS = 1.5


def estimate_seconds(study: Study) -> float:
    """Without retraining. Samples are added until the overhead of a call no longer dominates."""
    job, count, comparisons = study.job, study.store.count, all_comparisons(study.job, study.stages)
    first = [key for key, variant in job.variants.items() if variant.repeat == 0][1:]
    step = max(1, len(first) // SAMPLED_VARIANTS)
    sampled = first[step // 2 :: step] or [TRAINED]
    baselines = [comparison for comparison in comparisons if comparison.against not in job.variants]
    varied = [Comparison(subject, TRAINED, key) for key in sampled for subject in job.explainers]
    variants = len({each.against for each in comparisons} & job.variants.keys())
    variants += sum(stage.repeats for stage in study.stages if not stage.variants)
    size, most = 1, min(study.setup.chunk_rows, count)
    while True:
        rows, seconds = study.setup.samples(0, size), []
        for part in (baselines, varied):
            began = time.perf_counter()
            list(study.worker.run(Unit(rows, part)))
            seconds.append(time.perf_counter() - began)
        if size == most or sum(seconds) > ENOUGH_SECONDS:
            return (seconds[0] + seconds[1] * variants / len(sampled)) * count / size
        size = min(most, size * 4)
