"""Every plugin on other shapes of input, and how a run scales.

python benchmarks/wide.py [PART ...]

The parts: explainers, metrics, randomizations, measures, scaling, saving, workers.
"""

import json
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import torch

import salcheck
import shapes
from salcheck.engine.executors import local_workers
from salcheck.registry.catalogue import catalogue
from salcheck_suites.digits import DigitCNN
from timing import measured

OPTIONS = {"captum": {"method": "Saliency"}, "pytorch_grad_cam": {"method": "GradCAM"}}
RETRAINING = ("labels", "reseeded")
THROUGH_THE_COMMAND = ("digits", "signal")


def seconds(model, inputs, **settings):
    settings = {"explainers": ["gradient"], "repeats": 1, "progress": False} | settings
    with measured() as taken:
        result = salcheck.run(model, inputs, **settings)
    assert result.ok, result.problems
    return taken.seconds, result


def in_python(kind, spec, shape):
    settings = {f"{kind}s": [spec], "masks": shapes.data(shape)["masks"]}
    if spec["name"] in RETRAINING:
        settings["training"] = salcheck.Training(**shapes.training(shape), epochs=2)
    taken, result = seconds(shapes.model(shape), shapes.data(shape)["inputs"], **settings)
    return "-" if spec["name"] in set(result.problems["plugin"]) else f"{taken:.2f}"


def as_command(kind, spec, shape):
    """The same run in a new process, with start-up, saving and the report."""

    def table(key):
        source = json.dumps(f"{shapes.__file__}:{key}")
        return f'[{key}]\nfactory = {source}\narguments = {{ name = "{shape}" }}\n'

    inline = ", ".join(f'{key} = "{value}"' for key, value in spec.items())
    lists = {"explainers": '"gradient"', f"{kind}s": f"{{ {inline} }}"}
    suite = "repeats = 1\n" + "".join(f"{key} = [{value}]\n" for key, value in lists.items())
    suite += table("model") + table("data")
    if spec["name"] in RETRAINING:
        suite += table("training") + "epochs = 2\n"
    with tempfile.TemporaryDirectory() as folder, measured() as taken:
        Path(folder, "suite.toml").write_text(suite)
        command = [Path(sys.executable).with_name("salcheck"), "run", "suite.toml"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return f"{taken.seconds:.1f}"


def plugins(kind):
    """Seconds for a whole run of one repeat, in which one plugin takes the default's place."""
    for shape in shapes.INPUTS:
        in_python("randomization", {"name": "full"}, shape)
    for name in ("shap_gradient", "integrated_gradients"):  # Their imports are not timed.
        salcheck.explain(name, shapes.model("digits"), shapes.data("digits")["inputs"][:2])
    columns = [*shapes.INPUTS, *(f"{shape}, command" for shape in THROUGH_THE_COMMAND)]
    print("| plugin |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 1) + "|")
    for name in (entry["name"] for entry in catalogue(kind)):
        spec = {"name": name, **OPTIONS.get(name, {})}
        row = [in_python(kind, spec, shape) for shape in shapes.INPUTS]
        row += [as_command(kind, spec, shape) for shape in THROUGH_THE_COMMAND]
        print(f"| {name} |", " | ".join(row), "|", flush=True)


def digits_suite(count, **settings):
    torch.manual_seed(0)
    model, inputs = DigitCNN().eval(), torch.rand(count, 1, 28, 28)
    return seconds(model, inputs, explainers=["gradcam", "gradient"], repeats=3, **settings)[0]


def scaling():
    digits_suite(100)
    for count in (500, 5000):
        with measured() as taken:
            digits_suite(count)
        print(f"{count} images: {taken.seconds:.1f} s, peak {taken.gigabytes:.2f} GB")


def saving():
    """The time spent in saving is taken directly, since it is less than runs vary."""
    from salcheck.engine.store import FolderStore
    from salcheck.results import folder

    spent = {}

    def timed(owner, name):
        original = getattr(owner, name)

        def wrapper(*args):
            began = time.perf_counter()
            original(*args)
            spent[name] = spent.get(name, 0) + time.perf_counter() - began

        setattr(owner, name, wrapper)

    timed(FolderStore, "flush")
    timed(folder, "save")
    with tempfile.TemporaryDirectory() as out:
        digits_suite(100, out=f"{out}/warm-up")
        spent.clear()
        total = digits_suite(5000, out=f"{out}/timed")
    parts, end = spent["flush"] / total, spent["save"] / total
    print(f"of {total:.1f} s: parts {parts:.1%}, final tables and report {end:.1%}")


def workers():
    digits_suite(100)
    print(f"one process: {digits_suite(5000):.1f} s")
    for count in (1, 2):
        with local_workers(count) as executor:
            print(
                f"{count} workers, start-up included: {digits_suite(5000, executor=executor):.1f} s"
            )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parts = {
        f"{kind}s": partial(plugins, kind)
        for kind in ("explainer", "metric", "randomization", "measure")
    }
    parts |= {"scaling": scaling, "saving": saving, "workers": workers}
    for name in sys.argv[1:] or parts:
        parts[name]()
