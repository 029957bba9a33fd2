"""One watched call of an explainer, control, metric or measure on some of a case's samples."""

import pickle
import random
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from salcheck.engine.attributions import checked_attributions, numbers
from salcheck.engine.remote import pack
from salcheck.errors import NotApplicable, OptionError, describe
from salcheck.kit.cases import Case
from salcheck.kit.faults import Fault
from salcheck.kit.watch import Watch, Watched
from salcheck.registry.plugin import Plugin
from salcheck.seeding import seeded


class Calls:
    """A fault that leaves no result is raised; the others gather in `side_effects`."""

    def __init__(self, plugin: Plugin, case: Case) -> None:
        self.plugin, self.case = plugin, case
        self.side_effects: list[Fault] = []
        self.drew_from_globals = False

    def on(self, samples: list[int], seed: int = 0) -> Tensor:
        """The result for these samples, in this order. `seed` is for the global generators."""
        case, kind, function = self.case, self.plugin.kind, self.plugin.bound
        if kind == "metric":
            return self.compare(case.maps[samples], case.other_maps[samples], seed)
        batch, maps = case.batch(samples, with_model=kind != "control"), case.maps[samples]
        if kind == "measure":
            returned = self._watched(
                lambda watch: function(watch.note("the maps", maps), Watched(batch, watch)), seed
            )
            return _scores(returned, len(samples))
        with torch.enable_grad():
            returned = self._watched(lambda watch: function(Watched(batch, watch)), seed)
        return _attributions(returned, case.samples.inputs[samples], batch.channel_axis)

    def compare(self, a: Tensor, b: Tensor, seed: int = 0) -> Tensor:
        metric = self.plugin.bound

        def call(watch: Watch) -> Any:
            pair = [watch.note("the maps", maps.clone()) for maps in (a, b)]
            if not hasattr(metric, "prepare"):
                return metric(*pair)
            prepared = [metric.prepare(maps) for maps in pair]
            return metric.compare(*watch.note("what prepare returned", prepared))

        with torch.no_grad():
            return _scores(self._watched(call, seed), len(a))

    def _watched(self, call: Callable[[Watch], Any], seed: int) -> Any:
        watch = Watch()
        with seeded("kit", seed):
            before = _generator_states()
            try:
                with blamed("error", self.plugin):
                    return call(watch)
            finally:
                self.side_effects += watch.end()
                self.drew_from_globals |= _generator_states() != before


@contextmanager
def blamed(check: str, plugin: Plugin) -> Iterator[None]:
    """Turn an error into a fault, with the last line of the plugin's file that it came through."""
    try:
        yield
    except NotApplicable, OptionError:
        raise
    except (Exception, SystemExit) as error:
        target = getattr(plugin.target, "func", plugin.target)
        lines = [
            f"{Path(frame.f_code.co_filename).name}, line {line}: "
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__") == getattr(target, "__module__", None)
        ]
        raise Fault(check, "".join(lines[-1:]) + describe(error)) from error


def sent(thing: Any, plugin: Plugin) -> Any:
    """A plugin, or a part of it, as a worker would receive it."""
    try:
        return pickle.loads(pack(thing))
    except Exception as error:
        raise Fault(
            "worker", f"the {plugin.kind} cannot be sent to a worker: {describe(error)}"
        ) from error


def _generator_states() -> bytes:
    states = torch.get_rng_state().numpy(), np.random.get_state(legacy=False), random.getstate()
    return pickle.dumps(states)


def _numbers(returned: Any) -> Tensor:
    try:
        return numbers(returned, torch.device("cpu"))
    except Exception as error:
        raise Fault("dtype", str(error)) from error


def _attributions(returned: Any, inputs: Tensor, channel_axis: int | None) -> Tensor:
    values, dtype = _numbers(returned), getattr(returned, "dtype", float)
    if "float" not in str(dtype):
        raise Fault("dtype", f"it returned {dtype}, in which fractions are lost")
    try:
        return checked_attributions(values, inputs, channel_axis)
    except ValueError as error:
        raise Fault("shape", str(error)) from error


def _scores(returned: Any, count: int) -> Tensor:
    values = _numbers(returned)
    if values.shape != (count,):
        raise Fault("shape", f"it returned shape {tuple(values.shape)}; expected ({count},)")
    return values
