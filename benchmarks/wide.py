"""Times plugins, tasks and rankings on small and large inputs, in Python and through the command.

A cell has the seconds of a whole run, and in brackets those of the plain passes that it needs.
A dash is a plugin that does not apply. The command's time includes start-up, saving and the report.
"""

import argparse
import sys
import warnings
from dataclasses import replace
from traceback import print_exc

import ranking
import scaling
from passes import passes_of, plain_seconds
from salcheck.registry.catalogue import catalogue
from shapes import SHAPES
from trials import Trial, command_seconds

KINDS = {f"{kind}s": kind for kind in ("explainer", "measure", "task", "metric", "randomization")}
BY_DEFAULT = ["start", "explainers", "measures", "tasks", "rank", "scaling"]
OTHER_PARTS = {"scaling": scaling.scaling, "saving": scaling.saving, "workers": scaling.workers}
OTHER_PARTS["rank-defaults"] = ranking.defaults
ON_REQUEST = ["metrics", "randomizations", "rank-defaults", "saving", "workers"]
# These spend their time in the gradient's passes, and run only when they are named.
LEFT_OUT = {"deeplift", "expected_gradients", "integrated_gradients", "occlusion", "smoothgrad"}
LEFT_OUT |= {"vargrad", "captum", "guided_backprop", "guided_gradcam", "input_x_gradient"}
USUAL = ["digits", "text-24", "vit", "table-5000", "text-512", "segments-512", "video"]
OF_TASKS = {
    "segmentation": ["segments-32", "segments-512"],
    "detection": ["boxes-64", "boxes-512"],
    "generation": ["prompts-24", "prompts-512"],
}
OPTIONS = {"captum": {"method": "Saliency"}, "pytorch_grad_cam": {"method": "GradCAM"}}
# By default these three take thousands of passes for a map. They get fewer, on larger units.
SAMPLING, SAMPLES = ("rise", "lime", "kernel_shap"), 128
FEW = ["gradient", "input_x_gradient", "gradcam"]
FEWEST_TO_RANK = 6
# On text-512 and segments-512 a ranking takes minutes, so they must be named.
TO_RANK = ["digits", "text-24", "table-5000", "video"]


class Table:
    """Prints a row for each plugin, and remembers the gaps to the plain passes and the failures."""

    def __init__(self, commands):
        self.commands, self.gaps, self.failed = commands, [], []

    def head(self, title, columns):
        print(f"\n| {title} |", " | ".join(columns), "| command |")
        print("|---" * (len(columns) + 2) + "|")

    def row(self, name, trials, passes=lambda trial, result: None, by_command=True):
        """A trial is None where the row has nothing to run."""
        cells, commands = [], []
        for trial in trials:
            cells.append(self._tried(self._cell, name, trial, passes) if trial else "")
            is_first = by_command and not commands
            is_wanted = self.commands == "all" or (self.commands == "first" and is_first)
            if is_wanted and cells[-1] not in ("", "-", "failed"):
                commands.append(self._tried(self._command, name, trial))
        print(f"| {name} |", " | ".join(cells), "|", ", ".join(commands), "|", flush=True)

    def _cell(self, name, trial, passes):
        taken = trial.in_python()
        if name in set(taken.result.problems["plugin"]):
            return "-"
        if not (needed := passes(trial, taken.result)):
            return f"{taken.seconds:.2f}"
        plain = plain_seconds(trial.shape, *needed)
        self.gaps.append((taken.seconds - plain, taken.seconds / plain, name, trial.shape))
        return f"{taken.seconds:.2f} ({plain:.3f})"

    def _command(self, name, trial):
        return f"{trial.as_command():.1f} on {trial.shape}"

    def _tried(self, function, name, trial, *more):
        try:
            return function(name, trial, *more)
        except Exception:
            print_exc()
            self.failed.append(f"{name} on {trial.shape}")
            return "failed"

    def end(self):
        print("\nThe largest gaps to the plain passes:" * bool(self.gaps))
        for gap, ratio, name, shape in sorted(self.gaps, reverse=True)[:10]:
            print(f"- {name} on {shape}: {gap:.1f} s more, {ratio:.1f} times as long")
        return f"Failed: {', '.join(self.failed)}" if self.failed else 0


