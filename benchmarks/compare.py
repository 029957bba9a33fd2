"""salcheck against a careful loop and Quantus, in one process.

python benchmarks/compare.py [WORKLOAD ...] [--rounds N] [--no-quantus]
"""

import argparse
import statistics
import warnings
from dataclasses import replace

import numpy as np

import peers
import salcheck
from memory import measured
from workloads import METRICS, WORKLOADS

# The fast path moves single values by rounding, as ReLUs near zero flip.
TOLERANCE = 0.02


def with_salcheck(workload, **settings):
    return salcheck.run(
        workload.model,
        workload.inputs,
        workload.targets,
        explainers=workload.explainers,
        randomizations=[workload.randomization],
        metrics=METRICS,
        views=["magnitude"],
        repeats=workload.repeats,
        **{"progress": False} | settings,
    )


def best_rows(workload):
    """The peers' best batch size for Integrated Gradients, found by trying."""
    spec = next((s for s in workload.explainers if s["name"] == "integrated_gradients"), None)
    count, seconds = len(workload.inputs), {}
    for rows in [count * 2**power for power in range(6)] * 2 if spec else ():
        with measured() as taken:
            peers.Explainers(workload, rows)(
                spec, workload.model, workload.inputs, workload.targets
            )
        seconds[rows] = min(taken.seconds, seconds.get(rows, np.inf))
    return min(seconds, key=seconds.get, default=count)


def largest_gap(result, expected):
    cells = result.pairs.groupby(["explainer", "stage", "metric", "repeat"], observed=True)["value"]
    assert len(cells) == len(expected)
    ours, theirs = np.array([(values, expected[key]) for key, values in cells]).swapaxes(0, 1)
    np.testing.assert_allclose(ours, theirs, atol=TOLERANCE)
    return np.nanmax(np.abs(ours - theirs))


def quantus_seconds(workload, rows):
    """Scaled to the workload's number of models."""
    import quantus  # noqa: F401 - its import is not timed

    with measured() as taken:
        models = peers.quantus_mprt(workload, rows)
    return taken.seconds / models * (len(workload.stages) * workload.repeats + 1)


def compare(name, rounds, with_quantus):
    workload = WORKLOADS[name]()
    rows = best_rows(workload)
    warm_up = replace(workload, repeats=1, stages=dict([*workload.stages.items()][:1]))
    peers.careful_loop(warm_up, rows)
    with_salcheck(warm_up, layers=[next(iter(workload.stages.values()))[0]])
    ours, loops, theirs = [], [], []
    for _ in range(rounds * (5 if name == "lab" else 1)):
        with measured() as taken:
            result = with_salcheck(workload)
        ours.append(taken)
        with measured() as taken:
            expected = peers.careful_loop(workload, rows)
        loops.append(taken)
        if with_quantus and (name == "lab" or not theirs):
            theirs.append(quantus_seconds(workload, rows))
    own, loop = (statistics.median(t.seconds for t in times) for times in (ours, loops))
    line = f"| {name} | {own:.3f} | {loop:.3f} | {loop / own:.1f}x "
    if with_quantus:
        scaled = statistics.median(theirs)
        line += f"| {scaled:.2f} | {scaled / own:.1f}x "
    else:
        line += "| - | - "
    peak = max(taken.gigabytes for taken in ours)
    print(f"{line}| {largest_gap(result, expected):.0e} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3, help="the median of these is shown")
    parser.add_argument("--no-quantus", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print(
        "| workload | salcheck, s | loop, s | ratio | Quantus, s | ratio | largest gap | peak GB |"
    )
    print("|---" * 8 + "|")
    for name in arguments.workloads:
        compare(name, arguments.rounds, not arguments.no_quantus)
