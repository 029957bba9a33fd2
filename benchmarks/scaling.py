"""How time and memory grow with the samples, and what saving and workers cost."""

import tempfile
import warnings
from dataclasses import replace
from unittest.mock import patch

from salcheck.engine.executors import local_workers
from timing import in_a_new_process, measured
from trials import Trial

RUN = Trial("digits", {"explainers": ["gradcam", "gradient"], "repeats": 3}, count=500)
MEASURES = ["faithfulness", "deletion", "subset_correlation", "instability", "mask_auc", "gini"]
MEASURED = Trial(
    "digits", {"explainers": ["gradient"], "randomizations": [], "measures": MEASURES}, count=100
)
# More samples decide sooner, so a complete ranking with fixed repeats keeps the work the same.
RANKED = {"explainers": ["gradient", "input_x_gradient", "integrated_gradients"], "repeats": 3}
RANK = Trial("table-200", RANKED | {"complete": True}, "rank", 500)
MOST_TIMES_AS_LONG = 11


def scaling():
    print(
        "| work | samples | seconds | times as long | peak GB | tables, GB |\n" + "|---" * 6 + "|"
    )
    for name, trial in {"run": RUN, "measures": MEASURED, "rank": RANK}.items():
        counts = trial.count, 10 * trial.count
        found = [in_a_new_process(_alone, replace(trial, count=count)) for count in counts]
        seconds, peaks, tables = (f"{a:.2f}, {b:.2f}" for a, b in zip(*found, strict=True))
        ratio = found[1][0] / found[0][0]
        verdict = f"{ratio:.1f}" + f" (over {MOST_TIMES_AS_LONG})" * (ratio > MOST_TIMES_AS_LONG)
        cells = name, f"{counts[0]}, {counts[1]}", seconds, verdict, peaks, tables
        print("|", " | ".join(cells), "|", flush=True)


def _alone(trial):
    warnings.simplefilter("ignore")
    replace(trial, count=32).in_python()
    taken = trial.in_python()
    tables = taken.result.pairs, taken.result.sample_measures
    size = sum(table.memory_usage(deep=True).sum() for table in tables)
    return taken.seconds, taken.gigabytes, size / 1e9


def saving():
    """The time spent in saving is taken directly, since it is less than runs vary."""
    from salcheck.engine.store import FolderStore
    from salcheck.results import folder

    def timed(owner, name, spent):
        original = getattr(owner, name)

        def wrapper(*arguments):
            with measured() as taken:
                original(*arguments)
            spent.append(taken.seconds)

        return patch.object(owner, name, wrapper)

    parts, end = [], []
    with tempfile.TemporaryDirectory() as out:
        RUN.in_python(out=f"{out}/warm-up")
        with timed(FolderStore, "flush", parts), timed(folder, "save", end):
            total = replace(RUN, count=5000).in_python(out=f"{out}/timed").seconds
    print(
        f"of {total:.1f} s: parts {sum(parts) / total:.1%},"
        f" final tables and report {sum(end) / total:.1%}"
    )


def workers():
    RUN.in_python()
    large = replace(RUN, count=5000)
    print(f"one process: {large.in_python().seconds:.1f} s")
    for count in (1, 2):
        with local_workers(count) as executor:
            seconds = large.in_python(executor=executor).seconds
        print(f"{count} workers, start-up included: {seconds:.1f} s")
