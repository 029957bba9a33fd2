"""One run or ranking on a shape, in Python or through the command."""

import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import tomlkit

import salcheck
import shapes
from timing import measured

COMMAND = Path(sys.executable).with_name("salcheck")
EPOCHS = 2


@dataclass
class Trial:
    """`count` replaces the shape's number of samples."""

    shape: str
    settings: dict
    verb: str = "run"
    count: int = 0
    retrains: bool = False

    def in_python(self, **more):
        """The time and memory taken, with the `result`."""
        shape, model = shapes.SHAPES[self.shape], shapes.model(self.shape)
        arguments = shapes.data(self.shape, self.count) | {"task": shape.task} | self.settings
        if shape.is_text:
            arguments["tokenizer"] = shapes.tokenizer()
        if self.retrains:
            arguments["training"] = salcheck.Training(**shapes.training(self.shape), epochs=EPOCHS)
        with measured() as taken:
            taken.result = getattr(salcheck, self.verb)(model, progress=False, **arguments, **more)
        assert taken.result.ok, taken.result.problems.to_dict("records")
        return taken

    def as_command(self):
        """Seconds in a new process, with start-up, saving and the report."""

        def factory(name, **arguments):
            arguments["name"] = self.shape
            return {"factory": f"{shapes.__file__}:{name}", "arguments": arguments}

        shape = shapes.SHAPES[self.shape]
        suite = {"task": shape.task, **self.settings}
        suite |= {"model": factory("model"), "data": factory("data", count=self.count)}
        if shape.is_text:
            suite["model"]["tokenizer"] = f"{shapes.__file__}:tokenizer"
        if self.retrains:
            suite["training"] = factory("training") | {"epochs": EPOCHS}
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "suite.toml").write_text(tomlkit.dumps(suite))
            return command_seconds(self.verb, "suite.toml", cwd=folder)


def command_seconds(*arguments, cwd=None):
    with measured() as taken:
        done = subprocess.run([COMMAND, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return taken.seconds