def spec_of(name, shape):
    if name not in SAMPLING:
        return {"name": name, **OPTIONS.get(name, {})}
    size = SHAPES[shape].size
    sides = [size] if SHAPES[shape].is_text else size[1:] or size
    pieces = int(16 ** (1 / len(sides)))
    return {"name": name, "samples": SAMPLES, "patch": [-(-side // pieces) for side in sides]}


def trial_of(kind, name, shape):
    """Explainers and measures get the trained model's maps alone, and the rest one cascade."""
    settings = {"explainers": ["gradient"], "controls": [], "repeats": 1}
    if kind in ("explainer", "measure"):
        settings |= {"randomizations": [], "metrics": [], "measures": ["entropy"]}
    settings |= {"task": name} if kind == "task" else {f"{kind}s": [spec_of(name, shape)]}
    return Trial(shape, settings, retrains=name in ("labels", "reseeded"))


def plugins(table, kind, names, shapes):
    def passes(trial, result):
        if kind in ("explainer", "measure"):
            return passes_of(trial.settings[f"{kind}s"][0], trial.shape)
        return None if trial.retrains else (0, 1 + len(result.run["stages"]))

    def fitting(name):
        if kind == "task":
            return OF_TASKS.get(name, ["digits", "table-5000", "video"])
        return shapes or USUAL

    used = dict.fromkeys(shape for name in names for shape in fitting(name))
    columns = [shape for shape in used if not shapes or shape in shapes]
    for shape in columns:  # Imports and first calls are not timed.
        replace(trial_of("explainer", "gradient", shape), count=2).in_python()
    table.head(kind, columns)
    for name in names:
        if name in ("shap_gradient", "integrated_gradients", "zennit", *OPTIONS):
            replace(trial_of(kind, name, "digits"), count=2).in_python()
        trials = [shape in fitting(name) and trial_of(kind, name, shape) for shape in columns]
        table.row(name, trials, passes)


def rank(table, shapes):
    table.head(f"rank of {', '.join(FEW)}", ["Python"])
    for shape in shapes or TO_RANK:
        count = max(SHAPES[shape].count, FEWEST_TO_RANK)
        trial = Trial(shape, {"explainers": FEW}, "rank", count)
        table.row(f"{shape}, {count} samples", [trial], by_command=shape in (shapes or TO_RANK)[:1])


def start():
    seconds = min(command_seconds("--help") for _ in range(5))
    print(f"`salcheck --help`: {seconds:.2f} s" + " (over half a second)" * (seconds > 0.5))


def main(names, shapes, commands):
    table = Table(commands)
    if "start" in names:
        start()
    for part, kind in KINDS.items():
        chosen = [
            name
            for name in names_of(kind)
            if name in names or (part in names and name not in LEFT_OUT)
        ]
        if chosen:
            plugins(table, kind, chosen, shapes)
    if "rank" in names:
        rank(table, shapes)
    for name, part in OTHER_PARTS.items():
        if name in names:
            print()
            part()
    return table.end()


def names_of(kind):
    return [entry["name"] for entry in catalogue(kind)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    parts = f"{', '.join(BY_DEFAULT)}. Only when named: {', '.join(ON_REQUEST)}"
    add(
        "names", nargs="*", default=BY_DEFAULT, metavar="NAME", help=f"a plugin, or one of: {parts}"
    )
    add("--shapes", nargs="+", choices=SHAPES, metavar="SHAPE", help=", ".join(SHAPES))
    add(
        "--commands",
        choices=["first", "all", "none"],
        default="first",
        help="which shapes of a row",
    )
    arguments = parser.parse_args()
    known = {*BY_DEFAULT, *ON_REQUEST}.union(*map(names_of, KINDS.values()))
    if unknown := set(arguments.names) - known:
        parser.error(f"{min(unknown)!r} is neither a plugin nor one of: {parts}.")
    warnings.simplefilter("ignore")
    sys.exit(main(**vars(arguments)))
