"""Makes sure that a sample's output depends on that sample alone, and on no earlier call."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from salcheck.data.samples import Samples
from salcheck.errors import SalcheckError
from salcheck.model.copies import ModelCopy
from salcheck.model.head import Head
from salcheck.model.probes.observation import Observation, model_blamed
from salcheck.model.probes.task_choice import Request
from salcheck.seeding import seeded
from salcheck.state import loose_tensors


def rounding_in(seen: Observation) -> float:
    """As a share of the largest score: what another batch size may change by rounding alone."""
    if any(step.dtype in (torch.float16, torch.bfloat16) for step in seen.flow.steps):
        return 3e-2
    return 1e-4 if seen.scores.is_cpu else 1e-3  # A GPU picks its algorithms by size.


def observe(
    fresh: Callable[[], ModelCopy], probe: Samples, request: Request, most_rows: int
) -> tuple[Observation, list[str]]:
    """A pass whose head calls the model rightly, and what had to be done for that, in words."""
    notes: list[str] = []

    def alone(cause: str) -> Observation:
        seen = Observation(fresh(), probe[:1], request)
        seen.head = replace(seen.head, alone=True)
        notes.append(f"The model {cause}, so it is run on one sample at a time.")
        return seen

    try:
        seen = Observation(fresh(), probe[: min(2, most_rows)], request)
    except SalcheckError as error:
        try:
            seen = alone("does not take a batch")
        except SalcheckError:
            raise error from error.__cause__
    together = probe[:most_rows]
    if _is_independent(seen, together):
        return seen, notes
    keeps_state = _keeps_state(seen, fresh)
    seen.head, seen.copy = replace(seen.head, keeps_state=keeps_state), fresh()
    if keeps_state:
        notes.append("The model keeps state between calls, so each call starts afresh.")
        _refuse_lasting_state(seen)
    if len(seen.samples) > 1 and not _is_independent(seen, together):
        if _alone_is_another_shape(seen):
            seen = alone("does not take a batch")
        else:
            _refuse_other_predictions(seen, together)
            seen = alone("mixes the samples of a batch")
        seen.head, seen.copy = replace(seen.head, keeps_state=keeps_state), fresh()
    return seen, notes


def _scores(head: Head, model: nn.Module, samples: Samples) -> Tensor:
    with model_blamed(samples), seeded("probe"):
        return head(model, samples)


def _agree(seen: Observation, found: Tensor, wanted: Tensor) -> bool:
    rounding = rounding_in(seen)
    return found.shape == wanted.shape and bool(
        (found - wanted).abs().max() <= rounding * max(float(wanted.abs().max()), seen.size)
    )


def _is_independent(seen: Observation, others: Samples) -> bool:
    """One sample must have no gradient at another, and each must give the same alone."""
    if seen.gradient_crosses:
        return False
    model, samples, together = seen.copy.model, seen.samples, seen.scores
    buffers = [buffer.clone() for buffer in model.buffers()]
    if seen.trace.is_random:  # Its draws depend on the batch, so only the same one can agree.
        batches = [[list(range(len(samples)))]]
    else:
        # Through a number such as the longest length, samples may mix in only some batches.
        may_differ = seen.trace.branches_on_data or seen.flow.drops_gradients or samples.extras
        if len(samples) > 1 and may_differ:
            with suppress(SalcheckError):
                samples = seen.with_targets(others)
                together = _scores(seen.head, model, samples)
        # Some models fail on a batch of one.
        batches = [[[row] * copies for row in range(len(together))] for copies in (1, 2)]
    for alone in batches:
        with suppress(SalcheckError):
            found = ((_scores(seen.head, model, samples[rows]), together[rows]) for rows in alone)
            agree = all(_agree(seen, *pair) for pair in found)
            return agree and _same(buffers, list(model.buffers()))
    return False


def _same(before: list[Tensor], after: list[Tensor]) -> bool:
    return len(before) == len(after) and all(
        a.is_sparse or (a.shape == b.shape and (a.equal(b) or bool(a.isnan().any())))
        for a, b in zip(before, after, strict=True)
    )


def _keeps_state(seen: Observation, fresh: Callable[[], ModelCopy]) -> bool:
    model = fresh().model
    try:
        first = _scores(seen.head, model, seen.samples)
        buffers = [buffer.clone() for buffer in model.buffers()]
        _scores(seen.head, model, seen.samples.at(seen.samples.inputs.flip(0)))
        second = _scores(seen.head, model, seen.samples)
    except SalcheckError:
        return True
    if _agree(seen, second, first) and _same(buffers, list(model.buffers())):
        return False
    handed_over, now = loose_tensors(fresh().model), loose_tensors(model)
    for name, tensors in handed_over.items():
        if any(tensor.any() for tensor in tensors) and not _same(tensors, now.get(name, [])):
            raise SalcheckError(
                f"model: its output depends on its earlier calls, and {name!r} still holds values"
                " from one. Reset the model's state, or load it anew."
            )
    return True


def _refuse_lasting_state(seen: Observation) -> None:
    for _ in range(2):
        if not _agree(seen, _scores(seen.head, seen.copy.model, seen.samples), seen.scores):
            raise SalcheckError(
                "model: it gives another output when it is called again on the same samples, so"
                " its maps could not be compared. It keeps state outside its modules, or draws"
                " from a generator of its own. Reset that at the start of `forward`."
            )


def _alone_is_another_shape(seen: Observation) -> bool:
    """A model that takes one sample may run on two, and return as many classes."""
    try:
        return len(_scores(seen.head, seen.copy.model, seen.samples[:1])) != 1
    except SalcheckError:
        return False


def _refuse_other_predictions(seen: Observation, samples: Samples) -> None:
    """Running alone stands for a model that mixes samples only if it then predicts the same."""
    model, cause = seen.copy.model, "a sample's output depends on the others in its batch"
    culprits = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm)
        and (module.training or module.running_mean is None)
    ]
    cause += f" ({culprits[0]!r} uses the batch's statistics)" if culprits else ""
    samples = seen.with_targets(samples)
    together = _scores(seen.head, model, samples)
    try:
        apart = _scores(replace(seen.head, alone=True), model, samples)
    except SalcheckError as error:
        raise SalcheckError(f"model: {cause}, and it fails on a sample alone.") from error
    if together.shape[1] > 1:
        alike = together.argmax(1).equal(apart.argmax(1))
    else:
        alike = bool((together - apart).std() <= 0.1 * together.std())
    if not alike or _agree(seen, apart, apart.roll(1, 0)):
        raise SalcheckError(
            f"model: {cause}, and alone it predicts otherwise. Make it treat each sample by"
            " itself, or set batch_size = 1 to explain what it does with one sample."
        )
