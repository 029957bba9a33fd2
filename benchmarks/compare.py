"""salcheck against a careful loop and Quantus, with its values checked against theirs.

Each workload has a process of its own, in which the two sides take turns.
"""

import argparse
import sys
import warnings
from functools import partial
from importlib.util import find_spec
from statistics import geometric_mean, median
from traceback import print_exc

import torch

import agreement
import peers
from timing import in_a_new_process, measured
from workloads import WORKLOADS

# How many times as fast as its peer salcheck must be, and should be.
FLOORS_AND_GOALS = {
    "lab": (5, 10),
    "card": (1.6, 3),
    "cam": (2.1, 4),
    "shared": (3.5, 5),
    "path": (1.5, 2.5),
    "vit": (2.5, 4),
    "text": (3, 6),
    "cams": (5, 8),
    "measures": (4, 6),
    "decided": (15, 30),
}
GOAL_OF_THE_MEAN = 5
FULL_REPEATS = 30
NEEDS = {"cams": "torchcam", "measures": "quantus"}
COLUMNS = [
    *("workload", "peer", "salcheck, s", "peer, s", "ratio", "floor", "goal"),
    *("largest gap", "peak GB", "Quantus, s", "its ratio"),
]


def race(rounds, *sides):
    """The sides take turns. Each gets its median time, its peak memory and its last answer."""
    runs = [[] for _ in sides]
    for _ in range(rounds):
        for side, own in zip(sides, runs, strict=True):
            with measured() as taken:
                taken.answer = side()
            own.append(taken)
    for own in runs:
        own[-1].seconds = median(taken.seconds for taken in own)
        # Later rounds would also count what the peer has left behind.
        own[-1].gigabytes = own[0].gigabytes
    return [own[-1] for own in runs]


def warm_up(workload, rows):
    """Imports and first calls are not timed."""
    stage, roots = next(iter(workload.stages.items()))
    brief = workload.but(repeats=1, stages={stage: roots})
    peers.careful_loop(brief, rows)
    brief.with_salcheck(layers=roots[:1])


def checked(workload, rows, answer):
    """The loop's values for salcheck's weights. On a GPU, that takes a run that is not timed."""
    if workload.device.type == "cpu":
        return answer
    return peers.careful_loop(workload, rows, draw_on=torch.device("cpu"))


def against_the_loop(name, workload, rounds, with_quantus):
    rows = peers.best_rows(workload)
    warm_up(workload, rows)
    loop, others = partial(peers.careful_loop, workload, rows), {}
    if name == "cams":
        others["loop, a pass for each CAM"] = partial(loop, apart=True)
    if not (is_cpu := workload.device.type == "cpu"):
        # SciPy's metrics stay on the CPU, and can outweigh the rest.
        others["loop without metrics"] = partial(peers.careful_loop, workload.but(metrics=()), rows)
    rounds *= 5 if name == "lab" else 1
    ours, theirs, *uncounted = race(rounds, workload.with_salcheck, loop, *others.values())
    gap, quantus = agreement.pairs_gap(ours.answer, checked(workload, rows, theirs.answer)), None
    if with_quantus and workload.tokenizer is None:
        quantus = quantus_seconds(workload, rows, rounds if name == "lab" else 1)
    ratio = show(name, "loop", ours, theirs, gap, quantus)
    for peer, each in zip(others, uncounted, strict=True):
        gap = agreement.pairs_gap(ours.answer, each.answer) if is_cpu else None
        show(f"({name}, not in the mean)", peer, ours, each, gap)
    return ratio


def quantus_seconds(workload, rows, rounds):
    """Its randomization test, scaled to the workload's number of models."""
    import quantus  # noqa: F401 - its import is not timed

    (taken,) = race(rounds, partial(peers.quantus_mprt, workload, rows))
    return taken.seconds / taken.answer * workload.models


def against_quantus(name, workload, rounds):
    from peer_measures import with_quantus

    brief = workload.but(inputs=workload.inputs[..., :64, :64], subsets=3, draws=1)
    brief.with_salcheck()
    with_quantus(brief)
    ours, theirs = race(rounds, workload.with_salcheck, partial(with_quantus, workload))
    return show(name, "Quantus", ours, theirs, agreement.measures_gap(ours.answer, theirs.answer))


