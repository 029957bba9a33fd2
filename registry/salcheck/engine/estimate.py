"""How long a study will take, from a timed sample of its own work."""

import time

from salcheck.engine.job import Comparison, Unit
from salcheck.engine.schedule import all_tasks
from salcheck.engine.study import Study

SAMPLED_VARIANTS = 4
ENOUGH_SECONDS = 1.5


def estimate_seconds(study: Study) -> float:
    """Without retraining. Rows are added until the overhead of a call no longer dominates."""
    job, count, tasks = study.job, study.store.count, all_tasks(study.job, study.trials)
    first = [key for key, variant in job.variants.items() if variant.repeat == 0][1:]
    step = max(1, len(first) // SAMPLED_VARIANTS)
    sampled = first[step // 2 :: step] or ["trained"]
    baselines = [task for task in tasks if task.against not in job.variants]
    stages = [Comparison(subject, "trained", key) for key in sampled for subject in job.explainers]
    variants = len({variant.key for trial in study.trials for variant in trial.variants})
    variants += sum(trial.repeats for trial in study.trials if not trial.variants)
    size, most = 1, min(study.setup.chunk_rows, count)
    while True:
        rows, seconds = study.setup.rows(0, size), []
        for part in (baselines, stages):
            began = time.perf_counter()
            list(study.worker.run(Unit(rows, part)))
            seconds.append(time.perf_counter() - began)
        if size == most or sum(seconds) > ENOUGH_SECONDS:
            return (seconds[0] + seconds[1] * variants / len(sampled)) * count / size
        size = min(most, size * 4)
