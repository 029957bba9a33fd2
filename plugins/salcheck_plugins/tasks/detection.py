from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from salcheck import NotApplicable, task
from salcheck_plugins.tasks.numbered import Numbered, chosen

Targets = dict[str, Tensor]


@task(target="class")
class Detection(Numbered):
    """The logit of one class in the output slot of the trained model's best box.

    The model returns `logits` `[N, slots, classes]` and `pred_boxes` or `boxes` `[N, slots, 4]`.
    `background` says which class means no object; by default, one that wins in most slots.
    """

    def __init__(
        self,
        *,
        boxes: Literal["cxcywh", "xyxy"] = "cxcywh",
        background: Literal["auto", "last", "first", "none"] = "auto",
    ) -> None:
        self.boxes, self.background = boxes, background

    def targets(self, output: Any, given: Tensor | None) -> Targets:
        logits, boxes = _slots(output)
        if ((logits >= 0) & (logits <= 1)).all():
            raise NotApplicable("these are probabilities. Return the logits that they come from")
        empty = self._no_object(logits)
        competes = empty.any(1)
        confidence = _confidence(logits, competes)
        if given is None:
            given = confidence.amax(1).masked_fill(empty, -torch.inf).argmax(1)
        rows = torch.arange(len(logits), device=logits.device)
        slot = confidence[rows, :, given].argmax(1)
        box = boxes[rows, slot]
        if self.boxes == "cxcywh":
            box = torch.cat([box[:, :2] - box[:, 2:] / 2, box[:, :2] + box[:, 2:] / 2], 1)
        return {"target": given, "slot": slot, "box": box, "competes": competes}

    def scores(self, output: Any, targets: Targets) -> Tensor:
        logits = _slots(output)[0]
        return logits[torch.arange(len(logits), device=logits.device), targets["slot"]]

    def probabilities(self, output: Any, targets: Targets) -> Tensor:
        logits = self.scores(output, targets)[:, None]
        return chosen(_confidence(logits, targets["competes"])[:, 0].exp(), targets)

    def region(self, targets: Targets, shape: tuple[int, ...]) -> Tensor:
        """Boxes are shares of the picture's sides or, if they reach past 2, pixels."""
        box, (height, width) = targets["box"], shape
        sides = box.new_tensor([width, height, width, height])
        left, top, right, bottom = box.where(box.amax(1, True) > 2, box * sides).T[..., None]
        x, y = (torch.arange(size, device=box.device) + 0.5 for size in (width, height))
        rows: Tensor = (y >= top) & (y <= bottom)
        columns: Tensor = (x >= left) & (x <= right)
        return rows[:, :, None] & columns[:, None]

    def _no_object(self, logits: Tensor) -> Tensor:
        """As booleans `[N, classes]`. With a sigmoid for each class, empty slots are negative."""
        empty = logits.new_zeros(len(logits), logits.shape[2], dtype=torch.bool)
        best, winner = logits.max(2)
        for name, place in (("last", logits.shape[2] - 1), ("first", 0)):
            wins = ((winner == place) & (best > 0)).float().mean(1) > 0.5
            empty[:, place] |= wins if self.background == "auto" else self.background == name
        return empty & (logits.shape[2] > 1)


def _confidence(logits: Tensor, competes: Tensor) -> Tensor:
    """Log-probabilities: by softmax beside a class for no object, and otherwise by sigmoid."""
    alone = torch.nn.functional.logsigmoid(logits)
    return logits.log_softmax(2).where(competes[:, None, None], alone)


def _slots(output: Any) -> tuple[Tensor, Tensor]:
    if isinstance(output, list | tuple) and output and isinstance(output[0], Mapping):
        raise NotApplicable(
            "these boxes were filtered and sorted, so a randomized model has no same slot. Return"
            " a one-stage detector's raw logits and boxes. Two-stage detectors have no fixed slots"
        )
    if isinstance(output, Mapping):
        logits = output.get("logits", output.get("pred_logits"))
        output = logits, output.get("pred_boxes", output.get("boxes"))
    if isinstance(output, tuple | list) and len(output) == 2:
        logits, boxes = output
        are_tensors = isinstance(logits, Tensor) and isinstance(boxes, Tensor)
        if are_tensors and logits.ndim == 3 and boxes.shape == (*logits.shape[:2], 4):
            return logits, boxes
    raise NotApplicable("it needs logits [N, slots, classes] and boxes [N, slots, 4]")