def decided(workload, rounds, loop_repeats):
    """salcheck stops when its verdicts are decided. The loop runs once, since it is long."""
    rows, timed = len(workload.inputs), workload.but(repeats=loop_repeats)
    warm_up(workload, rows)
    (ours,) = race(rounds, partial(workload.with_salcheck, repeats="auto"))
    (theirs,) = race(1, partial(peers.careful_loop, timed, rows))
    theirs.seconds *= workload.but(repeats=FULL_REPEATS).models / timed.models
    peer = f"loop at {FULL_REPEATS} repeats"
    peer += f", scaled from {loop_repeats}" * (loop_repeats != FULL_REPEATS)
    expected = checked(timed, rows, theirs.answer)
    gap = agreement.pairs_gap(ours.answer, expected, only_shared=True)
    ratio = show("decided", peer, ours, theirs, gap)
    print(f"\n{agreement.compare_verdicts(ours.answer, expected, loop_repeats)}", flush=True)
    return ratio


def show(name, peer, ours, theirs, gap, quantus=None):
    """Prints a row, and returns its ratio."""
    ratio = theirs.seconds / ours.seconds
    floor, goal = FLOORS_AND_GOALS.get(name, ("", ""))
    times = f"{ours.seconds:.3f}", f"{theirs.seconds:.3f}"
    verdict = f"{ratio:.2f}x" + " (below the floor)" * (ratio < (floor or 0))
    beside = (f"{quantus:.2f}", f"{quantus / ours.seconds:.1f}x") if quantus else ()
    peak = f"{ours.gigabytes:.2f}" + f", GPU {ours.gpu_gigabytes:.2f}" * bool(ours.gpu_gigabytes)
    line(
        name, peer, *times, verdict, floor, goal, "" if gap is None else f"{gap:.0e}", peak, *beside
    )
    return ratio


def line(*cells):
    print("|", *(f"{cell} |" for cell in (*cells, *[""] * (len(COLUMNS) - len(cells)))), flush=True)


def ratio_of(name, rounds, no_quantus, device, untrained, loop_repeats):
    warnings.simplefilter("ignore")
    # True float32 on both sides. With TF32, a GPU rounds so much that values would not agree.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    workload = WORKLOADS["shared" if name == "decided" else name](untrained).on(device)
    if name == "decided":
        return decided(workload, rounds, loop_repeats)
    if name == "measures":
        return against_quantus(name, workload, rounds)
    return against_the_loop(name, workload, rounds, not no_quantus and find_spec("quantus"))


def main(names, **options):
    """Returns whether a workload failed. The others still run."""
    ratios, failed = [], []

    def run(name):
        if name in NEEDS and not find_spec(NEEDS[name]):
            return line(name, f"not run: it needs {NEEDS[name]}")
        try:
            ratios.append(in_a_new_process(ratio_of, name, **options))
        except Exception:
            print_exc()
            failed.append(name)
            line(name, "failed")

    weights = "untrained" if options["untrained"] else "pretrained"
    threads = torch.get_num_threads()
    print(f"torch {torch.__version__}, {options['device']}, {threads} threads, {weights}\n")
    line(*COLUMNS)
    line(*["---"] * len(COLUMNS))
    for name in (name for name in WORKLOADS if name in names):
        run(name)
    if len(ratios) > 1:
        goal = GOAL_OF_THE_MEAN if len(ratios) == len(WORKLOADS) else ""
        line(
            f"geometric mean of {len(ratios)}",
            *[""] * 3,
            f"{geometric_mean(ratios):.2f}x",
            "",
            goal,
        )
    if "decided" in names:
        run("decided")
    return bool(failed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add, known = parser.add_argument, list(FLOORS_AND_GOALS)
    add("names", nargs="*", default=known, metavar="WORKLOAD", help=", ".join(known))
    add("--rounds", type=int, default=3, help="the median of these is shown")
    add("--no-quantus", action="store_true", help="use Quantus only as the peer of `measures`")
    add("--device", default="cpu", help="for both sides")
    add("--untrained", action="store_true", help="seeded weights in place of downloaded ones")
    add("--loop-repeats", type=int, default=10, help="`decided` scales the loop's time from these")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"there is no workload {min(unknown)!r}. Choose from: {', '.join(known)}.")
    sys.exit(main(**vars(arguments)))
