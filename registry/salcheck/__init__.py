"""Tells you whether your saliency maps explain your model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from salcheck.api import compare as compare
    from salcheck.api import control as control
    from salcheck.api import evaluate as evaluate
    from salcheck.api import explain as explain
    from salcheck.api import randomize as randomize
    from salcheck.api import rank as rank
    from salcheck.api import run as run
    from salcheck.api import run_suite as run_suite
    from salcheck.contracts import Control as Control
    from salcheck.contracts import Explainer as Explainer
    from salcheck.contracts import Layer as Layer
    from salcheck.contracts import Measure as Measure
    from salcheck.contracts import Metric as Metric
    from salcheck.contracts import PreparedMetric as PreparedMetric
    from salcheck.contracts import Randomization as Randomization
    from salcheck.contracts import Retraining as Retraining
    from salcheck.contracts import Stage as Stage
    from salcheck.contracts import Task as Task
    from salcheck.contracts import explainer as explainer
    from salcheck.contracts import measure as measure
    from salcheck.contracts import metric as metric
    from salcheck.contracts import randomization as randomization
    from salcheck.contracts import task as task
    from salcheck.engine.batch import Batch as Batch
    from salcheck.engine.control_batch import ControlBatch as ControlBatch
    from salcheck.errors import NotApplicable as NotApplicable
    from salcheck.errors import OptionError as OptionError
    from salcheck.errors import SalcheckError as SalcheckError
    from salcheck.kit.checks import check as check
    from salcheck.model.attention.reader import Attention as Attention
    from salcheck.model.intercept import Intercept as Intercept
    from salcheck.recipe import Training as Training
    from salcheck.registry.plugin import InnerExplainer as InnerExplainer
    from salcheck.registry.plugin import NumberOrArray as NumberOrArray
    from salcheck.results.folder import load as load
    from salcheck.results.result import Result as Result

__version__ = "0.1.0"

# Names load on first use, so that importing salcheck does not import torch.
_HOMES = {
    "api": "compare control evaluate explain randomize rank run run_suite",
    "errors": "NotApplicable OptionError SalcheckError",
    "kit.checks": "check",
    "contracts": "Control Explainer Layer Measure Metric PreparedMetric Randomization"
    " Retraining Stage Task explainer measure metric randomization task",
    "registry.plugin": "InnerExplainer NumberOrArray",
    "results.folder": "load",
    "results.result": "Result",
    "model.attention.reader": "Attention",
    "model.intercept": "Intercept",
    "recipe": "Training",
    "engine.batch": "Batch",
    "engine.control_batch": "ControlBatch",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_HOME_OF)

    def __getattr__(name: str) -> Any:
        if name not in _HOME_OF:
            raise AttributeError(f"module 'salcheck' has no attribute {name!r}")
        return getattr(import_module(f"salcheck.{_HOME_OF[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
