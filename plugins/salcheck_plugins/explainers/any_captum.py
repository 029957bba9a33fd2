import inspect
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor

from salcheck import Batch, OptionError
from salcheck_plugins.explainers.activations import quietly, with_deeplift_rules, with_guided_rule
from salcheck_plugins.explainers.guided import guided_gradcam
from salcheck_plugins.limits import MOST_PASSES, MOST_STEPS

_RULES = {
    "GuidedBackprop": with_guided_rule,
    "Deconvolution": with_guided_rule,
    "DeepLift": with_deeplift_rules,
    "DeepLiftShap": with_deeplift_rules,
}
_NEED_A_BACKGROUND = ("GradientShap", "DeepLiftShap", "LayerGradientShap")
_LIMITS = {"n_steps": MOST_STEPS, "n_samples": MOST_PASSES}
_UNSUITED = {
    "NoiseTunnel": "use smoothgrad or vargrad, which wrap any explainer",
    "FeaturePermutation": "its map depends on the other samples of a batch",
    "LayerFeaturePermutation": "its map depends on the other samples of a batch",
    "LayerDeepLift": "it would miss activations that are not modules; use deeplift",
    "LayerDeepLiftShap": "it would miss activations that are not modules; use DeepLiftShap",
    "NeuronDeepLift": "it would miss activations that are not modules; use deeplift",
    "NeuronDeepLiftShap": "it would miss activations that are not modules; use DeepLiftShap",
    "NeuronGuidedBackprop": "it would miss activations that are not modules",
    "NeuronDeconvolution": "it would miss activations that are not modules",
}


def captum(
    batch: Batch, *, method: str, layer: str | None = None, arguments: dict[str, Any] | None = None
) -> Tensor:
    """Any attribution class of Captum by name. `arguments` go to its `attribute`.

    A layer's attributions are summed over channels and resized to the input.
    """
    from captum import attr
    from captum.attr._utils.lrp_rules import EpsilonRule

    kind = _find(attr, method)
    if kind is attr.GuidedGradCam:
        return guided_gradcam(batch, layer=layer)
    accepted = inspect.signature(kind.attribute).parameters
    given = {k: tuple(v) if isinstance(v, list) else v for k, v in (arguments or {}).items()}
    if unknown := given.keys() - accepted.keys():
        raise OptionError(
            "arguments", f"{method} takes no {min(unknown)!r}, only {list(accepted)[2:]}."
        )
    for name, limit in _LIMITS.items():
        if isinstance(count := given.get(name), int) and count > limit:
            raise OptionError("arguments", f"{name} is {count:,}; the limit is {limit:,}.")
    defaults = {"target": batch.targets, "internal_batch_size": batch.max_rows}
    if kind.__name__ in _NEED_A_BACKGROUND:
        defaults["baselines"] = batch.background(8)
    given = {name: value for name, value in defaults.items() if name in accepted} | given
    needs = inspect.signature(kind).parameters
    with quietly():
        if kind.__name__ in _RULES:
            model = _RULES[kind.__name__](batch)
        else:
            model = batch.model if "model" in needs or "layer" in needs else batch.forward  # type: ignore[assignment]
        for module in model.modules() if "LRP" in kind.__name__ else ():
            if isinstance(module, torch.nn.Flatten | torch.nn.Identity):
                module.rule = EpsilonRule()
        if "layer" not in needs:
            attributions: Tensor = kind(model).attribute(batch.inputs, **given)
            return attributions
        name = batch.layer_name(layer)
        if kind is attr.LayerGradCam and batch.layer(name)[0].shape[1] != _shape_at(batch, name)[0]:
            raise OptionError("method", "LayerGradCam misreads this layer's axes. Use gradcam.")
        attributions = kind(model, model.get_submodule(name)).attribute(batch.inputs, **given)
    if issubclass(kind, attr.NeuronAttribution):
        return torch.as_tensor(attributions)
    end: Any = "input" if given.get("attribute_to_layer_input") else "output"
    return batch.resize(batch.arrange(attributions, name, end).sum(1, keepdim=True))


def _find(attr: Any, method: str) -> Any:
    classes = {
        name.lower(): value
        for name, value in vars(attr).items()
        if isinstance(value, type) and issubclass(value, attr.Attribution)
    }
    kind = classes.get(method.lower().replace("_", ""))
    if kind is None:
        close = [classes[name].__name__ for name in get_close_matches(method.lower(), classes, 1)]
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise OptionError("method", f"Captum has no attribution class {method!r}.{hint}")
    if kind.__name__ in _UNSUITED:
        raise OptionError("method", f"{method} is not offered: {_UNSUITED[kind.__name__]}.")
    return kind


def _shape_at(batch: Batch, layer: str) -> Any:
    shapes = []
    module = batch.model.get_submodule(layer)
    with module.register_forward_hook(lambda _, __, out: shapes.append(getattr(out, "shape", ()))):
        batch.model(batch.inputs.clone())
    return shapes[0][1:]
