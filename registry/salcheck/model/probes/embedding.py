"""Finds the embedding that token ids enter, and whether the model predicts the next token."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from salcheck.data.columns import Indices
from salcheck.data.dataset import Data
from salcheck.data.samples import Samples
from salcheck.data.text import REAL
from salcheck.errors import SalcheckError
from salcheck.model.entry import Entry
from salcheck.model.probes.observation import model_blamed
from salcheck.model.trace import tensors_in
from salcheck.seeding import seeded

TRIED_SAMPLES = 4


@dataclass(frozen=True)
class _Pass:
    """The ids that each call of an embedding got, and the model's first real output."""

    lookups: list[tuple[str, Tensor]]
    output: Tensor


def examine_text(model: nn.Module, data: Data, argument: str | None) -> tuple[Entry, Data]:
    """How the ids enter the model, and the data with its padding on the side that suits it.

    The entry reads the last token if the model is one that predicts the next.
    """
    assert data.text is not None
    tables = {n: m for n, m in model.named_modules() if isinstance(m, nn.Embedding)}
    if not tables:
        raise SalcheckError(
            "inputs: the values are whole numbers, but the model has no nn.Embedding for token ids."
            " Pass floating-point values, scaled as in training."
        )
    every = data.inputs.read(np.arange(len(data.inputs)))
    config = getattr(model, "config", None) if hasattr(model, "get_input_embeddings") else None
    likely = tables.values() if config is None else [_asked(model, "get_input_embeddings")]
    size = max(len(table.weight) for table in likely)
    _check_range(every, size)
    padding = None if config is None else _prepared(config, data, size)
    entry = Entry(argument, "", padding=padding, specials=data.text.specials)
    longest = int(data.text.words.amax(1).argmax())
    own = (table.padding_idx for table in tables.values() if table.padding_idx is not None)
    moved = data.padded_on_the_right(entry.specials.get("padding", next(own, padding)))
    is_masked = config is not None and data.text.real is not None
    if len(rows := _moved_rows(moved)) and (is_masked or _agree(model, entry, rows, data, moved)):
        data = moved
    sample = data.read(np.array([longest]))
    changed, place = _with_another_token(sample, every, tables)
    first, second = (_watched(model, entry, tables, each) for each in (sample, changed))
    name, transposed, earlier = _entered(first, second, changed.inputs)
    _check_range(every, tables[name].num_embeddings)
    if padding is None:
        padding = tables[name].padding_idx
    known = {} if padding is None else {"padding": padding}
    entry = replace(entry, embedding=name, transposed=transposed, padding=padding)
    entry = replace(entry, earlier_lookups=earlier, specials={**known, **entry.specials})
    if first.output.shape[:2] != sample.inputs.shape or first.output.ndim != 3:
        return entry, data
    looks_ahead = not torch.allclose(first.output[:, :place], second.output[:, :place], 1e-4, 1e-4)
    if looks_ahead or first.output.shape[2] != tables[name].num_embeddings:
        return entry, data
    head = None if config is None else _asked(model, "get_output_embeddings")
    layer = next((name for name, module in model.named_modules() if module is head), None)
    return replace(entry, last_token=True, output_layer=layer), data


def _asked(model: nn.Module, method: str) -> Any:
    return getattr(model, method)()


def _check_range(ids: Tensor, size: int) -> None:
    for sample in ((ids < 0) | (ids >= size)).any(1).nonzero()[:1, 0].tolist():
        raise SalcheckError(
            f"inputs: sample {sample} has token ids outside the model's 0 to {size - 1}. Is it the"
            " model's own tokenizer?"
        )


def _prepared(config: Any, data: Data, vocabulary: int) -> int | None:
    """A Hugging Face decoder finds the last token by this id, and its cache would hinder replay."""
    assert data.text is not None
    config.use_cache = False
    if getattr(config, "pad_token_id", None) is None and data.text.real is not None:
        used = data.inputs.read(np.arange(len(data.inputs)))[data.text.real]
        config.pad_token_id = max(set(range(vocabulary)).difference(used.tolist()), default=0)
    padding: int | None = getattr(config, "pad_token_id", None)
    return padding


def _moved_rows(moved: Data) -> Indices:
    """A few of the samples that had padding on the left, those with the most first."""
    assert moved.text is not None and moved.text.shifts is not None
    shifts, rows = moved.text.shifts.sort(descending=True, stable=True)
    return rows[shifts > 0][:TRIED_SAMPLES].numpy()


def _agree(model: nn.Module, entry: Entry, rows: Indices, *sides: Data) -> bool:
    """Whether the model's output is the same with the padding on either side."""
    with suppress(SalcheckError):
        left, right = (_watched(model, entry, {}, each.read(rows)).output for each in sides)
        return bool(left.numel()) and torch.allclose(left, right, 1e-5, 1e-6)
    return False


def _with_another_token(
    sample: Samples, every: Tensor, tables: dict[str, nn.Embedding]
) -> tuple[Samples, int]:
    """The sample with a token near its end replaced, and that token's place."""
    ids = sample.inputs.clone()
    paddings = {table.padding_idx for table in tables.values()}
    real = sample.extras.get(REAL, torch.tensor([[i not in paddings for i in ids[0].tolist()]]))
    place = int(real[0].nonzero()[-2:][0]) if real.any() else 0
    others = [i for i in (*every.unique().tolist()[::-1], 1, 0, 2) if i not in paddings]
    ids[0, place] = next(each for each in others if each != ids[0, place])
    return sample.at(ids), place


def _watched(
    model: nn.Module, entry: Entry, tables: dict[str, nn.Embedding], sample: Samples
) -> _Pass:
    lookups: list[tuple[str, Tensor]] = []
    like = next(model.parameters())
    sample = sample.to(like.device, like.dtype)
    with ExitStack() as hooks, model_blamed(sample), seeded("probe"):
        for name, table in tables.items():

            def note(_: Any, args: Any, kwargs: Any, name: str = name) -> None:
                lookups.append(
                    (name, next(tensors_in((args, kwargs)), torch.empty(0)).to("cpu", copy=True))
                )

            hooks.enter_context(table.register_forward_pre_hook(note, with_kwargs=True))
        output = replace(entry, padding=None).call(model, sample.inputs.clone(), sample.extras)
    parts = [output] if isinstance(output, Tensor) else getattr(output, "__dict__", output)
    real = (each for each in tensors_in(parts) if each.is_floating_point())
    return _Pass(lookups, next(real, torch.empty(0)).cpu())


def _entered(first: _Pass, second: _Pass, ids: Tensor) -> tuple[str, bool, int]:
    """The one embedding that the ids enter, whether transposed, and after how many other calls."""
    pairs = zip(first.lookups, second.lookups, strict=False)
    following = [(name, now) for (_, then), (name, now) in pairs if not then.equal(now)]
    if len(following) > 1:
        raise SalcheckError(
            f"model: the ids enter {len(following)} embeddings, among them {following[0][0]!r} and"
            f" {following[1][0]!r}, so no single one holds all that the model reads."
            " Encoder-decoder models are of this kind. Pass embeddings as the inputs instead."
        )
    for name, given in following:
        if given.equal(ids) or given.equal(ids.T):
            calls = [each is given for table, each in second.lookups if table == name]
            return name, not given.equal(ids), calls.index(True)
    raise SalcheckError(
        "model: no nn.Embedding gets the token ids as they are, with a row for each sample. Pass"
        " embeddings as the inputs instead, to a model that takes them."
    )
