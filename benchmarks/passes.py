"""How long the passes that a plugin needs take in plain PyTorch."""

from functools import cache
from timeit import repeat

import torch

import salcheck
import shapes

# For one sample with the default options: forward passes, and those with a backward pass too.
# A CAM's backward pass stops at its layer, so it is not counted.
_CAMS = ("gradcam", "gradcam_pp", "hirescam", "layercam", "xgradcam", "eigencam")
_GRADIENTS = ("gradient", "input_x_gradient", "guided_backprop", "captum", "zennit")
_OF_MAPS = ("pointing", "mass_in_mask", "mask_iou", "mask_precision", "mask_auc", "gini", "entropy")
PASSES = {
    **dict.fromkeys((*_CAMS, "pytorch_grad_cam", "attention", "rollout"), (1, 0)),
    **dict.fromkeys((*_GRADIENTS, "gradient_rollout", "legrad"), (0, 1)),
    **dict.fromkeys(("smoothgrad", "vargrad"), (0, 25)),
    "shap_gradient": (0, 32),
    "expected_gradients": (0, 64),
    # A measure's include the pass that makes its map, the gradient.
    **dict.fromkeys(_OF_MAPS, (0, 1)),
    **dict.fromkeys(("deletion", "insertion"), (11, 1)),
    **dict.fromkeys(("subset_correlation", "infidelity"), (51, 1)),
    **dict.fromkeys(("completeness", "average_drop"), (2, 1)),
    "faithfulness": (28, 1),
    "instability": (0, 11),
}


def passes_of(spec, shape):
    """None where they cannot be counted beforehand."""
    if spec["name"] == "scorecam":
        return 1 + _channels(shape), 0
    return (spec["samples"], 0) if "samples" in spec else PASSES.get(spec["name"])


def plain_seconds(shape, forward, backward):
    """For all of a shape's samples."""
    each = forward * _a_row(shape, False) + backward * _a_row(shape, True)
    return each * shapes.SHAPES[shape].count


@cache
def _a_row(shape, backward):
    """At the best of a few batch sizes."""
    model, inputs = shapes.model(shape).requires_grad_(False), shapes.data(shape)["inputs"]
    if is_text := shapes.SHAPES[shape].is_text:
        inputs = model.get_input_embeddings()(torch.tensor(shapes.tokenizer()(inputs)["input_ids"]))
    last = {"logits_to_keep": 1} if shapes.SHAPES[shape].task == "generation" else {}

    def seconds(rows):
        def one_pass():
            output = model(inputs_embeds=rows, **last) if is_text else model(rows)
            if backward:
                logits = output["logits"] if isinstance(output, dict) else output
                torch.autograd.grad(logits[:, 0].sum(), rows)

        rows.requires_grad_(backward)
        return min(repeat(one_pass, number=1, repeat=3)) / len(rows)

    return min(map(seconds, (inputs[:1].clone(), inputs.clone(), torch.cat([inputs] * 4))))


def _channels(shape):
    found = []

    def look(batch):
        found.append(batch.layer()[0].shape[1])
        return batch.inputs

    salcheck.explain(look, shapes.model(shape), **_arguments(shape))
    return found[0]


def _arguments(shape):
    found = {"inputs": shapes.data(shape)["inputs"], "task": shapes.SHAPES[shape].task}
    return found | ({"tokenizer": shapes.tokenizer()} if shapes.SHAPES[shape].is_text else {})
